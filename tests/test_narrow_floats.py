"""The generated casts against ml_dtypes, on every code and at every scale, and FP8 in PyTorch."""

import functools
import shutil

import numpy as np
import pytest
import torch
from oracle import RUNNABLE, native
from standalone import ZIG, run_standalone
from torch import nn

import tensmith
from tensmith import builder
from tensmith.builder import ops
from tensmith.cli import main
from tensmith.core.dtypes import FLOAT8S, FLOAT16, FLOAT32, unsigned
from tensmith.core.origin import Origin
from tensmith.graph.builder import GraphBuilder
from tensmith.runtime import host
from tensmith.targets.cpu.isa import NEON

CODES = np.arange(256, dtype=np.uint8)
HALVES = np.arange(65536, dtype=np.uint16).view(np.float16)
SCALES = np.arange(-32, 32, dtype=np.int32)
TORCH_TYPES = [getattr(torch, dtype.name) for dtype in FLOAT8S]
EMULATED = [NEON] if host.architecture() != "aarch64" and shutil.which("qemu-aarch64") else []


def run_on(isa, graph, arrays, folder):
    if isa in RUNNABLE:
        return native(graph, isa).run(arrays)
    compiler = (*ZIG, "-target", "aarch64-linux-musl")
    return run_standalone(graph, isa, arrays, folder, compiler, ("qemu-aarch64",))


def assert_same_bits(result, expected):
    """A NaN of a type that has many may be any of them."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    same = result.view(unsigned(result.dtype)) == expected.view(unsigned(expected.dtype))
    if result.itemsize > 1:
        same |= np.isnan(result) & np.isnan(expected)
    assert same.all(), f"{result[~same][:5]} should be {expected[~same][:5]}"


@functools.cache
def scaled_casts():
    """A loop over all scales, which converts every float16 and every code in each way."""
    ir, expected = builder.Ir(), []
    ir.num_host_transfers = len(SCALES)

    def send(tensor, reference):
        ops.host_store(builder.d2h_stream(tensor.shape, tensor.dtype), tensor)
        expected.append(reference.astype(tensor.dtype))

    def convert():
        scale, factors = ops.host_load(scales), 2.0 ** SCALES[:, None]
        exact = HALVES * factors
        for kind in (builder.float8_143, builder.float8_152):
            codes = CODES.view(kind)
            limit = np.nanmax(codes.astype(float))
            clamped = np.where(np.isinf(exact), exact, exact.clip(-limit, limit))
            send(ops.pow2scale_cast_to_fp8(builder.constant(HALVES), scale, kind), exact)
            send(ops.pow2scale_cast_to_fp8(builder.constant(HALVES), scale, kind, False), clamped)
            for wide in (builder.float16, builder.float32):
                tensor = ops.pow2scale_cast_from_fp8(builder.constant(codes), scale, wide)
                send(tensor, codes.astype(float) * factors)

    with ir.main_graph, np.errstate(all="ignore"):
        scales = builder.h2d_stream([], builder.int32)
        ops.repeat(ir.create_graph(convert), len(SCALES))
    return builder.Session(ir, "reference")._linked().entries["forward"].graph, expected


@pytest.mark.parametrize("isa", RUNNABLE + EMULATED, ids=lambda isa: isa.name)
def test_scaled_casts_equal_ml_dtypes(isa, tmp_path):
    graph, expected = scaled_casts()
    for pair in zip(run_on(isa, graph, [SCALES], tmp_path), expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("isa", RUNNABLE + EMULATED, ids=lambda isa: isa.name)
def test_plain_casts_equal_ml_dtypes(isa, tmp_path):
    with np.errstate(all="ignore"):
        singles = (HALVES[::16].astype(np.float32).view(np.int32)[:, None] + [-1, 0, 1]).ravel()
        noise = np.random.default_rng(0).integers(-(2**31), 2**31, 50_001)
        wide = [HALVES, np.concat([singles, noise]).astype(np.int32).view(np.float32)]
        cases = [(x, kind) for x in wide for kind in FLOAT8S] + [(wide[1], FLOAT16)]
        cases += [(CODES.view(kind), to) for kind in FLOAT8S for to in (FLOAT16, FLOAT32)]
        cases += [(HALVES, FLOAT32)]
        expected = [x.astype(np.float32).astype(kind) for x, kind in cases]
    g = GraphBuilder()
    g.origins = (Origin("cast"),)
    graph = g.finish([g.cast(g.input("x", x.dtype, x.shape), kind) for x, kind in cases])
    for pair in zip(run_on(isa, graph, [x for x, _ in cases], tmp_path), expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_pytorch_casts_and_views_equal_eager(dtype):
    def model(codes, x):
        return codes.float(), x.to(dtype), (x.float() * 3).to(dtype), codes.view(16, 16).T, codes

    inputs = torch.from_numpy(CODES).view(dtype), torch.from_numpy(HALVES)
    for result, expected in zip(tensmith.compile(model)(*inputs), model(*inputs), strict=True):
        assert result.dtype == expected.dtype
        assert_same_bits(result.float().numpy(), expected.float().numpy())

    def bits(codes, raw):
        return codes.view(torch.uint8), raw.view(dtype)

    results = tensmith.compile(bits)(inputs[0], torch.from_numpy(CODES))
    assert [y.view(torch.uint8).tolist() for y in results] == [CODES.tolist()] * 2


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_a_model_with_fp8_weights_runs_from_a_file(dtype, tmp_path):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randint(-4, 5, (32, 16)).to(dtype), False)
            self.scale = nn.Buffer(2.0 ** torch.randint(-2, 2, (1, 32)))

        def forward(self, x):
            plain = x.float() @ (self.weight.float().T * self.scale)
            rows = torch.full((len(x), 1), 0.5)
            scaled = torch._scaled_mm(x, self.weight.T, rows, self.scale, out_dtype=torch.float32)
            return (plain + scaled).to(dtype)

    layer, x = Layer(), torch.randint(-2, 3, (5, 16)).to(dtype)
    expected = layer(x).view(torch.uint8).numpy()
    assert tensmith.verify(layer, (x,))
    tensmith.compile(layer, (x,)).save(tmp_path / "m.tsm")
    np.save(tmp_path / "x.npy", x.view(torch.uint8).numpy())
    paths = [str(tmp_path / name) for name in ("m.tsm", "x.npy", "y.npy")]
    assert main(["run", *paths[:2], "-o", paths[2]]) == 0
    assert (np.load(paths[2]) == expected).all()
