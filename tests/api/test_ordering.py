"""Control dependencies, from a custom pass down to the generated code."""

import os
import random
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from oracle import small_integers
from torch import nn

import tensmith
from tensmith import TensmithError

aten = torch.ops.aten


def model(a, b):
    c = a + 1
    d = b @ b
    e = c * 2
    return d, e


def calls(graph):
    return [node for node in graph.nodes if node.op == "call_function"]


def ordering(edges, preserve=None):
    """A pass, given for the number of a call the numbers of those that it must follow."""

    def order(graph):
        nodes = calls(graph)
        function = preserve or tensmith.preserve_node_ordering
        function(graph, {nodes[key]: [nodes[n] for n in edges[key]] for key in edges})

    return order


def pytorchs(graph, edges):
    torch._inductor.fx_passes.control_dependencies.preserve_node_ordering(graph, edges)


def steps(fast):
    return [
        " ".join(op.removeprefix("aten.").split(".")[0] for op in step.ops) for step in fast.plan
    ]


@pytest.mark.parametrize("preserve", [None, pytorchs])
@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ({}, ["mm", "add mul"]),
        ({2: [1]}, ["mm", "add mul"]),
        ({2: [0]}, ["mm", "add mul"]),
        ({0: [1]}, ["mm", "add mul"]),
        ({1: [0]}, ["add mul", "mm"]),
        ({1: [2]}, ["add mul", "mm"]),
        ({1: [0], 2: [1]}, ["add", "mm", "mul"]),
    ],
)
def test_edges_stop_only_the_fusions_that_would_break_them(edges, expected, preserve):
    inputs = small_integers(256, 256), small_integers(256, 256)
    fast = tensmith.compile(model, inputs, passes=[ordering(edges, preserve)])
    assert steps(fast) == expected
    assert re.findall(r"aten\.(\w+)", fast.source) == " ".join(expected).split()
    assert all(map(torch.equal, fast(*inputs), model(*inputs)))


@pytest.mark.parametrize("dynamo", [False, True])
def test_the_graph_has_pytorchs_form(dynamo):
    seen = []

    def order(graph):
        c, d, e = calls(graph)
        assert [x.target for x in (c, d, e)] == [aten.add.Tensor, aten.mm.default, aten.mul.Tensor]
        tensmith.preserve_node_ordering(graph, {d: {c}, e: d})
        seen.append(graph)
        return graph

    inputs = torch.randn(256, 256), torch.randn(256, 256)
    if dynamo:
        torch.compiler.reset()
        torch.compile(model, backend="tensmith", options={"passes": [order]})(*inputs)
    else:
        tensmith.compile(model, inputs, passes=[order])
    (graph,) = seen
    wrappers = graph.find_nodes(op="call_function", target=torch.ops.higher_order.control_deps)
    inner = [getattr(graph.owning_module, node.args[1].target).graph.nodes for node in wrappers]
    assert len(wrappers) == 2
    assert {node.meta["val"].shape for node in (*wrappers, *inner[0], *inner[1])} == {(256, 256)}


@pytest.mark.long
def test_a_pass_for_inductor_finds_pytorchs_function_without_importing_it():
    script = """
import torch, tensmith
def order(graph):
    a, b = (node for node in graph.nodes if node.op == "call_function")
    torch._inductor.fx_passes.control_dependencies.preserve_node_ordering(graph, {a: [b]})
fast = tensmith.compile(lambda x: (x.neg(), x.abs()), (torch.ones(3),), passes=[order])
print(*(step.ops[0] for step in fast.plan))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["aten.abs.default", "aten.neg.default"]


@pytest.mark.parametrize("preserve", [None, pytorchs])
@pytest.mark.parametrize(
    ("edges", "names"),
    [({0: [1], 1: [2]}, {"add", "mm", "mul"}), ({0: [2]}, {"add", "mul"}), ({1: [1]}, {"mm"})],
)
def test_a_cycle_is_named(edges, names, preserve):
    with pytest.raises(TensmithError, match=r"pass 1 \(order\).*cycle") as caught:
        tensmith.compile(model, (torch.ones(2, 2),) * 2, passes=[ordering(edges, preserve)])
    assert set(str(caught.value).split("cycle: ")[1].split(" before ")) == names


def test_only_calls_of_the_graph_can_be_ordered():
    def order(graph):
        c, d, e = calls(graph)
        with pytest.raises(TensmithError, match="placeholder"):
            tensmith.preserve_node_ordering(graph, {c.args[0]: [d]})
        tensmith.preserve_node_ordering(graph, {e: [d]})
        tensmith.preserve_node_ordering(graph, {d: [e]})

    with pytest.raises(TensmithError, match="mul is not a node of this graph"):
        tensmith.compile(model, (torch.ones(2, 2),) * 2, passes=[order])


def test_two_passes_may_order_one_node():
    def three(x):
        return x.neg(), x.abs(), x.relu()

    passes = [ordering({0: [1]}), ordering({1: [2]})]
    assert steps(tensmith.compile(three, (torch.ones(3),), passes=passes)) == ["abs", "relu", "neg"]


def test_an_edge_keeps_no_buffer_alive():
    weights = torch.randn(64, 64)

    def deep(x):
        for _ in range(6):
            x = x @ weights
        return x

    def arena(edges):
        fast = tensmith.compile(deep, (torch.ones(64, 64),), passes=[ordering(edges)])
        return fast._artifact().entries["forward"].variants[0].plan.arena_bytes

    assert arena({5: [0, 1, 2, 3]}) == arena({}) == 2 * 64 * 64 * 4


def test_ordered_layers_are_folded_packed_and_chained_as_ever():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Conv2d(8, 48, 1), nn.BatchNorm2d(48), nn.Conv2d(48, 48, 3, 1, 1, groups=48)
            )

        def forward(self, x):
            return self.layers(x), x.neg()

    block, x = Block(), torch.randn(1, 8, 56, 56)
    block(x)
    free = tensmith.compile(block.eval(), (x,), threads=2)
    for edges, expected in (
        ({0: [4], 1: [0], 3: [0]}, ["elementwise", "conv_depthwise"]),
        ({4: [0]}, ["conv_depthwise", "elementwise"]),
        ({4: [0], 3: [4]}, ["conv", "elementwise", "depthwise"]),
    ):
        fast = tensmith.compile(block, (x,), threads=2, passes=[ordering(edges)])
        assert [step.name for step in fast.plan] == expected
        assert all(map(torch.equal, fast(x), free(x)))


def test_edges_hold_around_what_is_left_to_pytorch():
    def mixed(x):
        return x.neg(), torch.special.bessel_j0(x), x.abs()

    x = torch.rand(3)
    with pytest.warns(UserWarning, match="bessel_j0"):
        fast = tensmith.compile(mixed, (x,), fallback=True, passes=[ordering({0: [1], 1: [2]})])
    assert steps(fast) == ["abs", "special_bessel_j0", "neg"]
    assert all(map(torch.equal, fast(x), mixed(x)))


def test_edges_hold_inside_a_branch():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda y: y.neg() * y.abs(), lambda y: y + 1, (x,))

    def order(graph):
        ordering({0: [1]})(graph.owning_module.true_graph_0.graph)

    x = torch.ones(3)
    free, fast = (tensmith.compile(branching, (x,), passes=passes) for passes in ([], [order]))
    assert fast.source.count("LAUNCH(") == free.source.count("LAUNCH(") + 1
    assert torch.equal(fast(x), branching(x))


WEIGHTS = (torch.arange(144) % 5 - 2.0).view(4, 4, 3, 3)
# Each is one ATen call on tensors of one shape, in which all values stay whole numbers.
CALLS = (
    lambda x, y: x + y,
    lambda x, y: torch.maximum(x, y),
    lambda x, y: x.neg(),
    lambda x, y: x.clone(),
    lambda x, y: x.permute(0, 1, 3, 2),
    lambda x, y: x.cumsum(2),
    lambda x, y: x.flip(3),
    lambda x, y: F.conv2d(x, WEIGHTS, None, 1, 1),
    lambda x, y: F.conv2d(x, WEIGHTS[:, :1], None, 1, 1, 1, 4),
    lambda x, y: F.max_pool2d(x, 3, 1, 1),
    lambda x, y: x - y.amax(3, keepdim=True),
    lambda x, y: x @ y,
    lambda x, y: x.sort(3).values,
)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "8"))))
def test_random_edges_hold_and_change_no_value(seed):
    draw = random.Random(seed)
    program = [(draw.choice(CALLS), draw.randint(1, 4), draw.randint(1, 9)) for _ in range(9)]
    edges = []

    def function(x):
        values = [x]
        for call, *back in program:
            values.append(call(*(values[-min(n, len(values))] for n in back)).clamp(-9, 9))
        return values[-4:]

    def order(graph):
        # Edges that agree with one random order of the calls can make no cycle.
        pending, done = calls(graph), []
        for line, node in enumerate(pending, 1):
            node.meta["custom"] = {"tensmith_source": ("calls", line, "")}
        lines = {node: line for line, node in enumerate(pending, 1)}
        while pending:
            done.append(draw.choice([n for n in pending if not {*n.all_input_nodes} & {*pending}]))
            pending.remove(done[-1])
        chosen = {}
        clamps = [n for n, node in enumerate(done) if node.target is aten.clamp.default]
        for among in [clamps] + [range(len(done))] * draw.randint(0, 15):
            earlier, later = sorted(draw.sample(among, 2))
            chosen.setdefault(done[later], []).append(done[earlier])
            edges.append((lines[done[earlier]], lines[done[later]]))
        tensmith.preserve_node_ordering(graph, chosen)

    x = small_integers(1, 4, 16, 16)
    fast = tensmith.compile(function, (x,), passes=[order])
    assert all(map(torch.equal, fast(x), function(x)))
    places = {}
    for number, step in enumerate(fast.plan):
        for origin in step.origins:
            places.setdefault(origin.line, []).append(number)
    # What costs no step still hands the order on.
    for middle in {end for edge in edges for end in edge} - set(places):
        edges += [(a, d) for a, b in edges for c, d in edges if b == middle == c]
    pairs = [(places[a], places[b]) for a, b in edges if a in places and b in places]
    assert pairs and all(max(earlier) <= min(later) for earlier, later in pairs)


def test_loops_branches_and_numbers_can_be_ordered():
    def flowing(x, n):
        y = torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,))
        (z,) = torch.while_loop(lambda z: z.sum() < 99, lambda z: (z * 2,), (x,))
        return y, z + n.item(), x.relu()

    def reverse(graph):
        branch, loop = (n for n in calls(graph) if n.name in ("cond", "while_loop"))
        number = next(n for n in calls(graph) if isinstance(n.meta.get("val"), torch.SymInt))
        tensmith.preserve_node_ordering(
            graph, {branch: [loop], loop: calls(graph)[-1:], number: [branch]}
        )

    inputs = torch.ones(3), torch.tensor(2)
    fast = tensmith.compile(flowing, inputs, passes=[reverse])
    names = [step.name for step in fast.plan]
    assert steps(fast).index("relu") < names.index("loop") < names.index("branch")
    assert all(map(torch.equal, fast(*inputs), flowing(*inputs)))


def test_verbose_prints_the_edges(capsys):
    def order(graph):
        c, d, _ = calls(graph)
        tensmith.preserve_node_ordering(graph, additional_deps_map={d: [c]}, verbose=True)

    inputs = small_integers(256, 256), small_integers(256, 256)
    assert steps(tensmith.compile(model, inputs, passes=[order])) == ["add mul", "mm"]
    assert capsys.readouterr().out == "mm runs after add\n"
