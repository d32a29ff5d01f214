Training
--------

.. code-block:: bash

   make bench BENCH="training remote"

The state is 1 GiB of float32 in 256 tensors, on the CPU. The methods take turns, and each time is the median
of seven rounds.

The stall
~~~~~~~~~

How long the call keeps training waiting. The first call is given apart, since it has to get its memory from
the system. The target is 1.3 times the plain copy.

.. results:: stall

A long run
~~~~~~~~~~

``Run.save`` of one tiny tensor until it is durable and the oldest checkpoint is deleted: the mean of 200, with
the two runs taking turns. The target for the ratio is under 2.

.. code-block:: bash

   python -m benchmarks.training growth

.. results:: growth

A cold disk
~~~~~~~~~~~

A load and one pass over every weight, after the file has been taken out of the page cache. The last row also
builds a model. This is a virtual machine's local disk: no network disk was tried. Torchstow's loads also
compare every byte with its checksum.

.. results:: cold

A bucket
~~~~~~~~

One run for a 1 GiB file of 200 tensors, against an S3 server on the loopback interface. Memory is the peak
growth of a fresh process that converts the file to another in the bucket.

.. results:: remote
