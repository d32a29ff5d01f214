"""The model families that Torchstow runs or writes by itself, a file for each."""
