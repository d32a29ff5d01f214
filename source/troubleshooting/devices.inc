Devices, dtypes and memory
--------------------------

``Attempting to deserialize object on ... CUDA device``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The tensors are bound for a GPU that this machine lacks, by their saved tag or by ``map_location``.

   >>> torch.load("good.pt", map_location="cuda:99")
   Traceback (most recent call last):
   RuntimeError: Attempting to deserialize object on ... CUDA device ...
   >>> list(torch.load("good.pt", map_location="cpu"))
   ['weight', 'bias']

**Fix:** pass ``map_location="cpu"``. :doc:`tutorials/plot_25_devices` explains why.

``DefaultCPUAllocator: can't allocate memory``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::
   :elsewhere: a GPU, or Windows

   CUDA out of memory
   MPS backend out of memory
   DefaultCPUAllocator: not enough memory

.. claim:: The model doesn't fit. Loading the usual way holds it twice: once as built, and once as read.

   >>> nn.Linear(2**24, 2**24)
   Traceback (most recent call last):
   RuntimeError: ...DefaultCPUAllocator: can't allocate memory...
   >>> nn.Linear(2**24, 2**24, device="meta").weight.nbytes // 2**40
   1024

**Fix:** build it on meta, and :doc:`load it without the second copy <howto/big>`. If a GPU fills up only when you
resume, load with ``map_location="cpu"``: :doc:`tutorials/plot_25_devices` explains why. The
:doc:`calculator <playground/calculator>` says whether it can fit at all.

``mat1 and mat2 must have the same dtype``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   expected m1 and m2 to have the same dtype
   Input type ... should be the same
   expected scalar type ... but found

.. claim:: The weights and the inputs have different dtypes. ``assign=True`` gives a model the checkpoint's dtype, and NumPy gives float64.

   >>> halved = nn.Linear(2, 3).bfloat16()
   >>> halved(torch.ones(1, 2))
   Traceback (most recent call last):
   RuntimeError: mat1 and mat2 must have the same dtype, but got Float and BFloat16
   >>> torch.ones(1, 2) @ halved.weight.T
   Traceback (most recent call last):
   RuntimeError: expected m1 and m2 to have the same dtype, but got: float != c10::BFloat16
   >>> nn.Conv1d(1, 1, 1).half()(torch.ones(1, 2))
   Traceback (most recent call last):
   RuntimeError: Input type (float) and bias type (c10::Half) should be the same
   >>> nn.Conv1d(1, 1, 1, bias=False).half()(torch.ones(1, 2))
   Traceback (most recent call last):
   RuntimeError: expected scalar type Float but found Half
   >>> halved(torch.ones(1, 2).to(halved.weight)).dtype
   torch.bfloat16

**Fix:** ``x.to(weight)`` gives the inputs a weight's dtype, and its device too, which is the fault if the message names
``torch.cuda``. Or :doc:`choose the dtype as you load <tutorials/plot_05_dtype>`.

``Got unsupported ScalarType BFloat16``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: NumPy has no bfloat16.

   >>> torch.ones(2).bfloat16().numpy()
   Traceback (most recent call last):
   TypeError: Got unsupported ScalarType BFloat16
   >>> torch.ones(2).bfloat16().float().numpy()
   array([1., 1.], dtype=float32)

**Fix:** call ``float()`` first. It changes no value.

``mmap can only be used with files saved with``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is in the format from before PyTorch 1.6.

   >>> torch.load(lab.old_file("state_dict.pt"), mmap=True, weights_only=False)
   Traceback (most recent call last):
   RuntimeError: mmap can only be used with files saved with ...
   >>> _ = stow.convert(lab.old_file("state_dict.pt"), "new.pt")
   >>> len(torch.load("new.pt", mmap=True)) > 0
   True

**Fix:** rewrite it with ``torchstow convert old.pt new.pt``.

``f must be a file path in order to use the mmap argument``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: ``torch.load`` maps only a path, not an open file.

   >>> torch.load(open("good.pt", "rb"), mmap=True)
   Traceback (most recent call last):
   ValueError: f must be a file path in order to use the mmap argument
   >>> list(torch.load("good.pt", mmap=True))
   ['weight', 'bias']

**Fix:** pass the path.

``Bus error``
~~~~~~~~~~~~~

.. claim:: A mapped file was truncated, most often by saving over it. The checkpoint is lost.

   >>> import signal, subprocess
   >>> code = "import torch; torch.save(torch.load('long.pt', mmap=True), 'long.pt')"
   >>> signal.strsignal(-subprocess.run([sys.executable, "-c", code]).returncode)
   'Bus error'
   >>> zipfile.is_zipfile("long.pt")
   False
   >>> torch.save(torch.ones(10_000), "long.pt")
   >>> _ = stow.save(torch.load("long.pt", mmap=True), "long.pt")
   >>> torch.load("long.pt").sum()
   tensor(10000.)

**Fix:** save under another name and rename, as :func:`torchstow.save` does.
