Loading a model
---------------

.. code-block:: bash

   make bench BENCH=models

Growth of memory in a fresh process that has imported transformers, for SmolLM2-135M-Instruct: 269.1 MB in
bfloat16, and 75.9 MB at 4 bits. Peak memory includes the file's mapped pages. Times are of one run, with the
file in the page cache. A mapped model reads its weights later, as it first uses them.

.. results:: models
