.. _quality:

Quality
-------

.. code-block:: bash

   make bench BENCH="quality calibration serving"

KL is the mean divergence of SmolLM2-135M-Instruct from its float32 self, over 8 windows of 256 tokens of
Python 3.11's language reference. Settings were chosen on other text, except a few that were compared on the encoder with this one. Nothing is fitted to anything but what the model
wrote itself, from random first tokens: 12,288 tokens for ``hf.shrink_``, and 4,096 for other calibration and for
llama.cpp's importance matrix. Sizes are of the saved file. A GGUF file also holds 2 MB of tokenizer.

.. diagram:: size_and_quality

.. results:: quality-135M
   :caption: SmolLM2-135M

Rows without a peer's name are Torchstow's. Those that name a width give it to every weight, the head included, in
groups of 32. torchao 0.18 runs ``Int8DynamicActivationIntxWeightConfig`` at 4 bits, which leaves the embedding in
float and stores a code in a byte.

.. results:: quantizing-time
   :caption: ``hf.shrink_`` on SmolLM2-135M, from writing its examples to checking the result. CPU seconds add up both threads.

.. results:: compressed-tensors
   :caption: SmolLM2-135M as :ref:`compressed-tensors <compressed-tensors>` with a float head, run by transformers in a process without Torchstow

.. results:: calibration-depth
   :caption: Calibrating rotated 4-bit weights on a Llama of width 256 with 1,024 tokens, by depth

For an encoder, all-MiniLM-L6-v2 embeds 100 paragraphs of the language reference as vectors of length 1. It is
calibrated on 48 paragraphs of standard library docstrings.

.. results:: quality-encoder
   :caption: Mean distance of a vector from the float32 model's
