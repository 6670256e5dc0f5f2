"""What is fused, and in what order steps run."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import Encoder, relative, sentences
from oracle import check, check_graph, small_integers
from torch import nn

import tensmith
from tensmith.core.dtypes import FLOAT32
from tensmith.core.origin import Origin
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.interpreter import interpret
from tensmith.graph.rewrite import remove_dead_code
from tensmith.passes.hoist_slices import hoist_slices


def names(plan):
    return [step.name for step in plan]


def test_batch_norm_activation_and_residual_join_the_convolution():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

        def forward(self, x):
            return (self.norm(self.conv(x)) + x).relu()

    model = Block()
    model(torch.randn(8, 4, 5, 5))
    (step,) = check(model.eval(), torch.randn(1, 4, 5, 5))
    assert step.modules == ("conv", "norm", "")
    assert step.ops[0] == "aten.convolution.default" and step.ops[-1] == "aten.relu.default"
    assert {origin.file for origin in step.origins} == {__file__}


def test_a_block_of_convolutions_runs_row_by_row_with_no_wide_tensor():
    model = nn.Sequential(
        nn.Conv2d(8, 48, 1), nn.ReLU6(), nn.Conv2d(48, 48, 3, 1, 1, groups=48), nn.Conv2d(48, 8, 1)
    )
    fast = tensmith.compile(model, (torch.randn(1, 8, 56, 56),), threads=2)
    assert names(fast.plan) == ["conv_depthwise_conv"]
    assert fast._artifact().entries["forward"].variants[0].plan.arena_bytes == 0


def test_layer_norm_and_softmax_are_one_step_each():
    def model(x):
        return nn.functional.layer_norm(x * 2, (40,)), (x + 1).softmax(-1)

    assert names(check(model, torch.randn(3, 40))) == ["reduce", "reduce"]


def test_dead_code_and_constants_cost_no_step():
    weights = torch.randn(4, 4)

    def model(x):
        x.exp().sum()
        return x + (weights @ weights).tanh()

    assert [step.ops for step in check(model, torch.randn(4, 4))] == [("aten.add.Tensor",)]


def test_equal_layers_share_their_code():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))
    fast = tensmith.compile(model, (torch.randn(4, 32),))
    assert len(fast.plan) == 6 and "matmul_2" not in fast.source


@pytest.mark.parametrize(
    ("ordered", "expected"),
    [(False, [("mm",), ("add", "mul")]), (True, [("add",), ("mm",), ("mul",)])],
)
def test_ordering_edges_stop_the_fusion_that_would_break_them(ordered, expected):
    g = GraphBuilder()
    a, b = (g.input(name, FLOAT32, (8, 8)) for name in "ab")
    g.origins = (Origin("add"),)
    c = g.apply("add", a, 1)
    g.origins, g.after = (Origin("mm"),), (c,) * ordered
    d = g.add(ops.MatMul(), b, b)
    g.origins, g.after = (Origin("mul"),), (d,) * ordered
    graph = g.finish([d, g.apply("multiply", c, 2)])
    x, y = small_integers(2, 8, 8).numpy()
    plan = check_graph(graph, [x, y], [np.matmul(y, y), (x + 1) * 2], tolerance=0)
    assert [step.ops for step in plan] == expected


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
@pytest.mark.parametrize("rows", [slice(0, 1), slice(-3, None, 2)], ids=str)
@pytest.mark.sample(2)
def test_only_the_rows_that_are_read_are_computed(precision, rows):
    model, inputs = Encoder(), sentences(3)
    inputs[1][0, 15:] = 0
    whole = tensmith.compile(model, inputs, precision=precision)
    part = tensmith.compile(lambda *x: model(*x)[:, rows], inputs, precision=precision)
    assert relative(part(*inputs), whole(*inputs)[:, rows]) < (
        1e-6 if precision == "fp32" else 0.01
    )
    assert sum(x.flops for x in part.plan) < 0.6 * sum(x.flops for x in whole.plan)


@given(st.integers(0, 1 << 30))
def test_a_hoisted_slice_keeps_every_value(seed):
    draw, g, numbers = random.Random(seed), GraphBuilder(), np.random.default_rng(seed)

    def weights(*shape):
        return g.constant(numbers.integers(-2, 3, shape).astype(np.float32))

    nodes = [g.input("x", FLOAT32, (2, 4, 4, 4))]
    for _ in range(6):
        x = nodes[-1]
        steps = [
            lambda x: g.add(ops.MatMul(), x, weights(4, 4)),
            lambda x: g.add(ops.MatMul(), x, draw.choice(nodes)),
            lambda x: g.apply("add", x, draw.choice([*nodes, weights(4, 1), weights(4)])),
            lambda x: g.apply("subtract", x, g.reduce("maximum", x, [draw.randrange(4)])),
            lambda x: g.permute(x, [0, *draw.sample([1, 2, 3], 3)]),
            lambda x: g.reshape(
                g.add(
                    ops.MatMul(),
                    g.reshape(x, draw.choice([(8, 4, 4), (4, 8, 4), (4, 2, 4, 4)])),
                    weights(4, 4),
                ),
                x.shape,
            ),
            lambda x: g.add(
                ops.Attention(0.1), x, draw.choice(nodes), x, weights(draw.choice([1, 4]), 4)
            ),
        ]
        nodes.append(draw.choice(steps)(x))
    cuts = [
        (draw.choice([1, 2, 2, 3]), draw.randrange(3), draw.choice([1, 2]))
        for _ in range(draw.choice([1, 1, 2]))
    ]
    graph = remove_dead_code(g.finish([g.slice(nodes[-1 - n], *cut) for n, cut in enumerate(cuts)]))
    inputs = [numbers.integers(-2, 3, (2, 4, 4, 4)).astype(np.float32)]
    for got, wanted in zip(
        interpret(hoist_slices(graph), inputs), interpret(graph, inputs), strict=True
    ):
        np.testing.assert_allclose(got, wanted, 1e-6, strict=True)


def test_a_border_around_a_result_in_place_counts_only_its_own_bytes():
    x = small_integers(100, 100)
    plan = check(lambda x: nn.functional.pad(x.cumsum(1), (1, 1)).cumsum(0), x, interpret=False)
    assert [step.bytes for step in plan[:2]] == [2 * x.nbytes, 200 * x.itemsize]
