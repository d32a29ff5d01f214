Loading a model
---------------

.. code-block:: bash

   make bench BENCH=models

Growth of memory in a fresh process that has imported transformers, for SmolLM2-135M-Instruct: 269.1 MB in
bfloat16, and 75.9 MB at 4 bits. Peak memory includes the file's mapped pages. Times are of one run, with the
file in the page cache. A mapped model reads its weights later, as it first uses them.

All but the last row load a ``.pt`` file, which has checksums and which ``torch.load`` can map. PyTorch's own recipe
builds on meta and loads with ``assign=True``. It checks nothing, and its rows include tying the head again and
rebuilding the rotary buffer.

.. results:: models
