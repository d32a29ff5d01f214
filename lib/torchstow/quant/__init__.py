"""Quantization: the config, choosing scales, bit packing, the ops and the tensor."""
