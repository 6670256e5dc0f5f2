"""A draw of the differentiable entries. `make test-all` runs them all."""

import pytest
import torch
from torch.testing import assert_close

import tensmith
from opinfo import gradients
from opinfo.test_entries import EVERYTHING, some
from tensmith.frontends.torch.autograd.derivatives import DERIVATIVES

# Why some samples of these are refused. docs/training.md lists them.
GAPS = {
    "_segment_reduce.lengths": "_segment_reduce_backward",
    "_segment_reduce.offsets": "_segment_reduce_backward",
    "grid_sampler_2d": "grid_sampler_2d_backward",  # if it is bicubic
    "nn.functional.grid_sample": "grid_sampler_2d_backward",
    "nn.functional.embedding_bag": "_embedding_bag_backward",  # if it scales by frequency
    "linalg.lstsq": "cannot trace",
    "linalg.lstsq.grad_oriented": "cannot trace",
    "masked_select": "cannot trace",
}


@pytest.mark.parametrize("name", some("gradients", gradients.differentiable(), 6))
def test_gradients_are_those_of_float64(name):
    refusals = gradients.check_entry(name, gradients.SAMPLES if EVERYTHING else 2)
    assert all(GAPS.get(name, "draws random numbers") in reason for reason in refusals)


def test_a_wrong_derivative_would_be_caught(monkeypatch):
    operator = torch.ops.aten.masked_scatter_backward.default
    monkeypatch.setitem(DERIVATIVES, operator, lambda dy, _, sizes: dy.new_ones(sizes))
    with pytest.raises(AssertionError, match="not close"):
        gradients.check_entry("masked_scatter", 2)


@pytest.mark.long
def test_a_determinants_gradient_does_not_depend_on_the_layout():
    def model(x):
        return sum(f(y) for f in (torch.det, lambda y: y.slogdet()[1]) for y in (x * 2, x.T * 3))

    x = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x), x) for f in (tensmith.compile(model), model)))
