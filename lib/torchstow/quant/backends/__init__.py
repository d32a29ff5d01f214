"""What computes the ops: plain PyTorch as the reference, and the native kernels."""
