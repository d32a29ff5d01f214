Sharded models
--------------

.. code-block:: bash

   python -m benchmarks.distributed

The model is 1 GiB of float32 in 32 tensors, built on the meta device and sharded with ``fully_shard`` over
two ranks, which talk through gloo on the loopback interface. The methods take turns for three rounds, and
what each loaded or merged is checked. Memory is the peak growth of a process's resident set, mapped pages
included, on the worst rank and round. Times are medians, with a warm page cache. Measured on two cores of
an AMD EPYC virtual machine with torch 2.13.0; GPUs and several hosts were not tried.

Loading
~~~~~~~

The target is at most 60% of the model on each rank. Half is the least that two ranks can do.

.. list-table::
   :header-rows: 1

   * - From
     - Method
     - Growth of a rank
     - Of the model
     - Seconds
   * - one ``.pt`` file
     - :func:`torchstow.load_model`
     - **513 MiB**
     - **50%**
     - **0.61**
   * -
     - ``torch.load(mmap=True)`` on each rank, ``set_model_state_dict``
     - 1,553 MiB
     - 152%
     - 1.74
   * -
     - the same on rank 0, with ``broadcast_from_rank0``
     - 1,537 MiB
     - 150%
     - 1.55
   * - a distributed folder
     - :func:`torchstow.load_model`
     - **520 MiB**
     - **51%**
     - 1.13
   * -
     - ``to_empty``, ``dcp.load``
     - 577 MiB
     - 56%
     - **0.83**

Two thirds of the stock recipes' growth from one file is mapped pages, which the system can drop. From a
folder Torchstow is slower; it compares each chunk with its checksum, and ``dcp.load`` doesn't.

Saving and merging
~~~~~~~~~~~~~~~~~~

The target for a merge is 256 MiB plus the largest tensor: 288 MiB here.

.. list-table::
   :header-rows: 1

   * - Task
     - Method
     - Growth
     - Seconds
   * - save on two ranks
     - :func:`torchstow.save`
     - 1 MiB
     - 2.67
   * -
     - ``dcp.save``
     - 2 MiB
     - **2.02**
   * - merge into one file
     - :func:`torchstow.convert`
     - **41 MiB**
     - 4.30
   * -
     - ``dcp_to_torch_save``
     - 1,072 MiB
     - **3.56**

Torchstow is slower at both. Its save includes swapping the folder in and deleting the previous checkpoint,
while ``dcp.save`` is timed into an empty folder. Its merge checks every checksum and syncs the result to
the disk, and ``dcp_to_torch_save`` does neither.
