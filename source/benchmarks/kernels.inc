Quantized kernels
-----------------

.. code-block:: bash

   make bench BENCH=kernels   # builds the peers, then runs python -m benchmarks.kernels

Measured on two cores of an AMD EPYC (Zen 3, AVX2, no AVX-512) in a shared virtual machine, with two threads
and torch 2.13.0. The peers are torchao 0.18, ONNX Runtime 1.32 (``MatMulNBits``, accuracy level 4) and the
llama.cpp in llama-cpp-python 0.3.38, compiled for the machine. Times there drift by a third from one minute
to the next, so compare figures only within a row, where the contenders took turns.

Only the AVX2 path was timed. The AVX-512 VNNI path is tested through SIMDe's emulation and the NEON path
under qemu; their speed is unmeasured. :func:`torchstow.kernel_path` names the path in use.

One layer
~~~~~~~~~

Weights have 4 bits in groups of 32, and ours is called through ``nn.Linear`` with float32 input. ATen's
``_weight_int4pack_mm_for_cpu`` and ``_weight_int8pack_mm`` are called through a module, with bfloat16 input.
Before each timed pass, a read of 256 MiB empties the cache and measures the bandwidth. A pass then runs through
up to 128 MB of copies of the layer. ONNX Runtime has all its copies in one graph, which spares it the Python
that the others pay for each layer. Figures are medians of 9 rounds, or 27 for one token, each in a shuffled
order; a contender stops early once it has used a second.

.. csv-table:: Milliseconds for a 4096 × 4096 weight
   :header: Tokens, Torchstow, ONNX Runtime, ATen int4, ATen int8, fp32, bf16, torchao, Lead

   1, **0.53**, 0.70, 1.58, 1.59, 4.64, 2.54, 25.8, 1.35×
   8, **1.48**, 3.07, 5.92, 5.54, 17.9, 14.8, 240, 2.08×
   32, **4.39**, 11.4, 23.9, 21.8, 21.9, 56.9, 157, 2.59×
   128, **13.9**, 39.7, 93.6, 82.6, 60.7, 230, 211, 2.77×
   512, **56.4**, 165, 366, 356, 174, 968, 348, 2.93×

"Lead" is the median of the closest peer's time over ours, round by round. One token reads the packed weight
at 17.9 GB/s, which is 83% of the bandwidth measured beside it (the fastest of PyTorch's ``sum``, ``max`` and
``dot``).

.. csv-table:: Microseconds for other shapes (outputs × inputs)
   :header: Shape, Tokens, Torchstow, ONNX Runtime, ATen int4, ATen int8, fp32, bf16, Over PyTorch

   14336 × 4096, 1, "**2,158**", "2,701", "6,641", "6,052", "14,498", "12,106", 3.08×
   14336 × 4096, 32, "**13,302**", "36,330", "88,399", "70,447", "113,922", "206,367", 5.33×
   49152 × 576, 1, "**822**", "1,105", "2,750", "4,554", "12,607", "4,673", 3.46×
   49152 × 576, 32, "**7,171**", "19,534", "41,176", "49,744", "54,859", "128,371", 6.20×
   1536 × 576, 1, "54.0", "**52.4**", "119", "167", "443", "183", 2.22×
   1536 × 576, 32, "**329**", "719", "1,476", "1,420", "1,651", "4,435", 4.26×
   576 × 1536, 1, "52.4", "**49.5**", "111", "134", "348", "169", 2.13×
   576 × 1536, 32, "**332**", "685", "1,325", "1,215", "1,223", "3,538", 3.69×
   576 × 576, 1, "37.6", "**30.6**", "60.9", "82.5", "197", "88.1", 1.60×
   576 × 576, 32, "**188**", "378", "577", "586", "682", "1,564", 2.95×
   192 × 576, 1, "22.4", "**18.2**", "28.9", "34.5", "73.3", "37.9", 1.27×
   192 × 576, 32, "**119**", "214", "245", "257", "264", "610", 1.99×
   1001 × 333, 1, "33.5", "**30.4**", , , "191", "101", 3.13×
   1001 × 333, 32, "**180**", "380", , , "644", "2,267", 3.61×
   100 × 100, 1, "18.3", "**11.5**", , , "22.8", "24.6", 1.22×
   100 × 100, 32, "**63.8**", "85.3", , , "81.4", "172", 1.25×
   64 × 64, 1, "16.3", "**9.0**", "17.5", "16.9", "17.8", "17.9", 1.04×
   64 × 64, 32, "**45.1**", "76.4", "45.2", "52.6", "64.6", "104", 1.02×

The shapes are the MLP of Llama 3 8B; the head, MLP and attention of SmolLM2-135M; then odd and tiny ones,
some of which ATen's ops do not take. "Over PyTorch" is the lead with ONNX Runtime left out.

Most of a tiny layer's time is the call through ``nn.Module``, so at 64 × 64 the lead over PyTorch's own ops
is thin. Over 20 fresh processes its geometric mean is 1.10× for one token and 1.03× for 32, where five of
the 20 lose, by up to 5%. And for one token, ONNX Runtime's graph, which makes no such calls, is ahead on
every layer here of under a million weights.

.. csv-table:: Milliseconds by width, 4096 × 4096
   :header: Tokens, 1 bit, 2, 3, 4, 5, 6, 7, 8 bits, bf16, fp32

   1, 0.24, 0.30, 0.42, 0.48, 0.61, 0.66, 0.83, 0.92, 2.44, 4.32
   8, 1.36, 1.21, 1.35, 1.38, 1.80, 2.21, 2.94, 2.77, 14.8, 15.8
   128, 13.5, 12.4, 12.4, 12.6, 14.7, 19.1, 24.4, 23.7, 218, 59.2

.. _fast-decoding:

Decoding a whole model
~~~~~~~~~~~~~~~~~~~~~~

SmolLM2-135M, greedy, after a prompt of five tokens. Torchstow runs from the mapped file. Rates are medians
of 9 rounds. "Lead" is the median of the first row's rate over that row's, round by round, with its range.

.. csv-table:: Eager ``model.generate()``, 16 tokens
   :header: Weights, Tokens a second, Lead

   "4 bits, float32 activations", **31.1**,
   "4 bits, bfloat16 activations", 30.7, 1.08× (0.77 to 1.42)
   bf16, 17.4, 1.62× (1.31 to 2.44)
   fp32, 9.5, 3.04× (2.34 to 4.56)

Loading that model and generating 8 tokens adds 8.6 MiB of anonymous memory to a process that has already
imported transformers and run a toy model. The weights' 72 MiB stay backed by the file.

.. csv-table:: Compiled, 128 tokens
   :header: Runtime, File, Tokens a second, Lead

   "Torchstow's ``Decoder``", 76.0 MB, **115**,
   llama.cpp Q4_0, 90.0 MB, 85, 1.35× (1.12 to 2.18)
   "llama.cpp Q4_0, flash attention", 90.0 MB, 96, 1.18× (0.93 to 1.71)
   llama.cpp Q4_0 with a 4-bit head, 75.8 MB, 93, 1.21× (1.01 to 2.12)
   "llama.cpp Q4_0 with a 4-bit head, flash attention", 75.8 MB, 103, 1.11× (0.85 to 1.87)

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
