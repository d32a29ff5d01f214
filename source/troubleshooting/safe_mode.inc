Refused in safe mode
--------------------

``Weights only load failed ... Unsupported global: GLOBAL ... was not an allowed global by default``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: If the name is a model's or a layer's class, the whole model was saved, with ``torch.save(model)``.

   >>> torch.save(model, "whole.pt")
   >>> torch.load("whole.pt")
   Traceback (most recent call last):
   _pickle.UnpicklingError: Weights only load failed...
   Unsupported global: GLOBAL torch.nn.modules.linear.Linear was not an allowed global by default...
   >>> stow.load_model(lambda: nn.Linear(2, 3), "whole.pt")
   Linear(in_features=2, out_features=3, bias=True)

**Fix:** :func:`torchstow.load_model` takes the weights out of it. From now on, save ``model.state_dict()``.

.. claim:: Otherwise, the file holds some other object beside its tensors.

   >>> torch.save({"state": state, "args": argparse.Namespace(lr=0.1)}, "run.pt")
   >>> torch.load("run.pt")
   Traceback (most recent call last):
   _pickle.UnpicklingError: Weights only load failed...
   Unsupported global: GLOBAL argparse.Namespace was not an allowed global by default...
   >>> list(stow.load("run.pt")["state"])
   ['weight', 'bias']

**Fix:** :doc:`allow the name <guide/safety>` if you trust it, or use :func:`torchstow.load`, which runs nothing.

``Can only build Tensor, Parameter, OrderedDict or types allowlisted``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: You allowed NumPy's functions, but not the class of the dtype that they make.

   >>> import numpy as np
   >>> torch.save({"loss": np.float64(0.5)}, "loss.pt")
   >>> with torch.serialization.safe_globals([np._core.multiarray.scalar, np.dtype]):
   ...     torch.load("loss.pt")
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...Can only build Tensor, Parameter, OrderedDict or types allowlisted
   via `add_safe_globals`, but got <class 'numpy.dtypes.Float64DType'>...
   >>> with torch.serialization.safe_globals([np._core.multiarray.scalar, np.dtype, np.dtypes.Float64DType]):
   ...     torch.load("loss.pt")
   {'loss': np.float64(0.5)}

**Fix:** allow the class that the message names. When saving, store ``float(loss)``.

``WeightsUnpickler error: Unsupported operand 149``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file was saved with pickle protocol 4 or 5, which safe mode does not read.

   >>> torch.save(state, "protocol4.pt", pickle_protocol=4)
   >>> torch.load("protocol4.pt")
   Traceback (most recent call last):
   _pickle.UnpicklingError: ...WeightsUnpickler error: Unsupported operand 149...
   >>> list(stow.load("protocol4.pt"))
   ['weight', 'bias']

**Fix:** use :func:`torchstow.load`. When saving, leave ``pickle_protocol`` alone. If it calls the file a
plain pickle, see :ref:`plain-pickle`.

``Cannot use ... with TorchScript archives``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is a TorchScript program, not a state dict.
   :torch: 2.13

   >>> torch.load(lab.old_file("affine.torchscript.pt"))
   Traceback (most recent call last):
   RuntimeError: Cannot use ``weights_only=True`` with TorchScript archives...
   >>> sorted(stow.load(lab.old_file("affine.torchscript.pt")))
   [...]

**Fix:** :doc:`rescue its weights <tutorials/plot_16_versions>` with :func:`torchstow.load`.

``TorchScript archives are no longer supported by torch.load``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is a TorchScript program, and this torch cannot run one.
   :torch: 2.16+

   >>> torch.load(lab.old_file("affine.torchscript.pt"))
   Traceback (most recent call last):
   RuntimeError: TorchScript archives are no longer supported by torch.load...
   >>> sorted(stow.load(lab.old_file("affine.torchscript.pt")))
   [...]

**Fix:** run it with an older torch, or :doc:`move it to torch.export <tutorials/plot_16_versions>`.

``module 'torch.jit' has no attribute``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The code uses TorchScript, which has been removed.
   :torch: 2.16+

   >>> torch.jit.load(lab.old_file("affine.torchscript.pt"))
   Traceback (most recent call last):
   AttributeError: module 'torch.jit' has no attribute 'load'
   >>> sorted(stow.load(lab.old_file("affine.torchscript.pt")))
   [...]

**Fix:** run it with an older torch, or :doc:`move it to torch.export </tutorials/plot_16_versions>`.

``with a checkpoint that is not in the zipfile format``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file is from before PyTorch 1.6, or is not a checkpoint at all.
   :torch: 2.16+

   >>> torch.load(lab.old_file("state_dict.pt"))
   Traceback (most recent call last):
   _pickle.UnpicklingError: Cannot use ... with a checkpoint that is not in the zipfile format...
   >>> _ = Path("notes.pt").write_text("any text")
   >>> torch.load("notes.pt")
   Traceback (most recent call last):
   _pickle.UnpicklingError: Cannot use ... with a checkpoint that is not in the zipfile format...
   >>> len(stow.load(lab.old_file("state_dict.pt"))) > 0
   True

**Fix:** :func:`torchstow.load` reads the old format safely, and says what any other file is.
