"""The quantized kernels beside their peers: single layers, and decoding a whole model."""
