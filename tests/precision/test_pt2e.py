"""Graphs that PyTorch has quantised, with the operators that `convert_pt2e` leaves."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn

import tensmith

q = torch.ops.quantized_decomposed


def rounded(x, scale, zero, dtype=torch.int8):
    ends = torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    return q.dequantize_per_tensor(q.quantize_per_tensor(x, scale, zero, *ends), scale, zero, *ends)


class Weights(nn.Module):
    def __init__(self, *shape, by_channel=True):
        super().__init__()
        self.codes = nn.Buffer(torch.randint(-127, 128, shape, dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(shape[0]) / 500 + 1e-3) if by_channel else None
        self.zeros = nn.Buffer(torch.zeros(shape[0], dtype=torch.int64))
        self.bias = nn.Buffer(torch.randn(shape[0]))

    def forward(self):
        ends = -127, 127, torch.int8
        if self.scales is None:
            return q.dequantize_per_tensor(self.codes, 0.002, 0, *ends), self.bias
        return q.dequantize_per_channel(self.codes, self.scales, self.zeros, 0, *ends), self.bias


class Static(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.zero = dtype, torch.iinfo(dtype).min
        self.first, self.second = Weights(16, 3, 3, 3), Weights(16, 1, 3, 3)
        self.last = Weights(5, 16, by_channel=False)

    def forward(self, x):
        def on_grid(x, scale, zero):
            return rounded(x, scale, self.zero + zero, self.dtype)

        x = on_grid(F.conv2d(on_grid(x, 0.03, 120), *self.first(), padding=1).relu(), 0.02, 0)
        y = on_grid(F.conv2d(x, *self.second(), padding=1, groups=16), 0.04, 131)
        x = on_grid(F.adaptive_avg_pool2d(on_grid(x + y, 0.05, 99), 1), 0.03, 99)
        return on_grid(F.linear(on_grid(x.flatten(1), 0.03, 99), *self.last()), 0.04, 128)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_static_graph_runs_on_integers_with_its_own_scales(dtype):
    model, x = Static(dtype), torch.randn(40, 3, 9, 9)
    fast = tensmith.compile(torch.export.export(model, (x,)))
    steps = ((fast(x) - model(x)) / 0.04).round().abs()
    # PyTorch adds in floats, so a sum that is all but a tie may go the other way.
    assert steps.max() <= 1 and steps.mean() < 0.03 and model(x).std() > 0.2
    first, *middle, last = (step.name for step in fast.plan)
    assert (first, last) == ("quantize", "dequantize")
    assert all(name.endswith("_int8") for name in middle), middle


def test_a_dynamic_graph_chooses_its_scale_at_run_time():
    class Dynamic(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = Weights(20, 33)

        def forward(self, x):
            ends = -128, 127, torch.int8
            scale, zero = q.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8)
            codes = q.quantize_per_tensor.tensor(x, scale, zero, *ends)
            return F.linear(
                q.dequantize_per_tensor.tensor(codes, scale, zero, *ends), *self.weights()
            )

    model = Dynamic()
    fast = tensmith.compile(model)
    for x in (torch.randn(2, 5, 33), torch.rand(2, 5, 33) * 40):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert "matmul_int8" in [step.name for step in fast.plan]
