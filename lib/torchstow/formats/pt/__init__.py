"""The files of ``torch.save``: the zip format, and the one before it."""
