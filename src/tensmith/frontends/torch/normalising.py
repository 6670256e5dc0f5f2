"""Brings a graph that a pass has edited back to the form that the importer knows.

A `control_deps` node becomes the node inside it, with a note of what that must follow. A call that
has no rule, such as `torch.nn.functional.silu`, becomes the ATen operators that it runs.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from tensmith.errors import TensmithError
from tensmith.frontends.torch import examples, internals
from tensmith.frontends.torch.aten import RULES
from tensmith.frontends.torch.aten.control import HIGHER_ORDER
from tensmith.frontends.torch.decompositions import decompositions
from tensmith.frontends.torch.ordering import is_wrapper
from tensmith.frontends.torch.problems import AFTER_NOTE, SOURCE_KEYS


def normalise(module: fx.GraphModule, traced: frozenset[str]) -> fx.GraphModule:
    """A normalised copy. `traced` has the fingerprints of nodes that need no decomposing."""
    copier = _Copier(traced)
    inputs = [copier.graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")]
    copier.graph.output(copier.inline(module, inputs, (), {}))
    return fx.GraphModule(copier.attributes, copier.graph)


class _Copier:
    def __init__(self, traced: frozenset[str]) -> None:
        self.graph, self.traced = fx.Graph(), traced
        self.attributes: dict[str, Any] = {}

    def inline(
        self,
        module: fx.GraphModule,
        arguments: Sequence[Any],
        after: tuple[fx.Node, ...],
        notes: Mapping[str, Any],
    ) -> Any:
        """Copies a module's nodes, with further `notes`, and gives its result."""
        new = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            args: Any = fx.node.map_arg(node.args, new.__getitem__)
            if node.op == "get_attr":
                new[node] = self._attribute(node)
            elif is_wrapper(node):
                earlier = [x for x in internals.tree_leaves(args[0]) if isinstance(x, fx.Node)]
                inner = self.attributes[args[1].target]
                new[node] = self.inline(inner, args[2:], (*after, *earlier), notes)
            elif node.target is operator.getitem and isinstance(args[0], tuple | list):
                new[node] = args[0][args[1]]
            elif not notes and self._needs_tracing(node):
                place = {AFTER_NOTE: after, **{k: node.meta.get(k, {}) for k in SOURCE_KEYS}}
                operands = [new[x] for x in node.all_input_nodes]
                new[node] = self.inline(_trace(node), operands, after, place)
            else:
                _refuse_mutation(node)
                new[node] = self.graph.node_copy(node, new.__getitem__)
                new[node].meta |= {**notes, AFTER_NOTE: after}
        return fx.node.map_arg(module.graph.output_node().args[0], new.__getitem__)

    def _attribute(self, node: fx.Node) -> fx.Node:
        value, name = examples.attribute_of(node), f"attribute_{len(self.attributes)}"
        if isinstance(value, fx.GraphModule) and not any(map(is_wrapper, node.users)):
            # The graph of a loop or a branch may have been ordered too.
            value = normalise(value, self.traced)
        elif not isinstance(value, nn.Module | Tensor):
            raise TensmithError(f"its attribute {node.target} is not a tensor")
        elif isinstance(value, Tensor) and internals.is_traced(value):
            raise TensmithError(f"its attribute {node.target} is a fake tensor, which has no data")
        self.attributes[name] = value
        result = self.graph.create_node("get_attr", name, name=node.name)
        result.meta = dict(node.meta)
        return result

    def _needs_tracing(self, node: fx.Node) -> bool:
        value = internals.tree_leaves(node.meta.get("val"))
        if node.target is operator.getitem:
            return isinstance(examples.example_of(node.all_input_nodes[0]), Tensor)
        if node.target in RULES or node.target in HIGHER_ORDER:
            return False
        gives_tensor = any(isinstance(x, Tensor) for x in value) or node.op != "call_function"
        return gives_tensor and examples.fingerprint(node) not in self.traced


def _trace(node: fx.Node) -> fx.GraphModule:
    operands, function = node.all_input_nodes, examples.function_of(node)

    def call(*values: Any) -> Any:
        return examples.applied(function, (node.args, node.kwargs), operands, values)

    _refuse_mutation(node)
    with examples.fake_mode(node.graph), torch.no_grad():
        # Copies, because the tracer would take a fake tensor that it meets twice for one input.
        values = internals.tree_map_only(
            Tensor, Tensor.detach, list(map(examples.example_of, operands))
        )
        # Export would have replaced this operator before it got to decomposing.
        table = decompositions() | internals.further_decompositions("native_batch_norm")
        traced: fx.GraphModule = make_fx(torch.func.functionalize(call), table)(*values)
    return traced


def _refuse_mutation(node: fx.Node) -> None:
    if internals.mutates(node.target):
        raise TensmithError(f"{node.target} writes in place, but the graph must stay functional")
