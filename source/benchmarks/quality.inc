.. _quality:

Quality
-------

.. code-block:: bash

   make bench BENCH="quality calibration"

KL is the mean divergence of a SmolLM2 Instruct model from its float32 self, over 8 windows of 256 tokens of
Python 3.11's language reference. No setting was chosen on that text. Calibration uses only 4,096 tokens that the model
wrote itself, from random first tokens, and llama.cpp's importance matrix comes from the same ones. Sizes are of the
saved file, with what is not quantized in bfloat16. A GGUF file also holds 2 MB of tokenizer.

.. diagram:: size_and_quality

.. results:: quality-135M
   :caption: SmolLM2-135M

.. results:: quality-360M
   :caption: SmolLM2-360M

Rows without a peer's name are Torchstow's, in groups of 32. "4 and 5 bits" has groups of 64, with the fifth bit in
the head and in attention's ``k_proj``, ``v_proj`` and ``o_proj``. Without rotation our 8 bits lose to ``Q8_0``: we round a token's inputs with one
scale, and llama.cpp with one for each 32. torchao 0.18 runs ``Int8DynamicActivationIntxWeightConfig`` at 4 bits, which
leaves the embedding in float and stores a code in a byte.

.. results:: quantizing-time
   :caption: ``hf.quantize_`` with rotated 4-bit weights, on two cores, sampling included

.. results:: calibration-depth
   :caption: The same config on a Llama of width 256 with 1,024 tokens, by depth

For an encoder, all-MiniLM-L6-v2 embeds 100 paragraphs of the language reference as vectors of length 1. It is
calibrated on 48 paragraphs of standard library docstrings.

.. results:: quality-encoder
   :caption: Mean distance of a vector from the float32 model's
