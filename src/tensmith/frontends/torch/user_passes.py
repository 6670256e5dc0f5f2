"""Runs a user's passes on the captured graph, and checks what each one leaves."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor, fx

from tensmith.errors import TensmithError
from tensmith.frontends.torch import examples, internals
from tensmith.frontends.torch.boundary import Boundary, reads_strides
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.normalising import normalise
from tensmith.frontends.torch.ordering import arrange, is_wrapper
from tensmith.frontends.torch.problems import raised_at


class PassFailed(TensmithError):
    """A user's pass failed. There is no fallback, as PyTorch would run without the pass."""


def apply_passes(capture: Capture, passes: Sequence[Callable[[Any], Any]]) -> Capture:
    if not passes:
        return capture
    original = capture.boundary.module
    module = copy.deepcopy(original)
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    traced = frozenset(examples.fingerprint(node) for graph in graphs for node in graph.nodes)
    for number, function in enumerate(passes, 1):
        name = f"pass {number} ({_name_of(function)})"
        try:
            result = function(module.graph)
        except Exception as error:
            raise PassFailed(f"{name} failed{raised_at(error)}: {_reason(error)}") from error
        try:
            module = _module_of(result, module)
            _check_structure(module.graph, original.graph)
            _refresh(module.graph, traced)
            _check_results(module.graph, original.graph)
            plain = normalise(module, traced)
        except Exception as error:
            raise PassFailed(f"{name} left a broken graph: {_reason(error)}") from error
    capture.sizes.note_guards()
    return dataclasses.replace(capture, boundary=_moved(capture.boundary, plain))


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _reason(error: Exception) -> str:
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:600]
    return text if isinstance(error, TensmithError) else f"{type(error).__name__}: {text}"


def _module_of(result: object, module: fx.GraphModule) -> fx.GraphModule:
    """The module that a pass's result stands for. FX's own give a bool or a `PassResult`."""
    result = getattr(result, "graph_module", result)
    if result is None or isinstance(result, bool):
        return module
    if isinstance(result, fx.GraphModule):
        return result
    if not isinstance(result, fx.Graph):
        raise TensmithError(f"it returned {type(result).__name__}, and not a graph or None")
    if result.owning_module is None or result.owning_module.graph is not result:
        return fx.GraphModule(result.owning_module or module, result)
    return result.owning_module


def _check_structure(graph: fx.Graph, original: fx.Graph) -> None:
    nodes = list(graph.nodes)
    if [node for node in nodes if node.op == "output"] != nodes[-1:] or not nodes:
        raise TensmithError("it must end in its only output node")
    inputs, expected = (g.find_nodes(op="placeholder") for g in (graph, original))
    if len(inputs) != len(expected):
        raise TensmithError(f"it has {len(inputs)} placeholders in place of {len(expected)}")
    names = {node.name for node in expected}
    for node, old in zip(inputs, expected, strict=True):
        if node.name in names and node.name != old.name:
            raise TensmithError(f"the placeholder {node.name} has taken the place of {old.name}")
        node.meta["val"] = old.meta.get("val")
    position = {node: number for number, node in enumerate(nodes)}
    for node in nodes:
        # PyTorch's `preserve_node_ordering` leaves a node where it is, whatever it must follow.
        read = internals.tree_leaves(node.args[1:]) if is_wrapper(node) else node.all_input_nodes
        for other in node.all_input_nodes:
            if other not in position:
                raise TensmithError(f"{node.name} uses {other.name}, which is not in the graph")
            if other in read and position[other] >= position[node]:
                raise TensmithError(f"{node.name} uses {other.name} before it is computed")
    arrange(graph, {})


def _refresh(graph: fx.Graph, traced: frozenset[str]) -> None:
    """Brings `meta["val"]` up to date wherever the graph is not as it was traced."""
    for node in graph.nodes:
        if is_wrapper(node):
            wrapped, *operands = fx.node.map_arg(list(node.args[1:]), examples.example_of)
            inner = cast(fx.GraphModule, wrapped).graph
            for placeholder, value in zip(
                inner.find_nodes(op="placeholder"), operands, strict=True
            ):
                placeholder.meta["val"] = value
            _refresh(inner, traced)
            node.meta["val"] = fx.node.map_arg(inner.output_node().args[0], examples.example_of)
        elif node.op == "get_attr" and isinstance(examples.attribute_of(node), fx.GraphModule):
            if not any(map(is_wrapper, node.users)):
                _refresh(examples.attribute_of(node).graph, traced)
        elif node.op == "get_attr" or examples.fingerprint(node) not in traced:
            try:
                examples.evaluate(node)
            except Exception as error:
                raise TensmithError(f"{node.name} cannot be computed: {_reason(error)}") from error


def _check_results(graph: fx.Graph, original: fx.Graph) -> None:
    got, expected = (
        examples.outline(fx.node.map_arg(examples.results_of(g), examples.example_of))
        for g in (graph, original)
    )
    if got != expected:
        raise TensmithError(f"it gives {got} in place of {expected}")


def _moved(boundary: Boundary, module: fx.GraphModule) -> Boundary:
    """The same inputs, outputs and weights, in another graph."""
    graphs = boundary.module.graph, module.graph
    inputs = dict(zip(*(graph.find_nodes(op="placeholder") for graph in graphs), strict=True))
    weights = {inputs[node]: weight for node, weight in boundary.weights.items()}
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(value := examples.attribute_of(node), Tensor):
            weights[node] = node.name, value
    results = examples.results_of(module.graph)
    return dataclasses.replace(
        boundary,
        module=module,
        inputs=[(name, inputs[node]) for name, node in boundary.inputs],
        weights=weights,
        outputs=[results[place] for place in boundary.output_places],
        reads_strides=boundary.reads_strides or reads_strides(module.graph),
    )
