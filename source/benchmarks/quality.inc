Quality
-------

.. code-block:: bash

   make bench BENCH=quality

SmolLM2 Instruct models at 4 bits in groups of 32, with int8 activations. KL is the mean divergence from the
float32 model's next-token distribution, over 8 windows of 256 tokens of Python 3.11's language reference.
Calibration uses 16 such windows of standard library docstrings, which are other text on a near subject; expect
less gain on text far from your samples. Sizes are of the saved file, with what is not quantized in bfloat16.
Times are on one core of an AMD EPYC (AVX2).

torchao 0.18 runs its ``Int8DynamicActivationIntxWeightConfig``, which leaves the embedding in float and stores
a code in a byte. Torchstow quantizes the embedding too, and shares it with the head.

.. csv-table:: SmolLM2-135M
   :header: Method, File (MB), KL, Same top token, CPU seconds

   "torchao, symmetric", 212.4, 0.442, 65.6%, 2
   "torchao, zero points", 212.4, 0.284, 73.0%, 2
   "Torchstow, no data", 75.9, 0.284, 71.0%, 5
   "Torchstow, no data, zero points", 80.2, 0.262, 70.1%, 5
   "Torchstow, no data, 8-bit embedding", 90.0, 0.218, 75.6%, 5
   "Torchstow, calibrated", 75.9, **0.119**, **81.5%**, 215

.. csv-table:: SmolLM2-360M
   :header: Method, File (MB), KL, Same top token, CPU seconds

   "torchao, symmetric", 513.0, 0.332, 70.2%, 3
   "torchao, zero points", 513.0, 0.231, 76.6%, 2
   "Torchstow, no data", 203.8, 0.264, 75.1%, 8
   "Torchstow, no data, zero points", 215.2, 0.216, 76.1%, 11
   "Torchstow, no data, 8-bit embedding", 227.4, 0.179, 79.2%, 11
   "Torchstow, calibrated", 203.8, **0.122**, **83.4%**, 597

Torchstow's default beats torchao's on both. torchao with zero points and a float embedding equals it on the
small model and is ahead on the larger one, in a file over twice the size.
