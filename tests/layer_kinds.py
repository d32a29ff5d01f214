"""One small layer of each kind that unpacks its weights, with the shape of an input."""

import torch
from torch import nn

CONVOLUTIONS = {
    "conv1d": (lambda: nn.Conv1d(12, 20, 5, padding="same"), (2, 12, 9)),
    "conv2d": (lambda: nn.Conv2d(12, 20, 3, stride=2, padding=1), (2, 12, 7, 6)),
    "conv3d": (lambda: nn.Conv3d(6, 16, 2, bias=False), (2, 6, 4, 3, 4)),
    "pointwise": (lambda: nn.Conv2d(64, 32, 1), (2, 64, 3, 3)),
    "grouped": (lambda: nn.Conv2d(16, 32, 3, groups=2, padding=1, padding_mode="reflect"), (2, 16, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(16, 16, 5, groups=16, dilation=2), (2, 16, 10, 10)),
    "transposed1d": (lambda: nn.ConvTranspose1d(16, 12, 4, stride=2), (2, 16, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(16, 12, 3, stride=2, groups=2), (2, 16, 4, 4)),
    "transposed3d": (lambda: nn.ConvTranspose3d(16, 6, 2), (2, 16, 2, 3, 2)),
}
RECURRENT = {
    "lstm": (lambda: nn.LSTM(40, 32, 2, bidirectional=True), (5, 2, 40)),
    "projected": (lambda: nn.LSTM(40, 32, proj_size=16), (5, 2, 40)),
    "gru": (lambda: nn.GRU(40, 32, batch_first=True), (2, 5, 40)),
    "rnn": (lambda: nn.RNN(40, 32, bias=False), (5, 2, 40)),
}
LAYERS = CONVOLUTIONS | RECURRENT | {"cell": (lambda: nn.LSTMCell(40, 32), (3, 40))}


def built(kind):
    build, shape = LAYERS[kind]
    return build().eval(), torch.randn(shape)


def first_output(output):
    return output[0] if isinstance(output, tuple) else output
