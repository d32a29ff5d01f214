Meta tensors
------------

``copying from a non-meta parameter in the checkpoint to a meta parameter``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The model is on meta, so the copy did nothing.

   >>> empty = nn.Linear(2, 3, bias=False, device="meta")
   >>> empty.load_state_dict({"weight": state["weight"]})
   UserWarning: for weight: copying from a non-meta parameter in the checkpoint to a meta parameter ...
   <All keys matched successfully>
   >>> empty.weight.is_meta
   True
   >>> _ = empty.load_state_dict({"weight": state["weight"]}, assign=True)
   >>> empty.weight.is_meta
   False

**Fix:** pass ``assign=True``.

``Cannot copy out of meta tensor; no data!``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   Tensor on device meta is not on the expected device
   is on the meta device, we need a `value`

.. claim:: Something in the model is still on meta, since the checkpoint didn't have it or was never loaded.
   :needs: accelerate

   >>> empty = nn.Linear(2, 3, device="meta")
   >>> empty.to("cpu")
   Traceback (most recent call last):
   NotImplementedError: Cannot copy out of meta tensor; no data! ...
   >>> empty(torch.ones(1, 2))
   Traceback (most recent call last):
   RuntimeError: Tensor on device meta is not on the expected device cpu!
   >>> from accelerate.utils import set_module_tensor_to_device
   >>> set_module_tensor_to_device(empty, "bias", "cpu")
   Traceback (most recent call last):
   ValueError: bias is on the meta device, we need a `value` to put in on cpu.
   >>> _ = empty.load_state_dict(state, assign=True)
   >>> empty.to("cpu")(torch.ones(1, 2)).shape
   torch.Size([1, 3])

**Fix:** load with ``assign=True`` first, and recompute the buffers that were not saved, as
:func:`torchstow.load_model` does. Don't follow the advice to call ``to_empty``, which leaves them uninitialised.

``Tensor.item() cannot be called on meta tensors``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: A constructor reads a tensor's value while the default device is meta.

   >>> with torch.device("meta"):
   ...     rates = [rate.item() for rate in torch.linspace(0, 0.1, 4)]
   Traceback (most recent call last):
   RuntimeError: Tensor.item() cannot be called on meta tensors
   >>> with torch.device("meta"):
   ...     len([rate.item() for rate in torch.linspace(0, 0.1, 4, device="cpu")])
   4

**Fix:** give that tensor ``device="cpu"``, or use :func:`torchstow.load_model`.
