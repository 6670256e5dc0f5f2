"""Computes the fake tensor in `meta["val"]` for FX nodes that a pass has made."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

from tensmith.frontends.torch import internals


def attribute_of(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def example_of(node: fx.Node) -> Any:
    if node.op == "get_attr" and not isinstance(value := attribute_of(node), Tensor):
        return value
    return node.meta.get("val")


def results_of(graph: fx.Graph) -> list[Any]:
    results = graph.output_node().args[0]
    return list(results) if isinstance(results, tuple | list) else [results]


def function_of(node: fx.Node) -> Callable[..., Any]:
    """What a call does with its arguments."""
    if node.op == "call_method":
        return lambda x, *args, **kwargs: getattr(x, str(node.target))(*args, **kwargs)
    function: Callable[..., Any] = node.target if callable(node.target) else attribute_of(node)
    return function


def applied(
    function: Callable[..., Any], arguments: Any, operands: Sequence[fx.Node], values: Sequence[Any]
) -> Any:
    """Its result on a node's `(args, kwargs)`, with these values in place of the operands."""
    given = dict(zip(operands, values, strict=True))
    args, kwargs = fx.node.map_arg(arguments, given.__getitem__)
    return function(*args, **kwargs)


def fake_mode(graph: fx.Graph) -> AbstractContextManager[Any]:
    """The `FakeTensorMode` of this graph's fake tensors."""
    return internals.fake_mode_of(node.meta.get("val") for node in graph.nodes)


def evaluate(node: fx.Node) -> None:
    """Sets a node's `meta["val"]` from those of its operands."""
    args: Any = fx.node.map_arg((node.args, node.kwargs), example_of)
    with fake_mode(node.graph) as mode, torch.no_grad():
        if node.op == "get_attr" and isinstance(value := attribute_of(node), Tensor):
            node.meta["val"] = mode.from_tensor(value, static_shapes=True)
        elif node.op.startswith("call_"):
            node.meta["val"] = function_of(node)(*args[0], **args[1])


def outline(value: object) -> str:
    """The dtype and shape of a fake argument, or its value if it is no tensor, as text."""
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}".removeprefix("torch.")
    if isinstance(value, tuple | list):
        return f"({', '.join(map(outline, value))})"
    return "module" if isinstance(value, torch.nn.Module) else repr(value)


def fingerprint(node: fx.Node) -> str:
    """Equal for two nodes that apply one function to like arguments, and claim like results."""
    arguments = fx.node.map_arg((node.args, node.kwargs), lambda x: outline(example_of(x)))
    return f"{node.op} {node.target!r} {arguments} {outline(node.meta.get('val'))}"
