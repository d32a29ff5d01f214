Not a checkpoint, or damaged
----------------------------

``torch.load`` quotes the first byte that it doesn't understand, as an "operand" or a "load key". That byte often says
what the file really is. Below, ``download`` stands for fetching a good copy:

>>> def download(name):
...     return shutil.copy("good.pt", name)

``Unsupported operand 118``
~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   invalid load key, 'v'

.. claim:: The file is a Git LFS pointer: three lines of text that begin with "version".
   :torch: 2.13

   >>> _ = Path("pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n")
   >>> torch.load("pointer.pt")
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...WeightsUnpickler error: Unsupported operand 118...
   >>> torch.load("pointer.pt", weights_only=False)
   Traceback (most recent call last):
   _pickle.UnpicklingError: invalid load key, 'v'.
   >>> list(torch.load(download("pointer.pt")))
   ['weight', 'bias']

**Fix:** run ``git lfs pull`` in the repository, or download the file itself.

``Unsupported operand 60``
~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   invalid load key, '<'
   Unsupported operand 123

.. claim:: The download saved a web page, which begins with ``<``, or a server's error in JSON, which begins with ``{``.
   :torch: 2.13

   >>> _ = Path("page.pt").write_text("<!DOCTYPE html><title>Sign in</title>")
   >>> torch.load("page.pt")
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...WeightsUnpickler error: Unsupported operand 60...
   >>> torch.load("page.pt", weights_only=False)
   Traceback (most recent call last):
   _pickle.UnpicklingError: invalid load key, '<'.
   >>> torch.load(io.BytesIO(b'{"error": "Access denied"}'))
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...WeightsUnpickler error: Unsupported operand 123...
   >>> list(torch.load(download("page.pt")))
   ['weight', 'bias']

**Fix:** download from the file's direct link, signed in if the site asks for it.

``Unsupported operand 31``
~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   invalid load key, '\x1f'

.. claim:: The file is compressed with gzip, as a ``.gz``, a ``.tgz`` and some ``.nemo`` files are.
   :torch: 2.13

   >>> import gzip
   >>> _ = Path("good.pt.gz").write_bytes(gzip.compress(Path("good.pt").read_bytes()))
   >>> torch.load("good.pt.gz")
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...WeightsUnpickler error: Unsupported operand 31...
   >>> torch.load("good.pt.gz", weights_only=False)
   Traceback (most recent call last):
   _pickle.UnpicklingError: invalid load key, '\x1f'.
   >>> list(torch.load(gzip.open("good.pt.gz")))
   ['weight', 'bias']

**Fix:** unpack it first, with ``gunzip`` or ``tar -xf``.

``Unsupported operand 0``
~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   invalid load key, '\x00'

.. claim:: The file begins with zeros. Its space was set aside, and a download or a save never filled it.
   :torch: 2.13

   >>> _ = Path("zeros.pt").write_bytes(bytes(64) + Path("good.pt").read_bytes()[64:])
   >>> torch.load("zeros.pt")
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...WeightsUnpickler error: Unsupported operand 0...
   >>> torch.load("zeros.pt", weights_only=False)
   Traceback (most recent call last):
   _pickle.UnpicklingError: invalid load key, '\x00'.
   >>> list(torch.load(download("zeros.pt")))
   ['weight', 'bias']

**Fix:** download it again, or go back one checkpoint. But first try :func:`torchstow.load`: a GGUF file gives this
message too, and so do a few safetensors files.

``WeightsUnpickler error: Unsupported operand``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   UnpicklingError: invalid load key

.. claim:: With any other byte, the file is in another format. A safetensors file under another name gives a multiple of 8.
   :torch: 2.13

   >>> _ = Path("model.bin").write_bytes(safetensors.torch.save({"weight" * 9: torch.ones(2)}))
   >>> torch.load("model.bin")
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...WeightsUnpickler error: Unsupported operand 112...
   >>> torch.load(io.BytesIO(safetensors.torch.save(state)), weights_only=False)
   Traceback (most recent call last):
   _pickle.UnpicklingError: invalid load key, 'x'.
   >>> list(stow.load("model.bin").values())
   [tensor([1., 1.])]

**Fix:** :func:`torchstow.load` goes by a file's contents and not its name. It opens the file, or says what it is.

.. _plain-pickle:

``Invalid magic number; corrupt file?``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file was written by ``pickle.dump``, and not by ``torch.save``.
   :torch: 2.13

   >>> _ = Path("plain.pkl").write_bytes(pickle.dumps(state))
   >>> torch.load("plain.pkl", weights_only=False)
   Traceback (most recent call last):
   RuntimeError: Invalid magic number; corrupt file?
   >>> list(pickle.loads(Path("plain.pkl").read_bytes()))
   ['weight', 'bias']

**Fix:** if you made the file, read it with ``pickle`` and save it again with ``torch.save``. ``pickle`` runs any code
in a file, so ask a stranger for safetensors instead.

``UnpicklingError: ... persistent id``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::
   :elsewhere: some releases of Python

   A load persistent id instruction was encountered
   persistent IDs in protocol 0 must be ASCII strings

.. claim:: The file was written by ``torch.save``, and you gave it to ``pickle``.

   >>> pickle.loads(Path("good.pt").read_bytes())
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...persistent ...
   >>> list(torch.load("good.pt"))
   ['weight', 'bias']

**Fix:** use ``torch.load``.

``EOFError``
~~~~~~~~~~~~

.. claim:: The file is empty, or a buffer was not rewound. In safe mode the error has no message.
   :torch: 2.13

   >>> buffer = io.BytesIO()
   >>> torch.save(state, buffer)
   >>> torch.load(buffer)
   Traceback (most recent call last):
   EOFError
   >>> torch.load(buffer, weights_only=False)
   Traceback (most recent call last):
   EOFError: Ran out of input
   >>> _ = buffer.seek(0)
   >>> list(torch.load(buffer))
   ['weight', 'bias']

**Fix:** call ``seek(0)`` on a buffer. An empty file means that a save or a download was interrupted.

``failed reading zip archive: failed finding central directory``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is cut short, and a zip's index is at its end.

   >>> _ = Path("cut.pt").write_bytes(Path("good.pt").read_bytes()[:-200])
   >>> torch.load("cut.pt")
   Traceback (most recent call last):
   RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory...
   >>> list(torch.load(download("cut.pt")))
   ['weight', 'bias']

**Fix:** download it again, or go back one checkpoint. :doc:`Save atomically <tutorials/plot_10_crashes>`.

``OSError: [Errno 22] Invalid argument``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: From ``torch.load``, this means that the file is cut short.

   >>> torch.save(torch.ones(10_000), "long.pt")
   >>> _ = Path("cut.pt").write_bytes(Path("long.pt").read_bytes()[:20_000])
   >>> torch.load("cut.pt")
   Traceback (most recent call last):
   OSError: [Errno 22] Invalid argument
   >>> list(torch.load(download("cut.pt")))
   ['weight', 'bias']

**Fix:** compare the file's size with its source's, and download it again.

``unexpected EOF, expected ... more bytes``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: A file in the format from before PyTorch 1.6 is cut short.
   :torch: 2.13

   >>> _ = Path("cut.pt").write_bytes(lab.old_file("state_dict.pt").read_bytes()[:-4])
   >>> torch.load("cut.pt")
   Traceback (most recent call last):
   RuntimeError: unexpected EOF, expected 4 more bytes. The file might be corrupted.
   >>> list(torch.load(download("cut.pt")))
   ['weight', 'bias']

**Fix:** delete it and download it again. If a library fetched it, delete the copy in its cache, such as ``~/.cache/torch``.

``invalid header or archive is corrupted``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   PytorchStreamReader failed reading file
   not a ZIP archive

.. claim:: Part of the file is overwritten or missing: two processes saved to one path, or a copy lost some bytes.

   >>> good = Path("good.pt").read_bytes()
   >>> start = zipfile.ZipFile("good.pt").getinfo("good/data/1").header_offset
   >>> _ = Path("damaged.pt").write_bytes(good[:start] + bytes(4) + good[start + 4 :])
   >>> torch.load("damaged.pt")
   Traceback (most recent call last):
   RuntimeError: PytorchStreamReader failed reading file data/1: invalid header or archive is corrupted...
   >>> torch.load(io.BytesIO(good[:300] + good[400:]))
   Traceback (most recent call last):
   RuntimeError: PytorchStreamReader failed reading zip archive: not a ZIP archive...
   >>> list(torch.load(download("damaged.pt")))
   ['weight', 'bias']

**Fix:** copy it again, or go back one checkpoint. Let only one process save, or use :func:`torchstow.save`.

``file in archive is not in a subdirectory``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is an ordinary zip, with the checkpoint inside it.

   >>> with zipfile.ZipFile("download.zip", "w") as archive:
   ...     archive.write("good.pt")
   >>> torch.load("download.zip")
   Traceback (most recent call last):
   RuntimeError: ...file in archive is not in a subdirectory: good.pt
   >>> list(torch.load(zipfile.ZipFile("download.zip").extract("good.pt", "unzipped")))
   ['weight', 'bias']

**Fix:** unzip it once, and load the file that comes out.

``Expected hasRecord("version") to be true``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is a zipped folder, with the checkpoint inside it.

   >>> with zipfile.ZipFile("folder.zip", "w") as archive:
   ...     archive.write("good.pt", "release/good.pt")
   >>> torch.load("folder.zip")
   Traceback (most recent call last):
   RuntimeError: Expected hasRecord("version") to be true, but got false...
   >>> list(torch.load(zipfile.ZipFile("folder.zip").extract("release/good.pt")))
   ['weight', 'bias']

**Fix:** unzip it once, and load the file that comes out.

``failed locating file data.pkl``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is a zip with no checkpoint at its top: an exported program, a zipped folder, or a save that failed.
   :torch: 2.13+

   >>> torch.export.save(torch.export.export(model, (torch.ones(4, 2),)), "program.pt2")
   >>> torch.load("program.pt2")
   Traceback (most recent call last):
   RuntimeError: PytorchStreamReader failed locating file data.pkl...
   >>> list(torch.export.load("program.pt2").state_dict)
   ['weight', 'bias']

**Fix:** open a ``.pt2`` with ``torch.export.load``. List any other with ``unzip -l``. If a checkpoint is inside, unzip
it. If not, the save failed: go back one.

``failed locating file constants.pkl``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is a state dict, and you gave it to ``torch.jit.load``, or to ``torch::jit::load`` in C++.
   :torch: 2.13

   >>> torch.jit.load("good.pt")
   Traceback (most recent call last):
   RuntimeError: PytorchStreamReader failed locating file constants.pkl...
   >>> model.load_state_dict(torch.load("good.pt"))
   <All keys matched successfully>

**Fix:** build the model and call ``load_state_dict``. To run it without its code, :doc:`export it <guide/export>`.

``with files saved in the legacy .tar format``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   filename 'storages' not found

.. claim:: The file is a tar archive with the checkpoint inside. NVIDIA's ``.nemo`` files are such archives.
   :torch: 2.13

   >>> import tarfile
   >>> with tarfile.open("model.nemo", "w") as archive:
   ...     archive.add("good.pt", "model_weights.ckpt")
   >>> torch.load("model.nemo")
   Traceback (most recent call last):
   RuntimeError: ...with files saved in the legacy .tar format...
   >>> torch.load("model.nemo", weights_only=False)
   Traceback (most recent call last):
   KeyError: "filename 'storages' not found"
   >>> list(torch.load(tarfile.open("model.nemo").extractfile("model_weights.ckpt")))
   ['weight', 'bias']

**Fix:** unpack it with ``tar -xf``, and load the ``.ckpt`` or ``.pt`` file that comes out. Turning safe mode off, as the
message suggests, doesn't help.

.. claim:: If ``tar`` finds nothing in it, the file begins with zeros, as an unfinished download does.
   :torch: 2.13

   >>> _ = Path("zeros.pt").write_bytes(bytes(4096))
   >>> torch.load("zeros.pt")
   Traceback (most recent call last):
   RuntimeError: ...with files saved in the legacy .tar format...
   >>> list(torch.load(download("zeros.pt")))
   ['weight', 'bias']

**Fix:** download it again.

``Error while deserializing header: header too large``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::
   :elsewhere: older safetensors

   HeaderTooLarge

.. claim:: The file given to safetensors is in some other format, or is a Git LFS pointer or a web page.

   >>> safetensors.torch.load_file("good.pt")
   Traceback (most recent call last):
   safetensors._safetensors_rust.SafetensorError: Error while deserializing header: header too large
   >>> list(stow.load("good.pt"))
   ['weight', 'bias']

**Fix:** :func:`torchstow.load` opens the file, or says what it is.

``incomplete metadata, file not fully covered``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   invalid header length
   header too small

.. wordings::
   :elsewhere: older safetensors

   MetadataIncompleteBuffer
   InvalidHeaderLength
   HeaderTooSmall

.. claim:: A safetensors file is cut short, or has extra bytes at its end.

   >>> whole = safetensors.torch.save(state)
   >>> safetensors.torch.load(whole[:-4])
   Traceback (most recent call last):
   safetensors._safetensors_rust.SafetensorError: ...incomplete metadata, file not fully covered
   >>> safetensors.torch.load(whole[:30])
   Traceback (most recent call last):
   safetensors._safetensors_rust.SafetensorError: ...invalid header length
   >>> safetensors.torch.load(b"")
   Traceback (most recent call last):
   safetensors._safetensors_rust.SafetensorError: ...header too small
   >>> sorted(safetensors.torch.load(whole))
   ['bias', 'weight']

**Fix:** delete it and download it again. A download that was resumed wrongly can be too long.
