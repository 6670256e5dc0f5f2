"""Seeded programs on tensors with four axes: on whole numbers, on floats, and to be quantised."""

import math

import torch
import torch.nn.functional as F

MOST_ELEMENTS, MOST_EXTENT = 20_000, 300
LARGEST_WHOLE = 400  # Sums of so many such numbers stay below 2**24, and so are exact in any order.


def weights(*shape):
    """Whole numbers with no short period, behind which a wrong address could hide."""
    return (torch.arange(3, math.prod(shape) + 3) ** 2 % 251 % 5 - 2).float().reshape(shape)


def fractions(*shape):
    """Weights that keep the size of what they multiply."""
    whole = torch.arange(11, math.prod(shape) + 11) ** 2 % 251 - 125
    return whole.reshape(shape) / (72 * math.sqrt(math.prod(shape[1:])))


def like(x, y):
    """`y` cut or repeated to the shape of `x`."""
    if x.shape == y.shape:
        return y
    return y.flatten().repeat(x.numel() // y.numel() + 1)[: x.numel()].view(x.shape)


def layers(make):
    return {
        "linear": lambda x, y, n: F.linear(x, make(1 + n, x.shape[3]), make(1 + n)),
        "conv": lambda x, y, n: F.conv2d(x, make(1 + n, x.shape[1], 3, 3), None, 1 + n % 2, 1),
        "pointwise": lambda x, y, n: F.conv2d(x, make(8 + n, x.shape[1], 1, 1), make(8 + n)),
        "depthwise": lambda x, y, n: F.conv2d(
            x, make(x.shape[1], 1, 3, 3), None, 1, 1, 1, x.shape[1]
        ),
    }


def attention(x, y, n):
    keys = like(x, y)
    mask = (keys[..., :1].mT * 0.5, None, None)[n % 3]
    return F.scaled_dot_product_attention(x, keys, keys - x, mask, is_causal=n % 3 == 1)


# Each step takes two tensors and a small number. These serve whole numbers and floats alike.
PLAIN = {
    "add": lambda x, y, n: x + like(x, y),
    "relu": lambda x, y, n: (x + n % 3 - 1).relu(),
    "concat": lambda x, y, n: torch.cat([x, like(x, y), x + 1][: 2 + n % 2], n % 4),
    "pool": lambda x, y, n: F.max_pool2d(x, 3, 1 + n % 2, 1),
    "pad": lambda x, y, n: F.pad(x, (n % 2, 1, n % 3, 0), value=n % 2),
    "transpose": lambda x, y, n: x.transpose(n % 4, n // 4 % 4),
}
MOVES = {
    "reduce": lambda x, y, n: x.sum(n % 4, keepdim=True),
    "scan": lambda x, y, n: x.cumsum(n % 4),
    "sort": lambda x, y, n: x.sort(n % 4).values,
    "reshape": lambda x, y, n: x.reshape([x.shape[(axis + n) % 4] for axis in range(4)]),
    "slice": lambda x, y, n: x[(slice(None),) * (n % 4) + (slice(n // 4 % 2, None, 1 + n % 3),)],
    "flip": lambda x, y, n: x.flip(n % 4).roll(1, n // 4 % 4),
}
# Steps with a jump are only here, where no rounding can land on its other side.
WHOLE = {
    **PLAIN,
    **MOVES,
    **layers(weights),
    "broadcast": lambda x, y, n: x * x.amax(n % 4, keepdim=True).sign() - y.amin(),
    "where": lambda x, y, n: torch.where(x.long() % 3 == 0, x, like(x, y)),
    "centre": lambda x, y, n: x - x.sum((n % 4, (n + 1) % 4), keepdim=True) % 5,
    "argmax": lambda x, y, n: x + x.argmax(n % 4, keepdim=True),
    "gather": lambda x, y, n: x.gather(n % 4, like(x, y).long() % x.shape[n % 4]),
    "scatter": lambda x, y, n: x.scatter_add(n % 4, like(x, y).long() % x.shape[n % 4], x),
    "gram": lambda x, y, n: x @ (like(x, y) % 7 - 3).mT,
}
FUNCTIONS = (
    *(torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.atan, torch.asinh),
    *(F.gelu, F.silu, F.softplus, F.elu, F.hardswish, F.mish),
    *(lambda x: (-x.abs()).exp(), lambda x: x.abs().log1p(), lambda x: (x * x + 0.5).log()),
    *(lambda x: (x * x + 0.1).rsqrt(), lambda x: (x.abs() + 0.1) ** 0.7),
)
FLOAT = {
    **PLAIN,
    **MOVES,
    **layers(fractions),
    "function": lambda x, y, n: FUNCTIONS[n % len(FUNCTIONS)](x),
    "gate": lambda x, y, n: like(x, y) * FUNCTIONS[n % len(FUNCTIONS)](x),
    "divide": lambda x, y, n: x / (1 + like(x, y).square()),
    "variance": lambda x, y, n: x * (x.var(n % 4, correction=0, keepdim=True) + 0.1).rsqrt(),
    "average": lambda x, y, n: F.avg_pool2d(x, 3, 1 + n % 2, 1, count_include_pad=n % 3 == 0),
    "layer_norm": lambda x, y, n: F.layer_norm(x, x.shape[3:], fractions(x.shape[3]), eps=1e-3),
    "group_norm": lambda x, y, n: F.group_norm(x, math.gcd(x.shape[1], 1 + n), eps=1e-3),
    "rms_norm": lambda x, y, n: F.rms_norm(x, x.shape[3:], eps=1e-3),
    "softmax": lambda x, y, n: (x * (1 + n % 3)).softmax(n % 4),
    "log_softmax": lambda x, y, n: x.log_softmax(n % 4),
    "gram": lambda x, y, n: x @ like(x, y).mT / 4,
    "attention": attention,
    "self_attention": lambda x, y, n: attention(x, x.tanh(), n),
}
# Between the layers, all rounds in only one way, so native code and NumPy reach the same codes.
QUANTISED = {**PLAIN, **layers(fractions)}

_STATIC_AXES = {
    **dict.fromkeys(("conv", "pointwise", "depthwise", "group_norm"), 1),
    **dict.fromkeys(("linear", "layer_norm", "rms_norm", "attention", "self_attention"), 3),
}


def program_of(draw, table, examples, lengths=(6, 14)):
    """A function that suits all the examples. Where their shapes differ, a size is dynamic."""
    values, steps, length = [examples], [], draw.randint(*lengths)
    names = [*table, *layers(None)] if table is QUANTISED else list(table)
    while len(steps) < length:
        name, n = draw.choice(names), draw.randrange(60)
        first = max(0, len(values) - draw.choice([1, 1, 1, 2, 3]))
        second = draw.randrange(len(values))
        if len(examples) > 1 and _shapes(values[first]) != _shapes(values[second]):
            second = first  # `like` would make the sizes static.
        if name in _STATIC_AXES and len({x.shape[_STATIC_AXES[name]] for x in values[first]}) > 1:
            continue
        step = _step(table, name, n % 20, values[first], values[second])
        try:
            results = list(map(step, values[first], values[second]))
        except RuntimeError:
            continue
        # Export takes a size that has shrunk to 1 for static.
        shrinks = name != "reduce" and results[0].shape.count(1) > values[first][0].shape.count(1)
        if all(map(_is_useful, results)) and not (shrinks and len(examples) > 1):
            steps.append((step, first, second))
            values.append(results)

    def model(x):
        values = [x]
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        return tuple(values[n] for n in outputs)

    # No step is dead, and one value is both read and returned.
    read = {first for _, first, _ in steps}
    outputs = [n for n in range(1, length + 1) if n not in read or n == length // 2]
    return model


def _step(table, name, n, *operands):
    """Large whole numbers wrap around. Unlike a clamp, that keeps an error in sight."""
    wraps = [table is WHOLE and any(x.abs().max() > LARGEST_WHOLE for x in xs) for xs in operands]

    def step(*pair):
        x, y = (z % 101 - 50 if wrap else z for z, wrap in zip(pair, wraps, strict=True))
        return table[name](x, y, n)

    return step


def _shapes(tensors):
    return [x.shape for x in tensors]


def _is_useful(x):
    return 1 < x.numel() <= MOST_ELEMENTS and max(x.shape) <= MOST_EXTENT and x.std() > 0.01
