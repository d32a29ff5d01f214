.. _no-message:

No error, but something is wrong
--------------------------------

The outputs are different after loading
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: If they also differ from one call to the next, the model is still in training mode.

   >>> noisy, x = nn.Sequential(nn.Linear(2, 50), nn.Dropout()), torch.ones(2)
   >>> torch.equal(noisy(x), noisy(x)), torch.equal(noisy.eval()(x), noisy(x))
   (False, True)

.. claim:: If they are steady but wrong, ``strict=False`` may have loaded nothing.

   >>> model.load_state_dict(wrapped, strict=False).missing_keys
   ['weight', 'bias']

**Fix:** call ``eval()``, and load strictly. If it is neither, look for a tensor that is a plain attribute, and
so was :doc:`never saved <guide/modules>`, or for inputs that are prepared differently.

The loss jumps after resuming
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: A new optimizer and scheduler have forgotten their state, and start again at the first learning rate.

   >>> optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
   >>> scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
   >>> optimizer.step()
   >>> scheduler.step()
   >>> scheduler.get_last_lr(), torch.optim.AdamW(model.parameters(), lr=0.1).param_groups[0]["lr"]
   ([0.05], 0.1)

**Fix:** :doc:`save and restore them too <howto/resume>`, and never cast the optimizer's state to float16.

The file is far larger than the model
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. claim:: Either it has an optimizer's state, which is twice the model, or a small tensor has brought its whole storage along.

   >>> torch.save({"row": torch.ones(1000, 1000)[0]}, "huge.pt")
   >>> stow.inspect("huge.pt").wasted_bytes
   3996000

**Fix:** ``torchstow inspect`` shows which. :doc:`howto/smaller` removes both.
