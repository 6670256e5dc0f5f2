"""Every use of PyTorch's private names, so that a new release of it changes one file."""

import copy
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch._decomp import get_decompositions
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export import ExportedProgram
from torch.utils import _pytree

Operator: TypeAlias = OpOverload

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Counts a tensor's changes in place. An inference tensor has no count.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def is_traced(tensor: Tensor) -> bool:
    """Whether it stands in for a real tensor while a model is being exported."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Where a module keeps its parameters, its buffers and its children."""
    return module._parameters, module._buffers, module._modules


def open_container(value: object) -> tuple[list[Any], list[Any] | None, Any] | None:
    """The children, their keys and the context of a container that is registered with PyTorch."""
    entry = _pytree.SUPPORTED_NODES.get(type(value))
    if entry is None:
        return None
    children, context = entry.flatten_fn(value)
    paths = entry.flatten_with_keys_fn(value)[0] if entry.flatten_with_keys_fn else []
    keys = [getattr(path, "key", getattr(path, "name", None)) for path, _ in paths]
    return (
        list(children),
        keys if len(keys) == len(children) and None not in keys else None,
        context,
    )


def close_container(kind: type, children: Iterable[Any], context: Any) -> Any:
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument of a call of an ATen operator, defaults included, in the schema's order."""
    assert isinstance(node.target, OpOverload)
    return {
        formal.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(formal.name, formal.default_value)
        for position, formal in enumerate(node.target._schema.arguments)
    }


def further_decompositions(*names: str) -> dict[Any, Callable[..., Any]]:
    """Those that export's own table leaves out."""
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names]))


def with_own_graph(program: ExportedProgram) -> ExportedProgram:
    """A copy whose graph may be edited. It shares the weights."""
    private = copy.copy(program)
    private._graph_module = copy.deepcopy(program.graph_module)
    return private


def expression_of(size: torch.SymInt | torch.SymBool) -> Any:
    """The sympy expression behind a symbolic size."""
    return size.node.expr
