"""Has PyTorch compute, at build time, what reads only constants and has no kernel of ours."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tensmith.core.constants import Data
from tensmith.core.dtypes import Array
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.boundary import Boundary
from tensmith.frontends.torch.dtypes import dtype_of, to_array
from tensmith.frontends.torch.problems import Unsupported
from tensmith.frontends.torch.weights import NamedWeights


class ConstantNodes:
    """The nodes of a graph that give the same in every call."""

    def __init__(self, boundary: Boundary, weights: NamedWeights) -> None:
        self._boundary, self._weights = boundary, weights

    @functools.cached_property
    def _nodes(self) -> set[fx.Node]:
        found = set(self._boundary.weights)
        for node in self._boundary.module.graph.nodes:
            if _is_pure(node) and found.issuperset(node.all_input_nodes):
                found.add(node)
        return found

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._nodes

    def evaluate(self, node: fx.Node, take: Callable[[Any, Data], Any]) -> Any:
        """Each tensor among a node's results goes through `take`, with its traced twin."""
        needed = _ancestors(node)
        sources = [self._boundary.weights[x] for x in needed if x in self._boundary.weights]
        weights = frozenset(
            self._weights.weight_of(name, x) for name, x in sources if isinstance(x, Tensor)
        )
        try:
            results = self._run(needed)
        except Exception as error:
            raise Unsupported(f"PyTorch fails on these constants: {error}") from None

        def taken(example: Any, result: Any, number: int | None = None) -> Any:
            def load() -> Array:
                return to_array(self._run(needed) if number is None else self._run(needed)[number])

            if isinstance(result, int | float):
                result = torch.tensor(
                    result, dtype=torch.float64 if type(result) is float else None
                )
            if not isinstance(result, Tensor) or result.layout is not torch.strided:
                return None
            dtype, shape = dtype_of(result.dtype), tuple(result.shape)
            if (
                weights
                and isinstance(example, Tensor)
                and not internals.depends_on_data(*example.shape)
            ):
                return take(example, Data(dtype, shape, load, (), weights))
            for weight in weights:  # New values may give another shape.
                weight.is_pinned = True
            return take(example, Data.of(to_array(result)))

        if isinstance(results, tuple | list):
            return list(map(taken, node.meta["val"], results, range(len(results))))
        return taken(node.meta.get("val"), results)

    def _run(self, nodes: list[fx.Node]) -> Any:
        values: dict[fx.Node, Any] = {node: x for node, (_, x) in self._boundary.weights.items()}
        with torch.no_grad(), torch.autocast("cpu", enabled=False), internals.unseen_by_modes():
            for node in nodes:
                if callable(node.target):
                    args: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = node.target(*args[0], **args[1])
        return values[nodes[-1]]


def _is_pure(node: fx.Node) -> bool:
    """A custom operator with no operand, or with no result, must be there for some effect."""
    if not isinstance(target := node.target, internals.Operator):
        return getattr(target, "__module__", "") == operator.add.__module__
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    is_known = target.namespace in ("aten", "prims")
    has_use = bool(node.all_input_nodes and node.users)
    return not is_random and (is_known or has_use)


def _ancestors(node: fx.Node) -> list[fx.Node]:
    """In order, and with the node last."""
    found, pending = {node}, [node]
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return sorted(found)
