"""Reading pickles without running them, and writing ones that stock PyTorch reads."""
