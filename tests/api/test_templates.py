"""Decomposing call by call must give what PyTorch's own retrace does."""

import random

import pytest
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.nn import functional

import tensmith
from tensmith.frontends.torch import retracing
from tensmith.frontends.torch.decompositions import decompositions
from tensmith.frontends.torch.examples import fingerprint
from tensmith.frontends.torch.problems import origin_of
from tensmith.frontends.torch.templates import decompose


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections, self.norm = nn.ModuleList(nn.Linear(8, 8) for _ in "qkv"), nn.LayerNorm(8)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            heads = [f(x).unflatten(2, (2, 4)).transpose(1, 2) for f in self.projections]
        y = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2).relu()
        y += x * torch.tensor(0.5)
        return functional.hardswish(self.norm(y), inplace=True)


def exported(depth, is_dynamic=False):
    model = nn.Sequential(*(Block() for _ in range(depth))).eval()
    shapes = ({1: Dim("n", max=64)},) if is_dynamic else None
    with torch.no_grad():
        return torch.export.export(model, (torch.randn(1, 5, 8),), dynamic_shapes=shapes)


def calls_of(program):
    nodes = (x for x in program.graph.nodes if isinstance(x.meta.get("val"), torch.Tensor))
    return [x for x in nodes if x.op == "call_function"]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_graph_is_that_of_a_whole_trace(is_dynamic, monkeypatch):
    program, x = exported(3, is_dynamic), torch.randn(1, 5, 8)
    with torch.no_grad():
        whole = program.run_decompositions(decompositions())
        monkeypatch.delattr(ExportedProgram, "run_decompositions")
        ours = decompose(program)
        assert [*map(fingerprint, calls_of(ours))] == [*map(fingerprint, calls_of(whole))]
        layers = [origin_of(x, "").module for x in calls_of(ours) if "linear" in str(x.target)]
        assert layers == [f"{block}.projections.{n}" for block in range(3) for n in range(3)]
        assert torch.equal(ours.module()(x), whole.module()(x))


def test_further_layers_are_not_traced(monkeypatch):
    traces, trace_call = [], retracing.trace_call
    monkeypatch.setattr(retracing, "trace_call", lambda *x: traces.append(x) or trace_call(*x))
    counts = []
    for depth in (2, 6):
        with torch.no_grad():
            decompose(exported(depth))
        counts.append(len(traces) - sum(counts))
    assert counts[0] == counts[1] > 0


def test_equal_numbers_of_other_types_or_signs_have_their_own_templates():
    def model(x):
        return x * 1, x * 1.0, x * True, 1 / (x * 0.0), 1 / (x * -0.0), x - x, x - x.flip(0)

    x = torch.arange(1, 5)
    torch.testing.assert_close(tensmith.compile(model)(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("dropout", [nn.Dropout().eval(), nn.Dropout(0), nn.Dropout2d().eval()])
def test_an_idle_dropout_gives_its_very_input(dropout, is_exported):
    class Residual(nn.Module):
        def forward(self, x):
            x = x + 1
            y = dropout(x)
            y += 10
            return x * y

    x = torch.ones(1, 2, 2, 2)
    model = torch.export.export(Residual(), (x,)) if is_exported else Residual()
    assert torch.equal(tensmith.compile(model, (x,))(x), torch.full_like(x, 144))


STEPS = (
    lambda a, b: a + b,
    lambda a, b: a * 2,
    lambda a, b: a.t(),
    lambda a, b: a[:],
    lambda a, b: a.contiguous(),
    lambda a, b: a.reshape(9).view(3, 3),
    lambda a, b: functional.dropout(a, training=False),
    lambda a, b: a.relu_(),
    lambda a, b: a.sub_(b.clone()),
    lambda a, b: a[1].neg_().expand(3, 3).clone(),
)


@pytest.mark.parametrize("seed", range(10))
def test_writes_reach_every_alias(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(STEPS), *draw.choices([1, 2, 3], k=2)) for _ in range(6)]
    other = draw.randrange(len(steps))

    def model(x):
        values = [x + 1] * 3
        for step, a, b in steps:
            values.append(step(values[-a], values[-b]))
        return values[-1] * 3, values[2 + other] * 3

    x = torch.randint(-9, 9, (3, 3)).float()
    torch.testing.assert_close(tensmith.compile(model)(x), model(x), rtol=0, atol=0)


def test_a_size_from_the_data_that_export_takes_for_a_constant_is_still_checked():
    fast = tensmith.compile(lambda x, n: torch.zeros(n.item()) + x)
    assert fast(torch.ones(3), torch.tensor(3)).tolist() == [1, 1, 1]
    with pytest.raises(tensmith.TensmithError):
        fast(torch.ones(3), torch.tensor(2))
