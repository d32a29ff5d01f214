The state dict does not fit
---------------------------

``Unexpected key(s) in state_dict: "module.``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   Unexpected key(s) in state_dict: "_orig_mod.

.. claim:: The model was saved inside a wrapper. ``DataParallel`` and DDP add ``module.``, and ``torch.compile`` adds ``_orig_mod.``.

   >>> wrapped = nn.DataParallel(model).state_dict()
   >>> model.load_state_dict(wrapped)
   Traceback (most recent call last):
   RuntimeError: Error(s) in loading state_dict for Linear:
       Missing key(s) in state_dict: "weight", "bias".
       Unexpected key(s) in state_dict: "module.weight", "module.bias".
   >>> model.load_state_dict(torch.compile(model, backend="eager").state_dict())
   Traceback (most recent call last):
   RuntimeError: ...Unexpected key(s) in state_dict: "_orig_mod.weight", "_orig_mod.bias"...
   >>> model.load_state_dict({key.removeprefix("module."): value for key, value in wrapped.items()})
   <All keys matched successfully>

**Fix:** strip the prefix, or use :func:`torchstow.load_model`. ``strict=False`` would load nothing.

``Missing key(s) in state_dict: "module.``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   Missing key(s) in state_dict: "_orig_mod.

.. claim:: The model is inside a wrapper now, and was not when it was saved.

   >>> torch.compile(model, backend="eager").load_state_dict(state)
   Traceback (most recent call last):
   RuntimeError: ...Missing key(s) in state_dict: "_orig_mod.weight", "_orig_mod.bias"...
   >>> parallel = nn.DataParallel(model)
   >>> parallel.load_state_dict(state)
   Traceback (most recent call last):
   RuntimeError: ...Missing key(s) in state_dict: "module.weight", "module.bias"...
   >>> parallel.module.load_state_dict(state)
   <All keys matched successfully>

**Fix:** load into the model itself, before you wrap it. ``strict=False`` would load nothing.

``Unexpected key(s) in state_dict: ... "model"``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   Unexpected key(s) in state_dict: ... "state_dict"
   Unexpected key(s) in state_dict: ... "model_state_dict"
   Unexpected key(s) in state_dict: ... "epoch"
   Unexpected key(s) in state_dict: ... "optimizer"

.. claim:: The file is a training checkpoint, and the weights are one level down.

   >>> checkpoint = {"model": state, "epoch": 3, "optimizer": {}}
   >>> model.load_state_dict(checkpoint)
   Traceback (most recent call last):
   RuntimeError: ...Unexpected key(s) in state_dict: "model", "epoch", "optimizer"...
   >>> model.load_state_dict({"state_dict": state, "model_state_dict": state})
   Traceback (most recent call last):
   RuntimeError: ...Unexpected key(s) in state_dict: "state_dict", "model_state_dict"...
   >>> model.load_state_dict(checkpoint["model"])
   <All keys matched successfully>

**Fix:** load the entry that holds the weights. ``strict=False`` would load nothing.

``Unexpected key(s) in state_dict: ... _packed_params``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The model was quantized with ``torch.ao.quantization`` before it was saved, and this one is still in float.
   :torch: 2.13

   >>> from torch.ao.quantization import quantize_dynamic
   >>> int8_state = quantize_dynamic(nn.Sequential(nn.Linear(2, 3))).state_dict()
   UserWarning: ... are deprecated ...
   >>> fresh = nn.Sequential(nn.Linear(2, 3))
   >>> fresh.load_state_dict(int8_state)
   Traceback (most recent call last):
   RuntimeError: ...Unexpected key(s) in state_dict: "0.scale", "0.zero_point", "0._packed_params.dtype", ...
   >>> result = quantize_dynamic(fresh).load_state_dict(int8_state)
   >>> result
   <All keys matched successfully>

**Fix:** quantize the new model in the same way first, and then load.

``size mismatch for ... copying a param with shape``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The model was built with other sizes. ``strict=False`` does not excuse that.

   >>> nn.Linear(2, 5).load_state_dict(state, strict=False)
   Traceback (most recent call last):
   RuntimeError: Error(s) in loading state_dict for Linear:
       size mismatch for weight: copying a param with shape torch.Size([3, 2]) from checkpoint, ...
   >>> nn.Linear(2, 3).load_state_dict(state)
   <All keys matched successfully>

**Fix:** build it with the saved sizes. For a new head, delete those keys and pass ``strict=False``, or see
:doc:`howto/finetune`.

``Missing key(s) in state_dict: ... Unexpected key(s) in state_dict``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The same weights have other names. Here a layer was put into an ``nn.Sequential``, and those after it have moved up.

   >>> before = nn.Sequential(nn.Linear(2, 3)).state_dict()
   >>> after = nn.Sequential(nn.Dropout(), nn.Linear(2, 3))
   >>> after.load_state_dict(before)
   Traceback (most recent call last):
   RuntimeError: Error(s) in loading state_dict for Sequential:
       Missing key(s) in state_dict: "1.weight", "1.bias".
       Unexpected key(s) in state_dict: "0.weight", "0.bias".
   >>> after.load_state_dict({"1" + key.removeprefix("0"): value for key, value in before.items()})
   <All keys matched successfully>

**Fix:** compare the two lists, and rename the saved keys. They may differ by a number, or by a prefix such as
Lightning's ``model.``. If the unexpected keys don't look like weights, load the entry that holds those. If the lists
have nothing in common, the file is for another model. ``strict=False`` would leave every missing weight random.

``Missing key(s) in state_dict``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: With no unexpected keys, the model has a layer that was added after the checkpoint was saved.

   >>> longer = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
   >>> longer.load_state_dict(before)
   Traceback (most recent call last):
   RuntimeError: Error(s) in loading state_dict for Sequential:
       Missing key(s) in state_dict: "1.weight", "1.bias".
   >>> longer.load_state_dict(before, strict=False).missing_keys
   ['1.weight', '1.bias']

**Fix:** pass ``strict=False``, check that only the new layer is missing, and train it: its weights are random.
If the missing key is a head that should be tied to the embedding, use :func:`torchstow.load_model`.

``Unexpected key(s) in state_dict``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: With no missing keys, the checkpoint has a layer or a buffer that this model lacks.

   >>> shorter = nn.Sequential(nn.Linear(2, 3))
   >>> shorter.load_state_dict(longer.state_dict())
   Traceback (most recent call last):
   RuntimeError: Error(s) in loading state_dict for Sequential:
       Unexpected key(s) in state_dict: "1.weight", "1.bias".
   >>> shorter.load_state_dict(longer.state_dict(), strict=False).missing_keys
   []

**Fix:** if you meant to drop that part, pass ``strict=False``, and check that nothing is missing. If not, build the
model with the settings that it was trained with.

``Expected state_dict to be dict-like``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: You passed a path or a whole module to ``load_state_dict``.

   >>> model.load_state_dict("good.pt")
   Traceback (most recent call last):
   TypeError: Expected state_dict to be dict-like, got <class 'str'>.
   >>> model.load_state_dict(torch.load("good.pt"))
   <All keys matched successfully>

**Fix:** pass ``torch.load(path)``, or the module's ``state_dict()``.

``'collections.OrderedDict' object has no attribute``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   OrderedDict' object is not callable
   'dict' object has no attribute 'eval'
   'dict' object has no attribute 'to'

.. claim:: The file holds weights, and you used it as a model.

   >>> torch.load("good.pt").eval()
   Traceback (most recent call last):
   AttributeError: 'collections.OrderedDict' object has no attribute 'eval'
   >>> torch.load("good.pt")(torch.ones(2))
   Traceback (most recent call last):
   TypeError: 'collections.OrderedDict' object is not callable
   >>> checkpoint.eval()
   Traceback (most recent call last):
   AttributeError: 'dict' object has no attribute 'eval'
   >>> checkpoint.to("cpu")
   Traceback (most recent call last):
   AttributeError: 'dict' object has no attribute 'to'
   >>> model.load_state_dict(torch.load("good.pt"))
   <All keys matched successfully>

**Fix:** build the model from its code, then call ``load_state_dict``.

``KeyError: 'state_dict'``
~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   KeyError: 'model'

.. claim:: Your code expects a training checkpoint, and the file holds the weights alone, or has them under another key.

   >>> torch.load("good.pt")["state_dict"]
   Traceback (most recent call last):
   KeyError: 'state_dict'
   >>> torch.load("good.pt")["model"]
   Traceback (most recent call last):
   KeyError: 'model'
   >>> list(torch.load("good.pt"))
   ['weight', 'bias']

**Fix:** list the keys, as here. :func:`torchstow.load_model` finds the weights either way.

``Can't get attribute ... on <module``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: A whole module was pickled, and its class has since been moved or renamed.

   >>> class Net(nn.Linear):
   ...     pass
   >>> torch.save(Net(2, 3), "module.pt")
   >>> del Net
   >>> torch.load("module.pt", weights_only=False)
   Traceback (most recent call last):
   AttributeError: Can't get attribute 'Net' on <module '__main__'...>
   >>> stow.load_model(lambda: nn.Linear(2, 3), "module.pt")
   Linear(in_features=2, out_features=3, bias=True)

**Fix:** :func:`torchstow.load_model` takes the weights without the class.

``torch.load ... ModuleNotFoundError: No module named``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   No module named 'models'

.. claim:: A whole module was pickled, and the file of code that defines its class is not in this project.

   >>> import types
   >>> models = sys.modules["models"] = types.ModuleType("models")
   >>> models.Net = type("Net", (nn.Linear,), {"__module__": "models"})
   >>> torch.save(models.Net(2, 3), "module.pt")
   >>> del sys.modules["models"]
   >>> torch.load("module.pt", weights_only=False)
   Traceback (most recent call last):
   ModuleNotFoundError: No module named 'models'
   >>> stow.load_model(lambda: nn.Linear(2, 3), "module.pt")
   Linear(in_features=2, out_features=3, bias=True)

**Fix:** run from the folder of the project that saved it, or let :func:`torchstow.load_model` take the weights alone.
Don't install a package of that name: it would be a stranger's.
