Quantized kernels
-----------------

.. code-block:: bash

   make bench BENCH=kernels   # builds the peers, then runs python -m benchmarks.kernels

Measured on two cores of an AMD EPYC (Zen 3, AVX2, no AVX-512) in a shared virtual machine, with two threads
and torch 2.13.0. The peers are torchao 0.18, ONNX Runtime 1.32 (``MatMulNBits``, accuracy level 4) and the
llama.cpp in llama-cpp-python 0.3.38, compiled for the machine. Times there drift by a third from one minute
to the next, so compare figures only within a row, where the contenders took turns.

Only the AVX2 path was timed. The AVX-512 VNNI path is tested through SIMDe's emulation and the NEON path
under qemu; neither has run on hardware, and their speed is unmeasured. :func:`torchstow.kernel_path` names
the path in use.

One layer
~~~~~~~~~

Weights have 4 bits in groups of 32, and ours is called through ``nn.Linear`` with float32 input. ATen's
``_weight_int4pack_mm_for_cpu`` and ``_weight_int8pack_mm`` are called through a module, with bfloat16 input.
Before each timed pass, a read of 256 MiB empties the cache and measures the bandwidth. A pass then runs through
up to 128 MB of copies of the layer. ONNX Runtime has all its copies in one graph, which spares it the Python
that the others pay for each layer. Figures are medians of 9 passes, or 27 for one token; a contender stops
early once it has used a second.

.. csv-table:: Milliseconds for a 4096 × 4096 weight
   :header: Tokens, Torchstow, ONNX Runtime, ATen int4, ATen int8, fp32, bf16, torchao, Lead

   1, **0.47**, 0.57, 1.45, 1.36, 4.17, 2.32, 22.5, 1.20×
   8, **1.41**, 2.51, 5.50, 4.90, 12.1, 14.0, 114, 1.78×
   32, **3.77**, 8.56, 19.8, 15.2, 18.9, 54.2, 128, 2.27×
   128, **10.8**, 27.5, 61.0, 57.8, 41.4, 217, 141, 2.54×
   512, **42.2**, 109, 241, 245, 125, 860, 263, 2.59×

"Lead" is over the fastest peer. One token reads the packed weight at 19.9 GB/s, which is 98% of the
bandwidth measured beside it (the fastest of PyTorch's ``sum``, ``max`` and ``dot``).

.. csv-table:: Microseconds for other shapes (outputs × inputs)
   :header: Shape, Tokens, Torchstow, ONNX Runtime, ATen int4, ATen int8, fp32, bf16

   14336 × 4096, 1, "**1,946**", "2,473", "5,180", "5,511", "20,032", "10,007"
   14336 × 4096, 32, "**10,369**", "24,430", "52,765", "51,834", "94,928", "192,252"
   49152 × 576, 1, "**649**", "924", "2,339", "3,327", "10,037", "3,638"
   49152 × 576, 32, "**6,198**", "12,699", "26,724", "36,480", "37,504", "103,132"
   1536 × 576, 1, "46", "**40**", "88", "126", "355", "134"
   1536 × 576, 32, "**354**", "603", "1,284", "1,149", "1,419", "3,728"
   576 × 1536, 1, "49", "**45**", "85", "111", "305", "151"
   576 × 1536, 32, "**298**", "519", "1,026", "822", "1,231", "2,993"
   576 × 576, 1, "29", "**22**", "41", "56", "133", "62"
   576 × 576, 32, "**178**", "303", "504", "442", "567", "1,410"
   192 × 576, 1, "24", "**14**", "21", "25", "56", "28"
   192 × 576, 32, "**100**", "165", "216", "220", "198", "494"
   1001 × 333, 1, "32", "**24**", , , "166", "84"
   1001 × 333, 32, "**195**", "302", , , "591", "2,078"
   100 × 100, 1, "19", "**9**", , , "15", "15"
   100 × 100, 32, "69", "84", , , "**63**", "147"
   64 × 64, 1, "27", "**10**", "17", "16", "18", "20"
   64 × 64, 32, "66", "79", "46", "**43**", "56", "100"

The shapes are the MLP of Llama 3 8B; the head, MLP and attention of SmolLM2-135M; then odd and tiny ones,
some of which ATen's ops do not take. Torchstow loses in two places, both for the cost of a call through a
tensor subclass. For one token, ONNX Runtime's graph is ahead on every layer here of under a million weights.
And PyTorch's own ops are ahead at 192 × 576 for one token, and on the two tiny shapes.

.. csv-table:: Milliseconds by width, 4096 × 4096
   :header: Tokens, 1 bit, 2, 3, 4, 5, 6, 7, 8 bits, bf16, fp32

   1, 0.25, 0.30, 0.40, 0.47, 0.57, 0.70, 0.83, 0.93, 2.57, 4.60
   8, 1.28, 1.23, 1.30, 1.25, 1.67, 1.98, 2.45, 2.47, 13.7, 16.9
   128, 13.8, 12.3, 12.3, 12.0, 13.8, 18.1, 23.8, 23.1, 219, 53.4

.. _fast-decoding:

Decoding a whole model
~~~~~~~~~~~~~~~~~~~~~~

SmolLM2-135M, greedy, after a prompt of five tokens. Torchstow runs from the mapped file. Rates are medians
of 9 rounds. "Lead" is the median of the first row's rate over that row's, round by round, with its range.

.. csv-table:: Eager ``model.generate()``, 16 tokens
   :header: Weights, Tokens a second, Lead

   "4 bits, float32 activations", **36.8**,
   "4 bits, bfloat16 activations", 34.1, 1.08× (0.72 to 1.22)
   bf16, 21.7, 1.66× (1.08 to 1.88)
   fp32, 13.1, 2.78× (1.44 to 4.09)

Loading that model and generating 8 tokens adds 8.1 MiB of anonymous memory to a process that has already
imported transformers and run a toy model. The weights' 72 MiB stay backed by the file.

.. csv-table:: Compiled, 128 tokens
   :header: Runtime, File, Tokens a second, Lead

   "Torchstow's ``Decoder``", 76.0 MB, **132**,
   llama.cpp Q4_0, 90.0 MB, 101, 1.28× (1.10 to 1.73)
   "llama.cpp Q4_0, flash attention", 90.0 MB, 107, 1.23× (0.94 to 1.59)
   llama.cpp Q4_0 with a 4-bit head, 75.8 MB, 114, 1.16× (0.91 to 1.58)
   "llama.cpp Q4_0 with a 4-bit head, flash attention", 75.8 MB, 108, 1.12× (0.88 to 1.57)

``Decoder``, in ``torchstow/lab/decode.py``, is the recipe for Llama-style models in transformers. It
allocates the key and value cache once, and compiles one decoder layer with AOTInductor, which took 22 seconds.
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
