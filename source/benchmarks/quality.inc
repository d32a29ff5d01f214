Quality
-------

.. code-block:: bash

   make bench BENCH=quality

SmolLM2 Instruct models at 4 bits in groups of 32, with int8 activations. KL is the mean divergence from the
float32 model's next-token distribution, over 8 windows of 256 tokens of Python 3.11's language reference.
Calibration uses 16 such windows of standard library docstrings, which are other text on a near subject; expect
less gain on text far from your samples. Sizes are of the saved file, with what is not quantized in bfloat16.

torchao 0.18 runs its ``Int8DynamicActivationIntxWeightConfig``, which leaves the embedding in float and stores
a code in a byte. Torchstow quantizes the embedding too, and shares it with the head.

.. results:: quality-135M
   :caption: SmolLM2-135M

.. results:: quality-360M
   :caption: SmolLM2-360M

Torchstow's default beats torchao's on both. torchao with zero points and a float embedding equals it on the
small model and is ahead on the larger one, in a file over twice the size.
