"""Value numbering across traces: two values with one number are equal for any inputs."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tensmith.frontends.torch.boundary import Boundary
from tensmith.frontends.torch.changes.weights import digest_of
from tensmith.frontends.torch.draws import is_draw
from tensmith.frontends.torch.examples import attribute_of, results_of


def fed_by(sources: Iterable[fx.Node], graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose values, and not only whose sizes, depend on these."""
    fed = set(sources)
    for node in graph.nodes:
        if not fed.isdisjoint(node.all_input_nodes) and node.target not in _SIZES:
            fed.add(node)
    return fed


_SIZES = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


class Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(
        self, boundary: Boundary, nodes: Sequence[fx.Node], aliases: Mapping[int, int] | None = None
    ) -> list[int]:
        """The nodes' numbers. `aliases` maps inputs, by position, to equal earlier ones."""
        numbers = {
            node: self._number(("input", (aliases or {}).get(position, position)))
            for position, (_, node) in enumerate(boundary.inputs)
        }
        constants = {node: value for node, (_, value) in boundary.weights.items()}
        return self._walk(boundary.module.graph, numbers, constants, nodes)

    def _walk(
        self,
        graph: fx.Graph,
        numbers: dict[fx.Node, int],
        constants: dict[fx.Node, Any],
        wanted: Sequence[Any],
    ) -> list[int]:
        """Numbers a graph. Constants go by value, so a slice of a table is the shorter table."""

        @functools.cache
        def number_of(node: fx.Node) -> int:
            if node in numbers:
                return numbers[node]
            value = constants[node]
            if isinstance(value, Tensor) and value.layout is torch.strided:
                digest = digest_of(value.resolve_neg().contiguous())
                return self._number((value.dtype, value.shape, digest))
            return self._number(id(value) if isinstance(value, Tensor) else repr(value))

        draws = itertools.count()  # Two are not equal, however alike their arguments.
        for node in graph.nodes:
            operands, arguments = node.all_input_nodes, (node.args, node.kwargs)
            if node in numbers or node in constants or node.op == "output":
                continue
            if node.op == "get_attr" and isinstance(inner := attribute_of(node), fx.GraphModule):
                numbers[node] = self._number(self._of_subgraph(inner.graph))
            elif node.op == "get_attr":
                constants[node] = attribute_of(node)
            elif _is_foldable(node) and all(x in constants for x in operands):
                args, kwargs = fx.node.map_arg(arguments, constants.__getitem__)
                constants[node] = node.target(*args, **kwargs)
            else:
                spelled = fx.node.map_arg(arguments, lambda x: f"%{number_of(x)}")
                numbers[node] = self._number(
                    (node.target, repr(spelled), is_draw(node) and next(draws))
                )
        return [number_of(x) if isinstance(x, fx.Node) else self._number(repr(x)) for x in wanted]

    def _of_subgraph(self, graph: fx.Graph) -> Hashable:
        placeholders = enumerate(graph.find_nodes(op="placeholder"))
        numbers = {node: self._number(("operand", position)) for position, node in placeholders}
        return tuple(self._walk(graph, numbers, {}, results_of(graph)))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _is_foldable(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.op == "call_function" and not is_random and "empty" not in str(node.target)
