"""Quantization: the config, choosing scales, bit packing, the ops and the tensor."""

from torchstow.quant import handlers as handlers  # no IntxTensor may exist without them
