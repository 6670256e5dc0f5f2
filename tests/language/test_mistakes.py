"""Each mistake is reported at its place, which ^ marks here."""

import re

import numpy as np
import pytest
import torch

import tensmith
import tensmith.language as tl
from tensmith import TensmithError

MISTAKES = {
    "y = i + ^j": "j is not defined",
    "y = ^tl.arange(0, n)": "must be a constant integer, but is int32: annotate",
    "y = ^tl.arange(0, 24)": "power of two, but is 24",
    "y = ^tl.zeros((2048, 1024), tl.int8)": "over the limit of 1,048,576 elements",
    "y = 'é', ^i + tl.arange(0, 4)": "the shapes [8] and [4] do not broadcast",
    "y = ^tl.laod(x)": "has no laod: did you mean tl.load?",
    "^tl.make_block_ptr(x)": "has no make_block_ptr",
    "^tl.atomic_or(x, 1)": "tl.atomic_or does not take a pointer to float32",
    "^tl.atomic_add(x, i)": "a scalar pointer cannot take float32[8]",
    "^tl.atomic_add(x, 1, sem='strong')": "sem must be one of acquire, release",
    "y = ^tl.rand(0.5, i)": "the seed must be an integer",
    "y = ^tl.philox(1, i.to(tl.int64), 0, 0, 0)": "a counter must have 32 bits",
    "y = ^tl.load(i)": "expected a pointer, got int32[8]",
    "y = ^tl.load(x + i, mask=i)": "a mask must be the result of a comparison",
    "y = ^tl.load(x, maks=n)": "tl.load takes (pointer, mask, other",
    "y = ^x + 0.5": "a pointer moves by integers",
    "y = ^x * 2": "got a pointer to float32",
    "^tl.store(x, i)": "a scalar pointer cannot take float32[8]",
    "y = ^tl.exp(i)": "tl.exp takes floats",
    "y = ^tl.sum(i, 1)": "there is no axis 1 among 1",
    "y = ^tl.dot(i[:, None], i[:, None])": "not int32[8, 1] by int32[8, 1]",
    "y = ^i[0]": "indexed only with : and None",
    "^x[0] = 1": "use tl.store",
    "y = ^i ** 2": "not defined for tiles",
    "y = ^i * 0.5 // 2": "not defined for float32[8]",
    "y = ^tl.where(i < n, x, other)": "both pointers must be into one array",
    "y = ^1 // 0": "ZeroDivisionError",
    "y = ^i.to(tl.int8) + 300": "300 does not fit in int8",
    "y = ^abs(i)": "use tl.abs",
    "y = ^plain(i)": "cannot call plain: give it @tensmith.jit",
    "y = ^[z for z in i]": "does not have this kind of expression",
    "if ^i < n: pass": "a condition must be a scalar, but is int1[8]: use tl.where",
    "^for z in range(n): i += 0.5": "before this loop, but float32[8] after an iteration",
    "^for z in range(n): return": "cannot return from inside a loop",
    "for z in range(n): ^break": "does not have this kind of statement",
    "for z in ^tl.static_range(10**9): pass": "at most 50,000 iterations",
    "for z in range(n): y = z\n    i += ^y": "y has no value here",
    "^if n > 2: x = other": "but one into another array",
    "^assert B == 4, f'B is {B}'": "the assertion fails: B is 8",
}


@pytest.mark.parametrize("marked", MISTAKES)
def test_mistakes(define, marked):
    text = "def plain(x): pass\n@tensmith.jit\ndef kernel(x, other, n, B: tl.constexpr):\n"
    text += f"    i = tl.arange(0, B)\n    {marked}\n"
    before = text[: text.index("^")].split("\n")
    kernel = define(text.replace("^", ""))["kernel"]
    with pytest.raises(TensmithError, match=re.escape(MISTAKES[marked])) as caught:
        kernel[1,](torch.ones(8), torch.ones(8), 5, 8)
    assert f"demo.py:{len(before) + 2}:{len(before[-1]) + 1}: " in str(caught.value)


def test_a_mistake_in_a_helper_shows_its_line_and_the_call(define, tmp_path):
    names = define("""
        @tensmith.jit
        def helper(x):
            return 1 + x.size

        @tensmith.jit
        def kernel(x):
            helper(tl.load(x))
    """)
    with pytest.raises(TensmithError) as caught:
        names["kernel"][1,](np.ones(1))
    assert str(caught.value).replace(f"{tmp_path}/", "").splitlines() == [
        "demo.py:5:16: float64 has no attribute size",
        "    return 1 + x.size",
        "               ^",
        "  called from demo.py:9:5",
    ]


@tensmith.jit
def fill(x, value, N: tl.constexpr = 4):
    tl.device_assert(value != 13, "unlucky */ \n")
    tl.store(x + tl.arange(0, N), value)


X = np.zeros(4)
LAUNCHES = {
    "needs a grid": lambda: fill(X, 1),
    "tuple of one to three": lambda: fill[1](X, 1),
    "has an extent of 1.0": lambda: fill[1.0,](X, 1),
    "has an extent of -1": lambda: fill[-1,](X, 1),
    "over the limit": lambda: fill[1 << 16, 1 << 16](X, 1),
    "missing a required argument: 'value'": lambda: fill[1,](X),
    "multiple values": lambda: fill[1,](X, 1, value=2),
    "argument x of fill is a list": lambda: fill[1,]([0.0], 1),
    "is read-only": lambda: fill[1,](np.broadcast_to(X, 4), 1),
    "negative stride": lambda: fill[1,](X[::-1], 1),
    "elements of complex": lambda: fill[1,](X.astype(complex), 1),
    "elements of >f8": lambda: fill[1,](X.astype(">f8"), 1),
    "x is on meta": lambda: fill[1,](torch.empty(4, device="meta"), 1),
    "plain, dense tensor": lambda: fill[1,](torch.ones(4).to_sparse(), 1),
    "no memory of its own": lambda: torch.vmap(lambda x: fill[1,](x, 1))(torch.ones(2, 4)),
    "does not fit in an int64": lambda: fill[1,](X, 1 << 63),
    "an assertion fails: unlucky": lambda: fill[1,](X, 13),
    "works only in a function that has": lambda: tl.arange(0, 4),
    "must be a plain": lambda: tensmith.jit(lambda x: x),
    "define a kernel in a file": lambda: exec("@tensmith.jit\ndef f(): pass"),
}


@pytest.mark.parametrize("message", LAUNCHES)
def test_bad_launches(message):
    with pytest.raises(TensmithError, match=re.escape(message)):
        LAUNCHES[message]()
