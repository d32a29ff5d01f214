Generating text
---------------

.. code-block:: bash

   make bench BENCH=decoding

The first two tables use a model in the shape of Llama-3.2-1B, with random weights. Every matrix has 4 bits in
groups of 32, and :class:`torchstow.Decoder` does not guess. All contenders take turns on two threads, and decode 16
tokens greedily.

* llama.cpp is that of llama-cpp-python 0.3.38, called through its C interface. It runs the same codes as ``Q4_0``. For
  these figures only ggml, which does all its arithmetic, was optimised for the machine. The command above optimises
  the rest too.
* OpenVINO GenAI 2026.4 reads that GGUF file. Its own converter offers larger groups, which may be faster, and was not
  tried. Nor was ONNX Runtime GenAI.

.. results:: decoding
   :caption: Tokens a second

"Lead" is over the fastest peer: the median of three rounds, with their range. The prompt and the batch had one round.
The share of bandwidth counts the weights' bytes alone, against the fastest of three PyTorch reductions over 256 MiB in
the same rounds. That is a floor on the true bandwidth, so a share can pass 100%. The integer peak is the byte products
that two cores can start at their nominal clock. No larger model was measured.

.. results:: decoding-batch
   :caption: Tokens a second, for texts of 32 tokens

Guessing needs real weights. SmolLM2-360M-Instruct, with ``IntxConfig(bits=4)``, writes an answer of up to 128 tokens,
and the draft is SmolLM2-135M-Instruct. The three decoders take turns every eight tokens, and must write the same text.

.. results:: guessing
   :caption: Tokens a second without guessing, and the speed-ups

Whatever it is asked to change, this model rewords five to eight phrases of the 100 tokens, and each change ends a run
of guesses. So it stays short of our target for editing, which is twice the speed. The draft is over a third of the
model's size, which is too large to pay for itself.
