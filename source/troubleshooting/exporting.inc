Exporting
---------

``Could not guard on data-dependent expression``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The model branches on a tensor's value, and a trace has no values.

   >>> class Branching(nn.Module):
   ...     def forward(self, x):
   ...         return x if x.sum() > 0 else -x
   >>> torch.export.export(Branching(), (torch.ones(2),))
   Traceback (most recent call last):
   torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode: Could not guard on data-dependent expression...
   >>> class Selecting(nn.Module):
   ...     def forward(self, x):
   ...         return torch.where(x.sum() > 0, x, -x)
   >>> torch.export.export(Selecting(), (torch.ones(2),)).module()(-torch.ones(2))
   tensor([1., 1.])

**Fix:** use ``torch.where``, or ``torch.cond`` if the branches are costly.

``Guard failed: ... .size()``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: A program takes only the sizes of its example, unless you say which may change.

   >>> program = torch.export.export(model, (torch.ones(4, 2),))
   >>> program.module()(torch.ones(5, 2))
   Traceback (most recent call last):
   AssertionError: Guard failed: input.size()[0] == 4
   >>> any_batch = ({0: torch.export.Dim("batch")},)
   >>> torch.export.export(model, (torch.ones(4, 2),), dynamic_shapes=any_batch).module()(torch.ones(5, 2)).shape
   torch.Size([5, 3])

**Fix:** export it again with ``dynamic_shapes``.

``Constraints violated``
~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: A size that you called dynamic is fixed: it is 1 in the example, or the model has it as a number.

   >>> torch.export.export(model, (torch.ones(1, 2),), dynamic_shapes=any_batch)
   Traceback (most recent call last):
   torch._dynamo.exc.UserError: Constraints violated (batch)!...
   >>> _ = torch.export.export(model, (torch.ones(2, 2),), dynamic_shapes=any_batch)

**Fix:** use an example of at least 2 in each dynamic size. In the model, take sizes from ``x.shape``.

``its top-level keys must be the arg names``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The keys of ``dynamic_shapes`` are not the names of ``forward``'s arguments.

   >>> torch.export.export(model, (torch.ones(4, 2),), dynamic_shapes={"x": any_batch[0]})
   Traceback (most recent call last):
   torch._dynamo.exc.UserError: ...its top-level keys must be the arg names ['input']...
   >>> _ = torch.export.export(model, (torch.ones(4, 2),), dynamic_shapes=any_batch)

**Fix:** pass a tuple, with an entry for each input.

``to be a tuple of example positional inputs``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The example is a tensor, and not a tuple of them. ``(x)`` is not a tuple.

   >>> torch.export.export(model, (torch.ones(4, 2)))
   Traceback (most recent call last):
   torch._dynamo.exc.UserError: Expecting `args` to be a tuple of example positional inputs...
   >>> _ = torch.export.export(model, (torch.ones(4, 2),))

**Fix:** add the comma: ``(x,)``.

``.numpy() is not supported for tensor subclasses``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The model calls NumPy, and a trace records only PyTorch's operators.

   >>> class Sorting(nn.Module):
   ...     def forward(self, x):
   ...         return torch.from_numpy(np.sort(x.numpy()))
   >>> torch.export.export(Sorting(), (torch.ones(2),))
   Traceback (most recent call last):
   RuntimeError: .numpy() is not supported for tensor subclasses...
   >>> Sorting.forward = lambda self, x: x.sort().values
   >>> _ = torch.export.export(Sorting(), (torch.ones(2),))

**Fix:** write that step in PyTorch, or move it out of the model.

``Unable to call ExportedProgram directly``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   Calling eval() is not supported yet

.. claim:: A program is not a module. It gives one, which stays in the mode that it was exported in.

   >>> program(torch.ones(4, 2))
   Traceback (most recent call last):
   RuntimeError: Unable to call ExportedProgram directly...
   >>> program.module().eval()
   Traceback (most recent call last):
   NotImplementedError: Calling eval() is not supported yet.
   >>> program.module()(torch.ones(4, 2)).shape
   torch.Size([4, 3])

**Fix:** call ``program.module()``. Call ``eval()`` on the model before you export it.

``We ran into an error when deserializing the saved file``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The file given to ``torch.export.load`` is not an exported program, or a later torch wrote it.

   >>> torch.export.load("good.pt")
   Traceback (most recent call last):
   RuntimeError: We ran into an error when deserializing the saved file...
   >>> list(torch.load("good.pt"))
   ['weight', 'bias']

**Fix:** open a state dict with ``torch.load``. Open a program with the torch that exported it.

``No ONNX function found for``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: ONNX has no translation for one of the model's operators.
   :needs: onnxscript

   >>> class Gamma(nn.Module):
   ...     def forward(self, x):
   ...         return torch.lgamma(x)
   >>> torch.onnx.export(Gamma().eval(), (torch.ones(2),), "gamma.onnx", verbose=False)
   Traceback (most recent call last):
   torch.onnx._internal.exporter._errors.ConversionError: ...No ONNX function found for ...lgamma...
   >>> _ = torch.onnx.export(model.eval(), (torch.ones(4, 2),), "model.onnx", verbose=False)

**Fix:** export the model without that step, as here, or write the step with other operators.

``Got invalid dimensions for input``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: An ONNX model takes only the sizes of its example, unless you say which may change.
   :needs: onnxscript onnxruntime

   >>> from onnxruntime import InferenceSession
   >>> InferenceSession("model.onnx").run(None, {"input": np.ones((5, 2), np.float32)})
   Traceback (most recent call last):
   onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument: ...Got invalid dimensions for input: input...
   >>> _ = torch.onnx.export(model, (torch.ones(4, 2),), "model.onnx", dynamic_shapes=any_batch, verbose=False)
   >>> InferenceSession("model.onnx").run(None, {"input": np.ones((5, 2), np.float32)})[0].shape
   (5, 3)

**Fix:** export it again with ``dynamic_shapes``.

``Unexpected input data type. Actual:``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. wordings::

   Required inputs ... are missing from input feed

.. claim:: ONNX Runtime wants each input by its exact name and dtype. NumPy's default is float64.
   :needs: onnxscript onnxruntime

   >>> session = InferenceSession("model.onnx")
   >>> session.run(None, {"input": np.ones((4, 2))})
   Traceback (most recent call last):
   onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument: ...Unexpected input data type. Actual: ...
   >>> session.run(None, {"x": np.ones((4, 2), np.float32)})
   Traceback (most recent call last):
   ValueError: Required inputs (['input']) are missing from input feed (['x']).
   >>> [(each.name, each.type) for each in session.get_inputs()]
   [('input', 'tensor(float)')]
   >>> session.run(None, {"input": np.ones((4, 2), np.float32)})[0].shape
   (4, 3)

**Fix:** ask the session what it takes, as here.
