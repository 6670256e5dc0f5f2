"""The language's meaning, and the ways of launching a kernel."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tensmith
import tensmith.language as tl
from tensmith.language.variant import Specialisation
from tensmith.profiler.hatchet import read_hatchet
from tensmith.targets.gpu.without_gpu import interpret

TRITON = "import triton as tensmith\nimport triton.language as tl\n"


@tensmith.jit
def shifted_copy(x, y, n, shift, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i + shift, tl.load(x + i, i < n), i < n)


# Of x, a float32 tile; i, an int32 one; and h, a float16 one.
FORMULAS = [
    *(f"tl.{name}(x)" for name in ("abs", "ceil", "cos", "erf", "exp", "exp2", "floor", "sin")),
    *(f"tl.{name}(x * x + 0.1)" for name in ("log", "log2", "rsqrt", "sqrt", "sigmoid")),
    *(
        "i // 3",
        "i % -3",
        "i / 4",
        "x % 1.5",
        "i << 2 | 1",
        "i >> 1 ^ ~i",
        "-i * x",
        "tl.cdiv(i, 4)",
    ),
    *("h * 0.1", "h / 3", "h + i", "h + x", "(h * h).to(tl.int8)", "i.to(tl.uint8) + 200"),
    *("i.to(tl.int64) * 3000000000", "i.to(tl.uint32) // 7", "x.to(tl.int32, bitcast=True)"),
    *("tl.fma(x, x, 1.0)", "tl.where(i > 0, i, 0.5)", "(x > 0) & (i < 3)", "x.to(tl.float64) / 3"),
    *("tl.sum(i > 0) + i", "tl.max(h, 0) * h", "tl.argmin(i, 0) + i"),
    "tl.min(h, 0, True)[0] + tl.max(i, 0, return_indices=True)[1] + h",
    *("tl.softmax(x)", "tl.reshape(tl.reshape(h, 4, 8).softmax(1), 32)"),
    "tl.load(tl.where(i > 0, xs + c, xs + 31 - c))",
    "(x.to(tl.bfloat16) * i.to(tl.bfloat16)).to(tl.float32)",
    "tl.max(tl.where(i > 0, x, float('nan')), 0) + x",
]


def test_formulas_have_the_values_and_the_types_that_triton_gives(define, either_way):
    text = """
@tensmith.jit
def kernel(xs, results, widths):
    c = tl.arange(0, 32)
    x = tl.load(xs + c)
    i, h = (x * 3).to(tl.int32), x.to(tl.float16)
""" + "".join(
        f"    y = {formula}\n    tl.store(results + {32 * n} + c, y.to(tl.float64))\n"
        f"    tl.store(widths + {n}, y.dtype.primitive_bitwidth + 100 * y.dtype.is_floating())\n"
        for n, formula in enumerate(FORMULAS)
    )
    x = 3 * torch.randn(32)
    ours, theirs = (
        (torch.zeros(len(FORMULAS), 32).double(), torch.zeros(len(FORMULAS)).int())
        for _ in range(2)
    )
    define(text)["kernel"][1,](x, *ours)
    interpret(define(text, TRITON)["kernel"], (1,), (x, *theirs), {})
    for formula, *pairs in zip(
        FORMULAS, zip(*ours, strict=True), zip(*theirs, strict=True), strict=True
    ):
        assert_close(*pairs, rtol=2e-6, atol=1e-6, msg=formula)


def test_integer_tiles_that_are_shorter_than_a_vector():
    x, y = np.arange(3, dtype=np.int32), np.zeros(3, np.int32)
    shifted_copy[2,](x, y, 3, 0, BLOCK=2)
    assert y.tolist() == [0, 1, 2]


def test_returns_helpers_and_three_axes(either_way):
    @tensmith.jit
    def collatz(n):
        if n < 1:
            return -1, 0
        steps, highest = 0, n
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps, highest = steps + 1, max(highest, n)
        return steps, highest

    @tensmith.jit
    def kernel(out, skip: tl.constexpr):
        n = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
        n = n * tl.num_programs(0) + tl.program_id(0)
        if skip is not None and n == skip:
            return
        both = collatz(n)
        for part in tl.static_range(2):
            tl.store(out + 2 * n + part, both[part])

    out = np.full((30, 2), 99, np.int32)
    kernel[lambda arguments: (5, 3, arguments["skip"] - 1)](out, skip=3)
    assert out[[0, 1, 3, 6, 27]].tolist() == [[-1, 0], [0, 1], [99, 99], [8, 16], [111, 9232]]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.bfloat16, torch.int64, torch.float64]
)
def test_types_of_arrays(dtype):
    x, y = (9 * torch.randn(100)).to(dtype), torch.zeros(101, dtype=dtype)
    shifted_copy[2,](x, y, 100, 1)
    assert torch.equal(y[1:], x) and not y[0]


def test_a_tile_is_loaded_before_it_is_stored_over(either_way):
    """Also after a launch that differs only in the addresses."""
    for target in (np.copy, lambda x: x, np.copy, lambda x: x[:]):
        x = np.arange(65.0)
        shifted_copy[1,](x, y := target(x), 64, 1)
        assert y.tolist() == [0, *range(64)]


def test_a_launch_like_an_earlier_one_takes_the_short_way(define, monkeypatch):
    kernel = define("""
        @tensmith.jit
        def kernel(x, n, BLOCK: tl.constexpr = 4):
            i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(x + i, i, mask=i < n)
    """)["kernel"]
    long_ways, run = [], Specialisation.run
    monkeypatch.setattr(Specialisation, "run", lambda *args: long_ways.append(1) or run(*args))
    for n in (10, 10, 9, 10, 9):
        x = np.zeros(10, np.int32)
        kernel[lambda named: (tensmith.cdiv(named["n"], named["BLOCK"]),)](x, n=n, num_warps=4)
        assert x.tolist() == [*range(n), *[0] * (10 - n)]
    assert len(long_ways) == 2


def test_a_changed_global_builds_again(define):
    names = define("""
        VALUE = 1
        @tensmith.jit
        def kernel(x, C: tl.constexpr):
            tl.store(x, 1 / tl.full((), C, tl.float32) * VALUE)
    """)
    x, builds, results = np.zeros(1, np.float32), [], []
    with tensmith.register_pre_compile_hook(lambda: builds.append(1)):
        for names["VALUE"], constant in ((1, 0.0), (1, 0.0), (1, -0.0), (-1, -0.0)):
            names["kernel"][1,](x, constant)
            results.append(x[0])
    assert results == [np.inf, np.inf, -np.inf, np.inf] and len(builds) == 3


def test_a_change_inside_a_module_or_a_container_builds_again(define):
    names = define("""
        import types, numpy
        config = types.ModuleType("config")
        config.GAIN, config.TABLE, WRAPPED, ARRAY = 1, {"a": [1]}, tl.constexpr(1), numpy.ones(2)
        @tensmith.jit
        def kernel(x):
            tl.store(x, config.GAIN * config.TABLE["a"][-1] * WRAPPED * float(ARRAY[1]))
    """)
    changes = "pass", "config.GAIN = 2", "config.TABLE['a'].append(3)", "WRAPPED.value = 5"
    x, builds, results = np.zeros(1, np.float32), [], []
    with tensmith.register_pre_compile_hook(lambda: builds.append(1)):
        for change in (*changes, "ARRAY[1] = 7", "pass"):
            exec(change, names)
            names["kernel"][1,](x)
            results.append(x[0])
    assert results == [1, 2, 6, 30, 210, 210] and len(builds) == 5


def test_a_compiled_model_sees_what_a_kernel_has_written():
    layer, x = torch.nn.Linear(4, 4).eval(), torch.randn(1, 4)
    fast = tensmith.compile(layer, (x,))
    for _ in range(2):
        shifted_copy[1,](torch.randn(16), layer.weight, 16, 0)
        assert_close(fast(x), layer(x))


def test_threads_launch_at_once(examples):
    rows = torch.randn(16, 40, 781)
    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack([*pool.map(examples["softmax"], rows)]), rows.softmax(-1))


def test_it_shows_in_a_profile_under_its_name(tmp_path):
    x, y = np.ones((2, 100), np.float32)
    tensmith.profiler.start(tmp_path / "p")
    for _ in range(3):
        shifted_copy[2,](x, y, 100, 0)
    tensmith.profiler.finalize()
    metrics = read_hatchet(tmp_path / "p.hatchet").root.children["shifted_copy"].metrics
    assert (metrics["count"], metrics["bytes"]) == (3, 2400) and metrics["time (ns)"] > 0


def test_numpy_needs_no_pytorch_and_ctrl_c_ends_a_loop(tmp_path):
    (tmp_path / "script.py").write_text("""
import signal, sys
sys.modules["torch"] = None
import numpy as np, tensmith, tensmith.language as tl

@tensmith.jit
def count(x, step):
    while tl.load(x) < 5:
        tl.store(x, tl.load(x) + step)

x = np.zeros(1)
count[1,](x, 2.0)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    count[1,](np.zeros(1), 0.0)
except KeyboardInterrupt:
    print(x)
""")
    run = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, timeout=60)
    assert (run.stdout, run.stderr) == (b"[6.]\n", b"")


@pytest.mark.parametrize(
    ("n", "shift", "message"),
    [
        (101, 0, "29: shifted_copy reads outside x"),
        (64, 37, "5: shifted_copy writes outside y"),
        (9, -1, "5: shifted_copy writes outside y"),
    ],
)
def test_an_access_outside_its_array_fails_and_touches_nothing(either_way, n, shift, message):
    x, room = np.ones(100), np.zeros(300)
    line = shifted_copy.__wrapped__.__code__.co_firstlineno + 3
    with pytest.raises(tensmith.TensmithError, match=f"test_launches.py:{line}:{message}"):
        shifted_copy[2,](x, room[100 : 200 + (n > 100)], n, shift)
    assert not room[:100].any() and not room[201:].any()


def test_the_interpreter_names_the_offset_and_knows_the_gaps_of_a_view(monkeypatch):
    monkeypatch.setenv("TENSMITH_INTERPRET", "1")
    with pytest.raises(tensmith.TensmithError, match=r"offset 70 of 70, in program \(1, 0, 0\)"):
        shifted_copy[2,](np.ones(70), np.ones(99), 99, 0)
    with pytest.raises(tensmith.TensmithError, match="offset 3 in a gap"):
        shifted_copy[1,](torch.ones(4, 4)[:, :3], torch.ones(12), 12, 0)


def test_exp2_and_log2_over_the_whole_range():
    @tensmith.jit
    def kernel(x, powers, logarithms):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(powers + i, tl.exp2(tl.load(x + i)))
        tl.store(logarithms + i, tl.log2(tl.load(x + i)))

    x = np.arange(0, 1 << 32, 1 << 14, dtype=np.uint32).view(np.float32)
    results = np.empty((2, len(x)), np.float32)
    kernel[len(x) // 1024,](x, *results)
    with np.errstate(all="ignore"):
        exact = np.array([f(x.astype(np.float64)) for f in (np.exp2, np.log2)], np.float32)
    np.testing.assert_allclose(results, exact, rtol=4e-7, atol=2e-45)
    assert (results[0, x == 100], results[1, x == 2.0**-100]) == (2.0**100, -100)


def test_an_extreme_is_nan_only_in_a_row_with_no_number(either_way):
    @tensmith.jit
    def kernel(x, out):
        rows = tl.load(x + 64 * tl.arange(0, 4)[:, None] + tl.arange(0, 64))
        tl.store(out + tl.arange(0, 4), tl.max(rows, 1))
        tl.store(out + tl.arange(4, 8), tl.min(rows, 1))

    x, out = np.full((4, 64), np.nan, np.float32), np.empty((2, 4), np.float32)
    x[1, 5], x[2, [0, 63]], x[3, 17] = -np.inf, (2, -3), np.inf
    kernel[1,](x, out)
    np.testing.assert_array_equal(
        out, [[np.nan, -np.inf, 2, np.inf], [np.nan, -np.inf, -3, np.inf]]
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_mask_of_integers_that_wrap_around(dtype):
    @tensmith.jit
    def kernel(out, start, STEP: tl.constexpr):
        i = tl.arange(0, 64)
        tl.store(out + i, 1, mask=i.to(out.dtype.element_ty) * STEP + tl.load(start) > 0)

    limits = np.iinfo(dtype)
    for step, start in ((limits.max // 3, 12345), (1, limits.max - 20), (-1, limits.min + 40)):
        out, first = np.zeros(64, dtype), np.array([start], dtype)
        kernel[1,](out, first, step)
        assert np.array_equal(out, np.arange(64, dtype=dtype) * dtype(step) + first > 0)
