"""Kinds of fault that other compilers have had: the reported inputs, and their relatives."""

import math
import random

import pytest
import reported_faults
import torch
import torch.nn.functional as F
from oracle import check
from torch import nn
from torch.testing import assert_close

import tensmith

SPECIAL = torch.tensor([0.0, -0.0, 0.5, -1, 1, 2.5, -3, 7, math.inf, -math.inf, math.nan])


@pytest.mark.parametrize("name", reported_faults.CASES)
def test_a_reported_case(name):
    (model, inputs), (reference, same) = (reported_faults.CASES[name]() for _ in range(2))
    rtol, atol = reported_faults.TOLERANCE.get(name, (None, None))
    results = tensmith.compile(model)(*inputs), inputs
    assert_close(results, (reference(*same), same), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_values_through_functions_of_two(dtype):
    def model(x, y):
        return (
            *(f(x, y) for f in (torch.atan2, torch.pow, torch.fmod, torch.remainder, torch.hypot)),
            *(f(x, y) for f in (torch.floor_divide, torch.fmax, torch.copysign, torch.logaddexp)),
            *(f(x) for f in (torch.sin, torch.cos, torch.atan, torch.asin, torch.acos, torch.erf)),
            *(f(x) for f in (torch.sinh, torch.cosh, torch.asinh, torch.acosh, torch.atanh)),
            *(x * 0, x + 0, x - x, x / x, x.log2(), x.tanh(), x.clamp(y, y + 1), 1 / (x * 1 - 0)),
        )

    check(model, *torch.cartesian_prod(SPECIAL, SPECIAL).to(dtype).T.contiguous(), interpret=False)


def test_nan_survives_reductions_pooling_and_sorting():
    def model(x):
        return (
            *(*x.max(-1), *x.min(2), *x.cummax(-1), x.argmax(), x.amin((0, 1)), x.logsumexp(-1)),
            *(*F.max_pool2d(x, 2, return_indices=True), *F.adaptive_max_pool2d(x, 3, True)),
            *(F.max_pool2d(x, 3, 1, 1), F.avg_pool2d(x, 2), x.topk(3).values, x.median(-1).values),
            *(*x.sort(stable=True), *x.sort(dim=1, descending=True, stable=True)),
        )

    check(model, SPECIAL[torch.randint(len(SPECIAL), (1, 17, 4, 6))], interpret=False)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_does_not_vanish_in_a_product_with_zero_weights(bad):
    layers = [nn.Conv2d(3, 4, 3), nn.Conv2d(3, 3, 3, groups=3), nn.ConvTranspose2d(3, 2, 3, 2)]
    layers.append(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval())
    for layer in layers:
        nn.init.zeros_(layer[1].weight if isinstance(layer, nn.Sequential) else layer.weight[0])
    x = torch.randn(1, 3, 9, 9)
    x[0, 0, 4, 4] = bad
    check(lambda x: [layer(x) for layer in layers], x, interpret=False)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_at_their_limits(dtype):
    def model(a, b):
        return (
            *(a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a.abs(), -a, a**3),
            *(a << b, a >> b, a ** (b & 7), a.float(), a.sum(), a.sign(), a[None] @ b[:, None]),
        )

    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = torch.tensor(
        [low + 1, high, high - 1, 1, 2, 7, *([-1, -7] if low else [])], dtype=dtype
    )
    check(model, *torch.cartesian_prod(edges, edges).T.contiguous(), interpret=False)


def test_the_lowest_integer_over_minus_one_wraps_and_does_not_trap():
    a, b = torch.full((19,), -(2**63)), torch.full((19,), -1)
    assert_close(tensmith.compile(lambda a, b: (a // b, a % b))(a, b), (a, a * 0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_of_every_16_bit_float(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = every.float()
    between = torch.cat([wide, (wide[1:] + wide[:-1]) / 2, wide * 1.0003, wide * 0.9997])
    results = tensmith.compile(lambda a, b: (a.float(), b.to(dtype), a * a + 1))(every, between)
    assert_close(
        results, (wide, between.to(dtype), every * every + 1), rtol=0, atol=0, equal_nan=True
    )


def test_an_integer_linspace_truncates_its_ends_first():
    check(lambda: torch.linspace(4.3, 1, 50, dtype=torch.int64))


def test_long_sums_and_variances_far_from_zero():
    def model(x):
        return x.sum(), x.var(), x.mean(0), x.var(0), x.flatten().cumsum(0)[-1], x.norm(dim=0)

    x = torch.randn(1 << 16, 20) + 1000
    assert_close(
        tensmith.compile(model)(x), [y.float() for y in model(x.double())], rtol=2e-6, atol=0
    )


def test_overlapping_writes_go_in_order():
    def model(x, i, v):
        return (
            *(x.index_put((i,), v), x.index_put((i,), v, accumulate=True), x.index_add(0, i, v)),
            *(x.scatter(0, i[:, None].expand_as(v), v), x.index_reduce(0, i, v, "amax")),
            x.scatter_reduce(0, i[:, None].expand_as(v), v, "mean", include_self=False),
        )

    check(model, torch.randn(4, 21), torch.tensor([3, 1, 3, 3, 0, 1]), torch.randn(6, 21))


@pytest.mark.parametrize("length", [1, 2, 37, 64])
def test_sorting_keeps_ties_in_order(length):
    def model(x):
        return (
            *x.sort(stable=True),
            *x.sort(descending=True, stable=True),
            x.topk(min(5, length))[0],
        )

    check(model, torch.randint(1, 6, (3, length)).float())


@pytest.mark.parametrize("seed", range(4))
def test_resizing_at_odd_scales(seed):
    draw = random.Random(seed)
    settings = []
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area") * 2:
        amount = draw.choice(
            [
                {"size": (draw.randint(1, 90), draw.randint(1, 90))},
                {"scale_factor": (draw.uniform(0.3, 3), draw.choice([1.05, 2.0, 2.03, 17.3]))},
            ]
        )
        smooth = {"align_corners": draw.random() < 0.3, "antialias": draw.random() < 0.3}
        settings.append({"mode": mode, **amount, **(smooth if mode.startswith("bi") else {})})

    def model(x):
        return [F.interpolate(x, **setting) for setting in settings]

    x = torch.randn(1, 2, 7, 11)
    assert_close(tensmith.compile(model)(x), model(x), rtol=1e-5, atol=1e-5)


def test_folding_never_expands_a_broadcast():
    row, column = torch.randn(1, 4096), torch.randn(4096, 1)

    def model(x):
        return (row * column + row.expand(4096, 4096).contiguous() + x).sum(1)

    fast, x = tensmith.compile(model), torch.randn(4096)
    assert_close(fast(x), model(x), rtol=1e-4, atol=1e-3)
    assert fast._artifact().weights.size < 100_000


@pytest.mark.long
def test_a_tensor_past_two_to_the_31_elements():
    def model(x):
        return x.argmax(), x[-3:] + 1, x.view(-1, 1 << 11).amax(1)[-1]

    x = torch.zeros((1 << 31) + (1 << 11), dtype=torch.uint8)
    x[-2] = 9
    assert [y.tolist() for y in tensmith.compile(model)(x)] == [len(x) - 2, [1, 10, 1], 9]


@pytest.mark.long
def test_no_depth_reaches_the_recursion_limit():
    def model(x):
        for _ in range(400):
            x = (x * 0.99 + 0.5).T
        return x

    x = torch.randn(5, 6)
    assert_close(tensmith.compile(model)(x), model(x))
