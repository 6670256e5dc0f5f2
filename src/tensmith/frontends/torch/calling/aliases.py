"""Keeps the results of one of Dynamo's graphs laid out, and sharing memory, as in eager.

Compiled code gives each result memory of its own. But the Python between two graphs may write
through one result and expect to see it in another, or in an input. So such results are not
compiled: their common base is, and PyTorch makes the views from it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tensmith.errors import TensmithError
from tensmith.frontends.torch.dtypes import axis_order, laid_out_like
from tensmith.frontends.torch.trace_observer import storages_of


class Aliases:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.results: list[Any] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        owners = Counter(
            memory for node in (*self.inputs, *self.results) for memory in storages_of(node)
        )
        self.views: dict[fx.Node, fx.Node] = {}  # each with the node that it shares memory with
        bases = []
        for node in self.results:
            shared = {memory for memory in storages_of(node) if owners[memory] > 1}
            while shared and (of := [x for x in node.all_input_nodes if storages_of(x) & shared]):
                self.views[node], node = of[0], of[0]
            bases.append(node)
        self.computed = [
            x for x in dict.fromkeys(bases) if isinstance(x, fx.Node) and x not in self.inputs
        ]
        self.strided = [x for x in self.computed if x in self.views.values() or _is_permuted(x)]
        self.is_plain = not self.views and not self.strided and self.computed == self.results

    def check(self) -> None:
        for view, source in self.views.items():
            others = (x for x in view.all_input_nodes if x is not source and x not in self.inputs)
            if not _is_in_place(view, source) and any(others):
                raise TensmithError(f"its result {view.name} is a view whose shape is computed")

    def compute(self, arguments: Sequence[Any]) -> list[Any]:
        """The results that have memory of their own. This is what is traced."""
        interpreter = fx.Interpreter(self.module, garbage_collect_values=False)
        values = interpreter.env = dict(zip(self.inputs, arguments, strict=True))
        # Not `run`: its progress bar reads a clock, which would pass for one of the model's.
        for node in self.module.graph.nodes:
            if node not in values:
                values[node] = interpreter.run_node(node)
        return [values[node] for node in self.computed]

    def restore(self, arguments: Sequence[Any], computed: Sequence[Any]) -> Sequence[Any]:
        if self.is_plain:
            return computed
        values = dict(zip(self.inputs, arguments, strict=True))
        for node, value in zip(self.computed, computed, strict=True):
            is_strided = isinstance(value, Tensor) and node in self.strided
            values[node] = laid_out_like(value, node.meta["example_value"]) if is_strided else value
        replay = fx.Interpreter(self.module)
        replay.env = values
        for view in sorted(self.views):
            source = self.views[view]
            values[view] = values[source] if _is_in_place(view, source) else replay.run_node(view)
        return [values[node] if isinstance(node, fx.Node) else node for node in self.results]


def _is_permuted(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    if not isinstance(example, Tensor) or example.layout is not torch.strided:
        return False
    return axis_order(example) != list(range(example.ndim))


def _is_in_place(node: fx.Node, source: fx.Node) -> bool:
    return node.meta["example_value"] is source.meta["example_value"]
