"""Tensors: names for the values of a graph, which an operation in place gives a new value."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tensmith.builder import arrays, dtypes
from tensmith.builder.fp8_utils import to_fp8
from tensmith.builder.graphs import current_graph, recorder
from tensmith.builder.mistakes import caller, expect, mistake, public
from tensmith.builder.records import TensorSpec, spec_of, type_of
from tensmith.core.dtypes import FLOAT8S, UINT8, Array
from tensmith.graph import ops
from tensmith.graph.ir import Node, require

View: TypeAlias = Callable[[Node], Node]


def _method(name: str, swapped: bool = False) -> Callable[..., Tensor]:
    """The function of `ops` of this name. It is looked up late, as that package imports this."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        function = operator.attrgetter(name)(importlib.import_module("tensmith.builder.ops"))
        result: Tensor = function(*args, self) if swapped else function(self, *args, **kwargs)
        return result

    return method


class Tensor:
    """`==` tells whether two are the same object, so that they can be keys. See `ops.equal`."""

    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, node: Node, name: str | None = None) -> None:
        self._graph, self._node, self._origin = current_graph(), node, caller("")
        self.name = name or (node.origins[-1].op.removeprefix("ops.") if node.origins else "tensor")
        self.spec = spec_of(node.type)
        self._data: Array | None = None  # of a variable or a constant
        self._is_constant = False
        # An alias has no value of its own, but shows that of its base.
        self._base, self._views = self, tuple[View, ...]()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> dtypes.dtype:
        return self.spec.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"tensor {self.name!r} ({self.spec}, made at {self._origin.position})"

    def __bool__(self) -> bool:
        reason = f"the value of {self} is not known before run time: use ops.conditional"
        raise mistake(caller("bool"), reason)

    def __setitem__(self, index: object, value: object) -> None:
        reason = f"indexing copies from {self}: change it through ops.slice_ or ops.dynamic_update_"
        raise mistake(caller("[]"), reason)

    @public
    def __len__(self) -> int:
        require(self.rank > 0, f"{self} has no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[number] for number in range(len(self)))

    __add__, __radd__, __iadd__ = _method("add"), _method("add", True), _method("add_")
    __sub__, __rsub__, __isub__ = _method("sub"), _method("sub", True), _method("sub_")
    __mul__, __rmul__, __imul__ = _method("mul"), _method("mul", True), _method("mul_")
    __truediv__, __rtruediv__, __itruediv__ = _method("div"), _method("div", True), _method("div_")
    __mod__, __rmod__ = _method("fmod"), _method("fmod", True)
    __pow__, __rpow__ = _method("pow"), _method("pow", True)
    __matmul__, __rmatmul__ = _method("matmul"), _method("matmul", True)
    __and__, __rand__ = _method("logical_and"), _method("logical_and", True)
    __or__, __ror__ = _method("logical_or"), _method("logical_or", True)
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __neg__, __abs__, __invert__ = _method("negate"), _method("abs"), _method("logical_not")
    __getitem__, detach = _method("shapes.index"), _method("detach")
    reshape, reshape_ = _method("reshape"), _method("reshape_")
    flatten, flatten_ = _method("flatten"), _method("flatten_")
    transpose, transpose_ = _method("transpose"), _method("transpose_")
    T, T_ = property(transpose), property(transpose_)


def _seen_through(tensor: Tensor, node: Node) -> Node:
    for view in tensor._views:
        node = view(node)
    return node


def read(tensor: Any, what: str = "an operand") -> Node:
    """The value that a tensor has now."""
    graph = current_graph()
    expect(tensor, Tensor, what)
    whose = f"{tensor._graph} of another Ir" if tensor._graph.ir is not graph.ir else tensor._graph
    advice = ": pass it as an argument" * (tensor._graph.ir is graph.ir)
    require(tensor._graph is graph, f"{tensor} belongs to {whose}, and not to {graph}{advice}")
    return _seen_through(tensor, tensor._base._node)


def write(tensor: Tensor, value: Node) -> Tensor:
    """Gives a tensor, and all of its aliases, a new value."""
    g, base = recorder(), tensor._base
    require(not base._is_constant, f"{base} is a constant, and cannot be changed")
    require(value.type == type_of(tensor.spec), f"{tensor} cannot hold {spec_of(value.type)}")
    if tensor is not base and base.nelms:
        flat = g.reshape(base._node, [base.nelms])
        places = _seen_through(tensor, g.reshape(g.iota(base.nelms), base.shape))
        value = g.reshape(g.add(ops.Scatter(None, False), flat, value, places), base.shape)
    base._node = value if base.nelms else base._node
    return tensor


def alias(tensor: Tensor, view: View) -> Tensor:
    """A view through which changes in place pass, in both directions."""
    result = Tensor(view(read(tensor)))
    result._base, result._views = tensor._base, (*tensor._views, view)
    return result


@public
def variable(
    data: Any,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    *,
    log2_scale: int = 0,
    nan_on_overflow: bool = True,
) -> Tensor:
    """A tensor of the main graph that keeps its value from run to run."""
    graph = current_graph()
    require(graph is graph.ir.main_graph, f"only the main graph has variables, and not {graph}")
    array = _prepared(data, dtype, downcast, log2_scale, nan_on_overflow)
    tensor = _add_input(TensorSpec(array.shape, array.dtype), graph.ir._claim(name, "variable"))
    tensor._data = array
    return tensor


@public
def constant(
    data: Any,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    *,
    log2_scale: int = 0,
    nan_on_overflow: bool = True,
) -> Tensor:
    array = _prepared(data, dtype, downcast, log2_scale, nan_on_overflow)
    tensor = Tensor(recorder().constant(array), name or "constant")
    tensor._data, tensor._is_constant = array, True
    return tensor


@public
def graph_input(shape: Any, dtype: Any, name: str | None = None, by_ref: bool = False) -> Tensor:
    """A further input of the current graph. By reference, the caller sees changes in place."""
    graph = current_graph()
    require(graph is not graph.ir.main_graph, "the main graph takes its inputs from streams")
    tensor = _add_input(TensorSpec(shape, dtype), name or f"input_{len(graph._inputs)}")
    graph._by_reference.update([tensor] * bool(by_ref))
    return tensor


@public
def graph_output(t: Tensor) -> None:
    """Makes a tensor's present value the next output of the current graph."""
    add_output(t)


def add_output(tensor: Any) -> None:
    graph = current_graph()
    require(graph is not graph.ir.main_graph, "the main graph gives its outputs to streams")
    graph._output_nodes.append(read(tensor, "an output"))
    graph._outputs.append(tensor)


def _add_input(spec: TensorSpec, name: str) -> Tensor:
    tensor = Tensor(recorder().add(ops.Input(name, type_of(spec))), name)
    current_graph()._inputs.append(tensor)
    return tensor


def _prepared(data: Any, dtype: Any, downcast: bool, scale: int, nan_on_overflow: bool) -> Array:
    require(not isinstance(data, Tensor), "the data must be an array, and not a tensor of a graph")
    array = arrays.as_array(data)
    own = arrays.downcast(array.dtype) if downcast else array.dtype
    kind = dtypes.unwrap(own if dtype is None else dtype)
    if kind in FLOAT8S and array.dtype not in (kind, UINT8):
        return to_fp8(arrays.converted(array, dtypes.float64.dtype), kind, scale, nan_on_overflow)
    require(scale == 0, "log2_scale is only for data that is converted to FP8")
    return arrays.converted(array, kind)
