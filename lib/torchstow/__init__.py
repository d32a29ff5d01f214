"""Save, load, shrink, quantize and export PyTorch models without losing anything."""
