Saving
------

``unexpected pos ... vs``
~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::
   :elsewhere: other releases of torch

   PytorchStreamWriter failed writing file

.. claim:: The disk or the quota is full. The file that was at that path is gone.

   >>> torch.save(torch.ones(100_000), "/dev/full")  # on Linux, a disk that is always full
   Traceback (most recent call last):
   RuntimeError: ...unexpected pos ... vs ...
   >>> torch.save(torch.ones(100_000), "elsewhere.pt")

**Fix:** free some space, or save to another disk while the process still lives. :func:`torchstow.save` keeps the old file
when a save fails, and :class:`torchstow.Run` deletes old checkpoints as it goes.

``Can't pickle <function <lambda>``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   Can't ... local object
   TypeError: cannot pickle

.. claim:: The object holds a lambda, something defined inside a function, or a lock. By the time of the error, the old file has been overwritten.

   >>> torch.save(state, "last.pt")
   >>> torch.save({"state": state, "schedule": lambda step: 1.0}, "last.pt")
   Traceback (most recent call last):
   _pickle.PicklingError: Can't pickle <function <lambda> at ...
   >>> "last/data.pkl" in zipfile.ZipFile("last.pt").namelist()
   False
   >>> def build():
   ...     class Inner(nn.Linear):
   ...         pass
   ...     return Inner(2, 3)
   >>> torch.save(build(), "last.pt")
   Traceback (most recent call last):
   AttributeError: Can't ... local object 'build.<locals>.Inner'
   >>> import threading
   >>> torch.save({"lock": threading.Lock()}, "last.pt")
   Traceback (most recent call last):
   TypeError: cannot pickle '_thread.lock' object
   >>> torch.save(build().state_dict(), "last.pt")

**Fix:** save state dicts and plain values. :func:`torchstow.save` keeps the old file when a save fails.

``Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The module was pruned, or has the old ``weight_norm``. Its weight is then computed, and can't be copied.

   >>> import copy
   >>> from torch.nn.utils import prune
   >>> pruned = prune.l1_unstructured(nn.Linear(2, 3), "weight", amount=0.5)
   >>> copy.deepcopy(pruned)
   Traceback (most recent call last):
   RuntimeError: Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol...
   >>> copy.deepcopy(prune.remove(pruned, "weight"))
   Linear(in_features=2, out_features=3, bias=True)

**Fix:** make the pruning permanent with ``prune.remove``. Or build and prune a second module, and load the state dict.

``Serialization of parametrized modules is only supported through state_dict()``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: A module with a parametrization, such as ``weight_norm``, can be copied but not pickled.

   >>> normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))
   >>> torch.save(copy.deepcopy(normed), "normed.pt")
   Traceback (most recent call last):
   RuntimeError: Serialization of parametrized modules is only supported through state_dict()...
   >>> torch.save(normed.state_dict(), "normed.pt")

**Fix:** save its state dict, and apply the same parametrization before you load that.

``Parent directory ... does not exist``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: ``torch.save`` does not make folders.

   >>> torch.save(state, "runs/last.pt")
   Traceback (most recent call last):
   RuntimeError: Parent directory runs does not exist.
   >>> Path("runs").mkdir()
   >>> torch.save(state, "runs/last.pt")

**Fix:** make the folder before training starts.

``Cannot save multiple tensors or storages that view the same data as different types``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: Two tensors read one storage as different dtypes.

   >>> torch.save([state["bias"], state["bias"].view(torch.int32)], "views.pt")
   Traceback (most recent call last):
   RuntimeError: Cannot save multiple tensors or storages that view the same data as different types
   >>> torch.save([state["bias"]], "views.pt")

**Fix:** save one, and make the view again after loading.

``Some tensors share memory, this will lead to duplicate memory on disk``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: safetensors has no way to record tied weights.

   >>> tied = {"embed": state["weight"], "head": state["weight"]}
   >>> safetensors.torch.save_file(tied, "tied.safetensors")
   Traceback (most recent call last):
   RuntimeError: Some tensors share memory, this will lead to duplicate memory on disk ...
   >>> _ = stow.save(tied, "tied.safetensors")
   >>> loaded = stow.load("tied.safetensors")
   >>> loaded["embed"].is_set_to(loaded["head"])
   True

**Fix:** :func:`torchstow.save` writes the weight once, and :func:`torchstow.load` restores the tie.

``You are trying to save a non contiguous tensor``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: safetensors has no way to record strides.

   >>> safetensors.torch.save_file({"w": state["weight"].T}, "transposed.safetensors")
   Traceback (most recent call last):
   ValueError: You are trying to save a non contiguous tensor: `w` ...
   >>> safetensors.torch.save_file({"w": state["weight"].T.contiguous()}, "transposed.safetensors")

**Fix:** call ``contiguous()`` on it, or use :func:`torchstow.save`.

``is invalid, expected torch.Tensor but received``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: safetensors takes one flat dict of tensors, with no nesting and no other values.

   >>> safetensors.torch.save_file({"model": state, "epoch": 3}, "nested.safetensors")
   Traceback (most recent call last):
   ValueError: Key `model` is invalid, expected torch.Tensor but received <class 'collections.OrderedDict'>
   >>> safetensors.torch.save_file(state, "flat.safetensors", metadata={"epoch": "3"})

**Fix:** save the state dict alone, with the rest as text in ``metadata``.
