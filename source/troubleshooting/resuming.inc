Resuming training
-----------------

``loaded state dict contains a parameter group that doesn't match the size``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The new optimizer has a different number of parameters from the saved one.

   >>> saved = torch.optim.SGD(model.parameters()).state_dict()
   >>> torch.optim.SGD([model.weight]).load_state_dict(saved)
   Traceback (most recent call last):
   ValueError: loaded state dict contains a parameter group that doesn't match the size of optimizer's group
   >>> torch.optim.SGD(model.parameters()).load_state_dict(saved)

**Fix:** freeze, tie and group the parameters as the first run did.

``loaded state dict has a different number of parameter groups``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The saved optimizer grouped the parameters otherwise, such as for weight decay, or gained a group later.

   >>> torch.optim.SGD([{"params": model.weight}, {"params": model.bias}]).load_state_dict(saved)
   Traceback (most recent call last):
   ValueError: loaded state dict has a different number of parameter groups
   >>> [len(group["params"]) for group in saved["param_groups"]]
   [2]
   >>> torch.optim.SGD(model.parameters()).load_state_dict(saved)

**Fix:** look at the saved groups, as here, and build the same ones.

``KeyError: 'param_groups'``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The optimizer was given the model's state, or the whole checkpoint.

   >>> torch.optim.SGD(model.parameters()).load_state_dict(state)
   Traceback (most recent call last):
   KeyError: 'param_groups'
   >>> torch.optim.SGD(model.parameters()).load_state_dict(saved)

**Fix:** pass the entry that came from ``optimizer.state_dict()``.

``param 'initial_lr' is not specified in param_groups``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The scheduler was made with ``last_epoch``, on an optimizer whose state has not been loaded.

   >>> from torch.optim.lr_scheduler import StepLR
   >>> schedule = StepLR(torch.optim.SGD(model.parameters()), step_size=10).state_dict()
   >>> StepLR(torch.optim.SGD(model.parameters()), step_size=10, last_epoch=4)
   Traceback (most recent call last):
   KeyError: "param 'initial_lr' is not specified in param_groups[0]...
   >>> StepLR(torch.optim.SGD(model.parameters()), step_size=10).load_state_dict(schedule)

**Fix:** leave ``last_epoch`` out. Make both as the first run did, and then load each one's state dict.

``RNG state must be a torch.ByteTensor``
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: The random state was cast along with the weights, or ``map_location`` moved it to a GPU.

   >>> random_state = torch.get_rng_state().float()
   >>> torch.set_rng_state(random_state)
   Traceback (most recent call last):
   TypeError: RNG state must be a torch.ByteTensor
   >>> torch.set_rng_state(random_state.to("cpu", torch.uint8))

**Fix:** load with ``map_location="cpu"``, and leave that tensor as it is.
