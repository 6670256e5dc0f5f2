"""What is fused, and in what order steps run."""

import numpy as np
import pytest
import torch
from oracle import check, check_graph, small_integers
from torch import nn

import tensmith
from tensmith.core.dtypes import FLOAT32
from tensmith.core.origin import Origin
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder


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
