"""Weights in groups: int4, and a Generator's int8."""

import numpy as np
import pytest
import standalone
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import RUNNABLE, graph_of, native, optimised
from torch import nn
from torch.export import Dim

import tensmith
from tensmith import TensmithError
from tensmith.graph.interpreter import interpret
from tensmith.graph.ops.grouped import pack_codes, unpack_codes
from tensmith.quant.groups import GroupedWeights
from tensmith.quant.recipe import Recipe
from tensmith.targets.cpu.isa import ARM_DSP, AVX2, NEON, NEON_DOT

RECIPES = {"int4": Recipe("int4"), "int8": Recipe("int8", int8_in_groups=True)}


class Products(nn.Module):
    """Joined, ragged and tied ones. None reads another, whose last bit could move a rounding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1003, 70)
        self.layers = nn.ModuleList(nn.Linear(70, n) for n in (48, 32, 5, 1003))
        self.layers[3].weight = self.table.weight

    def forward(self, x, ids):
        return self.table(ids), *(layer(x).relu() for layer in self.layers)


def example(rows=7):
    return torch.randn(rows, 70), torch.tensor([[0, 1002, 17]])


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def check(run, recipe, isa):
    model, inputs = Products().requires_grad_(False), example()
    graph, arrays = graph_of(model, *inputs), [x.numpy() for x in inputs]
    meant = interpret(optimised(graph, isa, RECIPES[recipe]), arrays)
    for result, expected, exact in zip(run(graph, arrays), meant, model(*inputs), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
        assert error(result, exact.numpy()) < (0.09 if recipe == "int4" else 0.01)


@pytest.mark.sample(2)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("isa", [*RUNNABLE, ARM_DSP], ids=lambda isa: isa.name)
def test_kernels_compute_what_their_operators_mean(isa, recipe):
    check(lambda graph, x: native(graph, isa, recipe=RECIPES[recipe]).run(x), recipe, isa)


@pytest.mark.long
@standalone.needs_arm
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("isa", [NEON, NEON_DOT], ids=lambda isa: isa.name)
def test_on_arm(isa, recipe, tmp_path):
    def run(graph, arrays):
        how = *standalone.FOR_ARM, RECIPES[recipe]
        return standalone.run_standalone(graph, isa, arrays, tmp_path, *how)

    check(run, recipe, isa)


@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_access_strays(recipe, tmp_path):
    isa = AVX2 if AVX2 in RUNNABLE else RUNNABLE[0]

    def run(graph, arrays):
        how = standalone.SANITIZING, standalone.UNRANDOMISED, RECIPES[recipe]
        return standalone.run_standalone(graph, isa, arrays, tmp_path, *how)

    check(run, recipe, isa)


@given(st.sampled_from([4, 5, 6, 8]), st.integers(0, 99))
def test_codes_survive_packing(bits, seed):
    codes = np.random.default_rng(seed).integers(1 << bits, size=(32, 3, 32), dtype=np.uint8)
    np.testing.assert_array_equal(unpack_codes(pack_codes(codes, bits)), codes)


def restored(weights, bits, importance=None):
    own = GroupedWeights.of(weights, bits, importance)
    scales = own.scales.swapaxes(1, 2).reshape(len(weights), -1, 1) * own.factors[:, None, None]
    return ((unpack_codes(own.codes) - 2.0 ** (bits - 1)) * scales).reshape(weights.shape)


@pytest.mark.parametrize(("kind", "bits"), [("Q4_0", 4), ("Q5_0", 5), ("Q8_0", 8)])
def test_ggufs_blocks_are_not_rounded_again_and_ours_are_closer(kind, bits):
    import gguf

    weights, kind = torch.randn(64, 256).numpy(), gguf.GGMLQuantizationType[kind]
    theirs = gguf.dequantize(gguf.quantize(weights, kind), kind)
    np.testing.assert_array_equal(restored(theirs, bits), theirs)
    assert error(restored(weights, bits), weights) < error(theirs, weights)


@pytest.mark.parametrize("size", [1e-30, 1e-7, 1e30])
def test_the_size_of_a_row_does_not_matter(size):
    weights = torch.randn(16, 64).numpy()
    weights[3], weights[5] = weights[3] * np.float32(size), 0
    back = restored(weights, 4)
    assert error(back[3], weights[3].astype(float)) < 0.1 and not back[5].any()


def test_int4_as_an_option_of_compile(tmp_path):
    model, axes = Products().eval(), ({0: Dim("rows", max=200)}, None)
    fast = tensmith.compile(model, example(), precision="int4", dynamic_shapes=axes)
    names = [step.name for step in fast.plan if step.name.startswith("matmul")]
    assert sorted(names) == ["matmul_int4"] + ["matmul_int6"] * 2
    x, ids = example(131)
    x[5, 69], x[9, 0] = torch.nan, torch.inf
    whole = fast(x, ids)[1]
    assert whole[[5, 9]].isnan().all()
    assert torch.equal(fast(x[100:101], ids)[1], whole[100:101])
    assert error(whole[10:], model(x, ids)[1].detach()[10:]) < 0.09
    with pytest.raises(TensmithError, match="out of range"):
        fast(x, ids + 1)


@pytest.mark.long
def test_calibration_lowers_the_error():
    model, sizes = nn.Linear(256, 64).requires_grad_(False), torch.randn(256).exp()
    data, x = [(torch.randn(64, 256) * sizes,) for _ in range(8)], torch.randn(64, 256) * sizes
    plain, calibrated = (
        error(tensmith.compile(model, (x,), precision="int4", calibration=y)(x), model(x))
        for y in (None, data)
    )
    assert calibrated < 0.85 * plain
