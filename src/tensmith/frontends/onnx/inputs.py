"""The inputs of a model, and what one build of it fixes of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from tensmith.core.dtypes import Array
from tensmith.core.shapes import LARGEST_EXTENT
from tensmith.core.symbolic import Dimension, Size
from tensmith.errors import TensmithError
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.reading import Unsupported, dtype_of, is_modest
from tensmith.graph.ir import IllTyped, Node
from tensmith.runtime.manifest import SizeRange, TensorSpec

_TYPICAL_BATCH, _TYPICAL_SIDE = 1, 128

Extent = int | SizeRange


@dataclass(frozen=True)
class Request:
    """What a build is for."""

    outputs: Sequence[str] = ()  # by default, the graph's own
    shapes: Mapping[str, Sequence[Extent]] = field(default_factory=dict)  # in place of the file's
    sizes: Mapping[str, int] = field(default_factory=dict)  # fixed, by their names in the file
    values: Mapping[str, Array] = field(default_factory=dict)  # that it is specialised on
    examples: Mapping[str, Sequence[int]] = field(default_factory=dict)  # typical shapes
    is_fixed: bool = False  # No size may vary, or come from an input's value.
    overridden: Sequence[str] = ()  # inputs that have a default, and get a value all the same


@dataclass(frozen=True)
class Declared:
    """An input, as the file describes it."""

    spec: TensorSpec  # "?" is a size with no name
    has_rank: bool
    has_default: bool


def declared_inputs(model: onnx.ModelProto) -> dict[str, Declared]:
    stored, found = {x.name for x in model.graph.initializer}, dict[str, Declared]()
    for x in model.graph.input:
        kind = x.type.tensor_type
        try:
            if not x.type.HasField("tensor_type"):
                raise Unsupported("only tensors can be inputs")
            dtype = dtype_of(kind.elem_type)
        except Unsupported as reason:
            raise TensmithError(f"input {x.name!r}: {reason}") from None
        # Some exporters write -1 for a dynamic size.
        shape = tuple(
            n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else str(n.dim_param) or "?"
            for n in kind.shape.dim
        )
        if not is_modest(tuple(n if isinstance(n, int) else 1 for n in shape)):
            raise TensmithError(f"input {x.name!r} has the absurd shape {list(shape[:9])}")
        if x.name in found or not x.name:
            raise TensmithError(
                f"the model is damaged: it has two inputs {x.name!r}, or a nameless one"
            )
        found[x.name] = Declared(
            TensorSpec(x.name, dtype.name, shape), kind.HasField("shape"), x.name in stored
        )
    return found


def required_inputs(model: onnx.ModelProto) -> tuple[TensorSpec, ...]:
    return tuple(x.spec for x in declared_inputs(model).values() if not x.has_default)


def bind(inputs: Sequence[TensorSpec], args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. `args` may also be one array, or a dict by name."""
    if isinstance(args, Mapping):
        return {**args, **kwargs}
    args = args if isinstance(args, tuple | list) else () if args is None else (args,)
    given = dict(zip((x.name for x in inputs), args, strict=False))
    if len(args) > len(given) or given.keys() & kwargs.keys():
        raise mistake(inputs, "got more, or one of them twice")
    return {**given, **kwargs}


def mistake(inputs: Sequence[TensorSpec], problem: str) -> TensmithError:
    names = ", ".join(repr(x.name) for x in inputs) or "nothing"
    return TensmithError(f"the model takes {names}, but {problem}")


def take_inputs(
    g: Builder, model: onnx.ModelProto, request: Request, may_vary: bool
) -> tuple[dict[str, Node], list[Dimension]]:
    dimensions: dict[object, Dimension] = {}

    def size(name: str, axis: int, extent: Extent | str, rank: int) -> Size:
        extent = request.sizes.get(extent, extent) if isinstance(extent, str) else extent
        if isinstance(extent, int):
            return extent
        if (request.is_fixed or not may_vary) and name in request.examples:
            return request.examples[name][axis]
        if not may_vary:
            raise TensmithError(f"this target needs fixed sizes: give input {name!r} a shape")
        allowed = extent if isinstance(extent, SizeRange) else SizeRange(extent, 1, LARGEST_EXTENT)
        if request.is_fixed:
            return min(max(typical_extent(allowed.name, axis, rank), allowed.low), allowed.high)
        if not isinstance(extent, SizeRange) and _may_be_empty(name, extent, axis, request):
            allowed = replace(allowed, low=0)
        key = (name, axis) if extent == "?" else allowed.name
        if key not in dimensions:
            usual = typical_extent(allowed.name, axis, rank)
            usual = request.examples[name][axis] if name in request.examples else usual
            label = _identifier(allowed.name, [x.name for x in dimensions.values()])
            dimensions[key] = Dimension(
                label, allowed.low, allowed.high, min(max(usual, allowed.low), allowed.high)
            )
        return dimensions[key].expr

    given = {}
    for name, x in declared_inputs(model).items():
        if x.has_default and name not in request.overridden:
            continue
        shape: Sequence[Extent | str] = request.shapes.get(name, x.spec.shape)
        if not x.has_rank and name not in request.shapes:
            if name not in request.examples:
                raise TensmithError(
                    f"the file does not tell the shape of input {name!r}: give it one"
                )
            shape = ["?"] * len(request.examples[name])
        if name in request.values:
            shape = request.values[name].shape
        sizes = tuple(size(name, axis, n, len(shape)) for axis, n in enumerate(shape))
        try:
            given[name] = node = g.input(name, np.dtype(x.spec.dtype), sizes)
        except IllTyped:
            raise TensmithError(f"input {name!r} has the absurd shape {list(sizes[:9])}") from None
        if name in request.values:
            given[name] = g.tensor(request.values[name], node.dtype)
            a, b = map(g.widened, (node, given[name]))
            same = g.term(a).equals(g.term(b)) | (
                g.term(a).differs(g.term(a)) & g.term(b).differs(g.term(b))
            )
            shown = request.values[name].tolist()
            g.insist(same.value, f"{name!r} was fixed at {shown} when the model was compiled")
    return given, list(dimensions.values())


def _may_be_empty(name: str, size: str, axis: int, request: Request) -> bool:
    """A decoder's past is, at first. To allow it of all sizes would leave more to assume."""
    return "past" in size or (name in request.examples and not request.examples[name][axis])


def typical_extent(name: str, axis: int, rank: int) -> int:
    """What a dynamic size is tuned for, with no example."""
    return _TYPICAL_BATCH if axis == 0 and (rank > 1 or "batch" in name) else _TYPICAL_SIDE


def _identifier(name: str, taken: Sequence[str]) -> str:
    """A size's name stands in formulas and in headers, so it must be a plain word."""
    word = name if re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII) else "size"
    while word in taken or word == "size":
        word += f"_{len(taken)}"
    return word
