"""What a kernel becomes: kernel IR for a CPU, and a `triton.jit` function for a GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton.language
from oracle import small_integers
from torch.testing import assert_close

import tensmith.language as tl
from tensmith import TensmithError
from tensmith.kernel import ir
from tensmith.kernel.interpreter import interpret
from tensmith.kernel.verifier import verify_procedure
from tensmith.language.to_triton import TritonConverter
from tensmith.language.variant import Specialisation
from tensmith.library.jit.lowering import lower_alone
from tensmith.targets.cpu.isa import AVX512
from tensmith.targets.cpu.kernels import _lane_stride
from tensmith.targets.gpu import without_gpu


@pytest.fixture
def programs(monkeypatch):
    """Launches run in the kernel IR's interpreter, which sees every stray access."""
    found = []

    def run(variant, grid, arrays, numbers):
        tiles = variant.program
        found.append(program := lower_alone(tiles, AVX512.machine(2), tiles.written))
        flat = [np.asarray(x).reshape(-1) for x in arrays]
        sizes = (*grid, *map(len, flat), *numbers)
        verify_procedure(ir.Procedure(program.steps, (), (), {}, program.dimensions, ()))
        interpret(program, flat, dict(zip(program.dimensions, sizes, strict=True)))

    monkeypatch.setattr(Specialisation, "run", run)
    return found


def plain_vector_loads(program):
    return [
        x
        for x in ir.walk(program.kernels[0].body)
        if isinstance(x, ir.Load) and x.buffer.space is ir.Space.GLOBAL and not x.mask
        if (lane := ir.lane_of(x.offset)) and _lane_stride(x.offset, lane) == 1
    ]


def test_a_vector_add_is_plain_loads_and_needs_no_scratch(examples, programs):
    a, b = torch.randn(2, 1100)
    assert torch.equal(examples["add"](a, b), a + b)
    assert len(plain_vector_loads(programs[0])) == 2
    assert all(x.space is ir.Space.GLOBAL for x in programs[0].kernels[0].buffers)


def test_pointers_that_advance_or_wrap_still_give_plain_loads(define, programs):
    kernel = define("""
        @tensmith.jit
        def kernel(a, b, c, n, k):
            i = tl.arange(0, 16)
            left, right = a + i[:, None] * k + i[None, :], b + i[:, None] * n + tl.arange(0, 32) % n
            sums = tl.zeros((16, 32), tl.float32)
            for _ in range(k // 32):
                for _ in range(2):
                    sums += tl.dot(tl.load(left), tl.load(right))
                    left += 16
                    right += 16 * n
            tl.store(c + i[:, None] * n + tl.arange(0, 32), sums, tl.arange(0, 32) < n)
    """)["kernel"]
    a, b, c = small_integers(16, 64), small_integers(64, 20), torch.empty(16, 20)
    kernel[1,](a, b, c, 20, 64)
    assert torch.equal(c, a @ b)
    assert len(plain_vector_loads(programs[0])) == 2
    # Two operands, and for each loop one tile of sums, which the product updates in place.
    assert sum(x.space is ir.Space.SHARED for x in programs[0].kernels[0].buffers) == 4


@pytest.fixture
def in_triton(monkeypatch):
    """Launches take the way of a GPU's, as far as Triton's interpreter and compiler."""
    launches = []

    def run(variant, grid, arrays, numbers):
        with variant.in_triton(arrays, numbers) as launch:
            launches.append(launch)
        without_gpu.interpret(launch[0], tuple(grid), *launch[1:])

    monkeypatch.setattr(Specialisation, "run", run)
    return launches


def test_the_examples_go_to_triton(examples, in_triton):
    x, y = torch.randn(2, 20, 20)
    assert_close(examples["add"](x, y), x + y)
    assert_close(examples["softmax"](x), x.softmax(-1))
    assert_close(examples["layer_norm"](x, y[0]), F.layer_norm(x, (20,), y[0]))
    assert_close(examples["matmul"](x, y), x @ y)
    expected = F.scaled_dot_product_attention(x, y, x, is_causal=True)
    assert_close(examples["attention"](x, y, x, causal=True), expected)
    for launch in in_triton[:3]:
        assert without_gpu.compile_for(*launch, "cuda:90").asm["cubin"]


@pytest.mark.long
def test_atomics_random_numbers_and_softmax_go_to_triton(examples, in_triton, monkeypatch):
    x, dy = torch.randn(2, 20, 20)
    assert_close(examples["persistent_softmax"](x), x.softmax(-1))
    dropped = examples["drop"](x, 0.5, 3)
    _, means, scales = examples["normalise"](x, x[0], x[1])
    gradients = examples["gradients"](x, x[0], means, scales, dy)
    texts = "".join(without_gpu.compile_for(*x, "cuda:90").asm["ttir"] for x in in_triton)
    assert "tt.atomic_cas" in texts and "tt.mulhiui" in texts
    monkeypatch.undo()
    assert torch.equal(dropped, examples["drop"](x, 0.5, 3))
    assert_close(gradients, examples["gradients"](x, x[0], means, scales, dy))


def test_all_of_the_language_has_a_name_in_triton():
    for name in tl.__all__:
        assert TritonConverter().of(getattr(tl, name)) is getattr(triton.language, name), name


def test_the_names_around_a_kernel_go_with_it(define, in_triton):
    names = define("""
        import types
        from tensmith.language import zeros, float16 as half
        WIDTH, SHIFT = 4, tl.constexpr(0.5)

        @tensmith.jit
        def doubled(x):
            return x * 2

        helpers = types.ModuleType("helpers")
        helpers.doubled = doubled

        def make(gain):
            @tensmith.jit
            def kernel(x, y, THEN: tl.constexpr, KIND: tl.constexpr = tl.int32):
                i = tl.arange(0, WIDTH)
                value = THEN(helpers.doubled(tl.load(x + i).to(KIND))).to(half)
                value = value * gain + SHIFT + zeros((WIDTH,), tl.float32)
                tl.store(y + i, tl.math.floor(value))
            return kernel
    """)
    x, y = torch.tensor([1.5, 2, 3, -4]), torch.empty(4)
    names["make"](3)[1,](x, y, names["doubled"], num_warps=2)
    assert y.tolist() == [12, 24, 36, -48]
    assert without_gpu.compile_for(*in_triton[0], "hip:gfx942").metadata.num_warps == 2


def test_a_kernel_keeps_subnormals_in_triton(define, in_triton, monkeypatch):
    kernel = define("""
        @tensmith.jit
        def kernel(x):
            v = tl.load(x)
            tl.store(x, tl.floor(v) + tl.ceil(v) + tl.log(v) + tl.exp(v) + tl.sqrt(v) + tl.rsqrt(v))
    """)["kernel"]
    kernel[1,](torch.ones(1))
    ptx = without_gpu.compile_for(*in_triton[0], "cuda:90").asm["ptx"]
    assert "cvt.rmi.f32.f32" in ptx and ".ftz" not in ptx
    monkeypatch.setattr(torch.version, "hip", "7.0")
    kernel[1,](torch.ones(1), num_warps=2)
    assert in_triton[1][2] == {"num_warps": 2}


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942"])
def test_an_assertion_goes_to_triton(target, define, in_triton):
    define("""
        @tensmith.jit
        def kernel(x):
            n = tl.load(x)
            tl.device_assert(n > 0, "not positive")
            tl.store(x, n * n)
    """)["kernel"][1,](torch.ones(1, dtype=torch.int32))
    text = without_gpu.compile_for(*in_triton[0], target).asm["ttir"]
    assert text.count("tt.assert") == 1 and "not positive" in text


def test_what_triton_refuses_is_reported_at_its_place(define):
    names = define("""
        if True:
            @tensmith.jit
            def helper(x):
                return 1 + tl.exp(x)

        @tensmith.jit
        def kernel(x):
            tl.store(x, helper(tl.load(x)))
    """)
    x = torch.ones(1).half()
    names["kernel"][1,](x)
    (variant,) = names["kernel"]._variants.values()
    with (
        pytest.raises(TensmithError, match=r"demo.py:6:20: Triton refuses this: .*fp16"),
        variant.in_triton([x], []) as launch,
    ):
        without_gpu.compile_for(*launch, "cuda:90")
