"""Seeded networks of everything that an NPU may take, with settings on both sides of its rules."""

import random

import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = (
    *(F.relu, F.relu6, F.hardtanh, torch.sigmoid, torch.tanh, F.hardswish, F.hardsigmoid, F.silu),
    *(F.elu, F.gelu, nn.GELU("tanh"), nn.LeakyReLU(0.2), nn.Hardtanh(-0.3, 0.7), torch.neg),
)
MOST_ELEMENTS = 20_000


def convolution(r, x, _):
    count, channels = x.ndim - 2, x.shape[1]
    groups = r.choice([1, 1, channels, 2 - channels % 2])
    outputs = groups * r.choice([1, 1, 2] if groups > 2 else [1, 3, 8, 17])
    size, stride, gap = (
        [r.choice(x) for _ in range(count)]
        for x in ([1, 2, 3, 5], [1, 1, 2, 3, 4], [1, 1, 1, 2, 3])
    )
    padding = [r.choice([0, 1, n // 2]) for n in size]
    layer = (nn.Conv1d, nn.Conv2d)[count - 1](channels, outputs, size, stride, padding, gap, groups)
    clamp = r.choice([lambda y: y, F.relu, F.relu6, F.hardtanh, nn.Hardtanh(-0.5, 2)])
    layer.requires_grad_(False).weight.mul_(2)
    return lambda x, _: clamp(layer(x))


def linear(r, x, _):
    layer = nn.Linear(x.shape[-1], r.choice([1, 5, 16]), r.random() < 0.7).requires_grad_(False)
    return lambda x, _: layer(x)


def pool(r, x, _):
    kind, size = r.choice(["max", "avg"]), r.choice([2, 3, 5])
    settings = {
        "stride": r.choice([1, 2, 4]),
        "padding": r.choice([0, 1]),
        "ceil_mode": r.random() < 0.2,
    }
    if kind == "avg":
        settings["count_include_pad"] = r.random() < 0.8
    return lambda x, _: getattr(F, f"{kind}_pool{x.ndim - 2}d")(x, size, **settings)


def reduction(r, x, _):
    axes = r.choice([range(2, x.ndim), r.sample(range(x.ndim), r.randint(1, 2))])
    function = torch.amax if axes == range(2, x.ndim) and r.random() < 0.3 else torch.mean
    keeps = r.random() < 0.7
    return lambda x, _: function(x, tuple(axes), keeps)


def arithmetic(r, x, _):
    function = r.choice([torch.add, torch.add, torch.sub, torch.mul, torch.maximum])
    shape = [r.choice([1, extent]) for extent in x.shape[r.randrange(x.ndim) :]]
    constant, number = torch.randn(shape), r.uniform(-2, 2)
    return r.choice(
        [
            lambda x, other: function(x, other),
            lambda x, other: function(other, x.tanh()),
            lambda x, _: function(constant, x),
            lambda x, _: x / (3 + number) + number,
            lambda x, _: x * x.mean(tuple(range(2, x.ndim)), True).sigmoid(),
        ]
    )


def movement(r, x, _):
    axis, order = r.randrange(1, x.ndim), [0, *r.sample(range(1, x.ndim), x.ndim - 1)]
    margins, fill = (
        [r.randrange(3) for _ in range(2 * r.randint(1, x.ndim - 1))],
        r.choice([0, 0, 1.5]),
    )
    return r.choice(
        [
            lambda x, other: torch.cat([x, other.sigmoid(), x * 2], axis),
            lambda x, other: torch.cat([other, x], axis),
            lambda x, _: x.permute(order),
            lambda x, _: F.pad(x, margins, value=fill),
            lambda x, _: x.narrow(axis, 1, x.shape[axis] - 1),
            lambda x, _: x.flatten(2) if x.ndim == 4 else x.unflatten(2, (2, -1)),
            lambda x, _: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
        ]
    )


def resize(r, x, _):
    mode, factor = (
        r.choice(["nearest", "nearest-exact", "linear", "aligned"]),
        r.choice([2, 2, 3, 4]),
    )
    is_aligned = mode == "aligned"
    size = [(n - is_aligned) * factor + is_aligned for n in x.shape[2:]]
    if mode.startswith("nearest"):
        return lambda x, _: F.interpolate(x, size, mode=mode)
    return lambda x, _: F.interpolate(
        x, size, mode="bi" * (x.ndim - 3) + "linear", align_corners=is_aligned
    )


def activation(r, x, _):
    slopes = torch.randn(x.shape[1])
    function = r.choice([*ACTIVATIONS, lambda y: F.prelu(y, slopes)])
    return lambda x, _: function(x)


def softmax(r, x, _):
    axis = r.randrange(1, x.ndim)
    assert x.shape[axis] < 500  # LiteRT aborts if a row's weights add up to 512.
    return lambda x, _: (x * 3).softmax(axis)


KINDS = (
    *[convolution] * 4,
    *[activation, arithmetic, movement] * 2,
    linear,
    pool,
    reduction,
    resize,
    softmax,
)


def random_network(seed, length=10):
    """A function that gives every third value on its way too, and one that makes its inputs."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    sides = [r.randint(4, 14) for _ in range(r.choice([1, 2, 2, 2]))]
    shape = r.choice([1, 1, 1, 2]), r.choice([1, 3, 8]), *sides
    values, steps = [torch.randn(shape)], []
    while len(steps) < length:
        x, source = values[-1], r.randrange(len(values))
        try:
            step = r.choice(KINDS)(r, x, values[source])
            y = step(x, values[source])
        except (AssertionError, RuntimeError, ValueError, IndexError):
            continue
        if y.ndim in (3, 4) and 8 <= y.numel() <= MOST_ELEMENTS and y.std() > 0.02:
            steps.append((step, source))
            values.append(y)

    def network(x):
        values = [x]
        for step, source in steps:
            values.append(step(values[-1], values[source]))
        return values[length:0:-3]

    return network, lambda: (torch.randn(shape),)
