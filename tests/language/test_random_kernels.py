"""Random kernels, compiled and in NumPy, against the same source in Triton's interpreter."""

import os
import random

import pytest
import torch
from oracle import RUNNABLE

from tensmith.targets.gpu.without_gpu import interpret

TRITON = "import triton as tensmith\nimport triton.language as tl\n"
SEEDS = int(os.environ.get("RANDOM_GRAPHS", "8"))
LENGTH = 20_000

# All values stay small whole numbers, so that every order of additions gives the same bits.
# A and B stand for tiles, P for pointers, M for a mask and S for a scalar.
VALUES = [
    *("A + B", "A - B * 2", "tl.maximum(A, B)", "tl.where(M, A, B)", "tl.where(A < B, A, 1.0)"),
    *("A - tl.max(B, 1)[:, None]", "A + tl.sum(B, 0)[None, :]", "A + tl.min(B) + S"),
    *("A + tl.argmax(B, 1, keep_dims=True)", "tl.cumsum(A, 1)", "tl.cumsum(A, 0)"),
    *(
        "tl.reshape(tl.trans(A), (R, C))",
        "A.to(tl.int32) // 3 + B",
        "A % 3",
        "A.to(tl.float16) * B",
    ),
    *(
        "A + tl.dot(tl.dot(A, tl.trans(B)), B)",
        "tl.dot(A, tl.dot(B.T, A), B)",
        "(A if S > 2 else B)",
    ),
    *(
        "A + tl.max(tl.load(P, M, -5.0), 1)[:, None]",
        "tl.load(P)",
        "tl.load(P, M, 7.0) + A",
        "tl.load(P, M, A)",
        "tl.load(P, M) * tl.load(x + c)",
    ),
    *("tl.load(x + tl.abs(A).to(tl.int32) * n + c, M, -1)", "tl.load(own, M, 3.0) + A"),
]
POINTERS = ["p", "q", "x + r * n + c % n", "x + c * n + r", "x + 999 - c + r", "x + r * 0 + c * n"]
MASKS = [
    *("(c < n)", "((r < 5) & (c <= n))", "(c >= S)", "(c * n < 99 + r)", "(c % 2 == 0)"),
    *("((c < n) | (r > 3))", "(u > 0)", "(r + c < 2 * n)", "(S + r * 0 > 1)", "(c + r != n)"),
]
SCALARS = ["s", "n // 4", "tl.program_id(0)", "tl.load(x + s).to(tl.int32)"]
TILES = ["u", "v", "w"]


def expression(draw, text):
    for letter, choices in (
        ("P", POINTERS),
        ("M", MASKS),
        ("S", SCALARS),
        ("A", TILES),
        ("B", TILES),
    ):
        text = text.replace(letter, f"({draw.choice(choices)})")
    return text


def statements(draw, depth):
    for _ in range(draw.randint(2, 4)):
        target, other = draw.sample(TILES, 2)
        match draw.randrange(12 if depth < 2 else 9):
            case 0:
                yield f"{target}, {other} = {other}, {target}"
            case 1:
                yield expression(draw, "tl.store(own, A, M)")
            case 2:
                yield draw.choice(["p += n", "q = q + s", "p, q = q, p", "s = (s + 1) % 7"])
            case 3:
                yield f"{target} += {other} * 0.0 + 1"
            case 9:
                yield draw.choice(
                    [f"for i{depth} in range({x}):" for x in ("s % 3", "2", "n, 4, -9")]
                )
                yield from (f"    {line}" for line in statements(draw, depth + 1))
            case 10:
                for head in (expression(draw, "if S % 2 == 0:"), "else:"):
                    yield head
                    yield from (f"    {line}" for line in statements(draw, depth + 1))
            case 11:
                yield from (f"j{depth} = 0", f"while j{depth} < s % 3 and j{depth} < 2:")
                yield from (
                    f"    {line}" for line in (*statements(draw, depth + 1), f"j{depth} += 1")
                )
            case _:
                yield f"{target} = tl.clamp({expression(draw, draw.choice(VALUES))}, -9.0, 9.0)"


def kernel_text(draw):
    lines = [
        "r, c, s = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :], tl.program_id(0)",
        "own = y + (s * 4 * R + r) * C + c",
        "p, q = x + r * n + c, x + (r + s) * C + c",
        "u, v, w = tl.load(p), tl.load(q, c < n, 2.0), tl.zeros((R, C), tl.float32) + c % 5",
        *statements(draw, 0),
        *statements(draw, 0),
        *(f"tl.store(own + {n} * R * C, {tile})" for n, tile in enumerate(TILES, 1)),
    ]
    head = "@tensmith.jit\ndef kernel(x, y, n, R: tl.constexpr, C: tl.constexpr):"
    return "\n    ".join([head, *lines]) + "\n"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_kernels(seed, define, monkeypatch):
    draw = random.Random(seed)
    text, x = kernel_text(draw), torch.randint(-3, 4, (LENGTH,)).float()
    shape = {"R": draw.choice([1, 2, 8, 16]), "C": draw.choice([1, 4, 16, 32, 64])}
    n, kernel = draw.choice([2, 5, 16, 21, 40]), define(text)["kernel"]
    expected, compiled, interpreted = torch.ones(3, 3 * 4 * shape["R"] * shape["C"]).unbind()
    interpret(define(text, TRITON)["kernel"], (3,), (x, expected, n), shape)
    monkeypatch.setenv("TENSMITH_ISA", RUNNABLE[seed % len(RUNNABLE)].name)
    kernel[3,](x, compiled, n, **shape)
    monkeypatch.setenv("TENSMITH_INTERPRET", "1")
    kernel[3,](x, interpreted, n, **shape)
    assert (expected != 1).any()
    assert torch.equal(interpreted, expected), text
    assert torch.equal(compiled, expected), text
