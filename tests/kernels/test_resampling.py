"""Resizing of bytes and at dynamic sizes, and `grid_sample`."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import check
from torch.export import Dim

import tensmith

WAYS = [
    *itertools.product(("bilinear", "bicubic"), (False, True), (False, True)),
    ("lanczos", True, False),
]


def picture(dtype, *sides):
    return torch.randint(0, 256, (2, 3, *sides)).to(dtype)


@pytest.mark.sample(3)
@pytest.mark.parametrize(("mode", "antialias", "corners"), WAYS)
def test_bytes_are_eagers_exactly(mode, antialias, corners):
    def model(x):
        settings = {"mode": mode, "antialias": antialias, "align_corners": corners}
        sized = [F.interpolate(x, size, **settings) for size in ((8, 9), (50, 30), (1, 67))]
        return *sized, F.interpolate(x, scale_factor=(1.02, 0.37), **settings)

    check(model, picture(torch.uint8, 21, 30), interpret=False)


@pytest.mark.sample(3)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize(("mode", "antialias", "corners"), WAYS)
def test_any_size_to_any_size(mode, antialias, corners, dtype):
    def model(x, like):
        settings = {"mode": mode, "antialias": antialias, "align_corners": corners}
        return [F.interpolate(x, size, **settings) for size in ((12, 20), like.shape)]

    axes = {2: Dim("h", min=2), 3: Dim("w", min=2)}, {0: Dim("y", min=2), 1: Dim("x", min=2)}
    fast = tensmith.compile(model, (picture(dtype, 31, 41), torch.empty(9, 7)), dynamic_shapes=axes)
    for sides in ((2, 3, 40, 33), (12, 20, 12, 21), (301, 97, 2, 5), (23, 400, 23, 400)):
        inputs = picture(dtype, *sides[:2]), torch.empty(sides[2:])
        torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=0, atol=255 * 2e-5)


def test_an_infinity_spreads_only_over_its_window():
    x = torch.rand(1, 2, 30, 33)
    x[0, 0, 11, 13], x[0, 1, -1, -1] = math.inf, math.nan
    check(lambda x: F.interpolate(x, (7, 9), mode="bilinear", antialias=True), x)


@pytest.mark.sample(3)
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("sides", [(5, 7), (1, 6), (3, 4, 5), (1, 4, 1)], ids=str)
def test_grid_sample(sides, padding):
    def model(x, grid):
        modes = ("bilinear", "nearest", "bicubic")[: 5 - len(sides)]
        return [
            F.grid_sample(x, grid, m, padding, corners) for m in modes for corners in (False, True)
        ]

    x, grid = torch.randn(2, 9, *sides), torch.randn(2, *(4, 3, 9)[-len(sides) :], len(sides)) * 2
    if min(sides) > 1:
        grid.view(-1)[:21:7] = torch.tensor([math.nan, math.inf, -math.inf])
    result = tensmith.compile(model)(x, grid)
    torch.testing.assert_close(result, model(x, grid), rtol=1e-5, atol=2e-5, equal_nan=True)
