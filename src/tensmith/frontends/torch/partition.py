"""Cuts a graph into parts that we compile, and the operators between them that PyTorch runs."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from tensmith.core.origin import Problem
from tensmith.core.symbolic import Symbol
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.importer import Importer
from tensmith.frontends.torch.problems import AFTER_NOTE, report
from tensmith.graph.ir import Graph
from tensmith.targets.target import Target


@dataclass(frozen=True)
class Part:
    graph: Graph
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]


@dataclass(frozen=True)
class FxPartition:
    pieces: Sequence[Part | fx.Node]  # in an order that they can run in
    problems: Sequence[Problem]  # why the nodes among them are not compiled


def partition(
    capture: Capture, distrusted: Sequence[Mapping[Symbol, int]], target: Target
) -> FxPartition:
    survey = Importer(capture, target=target)
    survey.take_arguments()
    if capture.problems or (survey.problems and capture.sizes.dimensions):
        raise report([*capture.problems, *survey.problems])
    # The arguments that set the dynamic sizes go into every part.
    sizing = [node for _, node in capture.boundary.inputs] * bool(capture.sizes.dimensions)
    nodes = [node for node in capture.boundary.module.graph.nodes if node.op == "call_function"]
    survey.import_nodes(nodes)
    conditions = capture.sizes.conditions(distrusted)
    levels = _levels(capture, nodes, survey.failed)
    members = defaultdict(list)
    for node, level in levels.items():
        members[level].append(node)
    results = set(capture.boundary.outputs)
    pieces: list[Part | fx.Node] = []
    for level, own in sorted(members.items()):
        if level % 2:
            pieces += own
            continue
        tensors = [node for node in own if _is_tensor(node)]
        outputs = [
            n
            for n in tensors
            if n in results or any(levels.get(u, level) != level for u in n.users)
        ]
        needed = _with_free_operands(own, levels)
        operands = (x for node in needed for x in node.all_input_nodes if levels.get(x) != level)
        inputs = [x for x in dict.fromkeys([*sizing, *operands]) if _is_tensor(x)]
        inputs = [x for x in inputs if x not in capture.boundary.weights]
        importer = Importer(capture)
        shapes = dict(zip(sizing, capture.sizes.input_shapes, strict=False))
        for node in inputs:
            importer.take_input(node.name, node, shapes.get(node))
        importer.import_nodes(needed)
        pieces.append(Part(importer.finish(outputs, conditions), inputs, outputs))
    return FxPartition(pieces, survey.problems)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _levels(capture: Capture, nodes: Sequence[fx.Node], failed: set[fx.Node]) -> dict[fx.Node, int]:
    """When each node runs: on an even level in our code, and on an odd one in PyTorch.

    Arithmetic on the inputs' sizes has no level, for either side does it by itself. Only tensors
    cross between the two, so other numbers that vary stay with PyTorch, and so do their users.
    An assertion stays there too, for a part may have no result to hang it on.
    """
    levels: dict[fx.Node, int] = {}
    latest = 1  # PyTorch's operators keep their order, which matters for random ones
    for node in nodes:
        example = node.meta.get("val")
        is_number = isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)
        if is_number and capture.sizes.knows(example):
            continue
        operands = [x for x in node.all_input_nodes if x in levels]
        level = max(
            (levels.get(x, 0) for x in (*operands, *node.meta.get(AFTER_NOTE, ()))), default=0
        )
        if node.target is operator.getitem:
            levels[node] = level
        elif (
            node in failed
            or is_number
            or "_assert_async" in str(node.target)
            or not all(map(_is_tensor, operands))
        ):
            levels[node] = latest = max(latest, level | 1)
        else:
            levels[node] = level + level % 2
    return levels


def _with_free_operands(own: Sequence[fx.Node], levels: Mapping[fx.Node, int]) -> list[fx.Node]:
    """The nodes, and the comparisons of sizes that they use."""
    needed = list(own)
    for node in needed:
        if not isinstance(node.meta.get("val"), torch.SymInt):
            needed += [
                x for x in node.all_input_nodes if x.op == "call_function" and x not in levels
            ]
    return sorted({n for n in needed if not isinstance(n.meta.get("val"), torch.SymInt)})
