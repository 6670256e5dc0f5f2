"""What goes to the NPU, in how many regions, and why the rest does not."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Convnet, images, relative
from npu.oracles import delegated
from torch import nn

import tensmith
from tensmith import TensmithError
from tensmith.core.dtypes import BOOL, INT64
from tensmith.core.origin import Origin
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.interpreter import interpret
from tensmith.passes.unroll import unroll
from tensmith.targets.npu.partition import Region


def noise(*shape):
    return lambda: (torch.randn(shape),)


def outline(fast):
    """The operators of each region, and the source operator of each step on the CPU."""
    return [
        " ".join(op.kind for op in x.network.operators)
        if isinstance(x, Region)
        else x.origins[0].op
        for x in fast._latest.whole().delegated.partition.steps
    ]


def reasons(fast):
    return [f"{x.origin.op}: {x.reason}" for x in fast.left_on_cpu]


def test_a_network_is_transposed_only_at_its_start():
    (kinds,) = outline(delegated(Convnet(), lambda: (images(1),)))
    assert kinds.split()[0] == "TRANSPOSE" and kinds.count("TRANSPOSE") == 1
    assert "RELU" not in kinds and "QUANTIZE" not in kinds


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: x * F.relu6(x + 3) / 6, "HARD_SWISH"),
        (lambda x: 1 / (1 + (-x).exp()), "LOGISTIC"),
        (lambda x: torch.maximum(x, x * 0.1), "LEAKY_RELU"),
        (lambda x: x.clamp(max=6).relu(), "RELU6"),
        (nn.PReLU(50), "PRELU"),
        (F.silu, "LOGISTIC MUL"),
        (F.hardsigmoid, "ADD MUL"),
        (nn.GELU("tanh"), "GELU"),
        (lambda x: x.sigmoid() * 1.001, "LOGISTIC MUL"),
        (lambda x: x.clamp(0, 6.001), "QUANTIZE MAXIMUM MINIMUM"),
        (lambda x: x.clamp(max=1e7).relu(), "QUANTIZE MAXIMUM MINIMUM"),
    ],
)
def test_an_activation_is_known_by_its_values(function, kinds):
    fast, (x,) = delegated(function, noise(4, 50)), noise(4, 50)()
    assert outline(fast) == [kinds] and relative(fast(x), function(x)) < 0.03


def test_a_function_that_differs_in_one_place_is_not_taken_for_another():
    fast = delegated(lambda x: torch.where(x == 0.123, 5, x.relu()), noise(4, 50))
    assert "aten.where.self" in outline(fast)
    assert fast(torch.full((4, 50), 0.123)).min() == 5


def test_the_report_has_the_line_and_the_rule():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.wide = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 4, 3, 4, groups=4)
            self.norm, self.last = nn.LayerNorm(3), nn.Linear(3, 5)

        def forward(self, x):
            x = self.wide(self.first(x))
            return self.last(self.norm(x))

    fast, line = delegated(Net(), noise(1, 2, 12, 12)), inspect.getsourcelines(Net.forward)[1]
    assert [(x.origin.module, x.origin.line - line, x.reason) for x in fast.left_on_cpu] == [
        ("wide", 1, "DEPTHWISE_CONV_2D: the stride may be 3 at the most"),
        ("norm", 2, "the NPU has no such operator"),
    ]
    # No part of the layer norm is on the NPU, though that has means and products.
    assert [x for x in outline(fast) if x.isupper()] == [
        "TRANSPOSE CONV_2D TRANSPOSE",
        "RESHAPE FULLY_CONNECTED RESHAPE",
    ]
    assert not delegated(Net(), noise(1, 2, 12, 12), "ethos-u85-256").left_on_cpu[1:]
    with pytest.raises(
        TensmithError, match=r"2 operations would stay.*\n  test_partition.py:\d+  wide"
    ):
        delegated(Net(), noise(1, 2, 12, 12), require_full_delegation=True)


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (nn.Conv2d(4, 4, 1, groups=2), (1, 4, 3, 3), "it must not have groups"),
        (nn.Conv2d(1, 2, 91), (1, 1, 91, 91), "rounded up to 8s, must be below 65,536"),
        (nn.Conv1d(1, 2, 1, 4097), (1, 1, 5000), "may be 4,096 at the most"),
        (nn.Softmax(-1), (2, 10), "a multiple of 8"),
        (nn.Hardswish(), (2, 8), "the NPU has no HARD_SWISH"),
        (nn.Upsample(scale_factor=3), (1, 2, 3, 3), "must grow by 1, 2, 4 or 8"),
        (lambda x: x + x.mT, (5, 1), "one operand must have the result's shape"),
    ],
)
def test_the_rules_of_neutron(model, shape, reason):
    assert any(reason in x for x in reasons(delegated(model, noise(*shape), "imxrt700")))


def test_neutron_gets_one_scale_for_a_linear_layer():
    def scales(target):
        partition = (
            delegated(nn.Linear(4, 6), noise(2, 4), target)._latest.whole().delegated.partition
        )
        return len(partition.regions[0].network.operators[0].inputs[1].steps)

    assert (scales("imxrt700"), scales("ethos-u65-256")) == (1, 6)


def test_regions_are_as_large_as_can_be_without_a_cycle():
    def model(x):
        a, beside = x.tanh(), x.sigmoid()
        return (a.sin() + a) * beside, beside + 1

    assert outline(delegated(model, noise(3, 4))) == [
        "TANH LOGISTIC ADD",
        "aten.sin.default",
        "ADD MUL",
    ]


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ({}, ["aten.sin.default", "TANH LOGISTIC MUL"]),
        ({"mul": "tanh"}, ["aten.sin.default", "TANH LOGISTIC MUL"]),  # which it reads anyway
        ({"tanh": "sigmoid"}, ["aten.sin.default", "LOGISTIC", "TANH MUL"]),
        ({"sin": "tanh", "sigmoid": "sin"}, ["TANH", "aten.sin.default", "LOGISTIC MUL"]),
    ],
)
def test_control_dependencies_are_kept(edges, expected):
    def order(graph):
        nodes = {str(x.target).split(".")[1]: x for x in graph.nodes if x.op == "call_function"}
        tensmith.preserve_node_ordering(graph, {nodes[a]: [nodes[b]] for a, b in edges.items()})

    fast = delegated(lambda x: (x.tanh() * x.sigmoid(), x.sin()), noise(3, 4), passes=[order])
    assert outline(fast) == expected


def test_keep_float_and_mere_movement_stay_on_the_cpu():
    model = nn.Sequential(nn.Linear(4, 4), nn.Flatten(), nn.Linear(12, 4), nn.Linear(4, 2))
    fast = delegated(model, noise(2, 3, 4), keep_float=["0", "2"])
    assert [x.reason[:18] for x in fast.left_on_cpu] == [
        "keep_float names i",
        "it only moves data",
        "keep_float names i",
    ]


MASK, TABLE = torch.ones(20, 20).triu(1), torch.arange(99.0)
DELICATE = {
    "an infinite mask": lambda x: (x.tanh() + (-MASK / 0).nan_to_num(0, neginf=-torch.inf)).softmax(
        -1
    ),
    "BERT's mask": lambda x: (x * 3 + MASK * -10_000).softmax(-1),
    "a scaled mask": lambda x: (x.masked_fill(MASK > 0, -1e9) / 2).softmax(-1),
    "a masked peak": lambda x: x.masked_fill(MASK > 0, -1e9)[None].amax(-1),
    "a low border": lambda x: F.max_pool2d(F.pad(x[None], (1, 1), value=-1e9), 3),
    "a far bound": lambda x: torch.minimum(x, x.abs() * 1e4),
    "a narrow clamp": lambda x: F.hardtanh(x.sin() * 100 + x.cos().floor()).clamp(-0.5, 0.5),
    "boxes beside scores": lambda x: torch.cat([x * 600, x.sigmoid()])[20:],
    "a soft cap": lambda x: (x / 5000).tanh() * 5000,
    "an epsilon": lambda x: (x.relu() + 1e-6).log(),
    "a floor": lambda x: x.clamp(min=1e-5).log(),
    "log of softmax": lambda x: (x * 3).softmax(-1).log(),
    "a norm": lambda x: F.normalize((x - 2).relu()),
    "RMS": lambda x: (
        (y := x * 1.3 ** TABLE[:20, None]) * (y.square().mean(-1, True) + 1e-6).rsqrt()
    ),
    "an index": lambda x: TABLE[(x.abs() * 9 + 1).long()],
    "tiny logits": lambda x: (x * 1e-7).softmax(-1),
}


@pytest.mark.parametrize("name", DELICATE)
@pytest.mark.sample(11)
def test_what_int8_would_ruin_stays_on_the_cpu(name):
    model, (x,) = DELICATE[name], noise(20, 20)()
    result, reference = delegated(model, lambda: (x,), samples=1)(x), model(x)
    assert (result - reference).norm() < 0.05 * reference.norm()


def test_an_embedding_is_normalised_on_the_cpu_but_made_on_the_npu():
    model = Convnet()
    fast = delegated(lambda x: F.normalize(model(x)), lambda: (images(1),))
    assert outline(fast)[0].endswith("FULLY_CONNECTED") and not any(
        map(str.isupper, outline(fast)[1:])
    )


def test_a_clamp_keeps_its_bounds():
    fast, (x,) = delegated(lambda x: (F.hardtanh(x * 5), x * 5), noise(9, 9)), noise(9, 9)()
    assert not fast.left_on_cpu and fast(x)[0].abs().max() == pytest.approx(1, abs=0.005)


def test_a_large_error_is_not_silent():
    with pytest.warns(UserWarning, match="the error is .* on calibration data"):
        delegated(lambda x: (x * 100).sin(), noise(9, 9))


@pytest.mark.parametrize("is_bidirectional", [False, True])
@pytest.mark.long
def test_a_recurrent_layer_is_unrolled(is_bidirectional):
    model = nn.LSTM(4, 8, batch_first=True, bidirectional=is_bidirectional).eval()
    fast, (x,) = delegated(model, noise(2, 5, 4), samples=40), noise(2, 5, 4)()
    assert not fast.left_on_cpu and relative(fast(x)[0], model(x)[0]) < 0.05


def test_an_unrolled_loop_keeps_its_assertions():
    body, g = GraphBuilder(), GraphBuilder()
    body.origins = g.origins = (Origin("loop"),)
    _, n = (body.input(name, INT64, ()) for name in ("turn", "n"))
    body.insist(body.apply("less", n, body.literal(5, INT64)), "too large")
    step = body.finish([body.apply("add", n, body.literal(1, INT64))])
    go = body.literal(True, BOOL)
    step = replace(step, nodes=(*step.nodes, go), outputs=(go, *step.outputs))
    loop = ops.Loop((step,), 1, 3)
    graph = unroll(g.finish(g.results(loop, g.literal(True, BOOL), g.input("n", INT64, ()))))
    assert not any(isinstance(node.op, ops.Loop) for node in graph.nodes)
    assert interpret(graph, [np.array(2)]) == [5]
    with pytest.raises(TensmithError, match="too large"):
        interpret(graph, [np.array(3)])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.tanh, {"precision": None, "calibration": None}, "computes in int8, not in fp32"),
        (torch.tanh, {"precision": "bf16"}, "computes in int8, not in bf16"),
        (torch.tanh, {"calibration": None}, "pass calibration data"),
        (torch.tanh, {"target": "cortex-m55"}, "needs a target with an NPU"),
        (torch.tanh, {"target": "ethos-u55-100"}, "target must be one of .*ethos-u55-128"),
        (torch.tanh, {"delegate": False}, "is an NPU: add --delegate"),
        (torch.tanh, {"fallback": True}, "no PyTorch to fall back on"),
        (nn.Tanh(), {"dynamic_shapes": ({0: torch.export.Dim("rows")},)}, "dynamic: rows"),
        (Counter(), {}, "updates 'calls'"),
        (lambda x: torch.cond(x.sum() > 0, torch.tanh, torch.sin, (x,)), {}, "only a loop with"),
    ],
)
def test_what_is_refused(model, options, message):
    x = torch.randn(3, 4)
    usual = {"target": "ethos-u55-128", "delegate": True, "precision": "int8", "calibration": [x]}
    with pytest.raises(TensmithError, match=message):
        tensmith.compile(model, (x,), **usual | options)
