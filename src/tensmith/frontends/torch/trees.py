"""Takes nested arguments and results apart into tensors, and puts them together again."""

import enum
import inspect
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tensmith.core.trees import Tree
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals

MAX_DEPTH = 32

# Told apart by spelling, for which 0.0 is not -0.0 and NaN is NaN.
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.Size, range, slice)
_TOKENS = (enum.Enum, type, torch.dtype, torch.device, torch.memory_format, types.EllipsisType)


@dataclass(frozen=True, slots=True)
class Structure:
    """All of a value but its tensors. With equal structures, a model takes the same path."""

    form: Literal["tensor", "constant", "container", "tuple", "object"]
    kind: type
    identity: Hashable = None
    children: tuple["Structure", ...] = ()
    keys: tuple[Any, ...] | None = field(default=None, compare=False)  # None for a sequence
    detail: Any = field(default=None, compare=False)  # a constant's value, a container's context

    def build(self, tensors: Iterator[Any]) -> Any:
        if self.form == "tensor":
            return next(tensors)
        if self.form == "constant":
            return self.detail
        children = [child.build(tensors) for child in self.children]
        if self.form == "container":
            return internals.close_container(self.kind, children, self.detail)
        if self.form == "tuple":
            return self.kind(*children)
        value: Any = object.__new__(self.kind)
        for name, child in zip(self.keys or (), children, strict=True):
            object.__setattr__(value, name, child)
        return value

    @property
    def tensor_names(self) -> list[str]:
        """Such as `batch.ids.0`."""
        return [".".join(map(str, path)) for path, _ in self.tree().tensors()]

    def tree(self) -> Tree:
        """What a saved model keeps of it. Classes become tuples, lists and dicts."""
        if self.form == "tensor":
            return Tree("tensor")
        if self.form == "constant":
            value = self.detail.item() if isinstance(self.detail, np.generic) else self.detail
            if isinstance(value, torch.Size):
                return Tree("tuple", tuple(Tree("constant", value=extent) for extent in value))
            is_plain = type(value) in (bool, int, float, str, type(None))
            return Tree("constant", value=value if is_plain else str(value))
        children = tuple(child.tree() for child in self.children)
        if self.keys is None:
            return Tree("list" if issubclass(self.kind, list) else "tuple", children)
        return Tree("dict", children, tuple(k if type(k) is int else str(k) for k in self.keys))


_TENSOR = Structure("tensor", Tensor)


def flatten(value: Any, tensors: list[Tensor], role: str, depth: int = 0) -> Structure:
    """Appends the tensors in `value`, which is one of a model's `role`s: argument or result."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return _TENSOR
    kind = type(value)
    if isinstance(value, torch.Size) and not all(type(extent) is int for extent in value):
        value, kind = tuple(value), tuple
    if isinstance(value, _PLAIN):
        return Structure("constant", kind, repr(value), detail=value)
    if isinstance(value, _TOKENS) or inspect.isroutine(value):
        return Structure("constant", kind, value, detail=value)
    if depth == MAX_DEPTH:
        raise TensmithError(f"the {role}s nest deeper than {MAX_DEPTH} levels, or hold themselves")

    def each(children: Any) -> tuple[Structure, ...]:
        return tuple([flatten(child, tensors, role, depth + 1) for child in children])

    if opened := internals.open_container(value):
        children, keys, context = opened
        named = None if keys is None or isinstance(value, tuple | list) else tuple(keys)
        return Structure("container", kind, repr(context), each(children), named, context)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Structure("tuple", kind, None, each(value))
    attributes = _attributes(value, role)
    names = tuple(attributes)
    return Structure("object", kind, names, each(attributes.values()), names)


def _attributes(value: object, role: str) -> dict[str, Any]:
    """The whole state of an instance of a class that is written in Python."""
    kind = type(value)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise TensmithError(
            f"a {role} is a Python number that changes from call to call: return it as a tensor"
        )
    try:
        object.__new__(kind)
        state: Any = object.__getstate__(value)
    except TypeError:
        advice = ": convert it with torch.from_numpy" * isinstance(value, np.ndarray)
        raise TensmithError(
            f"one of the {role}s is a {kind.__module__}.{kind.__qualname__}, which is neither a "
            f"tensor, nor a plain value, nor a container of those{advice}"
        ) from None
    parts = state if isinstance(state, tuple) else (state,)
    return {name: attribute for part in parts if part for name, attribute in part.items()}
