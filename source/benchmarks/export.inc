.. _export-figures:

Export
------

.. code-block:: bash

   python -m benchmarks.export   # --targets and --steps choose a part

This exports the whole of SmolLM2-135M-Instruct: its bfloat16 checkpoint, loaded in float32 with
``IntxConfig.for_executorch()``, embedding included, with a dynamic length of up to 256 tokens and no
key-value cache. :func:`torchstow.export` checks each artifact against eager on 32 tokens, and a traced one on 33 too. A fresh
process, which has no model class, then runs it on 100 tokens of other text. An error is the norm of the
difference in logits over the norm of eager's.

Exporting had one core of a shared virtual machine. The runtimes are ExecuTorch 1.4.1, ONNX Runtime 1.32 and
llama-cpp-python 0.3.38.
No artifact was run on a phone or a GPU.

.. results:: export
   :caption: SmolLM2-135M at 4 bits, against the same quantized model in eager

.. results:: export-speed
   :caption: One pass that gives every position's logits, on two threads; medians of 7 turns

Export allows this model an error of 0.16. In 30 layers, one activation that rounds to the other int8 step
changes the rounding of those after it, so two correct runtimes can differ by several percent. A fault that
moves the logits by less than that passes the check. The ``.pte`` is larger because it holds the packed
embedding twice: ExecuTorch cannot look up rows in the copy that XNNPACK keeps for the head.
ONNX Runtime and llama.cpp round inputs more finely than eager does, which counts as error here.
