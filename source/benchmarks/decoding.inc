Generating text
---------------

.. code-block:: bash

   make bench BENCH=decoding

The first three tables use models with random weights. For :class:`torchstow.Decoder`, which does not guess here,
every matrix has 4 bits in groups of 32. All contenders take turns on two threads, and decode 16 tokens greedily.

* llama.cpp is that of llama-cpp-python 0.3.38, built for the machine and called through its C interface. It runs the
  same codes as ``Q4_0``.
* ONNX Runtime GenAI 0.18 has 4 bits from its own builder, with int8 activations (``accuracy_level=4``).
* OpenVINO GenAI 2026.4 has symmetric 4 bits in every matrix, from ``optimum-cli``.

Larger groups take fewer bytes and less work, and lose more accuracy.

.. results:: decoding
   :caption: Tokens a second, in the shape of Llama-3.2-1B

"Lead" is over the fastest peer: the median of nine rounds, or three for the prompt, with their range. The share of
bandwidth counts the weights' bytes alone, against the fastest of three PyTorch reductions over 256 MiB in the same
rounds. That is a floor on the true bandwidth, so a share can pass 100%. The integer peak is the byte products that two
cores can start at their nominal clock.

Our targets for the lead are 1.4, 2 and 2.5, and all three are missed against ONNX Runtime's largest groups. Decoding
waits for memory. This shared machine gives two cores either about 31 or about 40 GB/s, for seconds at a time, and
``Decoder`` follows that while the peers hardly do. Hence the wide ranges. A prompt waits for arithmetic: on AVX2, scaling
each group of 32 takes 8 of its 38 instructions.

.. results:: decoding-8B
   :caption: Tokens a second, in the shape of Llama-3.1-8B

The other two peers were not run at 8B, as their converters start from the model in float, which alone takes 16 GB.

.. results:: decoding-batch
   :caption: Tokens a second at 1B, for texts of 32 tokens

Guessing needs real weights. SmolLM2-360M-Instruct, with ``IntxConfig(bits=4)``, writes an answer of up to 128 tokens,
and the draft is SmolLM2-135M-Instruct. The three decoders take turns every eight tokens, and must write the same text.
The requests are in ``benchmarks/prompts.py``.

.. results:: guessing
   :caption: Tokens a second without guessing, and the speed-ups

Our target for editing is twice the speed, which is met where the model changes little. In the other requests it rewords
what it should have kept, and each change ends a run of guesses. With AVX2 a pass of eight tokens takes almost three
times as long as one, which bounds the gain. The draft is over a third of the model's size, which is too large to pay for
itself.
