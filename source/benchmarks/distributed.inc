Sharded models
--------------

.. code-block:: bash

   python -m benchmarks.distributed

The model is 1 GiB of float32 in 32 tensors, built on the meta device and sharded with ``fully_shard`` over
two ranks, which talk through gloo on the loopback interface. The methods take turns for five rounds, and
what each loaded or merged is checked. Memory is the peak growth of a process's resident set, mapped pages
included, on the worst rank and round. Times are medians, with a warm page cache. Measured on two cores of
a virtual machine; GPUs and several hosts were not tried.

.. results:: distributed

The target for loading is at most 60% of the model on each rank. Half is the least that two ranks can do. Two
thirds of the stock recipes' growth from one file is mapped pages, which the system can drop. The target for
a merge is 256 MiB plus the largest tensor.

Both sides are equally durable. The stock save goes into a new folder, which then replaces the old one, and
the stock merge is synced to the disk. Torchstow also compares what it reads with its checksums,
which the stock tools don't. A *stall* is the time until a background save returns.
