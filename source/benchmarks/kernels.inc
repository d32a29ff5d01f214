Quantized kernels
-----------------

.. code-block:: bash

   make bench BENCH=kernels   # builds the peers, then runs python -m benchmarks.kernels

Measured on two cores of a shared virtual machine, with two threads.
The peers are torchao 0.18, ONNX Runtime 1.32 (``MatMulNBits``, accuracy level 4) and the
llama.cpp in llama-cpp-python 0.3.38, compiled for the machine. Times there drift by a third from one minute
to the next, so compare figures only within a row, where the contenders took turns.

Only the AVX2 path was timed. The AVX-512 VNNI path is tested on such a CPU and through SIMDe's emulation,
and the NEON path under qemu. :func:`torchstow.kernel_path` names the path in use.

One layer
~~~~~~~~~

Weights have 4 bits in groups of 32, and ours is called through ``nn.Linear`` with float32 input. ATen's
``_weight_int4pack_mm_for_cpu`` and ``_weight_int8pack_mm`` are called through a module, with bfloat16 input.
Before each timed pass, a read of 256 MiB empties the cache and measures the bandwidth. A pass then runs through
up to 128 MB of copies of the layer. ONNX Runtime has all its copies in one graph, which spares it the Python
that the others pay for each layer. Figures are medians of 9 rounds, or 27 for one token, each in a shuffled
order; a contender stops early once it has used a second.

.. results:: layer-tokens
   :caption: Microseconds for a 4096 × 4096 weight
   :fastest-in-bold:

"Lead" is the closest peer's time over Torchstow's, as the median of the rounds. One token reads the packed weight
at 17.9 GB/s, which is 83% of the bandwidth measured beside it (the fastest of PyTorch's ``sum``, ``max`` and
``dot``).

.. results:: layer-shapes
   :caption: Microseconds for other shapes (outputs × inputs)
   :fastest-in-bold:

The shapes are the MLP of Llama 3 8B; the head, MLP and attention of SmolLM2-135M; then odd and tiny ones,
some of which ATen's ops do not take. "Over PyTorch" is the lead with ONNX Runtime left out.

Most of a tiny layer's time is the call through ``nn.Module``, so at 64 × 64 the lead over PyTorch's own ops
is thin. Over 20 fresh processes its geometric mean is 1.10× for one token and 1.03× for 32, where five of
the 20 lose, by up to 5%. And for one token, ONNX Runtime's graph, which makes no such calls, is ahead on
every layer here of under a million weights.

.. results:: layer-widths
   :caption: Milliseconds by width, 4096 × 4096

.. _fast-decoding:

Decoding a whole model
~~~~~~~~~~~~~~~~~~~~~~

SmolLM2-135M, greedy, after a prompt of five tokens. Torchstow runs from the mapped file. Rates are medians
of 9 rounds. The last column is a row's rate over the first row's, round by round: the median, and the range.
llama.cpp's file is 90 MB, or with a 4-bit head 76 MB, as ours is.

.. results:: decode-eager
   :caption: Eager ``model.generate()``, 16 tokens

Loading that model and generating 8 tokens adds 8.6 MiB of anonymous memory to a process that has already
imported transformers and run a toy model. The weights' 72 MiB stay backed by the file.

.. results:: decode-compiled
   :caption: Compiled, 128 tokens

``Decoder``, in ``torchstow/lab/decode.py``, is the recipe for Llama-style models in transformers. It
allocates the key and value cache once, and compiles one decoder layer with AOTInductor, which took 25 seconds.
The weights are inputs of the compiled code, so it serves every layer and copies nothing. The prompt runs in
eager.

.. claim:: ``Decoder`` generates the same tokens as transformers does from a small quantized Llama.

   >>> import torch, transformers, torchstow as stow
   >>> from torchstow.lab.decode import Decoder
   >>> _ = torch.manual_seed(0)
   >>> config = transformers.LlamaConfig(
   ...     vocab_size=100, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
   ...     num_attention_heads=4, initializer_range=0.2, eos_token_id=None,
   ... )
   >>> model = transformers.LlamaForCausalLM(config).eval()
   >>> report = stow.quantize_(model, stow.IntxConfig(bits=4))
   >>> decoder = Decoder(model, max_length=64)
   >>> fast = decoder.generate([5, 17, 3], max_new_tokens=8)
   >>> eager = model.generate(torch.tensor([[5, 17, 3]]), max_new_tokens=8, do_sample=False)
   >>> len(fast), fast == eager[0, 3:].tolist()
   (8, True)
