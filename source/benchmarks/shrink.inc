.. _shrinking:

Shrinking to a budget
---------------------

.. code-block:: bash

   make bench BENCH=shrink

:func:`torchstow.shrink_` with no other option. It gets 36 crops of 12 photos, 192 sentences of standard library
docstrings, or 8 clips of synthesized speech, and reports the error on a quarter of those. The fresh examples are
48 crops of 12 other photos, 200 sentences of Python's language reference, and 6 clips of other sentences.

.. results:: shrink
   :caption: The file is what ``stow.save`` wrote. CPU seconds add up both threads.

The top class is compared on those of 180 fresh crops for which the float model gives it more than a half. Neighbours
are sought among 800 fresh sentences. Our target is to keep 98% of the nearest ones. That share moves by about a point
with small changes to the rounding or the examples, and the share of the nearest ten is the steadier figure. A few
settings of the calibration were compared on these same sentences.
