"""What the emitted Triton computes at the edges, and what the emitted module looks like."""

import ast
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu import both_ways
from gpu.harness import BINARIES, assert_same, check, compile_kernels, executable_of
from networks import Encoder, sentences
from oracle import graph_of, small_integers
from torch import nn
from torch.export import Dim
from triton.compiler import make_backend

import tensmith
from examples.ordering_pass import model as three_steps
from examples.ordering_pass import product_in_between
from tensmith.graph.interpreter import interpret
from tensmith.targets.dump import Dump
from tensmith.targets.gpu import loading
from tensmith.targets.gpu.choose_calls import choose_calls
from tensmith.targets.gpu.pipeline import generate
from tensmith.targets.gpu.without_gpu import parse_target

EDGES = [0.0, -0.0, 0.5, -1.5, 2.5, 3.0, -7.25, 40.0, math.inf, -math.inf, math.nan]


def work_in(source):
    """The launches and the calls of PyTorch in `run`, in order."""
    found = re.findall(r"^ +([a-z]+)_\d+\[|= (?:torch|F)\.(?!empty|zeros)(\w+)\(", source, re.M)
    return ["".join(pair) for pair in found]


def functions(x, y):
    unary = (torch.neg, torch.abs, torch.sqrt, torch.round, torch.floor, torch.exp, torch.log)
    unary += (torch.tanh, torch.erf, torch.sin, torch.cos, torch.atan, torch.signbit, torch.relu)
    binary = (torch.div, torch.fmod, torch.maximum, torch.minimum, torch.copysign, torch.le)
    results = [*(f(x).expand(-1, len(y)) for f in unary), *(f(x, y) for f in binary), 1 / -x + y]
    return torch.stack([result.to(x.dtype) for result in results], -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_at_the_edges(dtype, device):
    x = torch.tensor(EDGES, dtype=dtype)
    inputs = x[:, None].to(device), x.to(device)
    got = tensmith.compile(functions, target="cuda")(*inputs)
    limit = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(got, functions(*inputs), rtol=limit, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", BINARIES)
def test_functions_compile_to_accurate_instructions(target):
    def model(x, y, n):
        return functions(x, y), (n // (n - 3) % n).prod(0), x.amax()

    inputs = torch.ones(3, 1), torch.ones(3), torch.ones(5, dtype=torch.int8)
    kernels = compile_kernels(tensmith.compile(model, inputs, target="cuda"), target).values()
    assert all(x.asm[BINARIES[target]] for x in kernels)
    text = "".join(x.asm["ttir"] for x in kernels)
    assert "precise_divf" in text and "precise_sqrt" in text and "arith.divf" not in text


def on_subnormals(x):
    return torch.stack(
        [(-x).floor(), x.ceil(), x.log(), x.log().exp(), x.sqrt(), (x * 3).fmod(x * 2)]
    )


def test_subnormals_are_kept(device):
    x = torch.tensor([2.0**-149, 1e-42, 1e-39, 2.0**-64, 3e-20], device=device)
    got = tensmith.compile(on_subnormals, target="cuda")(x)
    torch.testing.assert_close(got, on_subnormals(x), rtol=1e-5, atol=0)
    assert got[4].equal(x.double().sqrt().float())


def test_no_instruction_flushes_a_subnormal_operand():
    fast = tensmith.compile(functions, (torch.ones(3, 1), torch.ones(3)), target="cuda")
    ptx = "".join(x.asm["ptx"] for x in compile_kernels(fast, "cuda:90").values())
    # libdevice has these two under any setting, on operands that it has scaled or bounded.
    assert set(re.findall(r"\S*\.ftz\S*", ptx)) <= {"ex2.approx.ftz.f32", "rcp.approx.ftz.f32"}
    assert "cvt.rmi.f32.f32" in ptx


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_a_launch_has_the_options_that_its_gpu_takes(hip, interpreter, monkeypatch):
    given = []
    with monkeypatch.context() as patch:
        module = generate(graph_of(torch.floor, torch.ones(3)), Dump(None))
        patch.setattr(torch.version, "hip", hip)
        names = loading.load(module)
    monkeypatch.setattr(loading, "interpret", lambda *launch: given.append(launch[-1]))
    loading.interpreted_run(module, names)([torch.ones(3)], [], (), "cpu", lambda: None)
    options = make_backend(parse_target("hip:gfx942" if hip else "cuda:90")).parse_options(*given)
    assert given[0].items() <= vars(options).items()
    assert not getattr(options, "allow_flush_denorm" if hip else "enable_reflect_ftz")


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_integer_division_never_traps(dtype, device):
    def model(a, b):
        return torch.stack([a.div(b, rounding_mode="trunc"), a // b, a % b, a.fmod(b)])

    a, b = torch.tensor([[7, -7, 7, -7, 0, 9], [2, 2, -2, -2, 5, -1]], dtype=dtype, device=device)
    fast = check(model, a, b, device=device)
    a[0], b[0] = torch.iinfo(dtype).min, -1
    assert fast(a, b)[:, 0].tolist() == [a[0], a[0], 0, 0]
    with pytest.raises(tensmith.TensmithError, match="integer division by zero"):
        fast(a, b * 0)


@pytest.mark.parametrize("shape", [(3, 5), (2, 9001)], ids=["short", "looped"])
def test_rows(shape, device):
    def model(x):
        y = x.nan_to_num()
        return x.amax(1), x.argmin(1), y.softmax(1), F.layer_norm(y, shape[1:]), (y > 3).any(1)

    x = torch.randn(shape)
    x[1, -2] = math.nan
    assert ("for first in range" in check(model, x, device=device).source) == (shape[1] > 4096)


def test_empty_tensors(device):
    def model(x, nothing):
        return x + nothing.sum(0), torch.cat([nothing, x[None]]).half(), nothing.half() * 2

    check(model, torch.randn(3), torch.randn(0, 3), device=device)


def test_sorts_scans_and_scatters(device):
    def model(x, at):
        rows = at[:, None].expand(3, 5)
        peaks = x.scatter_reduce(0, rows, -x[:3], "amax")
        return (
            x.topk(2).values,
            x.cummax(0).values,
            peaks,
            x.index_put((at[1:] - 4,), x[0] @ x.T @ x),
        )

    check(model, small_integers(4, 5), torch.tensor([2, 2, 0]), device=device, tolerance=0)


def test_strides_that_are_formulas(device):
    def model(x):
        return x[:, x.shape[1] // 3 :].tanh() @ x[0, x.shape[1] // 3 :]

    check(model, torch.randn(2, 7), device=device, dynamic_shapes=({1: Dim.AUTO},))


def test_integer_products(interpreter):
    check(torch.matmul, small_integers(2, 3, 4).long(), small_integers(4, 5).long())


def test_loops_and_branches(device):
    def model(x):
        (x,) = torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2 + 1,), (x,))
        return torch.cond(x[0] > x[1], lambda x: x + 1, lambda x: x.flip(0) * 2, (x,))

    fast = tensmith.compile(model, target="cuda")
    for values, expected in (([3, 1], [128, 64]), ([1, 300], [600, 2])):
        assert fast(torch.tensor(values, device=device)).tolist() == expected
    assert not executable_of(fast).module.is_static


def test_ordering_shows_in_the_source(device):
    inputs = torch.randn(8, 8), torch.randn(8, 8)
    assert work_in(check(three_steps, *inputs, device=device).source) == ["mm", "elementwise"]
    fast = check(three_steps, *inputs, device=device, passes=[product_in_between])
    assert work_in(fast.source) == ["elementwise", "mm", "elementwise"]
    assert [x.ops for x in fast.plan] == [
        (f"aten.{x}",) for x in ("add.Tensor", "mm.default", "mul.Tensor")
    ]


def test_libraries_read_views_without_copies():
    source = tensmith.compile(Encoder().half(), sentences(2), target="cuda").source
    assert work_in(source) == [
        *("elementwise", "addmm", "elementwise", "scaled_dot_product_attention"),
        *("reduce", "addmm", "elementwise", "addmm"),
    ]


def test_equal_kernels_are_written_once():
    layers = [x for _ in range(3) for x in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())]
    fast = tensmith.compile(nn.Sequential(*layers), (torch.ones(1, 8, 6, 6),), target="cuda")
    assert work_in(fast.source) == ["elementwise", *("conv2d", "elementwise") * 3]
    first, second = executable_of(fast).module.launches[1:3]
    assert first.kernel == second.kernel and fast.source.count(f"def {first.kernel}(") == 1
    lines = fast.source.splitlines()
    assert [lines[n - 1].count("tl.load") for n in second.origins] == [1, 1, 0]
    assert [origin.module for origin in second.origins.values()] == ["2", "2", "3"]


@pytest.mark.parametrize("axes", [None, ({2: Dim("length", max=64)},)])
def test_causal_attention_needs_no_mask(axes):
    def model(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2)

    fast = tensmith.compile(model, (torch.ones(1, 2, 5, 8),), target="cuda", dynamic_shapes=axes)
    assert "is_causal=True" in fast.source and len(fast.plan) == 1


def test_calls_mean_what_they_replace():
    def model(x, w):
        y = F.conv2d(x, w, padding=1)
        return F.linear(F.scaled_dot_product_attention(y, y, y), x[0, 0], x[0, 0, 0])

    inputs = torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3)
    (result,) = interpret(choose_calls(graph_of(model, *inputs)), [x.numpy() for x in inputs])
    assert_same(torch.from_numpy(np.array(result)), model(*inputs))


def test_offsets_are_wide_only_where_needed():
    def source(rows):
        x = torch.ones(1, 1).expand(rows, 1 << 16)
        return generate(graph_of(lambda x: x.T + 1, x), Dump(None)).source

    assert "tl.program_id(0).to(tl.int64)" in source(1 << 15)
    assert "int64" not in source(1 << 14)


def test_names_stay_text(interpreter):
    model = nn.Sequential()
    model.add_module('a\nraise SystemExit\r"""\\', nn.Tanh())
    source = check(model, torch.randn(3)).source
    assert "raise SystemExit" in source and "SystemExit" not in ast.dump(ast.parse(source))


def test_one_process_compiles_and_interprets():
    both_ways.main()


@pytest.mark.long
def test_also_when_triton_is_imported_for_its_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, both_ways.__file__], env=environment, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_names_of_gpus():
    names = "cuda:80", "hip:gfx90a", "hip:gfx1100"
    assert [parse_target(name).warp_size for name in names] == [32, 64, 32]
    for name in ("cuda", "cuda:sm90", "hip:90", "metal:1"):
        with pytest.raises(tensmith.TensmithError, match="as in cuda:90"):
            parse_target(name)


def test_complex_numbers_are_pairs_and_a_transform_is_a_call(device):
    def model(z, x):
        spectrum = torch.fft.rfft(x) * z.conj()
        sound = spectrum.T.istft(8, 2, window=x[0] ** 2 + 1)
        return spectrum.abs(), torch.fft.ifft(spectrum, dim=0).real, sound, x.view(torch.int16)

    z, x = torch.randn(6, 5, dtype=torch.complex64), torch.randn(6, 8)
    assert "torch.fft.rfft(" in check(model, z, x, device=device).source
    z = z.to(device)
    fast = tensmith.compile(lambda z: (z, z[1:] * 1j), target="cuda")
    torch.testing.assert_close(fast(z.conj()), (z.conj(), z.conj()[1:] * 1j))
