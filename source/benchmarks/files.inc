Files
-----

.. code-block:: bash

   make bench BENCH=files                     # loading, saving and converting 1 GiB
   python -m benchmarks.files load            # the first table alone
   python -m benchmarks.files large million   # 10 GiB, and a million tensors

Measured on two cores of a shared virtual machine, with safetensors 0.8.
The contenders take turns, and each time is a median. Times there drift by a third between runs, so
compare figures only within a row.

Loading
~~~~~~~

A ``.pt`` file of 1 GiB that is in the page cache. Times are medians of five rounds, and memory is the peak growth
of a fresh process, mapped pages included. ``torch.load`` compares no checksums. Ours sums each piece while it is
in the CPU's cache, and reads on up to four threads.

.. results:: load

Opening
~~~~~~~

Microseconds a tensor, for a flat dict of 1 KiB tensors that the stock tool wrote, in the page cache. Each is
the median of five rounds. The first four columns map the file and check nothing, which for ours is
``mmap=True, verify=False``.

.. results:: open

A million tensors of 16 bytes, in one run of each:

.. results:: million

Saving
~~~~~~

Seconds to write a new file and sync it: the median of five rounds for the large tensors, and of nine for the
small ones. Ours also compacts, renames, and in safetensors adds checksums. It starts the disk while it is
still writing, which is where it gains on large tensors. How much it gains depends on the disk.

.. results:: save

Converting
~~~~~~~~~~

Growth of peak resident memory in a fresh process, from a ``.pt`` file of 32 MiB float32 tensors to
safetensors. The stock recipe is ``torch.load(mmap=True)``, a cast of each tensor, and ``save_file``. The GGUF file has
1 GiB in the shape of Llama-3.2-1B, in four block types, and an embedding of 205 MiB.

.. results:: convert
