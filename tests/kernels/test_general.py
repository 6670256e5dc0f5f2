"""Fused elementwise, reduction and movement kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import check, check_graph, graph_of
from torch import nn


def test_functions_of_ordinary_and_special_values():
    def model(x, y):
        return (
            *(f(x) for f in (torch.exp, torch.log, torch.tanh, torch.erf, torch.sqrt, torch.rsqrt)),
            *(f(x) for f in (torch.round, torch.floor, torch.ceil, torch.trunc, torch.sign)),
            *(f(x) for f in (torch.sigmoid, torch.relu, torch.log1p, torch.expm1, torch.abs)),
            *(f(x) for f in (F.silu, F.relu6, F.hardswish, F.leaky_relu, F.softplus, F.elu)),
            *(f(x, y) for f in (torch.maximum, torch.minimum, torch.div, torch.lt, torch.ne)),
            *(x**power for power in (2, 3, -1, 0.5, 1.7, y)),
        )

    special = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, math.inf, -math.inf, math.nan])
    x, y = torch.cartesian_prod(special, special).T.contiguous()
    check(model, x, y)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_and_promote_as_in_eager(dtype):
    def model(a, b):
        mask = a > b
        return (
            *(a + b, a * b - 7, -a, a.abs(), (a & b) ^ ~a, a / 3, a * 0.5, a.clamp(2, 90)),
            *(mask, mask | (a == 0), torch.where(mask, a, b), mask.sum(), a.amax(), a.cumsum(0)),
        )

    limits = torch.iinfo(dtype)
    a, b = torch.randint(limits.min, limits.max, (2, 37), dtype=dtype)
    check(model, a, b)


@pytest.mark.parametrize("shape", [(3, 70, 5), (17, 2, 33), (1, 1, 200)])
def test_reductions_along_each_axis(shape):
    def model(x):
        return (
            *(x.sum(axis) for axis in range(3)),
            *(x.amax((0, 2)), x.mean(), x.var(-1), x.argmin(1), (x > 2).any(0)),
            *(x.softmax(1), x.log_softmax(-1), x.transpose(0, 2).cumsum(1)),
        )

    check(model, torch.randn(shape))


def test_normalisations():
    def model(x, weight, bias):
        return (
            F.layer_norm(x, (5, 7)),
            F.group_norm(x, 3, weight, bias),
            F.instance_norm(x),
            F.rms_norm(x, (7,)),
            F.normalize(x),
        )

    check(model, torch.randn(2, 6, 5, 7) + 3, *torch.randn(2, 6))


def test_a_long_sum_loses_nothing_to_rounding():
    x = torch.full((1 << 22,), 0.1)
    exact = x.double().sum().float().numpy()
    check_graph(graph_of(lambda x: x.sum(), x), [x.numpy()], [exact], 1e-6, interpret=False)


def test_views_padding_and_joining():
    def model(x):
        y = x.permute(2, 0, 1).reshape(10, -1).tanh()
        return (
            y[1::3, 2:].flip(0),
            torch.cat([y, y.exp(), x.reshape(10, -1)], 1),
            torch.stack(x.split(1, 1), -1) + 1,
            F.pad(x * 2, (1, -2, 0, 3), value=4.0),
            x[:, None, -1].expand(4, 2, 5).repeat(2, 1, 3),
            x.reshape(6, 10).T.reshape(15, 4),
        )

    check(model, torch.randn(4, 3, 5))


def test_indexing():
    table = nn.Embedding(9, 21)

    def model(x, i):
        return table(i), x[i - 9], x[:, i], x[i, i.flip(0)], x.gather(1, i), x.index_select(1, i[0])

    check(model, torch.randn(9, 9), torch.randint(9, (2, 19)))


def test_tensors_with_no_axes_or_no_elements():
    def model(one, none):
        return one * 2, one.sum(), none + one, none.sum(1), none @ none.T, torch.cat([none, none])

    check(model, torch.tensor(1.5), torch.empty(3, 0))
