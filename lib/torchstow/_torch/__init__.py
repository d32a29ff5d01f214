"""Every private PyTorch API that Torchstow uses, one module per purpose. Nothing else may use one."""
