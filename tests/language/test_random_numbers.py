"""`tl.rand` and its relatives against Triton's, and against Philox's published test vector."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tensmith
import tensmith.language as tl
from tensmith.targets.gpu.without_gpu import interpret

TRITON = "import triton as tensmith\nimport triton.language as tl\n"
DRAWS = """
@tensmith.jit
def kernel(words, uniform, normal, seed, start):
    i = tl.arange(0, 32)
    offsets = start + i
    integers = tl.randint4x(seed, offsets) + (tl.randint(seed, offsets, 7),)
    uniforms = tl.rand4x(seed, offsets) + (tl.rand(seed, offsets),)
    normals = tl.randn4x(seed, offsets) + (tl.random.randn(seed, offsets),)
    for n in tl.static_range(5):
        tl.store(words + 32 * n + i, integers[n])
        tl.store(uniform + 32 * n + i, uniforms[n])
        tl.store(normal + 32 * n + i, normals[n])
"""


@pytest.mark.long
@pytest.mark.parametrize(("seed", "start"), [(0, 0), (-5, -16), (0x7CAFEB0BA, 2**32 - 16)])
def test_the_bits_are_tritons(seed, start, define, either_way):
    ours, theirs = ([torch.zeros(5, 32).long(), *torch.zeros(2, 5, 32)] for _ in range(2))
    define(DRAWS)["kernel"][1,](*ours, seed, start)
    interpret(define(DRAWS, TRITON)["kernel"], (1,), (*theirs, seed, start), {})
    assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[1], theirs[1])
    assert_close(ours[2], theirs[2])


@tensmith.jit
def encrypt(words, seed):
    counter = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    result = tl.philox(seed, *counter)
    for n in tl.static_range(4):
        tl.store(words + n, result[n])


def test_the_known_answer_for_the_digits_of_pi(either_way):
    words = np.array([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], np.uint32)
    encrypt[1,](words, 0x299F31D0_A4093822)
    assert words.tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_uniform_number_is_below_one(dtype, either_way):
    @tensmith.jit
    def kernel(x, y):
        i = tl.arange(0, 4)
        tl.store(y + i, tl.uint_to_uniform_float(tl.load(x + i)))

    y = np.empty(4, np.float32)
    kernel[1,](np.array([0, -1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), y)
    assert y[0] == y[1] == 0 and 0.9999998 < y[2] == y[3] < 1
