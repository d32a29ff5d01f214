Loading a model
---------------

.. code-block:: bash

   make bench BENCH=models

Growth of memory in a fresh process that has imported transformers, for SmolLM2-135M-Instruct: 269.1 MB in
bfloat16, and 75.9 MB at 4 bits. Peak memory includes the file's mapped pages. Measured on x86-64 Linux with
torch 2.13.0.

.. csv-table::
   :header: Method, Anonymous (MiB), Peak (MiB)

   "build, then ``load_state_dict``", 257, 513
   ``load_model``, 3.2, 4.4
   ``load_model(dtype=torch.float32)``, 519, 775
   ``load_model(quantize=IntxConfig())``, 148, 404
   ``load_model`` of the 4-bit file, 3.2, 3.2

Quantizing at load holds about twice the packed weights' 72 MiB. To stay lower, ``convert`` the file first.
