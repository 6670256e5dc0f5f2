"""Small models for PopTorch's interface, and eager's way to train them."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close


class Regression(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x, y=None):
        out = super().forward(x)
        return out if y is None else (out, F.mse_loss(out, y))


class Weighted(nn.Linear):
    """Its forward pass is a function of a linear layer's result and a target."""

    def __init__(self, function):
        super().__init__(3, 2)
        self.function = function

    def forward(self, x, y):
        return self.function(super().forward(x), y)


def batch(rows=4):
    return torch.randn(rows, 3), torch.randn(rows, 2)


def twins(model):
    return model, copy.deepcopy(model)


def eager_step(model, optimizer, *args):
    optimizer.zero_grad()
    result = model(*args)
    result[-1].backward()
    optimizer.step()
    return result


def assert_same_weights(model, twin):
    assert_close(model.state_dict(), twin.state_dict())
