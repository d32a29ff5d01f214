Quantized models
----------------

``expected torch.Tensor or Tensor-like object from checkpoint but received <class 'dict'>``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file holds Torchstow's quantized weights. To ``torch.load``, each is a dict of codes and scales.

   >>> small = nn.Sequential(nn.Linear(32, 32))
   >>> _ = stow.quantize_(small, stow.IntxConfig(bits=4))
   >>> _ = stow.save(small, "small.pt")
   >>> nn.Sequential(nn.Linear(32, 32)).load_state_dict(torch.load("small.pt"))
   Traceback (most recent call last):
   RuntimeError: ...expected torch.Tensor or Tensor-like object from checkpoint but received <class 'dict'>
   >>> stow.load_model(lambda: nn.Sequential(nn.Linear(32, 32)), "small.pt")[0].weight
   IntxTensor(shape=(32, 32), 4-bit, ...)

**Fix:** use :func:`torchstow.load_model`.

``A quantized weight has no float storage to read or save``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: safetensors' own functions take only plain tensors.

   >>> safetensors.torch.save_file(small.state_dict(), "small.safetensors")
   Traceback (most recent call last):
   RuntimeError: A quantized weight has no float storage to read or save. Use torchstow.save.
   >>> _ = stow.save(small, "small.safetensors")

**Fix:** use :func:`torchstow.save`. For ``save_pretrained``, run ``import torchstow.hf`` first.

``needs calibration data``
~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: Rotation is fitted to a layer's inputs, so it has to see some.

   >>> layers, rotated = nn.Sequential(nn.Linear(32, 32)), stow.IntxConfig(bits=4, rotate=True)
   >>> stow.quantize_(layers, rotated)
   Traceback (most recent call last):
   ValueError: IntxConfig(rotate=True) needs calibration data, ...
   >>> _ = stow.quantize_(layers, rotated, calibration=[torch.randn(64, 32) for _ in range(4)])

**Fix:** pass some batches of real inputs as ``calibration``.

``Only Tensors of floating point ... can require gradients``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The checkpoint holds integer codes, and the model has float layers in their place.

   >>> codes = {"weight": torch.ones(3, 2, dtype=torch.int8)}
   >>> nn.Linear(2, 3, bias=False).load_state_dict(codes, assign=True)
   Traceback (most recent call last):
   RuntimeError: ...Only Tensors of floating point ... can require gradients...
   >>> nn.Linear(2, 3, bias=False).load_state_dict({"weight": codes["weight"] * 0.01}, assign=True)
   <All keys matched successfully>

**Fix:** multiply the codes by their scales, or load with the library that made them. Don't just leave ``assign`` out: that
copies the bare codes as if they were weights.

``Could not run 'quantized:: ... with arguments from the 'CPU' backend``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   with arguments from the 'QuantizedCPU' backend

.. claim:: With ``torch.ao.quantization``, an int8 layer was given floats, or a float operator was given int8.
   :torch: 2.13

   >>> int8_layer = torch.ao.nn.quantized.Linear(2, 3)
   >>> int8_layer(torch.ones(1, 2))
   Traceback (most recent call last):
   NotImplementedError: Could not run 'quantized::linear' with arguments from the 'CPU' backend...
   >>> int8_input = torch.quantize_per_tensor(torch.ones(1, 2), 0.1, 0, torch.quint8)
   >>> int8_input + int8_input
   Traceback (most recent call last):
   NotImplementedError: Could not run 'aten::add.out' with arguments from the 'QuantizedCPU' backend...
   >>> (int8_layer(int8_input).dequantize() + 1).shape
   torch.Size([1, 3])

**Fix:** put a ``QuantStub`` before the int8 layers, and a ``DeQuantStub`` before ``+`` and other plain operators.
:func:`torchstow.quantize_` needs neither.
