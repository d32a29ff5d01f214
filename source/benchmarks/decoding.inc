Generating text
---------------

.. code-block:: bash

   make bench BENCH=decoding

:class:`torchstow.Decoder` runs SmolLM2 Instruct models with rotated 4-bit weights. The peer is
the llama.cpp in llama-cpp-python 0.3.38, compiled for the machine and called through its C interface. It runs
``Q4_0`` with and without a 4-bit head, each with and without flash attention, and a row shows the fastest of those
four. All take turns on two threads, and decode 64 tokens greedily.

.. results:: decoding
   :caption: Tokens a second

"Lead" is the median of the rounds, with their range. The share of bandwidth counts the weights' bytes alone, against
the fastest of three PyTorch reductions over 256 MiB in the same rounds. That is a floor on the true bandwidth, so a
share can pass 100%.

.. results:: decoder-ready
   :caption: In a new process, from a loaded model to its second token
