Files
-----

.. code-block:: bash

   make bench BENCH=files                     # opening, saving, and converting 1 GiB
   python -m benchmarks.files large million   # 10 GiB, and a million tensors

Measured on two cores of an AMD EPYC in a shared virtual machine, on ext4, with torch 2.13.0 and safetensors
0.8. The contenders take turns, and each time is a median. Times there drift by a third between runs, so
compare figures only within a row.

Opening
~~~~~~~

Microseconds a tensor, for a flat dict of 1 KiB tensors that the stock tool wrote, in the page cache. The
medians are of five rounds and of two.

.. csv-table::
   :header: Tensors, ``torch.load(mmap=True)``, ``stow.load`` (zip), ``load_file``, ``stow.load`` (safetensors)

   "10,000", 120, 21.0, 25.4, 9.1
   "100,000", 151, 23.5, 32.1, 10.6

A million tensors of 16 bytes take 48 s to save and 27 s to open as a zip, and 33 s and 18 s as safetensors, in
one run of each.

Saving
~~~~~~

Seconds to write a new file and sync it, over five rounds and nine. Ours also compacts, renames, and in
safetensors adds checksums. The large save waits on the disk, and there the safetensors library is slightly
ahead. The lead over ``torch.save`` is within the noise: single runs have ranged from 0.77 to 1.13 times its time.

.. csv-table::
   :header: Tensors, ``torch.save``, ``stow.save`` (zip), ``save_file``, ``stow.save`` (safetensors)

   16 of 32 MiB, 1.50, 1.22, 1.07, 1.12
   "10,000 of 1 KiB", 0.58, 0.45, 0.49, 0.30

Converting
~~~~~~~~~~

Growth of peak resident memory in a fresh process, from a ``.pt`` file of 32 MiB float32 tensors to
safetensors. The stock recipe is ``torch.load(mmap=True)``, a cast of each tensor, and ``save_file``.

.. csv-table::
   :header: Source, Conversion, Memory (MiB)

   1 GiB, "stock, to bfloat16", "1,537"
   1 GiB, "``stow.convert``, to bfloat16", 18
   10 GiB, "``stow.convert``, to bfloat16", 21
   1 GiB, "``stow.convert``, no cast", 9
   1 GiB, "``stow.convert``, to 4 bits", 51
