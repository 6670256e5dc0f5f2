"""Values at which a plain formula goes wrong: constant rows, huge ones, hidden NaN, 16 bits."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import check, graph_of
from torch.testing import assert_close

import tensmith
from tensmith import builder
from tensmith.frontends.torch.dtypes import to_array
from tensmith.graph.interpreter import interpret


def norms(x, eps=1e-12):
    return (
        F.layer_norm(x, x.shape[-1:], eps=eps),
        F.group_norm(x, 2, eps=eps),
        F.instance_norm(x, eps=eps),
        F.batch_norm(x.transpose(0, 1), None, None, training=True, eps=eps),
    )


@pytest.mark.parametrize("length", [771, 20_000])
def test_norms_and_variances_of_a_constant_row_are_zero(length):
    def model(x):
        return *norms(x), x.var(-1), *torch.std_mean(x, -1)

    values = torch.tensor([1000.1, 3.3, -7e-5, 1e18, *torch.randn(12).mul(9).exp()])
    x = values[:, None, None].repeat(1, 4, length)
    *spreads, means = tensmith.compile(model)(x)
    assert [y.abs().max() for y in spreads] == [0] * 6
    assert means.equal(x[..., 0])


def test_norms_of_a_nearly_constant_row_are_as_good_as_its_mean_can_be():
    x = 1000.1 + 0.01 * torch.randn(3, 4, 771)
    half_a_last_place = 2.0**-15 / 0.01
    for result, exact in zip(tensmith.compile(norms)(x), norms(x.double()), strict=True):
        assert_close(result.double(), exact, rtol=0, atol=1.2 * half_a_last_place)


def test_the_builders_norms_of_a_constant_row_are_zero():
    ir = builder.Ir()
    with ir.main_graph:
        rows, results = (
            f([2, 768], builder.float32) for f in (builder.h2d_stream, builder.d2h_stream)
        )
        weight, bias = (builder.constant(np.full(768, n, np.float32)) for n in (1, 0))
        builder.ops.host_store(
            results, builder.ops.layer_norm(builder.ops.host_load(rows), weight, bias)
        )
    assert not builder.Session(ir).run({rows: np.full((2, 768), 1000.1, np.float32)})[results].any()


def test_a_norm_is_one_stage_whatever_reads_it():
    def model(x):
        return F.layer_norm(x, [40]).transpose(0, 1) * 2, x.var(-1)

    assert [step.name for step in check(model, torch.randn(3, 5, 40))].count("reduce") == 2


def test_variances_do_not_overflow_or_vanish_on_the_way():
    def model(x):
        return x.var(-1), x.std(-1), *torch.var_mean(x, -1, correction=0), x.std(1), x[1].var()

    scales = torch.tensor([1e-25, 1e18, 1e19, 1e30])[:, None, None]
    x = torch.randn(4, 3, 771) * scales
    assert_close(tensmith.compile(model)(x), model(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_hidden_key_spoils_the_rows_that_it_spoils_in_eager(dtype):
    def model(q, k, v):
        earlier = torch.ones(5, 7).tril().bool()
        return (
            F.scaled_dot_product_attention(q, k, v, is_causal=True),
            F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True),
            F.scaled_dot_product_attention(q[0], k[0], v[0], is_causal=True),
            F.scaled_dot_product_attention(q, k, v, earlier),
            F.scaled_dot_product_attention(q, v, k, is_causal=True).isfinite(),
        )

    q, (k, v) = torch.randn(1, 2, 5, 8, dtype=dtype), torch.randn(2, 1, 2, 7, 8, dtype=dtype)
    k[0, 0, 3], k[0, 1, 6] = math.nan, math.inf
    references = model(q, k, v)
    assert references[0].isnan().any(-1).sum() == 2
    assert_close(tensmith.compile(model)(q, k, v), references, equal_nan=True)
    meaning = interpret(graph_of(model, q, k, v), [x.numpy() for x in (q, k, v)])
    assert_close(meaning, [y.numpy() for y in references], equal_nan=True)


def with_a_scalar(x, y, s):
    return (
        *(x + s, s + x, x - s, s - x, x * s, s * x, torch.mul(s, x), x / s, s / x, torch.div(s, x)),
        *(x.abs() ** s, s**x, x**3, x**-2, x % s, s % x, x.fmod(s), x * 30 // s, s // (x / 30)),
        *(x * 30 // y, torch.div(x * 30, y, rounding_mode="trunc"), x + 257, x.clone().add_(s)),
        *(x.add(y, alpha=0.3137), x.sub(s, alpha=1.7), torch.rsub(x, s, alpha=1.7)),
        *(x * 0 + s == s, x * 0 + s < s, x.clamp(-s, s), torch.where(x > 0, x, s), x.lerp(y, s)),
        *(f(x, torch.as_tensor(s)) for f in (torch.atan2, torch.hypot, torch.logaddexp)),
        *(x.addcmul(y, torch.as_tensor(s), value=1.7), F.leaky_relu(x, 0.3137)),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_scalar_beside_16_bits_is_rounded_where_eager_rounds_it(dtype, is_tensor):
    def model(x, y, s):
        return with_a_scalar(x, y, s if is_tensor else 0.3137)

    inputs = *(torch.randn(2, 256) * 2).to(dtype), torch.tensor(0.3137)
    results = interpret(graph_of(model, *inputs), list(map(to_array, inputs)))
    for number, (result, expected) in enumerate(zip(results, model(*inputs), strict=True)):
        np.testing.assert_array_equal(result.astype(float), expected.double(), f"result {number}")


def test_a_dynamic_size_beside_16_bits_is_rounded_too():
    def model(x):
        return x + x.shape[0]

    x = torch.randn(257).bfloat16()
    fast = tensmith.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=999)},))
    assert fast(x).equal(model(x))


def test_widened_floats_are_compared():
    check(lambda a, b: a.double().maximum(b.double()), *torch.randn(2, 39))
