"""Reads `dynamic_shapes`, which is spelled as for torch.export."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from typing import Any, TypeAlias

from torch import Tensor
from torch.export import Dim, ShapesCollection

from tensmith.core.shapes import LARGEST_EXTENT
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.sizes import Range, bounded
from tensmith.frontends.torch.trees import Structure


@dataclass(frozen=True)
class Axis:
    range: Range
    label: str  # for messages
    is_optional: bool = False  # It may turn out to be static.


Axes: TypeAlias = Mapping[tuple[int, int], Axis]  # by a tensor's number in the call, and its axis


def read_axes(spec: Any, call: Call, signature: Signature) -> Axes:
    names = call.arguments.tensor_names
    if isinstance(spec, ShapesCollection):
        specs = [spec[tensor] for tensor in call.tensors]
    else:
        specs = list(_leaves(_by_argument(spec, call, signature), call.arguments, "dynamic_shapes"))
    axes = {}
    for number, (name, tensor, dims) in enumerate(zip(names, call.tensors, specs, strict=True)):
        for axis, dim in _by_axis(dims, name, tensor.ndim).items():
            label = f"dimension {axis} of input {name!r}"
            if found := _read_dim(dim, f"{name}_{axis}", label, tensor.shape[axis]):
                axes[number, axis] = found
    return axes


def check_extents(axes: Axes, shapes: Sequence[Sequence[int]]) -> None:
    """Refuses sizes that break what the user declared."""
    roots: dict[str, tuple[int, Axis]] = {}
    for (number, position), axis in axes.items():
        extent, bounds = shapes[number][position], axis.range
        where = f"{axis.label} ({bounds.name})"
        if not bounds.low <= extent <= bounds.high:
            raise TensmithError(
                f"{where}: expected from {bounds.low} to {bounds.high}, got {extent}"
            )
        root, rest = divmod(extent - axis.range.offset, axis.range.factor)
        if rest:
            raise TensmithError(f"{where}: no whole {axis.range.root} gives {extent}")
        first, source = roots.setdefault(axis.range.root or axis.label, (root, axis))
        if first != root:
            expected = first * axis.range.factor + axis.range.offset
            raise TensmithError(f"{where}: expected {expected} to fit {source.label}, got {extent}")


def loosened(axes: Axes, tensors: Sequence[Tensor]) -> Axes:
    """For a trace at sizes that the usual one does not serve. What it cannot vary is static."""
    return {
        (number, position): replace(axis, is_optional=True)
        for (number, position), axis in axes.items()
        if tensors[number].shape[position] > 1
    }


def traced_shapes(axes: Axes, tensors: Sequence[Tensor]) -> list[list[int]]:
    """The examples' shapes, widened so that no dynamic extent is 0 or 1, which export would fix."""
    shapes = [list(tensor.shape) for tensor in tensors]
    steps = Counter[str]()  # by which each root must grow
    for (number, position), axis in axes.items():
        root = axis.range.root or axis.label
        steps[root] = max(steps[root], -((shapes[number][position] - 2) // axis.range.factor))
    for (number, position), axis in axes.items():
        shapes[number][position] += axis.range.factor * steps[axis.range.root or axis.label]
    return shapes


def markers(axes: Axes, count: int) -> list[dict[int, Any]]:
    """The `Dim` hints for export. It refuses ranges that it cannot prove, so we check them."""
    marked: list[dict[int, Any]] = [{} for _ in range(count)]
    for (number, position), axis in axes.items():
        marked[number][position] = Dim.AUTO if axis.is_optional else Dim.DYNAMIC
    return marked


def declare(axes: Axes, tensors: Sequence[Tensor]) -> None:
    """Tells the tracer the bounds of the axes, and how they are related."""
    roots: dict[str, Any] = {}
    for (number, position), axis in axes.items():
        extent = tensors[number].shape[position]
        internals.assume(extent >= axis.range.low)
        if axis.range.high < LARGEST_EXTENT:
            internals.assume(extent <= axis.range.high)
        if axis.range.root in roots:
            internals.assume(
                extent == roots[axis.range.root] * axis.range.factor + axis.range.offset
            )
        elif axis.range.root:
            internals.assume((extent - axis.range.offset) % axis.range.factor == 0)
            roots[axis.range.root] = (extent - axis.range.offset) // axis.range.factor


def explain_fixed(axes: Axes, refusal: str) -> None:
    """Raises in the user's terms, if export's complaint is that a dynamic size became constant."""
    if found := re.search(
        r"\[(\d+)\]\.size\(\)\[(\d+)\] as dynamic .* constant \((\d+)\)", refusal
    ):
        axis = axes[int(found[1]), int(found[2])]
        raise TensmithError(
            f"{axis.label} ({axis.range.name}) cannot be dynamic: the model's code holds only "
            f"where it is {found[3]}. A weight's shape can fix a size, and so can len(), int(), "
            "range() and a loop over a tensor; x.shape[n] does not."
        )


def _by_argument(spec: Any, call: Call, signature: Signature) -> Any:
    if isinstance(spec, tuple | list):
        spec = _spread(spec, call, signature)
    if isinstance(spec, tuple | list) and len(spec) <= len(signature.parameters):
        spec = dict(zip(call.order, spec, strict=False)) if len(spec) <= len(call.order) else spec
    if not isinstance(spec, Mapping):
        return spec
    named = dict(spec)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL and isinstance(named.get(name), tuple | list):
            named |= {f"{name}_{number}": item for number, item in enumerate(named.pop(name))}
        elif parameter.kind is parameter.VAR_KEYWORD and name not in (call.arguments.keys or ()):
            named |= named.pop(name, None) or {}
    given = call.arguments.keys or ()
    return {
        name: x for name, x in named.items() if name in given or name not in signature.parameters
    }


def _spread(spec: Sequence[Any], call: Call, signature: Signature) -> Any:
    """Gives each of `*args` its own entry, where torch.export takes one for them all."""
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if Parameter.VAR_POSITIONAL not in kinds or len(spec) <= kinds.index(Parameter.VAR_POSITIONAL):
        return spec
    start = kinds.index(Parameter.VAR_POSITIONAL)
    group, count = spec[start], call.positional - start
    if len(spec) - 1 + count != len(call.order):
        return spec
    if not isinstance(group, tuple | list | None) or len(group or [None] * count) != count:
        return spec
    # For a single argument, it may as well be that one's axes, or its items.
    is_nested = count == 1 and call.arguments.children[start].form != "tensor"
    if is_nested and not (group and isinstance(group[0], tuple | list)):
        return spec
    if not all(isinstance(x, Mapping | tuple | list | None) for x in group or ()):
        return spec
    spread = [*spec[:start], *(group or [None] * count), *spec[start + 1 :]]
    return dict(zip(call.order, spread, strict=True))


def _leaves(spec: Any, structure: Structure, place: str) -> Iterator[Any]:
    """The part of `spec` for each tensor."""
    if structure.form == "tensor":
        yield spec
        return
    children, keys = structure.children, structure.keys or range(len(structure.children))
    if isinstance(spec, Mapping) and structure.keys is not None:
        if unknown := [key for key in spec if key not in keys]:
            raise TensmithError(f"{place} names {unknown[0]!r}, which is not one of {list(keys)}")
        parts = [spec.get(key) for key in keys]
    elif spec is None or (isinstance(spec, tuple | list) and len(spec) == len(children)):
        parts = list(spec or [None] * len(children))
    else:
        raise TensmithError(f"{place} must have an entry for each of {list(keys)}, but is {spec!r}")
    for key, part, child in zip(keys, parts, children, strict=True):
        yield from _leaves(part, child, f"{place}[{key!r}]")


def _by_axis(dims: Any, name: str, rank: int) -> dict[int, Any]:
    if isinstance(dims, tuple | list) and len(dims) == rank:
        return dict(enumerate(dims))
    if isinstance(dims, Mapping | None) and all(a in range(-rank, rank) for a in dims or ()):
        return {axis % rank: dim for axis, dim in (dims or {}).items()}
    raise TensmithError(
        f"dynamic_shapes for {name!r} must be like {{0: Dim('batch')}}, within its {rank} "
        f"dimensions, but is {dims!r}"
    )


def _read_dim(dim: Any, name: str, label: str, extent: int) -> Axis | None:
    if isinstance(dim, int) and dim != extent:
        raise TensmithError(f"{label}: dynamic_shapes fixes it at {dim}, but it is {extent}")
    kind = internals.kind_of_hint(dim)
    if dim is None or isinstance(dim, int) or kind == "STATIC":
        return None
    if not kind and not isinstance(dim, Dim):
        raise TensmithError(f"{label}: expected a torch.export.Dim or None, got {dim!r}")
    low, high = int(dim.min or kind == "AUTO"), bounded(dim.max or LARGEST_EXTENT)
    if low == high == extent:
        return None
    if kind:
        return Axis(Range(name, low, high), label, is_optional=kind == "AUTO")
    root, formula = getattr(dim, "root", dim), getattr(dim, "fn", lambda size: size)
    offset, factor = int(formula(0)), int(formula(1) - formula(0))
    low += (offset - low) % factor
    return Axis(Range(dim.__name__, low, high, root.__name__, factor, offset), label)
