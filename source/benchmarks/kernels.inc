Quantized kernels
-----------------

.. code-block:: bash

   make bench BENCH=kernels   # these figures: python -m benchmarks.kernels --rounds 3

Measured on two cores of a shared virtual machine, with two threads.
The peers are torchao 0.18 and ONNX Runtime 1.32 (``MatMulNBits``, accuracy level 4). Times there drift by a third from one minute
to the next, so compare figures only within a row, where the contenders took turns.

Each table names the path that was timed, as :func:`torchstow.kernel_path` does. The others are tested and were not
timed: AVX-512 VNNI through SIMDe's emulation, NEON and i8mm under qemu, and AMX against an imitation of its
instructions. No processor with AMX has run that path. At import, it and i8mm must match the path that they extend
on a sample, and each is chosen only if it is faster there. ``python -m benchmarks.kernels paths`` times those of
your CPU.

One layer
~~~~~~~~~

Weights have 4 bits in groups of 32, and ours is called through ``nn.Linear`` with float32 input. ATen's
``_weight_int4pack_mm_for_cpu`` and ``_weight_int8pack_mm`` are called through a module, with bfloat16 input.
Before each timed pass, a read of 256 MiB empties the cache and measures the bandwidth. A pass then runs through
up to 128 MB of copies of the layer. ONNX Runtime has all its copies in one graph, which spares it the Python
that the others pay for each layer. Figures are medians of 3 rounds, or 9 for one token, each in a shuffled
order; a contender stops early once it has used a second.

.. results:: layer-tokens
   :caption: Microseconds for a 4096 × 4096 weight
   :fastest-in-bold:

"Lead" is the closest peer's time over Torchstow's, as the median of the rounds.

.. results:: layer-shapes
   :caption: Microseconds for other shapes (outputs × inputs)
   :fastest-in-bold:

The shapes are the head and the MLP of SmolLM2-135M, an odd one that ATen's ops do not take, and a tiny one.
"Over PyTorch" is the lead with ONNX Runtime left out.

Most of a tiny layer's time is the call: ``nn.Module``, the tensor subclass and PyTorch's dispatcher. There,
PyTorch's own ops and ONNX Runtime's graph are ahead. :class:`torchstow.Decoder` runs a whole model in one call.

.. results:: layer-widths
   :caption: Milliseconds by width, 4096 × 4096

Without the kernels
~~~~~~~~~~~~~~~~~~~

Plain PyTorch, as where there was no compiler. Times are medians of 9 rounds, and memory is the peak growth of a
fresh process. The targets are 5 times float32, and 32 MiB.

.. results:: no-kernels
