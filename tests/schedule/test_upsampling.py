"""A 1x1 convolution runs before the upsampling that feeds it."""

import random

import pytest
import torch
from oracle import check, graph_of, optimised
from torch import nn
from torch.nn.functional import interpolate

import tensmith
from tensmith.graph import ops

WIDTH = 40


class Head(nn.Module):
    def __init__(self, prepare, count, **settings):
        super().__init__()
        self.prepare = prepare
        self.conv = nn.Conv2d(count * WIDTH, 12, **{"kernel_size": 1} | settings)
        self.norm = nn.BatchNorm2d(12).eval()

    def forward(self, *levels):
        return self.norm(self.conv(torch.cat([self.prepare(*x) for x in enumerate(levels)], 1)))


def images(*sides):
    return [torch.randn(2, WIDTH, side, side + 1) for side in sides]


def work_of(model, *inputs):
    nodes = optimised(graph_of(model, *inputs)).nodes
    return sum(x.flops for x in nodes if isinstance(x.op, ops.PackedConv))


@pytest.mark.parametrize("seed", range(6))
def test_a_pyramid_is_convolved_at_its_own_sizes(seed):
    draw = random.Random(seed)
    sides = [draw.choice([2, 3, 4]), *draw.choices([2, 4, 9], k=draw.randrange(4))]
    draw.shuffle(sides)
    modes = draw.choices(["nearest", "bilinear", "bicubic", "nearest-exact"], k=len(sides))

    def resized(number, x):
        return x if sides[number] == 9 else interpolate(x, (9, 10), mode=modes[number])

    model, levels = Head(resized, len(sides)), images(*sides)
    check(model, *levels, interpret=False)
    assert work_of(model, *levels) == 2 * 12 * sum(x.numel() for x in levels)


def doubled(x):
    return interpolate(x, scale_factor=2, mode="bilinear")


PICKS = torch.tensor([0, 0, 1, 1, 2, 2, 2, 1, 0])


@pytest.mark.parametrize(
    ("prepare", "settings"),
    [
        (lambda x: doubled(x).relu(), {}),
        (lambda x: doubled(x) + 1, {}),
        (lambda x: doubled(x) + doubled(x * x) * 2, {}),
        (lambda x: x[:, :, PICKS] * torch.arange(float(WIDTH))[:, None, None], {}),
        (lambda x: x[:, :, PICKS] * 2 + x.flip(1)[:, :, PICKS] * 3, {}),
        (lambda x: x[:, :3][:, torch.arange(WIDTH) % 3], {}),
        (lambda x: doubled(x.transpose(0, 3)).transpose(0, 3), {}),
        (doubled, {"kernel_size": 2}),
        (doubled, {"stride": 2}),
        (doubled, {"padding": 1}),
        (doubled, {"groups": 2}),
    ],
)
def test_what_only_looks_alike_keeps_its_values(prepare, settings):
    check(Head(lambda _, x: prepare(x), 1, **settings), *images(3), interpret=False)


def test_with_dynamic_sizes_and_in_int8():
    model = Head(lambda number, x: x if number else doubled(x), 2).eval()

    def levels(side):
        return torch.randn(1, WIDTH, side, 6), torch.randn(1, WIDTH, 2 * side, 12)

    side = torch.export.Dim("side", min=2, max=16)
    fast = tensmith.compile(model, levels(4), dynamic_shapes=({2: side}, {2: 2 * side}))
    small = tensmith.compile(model, precision="int8", calibration=[levels(7) for _ in range(8)])
    with torch.no_grad():
        wanted = model(*(unseen := levels(7)))
        torch.testing.assert_close(fast(*unseen), wanted)
        assert (small(*unseen) - wanted).norm() < 0.03 * wanted.norm()
    assert [sum(x.name.startswith("conv") for x in f.plan) for f in (fast, small)] == [2, 2]
