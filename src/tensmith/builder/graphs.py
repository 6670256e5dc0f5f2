"""A program (`Ir`), its graphs and their tensors, which all refer to one another."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self, TypeAlias, TypeVar

from tensmith.builder import dtypes
from tensmith.builder.checks import caller, error_at, expect, integer, public, shape_of
from tensmith.builder.grouping import Dealing, ReplicaGrouping
from tensmith.builder.records import RecordedGraph, Stream, TensorSpec, spec_of, type_of
from tensmith.core.dtypes import Array
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import IllTyped, Node, require

View: TypeAlias = Callable[[Node], Node]
Kind = TypeVar("Kind", bound="Tensor")

# `@operation` registers each function of `ops` here by its name, for the methods of `Tensor`.
OPERATIONS: dict[str, Callable[..., Any]] = {}

MOST_REPLICAS = 256

open_graphs: ContextVar[tuple[Graph, ...]] = ContextVar("graphs", default=())


class Ir:
    @public
    def __init__(self, replication: int = 1) -> None:
        self._has_groups = False
        self.replication_factor = replication
        self._graphs: list[Graph] = []
        self._names: set[str] = set()
        self._streams: list[Stream] = []
        self._transfers = 1
        self.main_graph = Graph(self, "main")

    @property
    def num_host_transfers(self) -> int:
        """How many transfers of each stream one run has room for."""
        return self._transfers

    @num_host_transfers.setter
    @public
    def num_host_transfers(self, count: int) -> None:
        self._transfers = integer(count, "the number of transfers", 1, 2**31 - 1)

    @property
    def replication_factor(self) -> int:
        return self._replicas

    @replication_factor.setter
    @public
    def replication_factor(self, count: int) -> None:
        count = integer(count, "the number of replicas", 1, MOST_REPLICAS)
        require(
            not self._has_groups or count == self._replicas, "the replicas are in groups already"
        )
        self._replicas: int = count

    @property
    def instance_replication_factor(self) -> int:
        return self._replicas

    @public
    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        self._has_groups = True
        return ReplicaGrouping.of(self._replicas, stride, group_size)

    @public
    def create_empty_graph(self, name: str | None = None) -> Graph:
        """Fill it in a `with` block, with `graph_input` and `graph_output`."""
        return Graph(self, "graph" if name is None else expect(name, str, "the name"))

    @public
    def create_graph(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
        """Records one call. Its tensors and specs, and lists of them, become the inputs."""
        function = fn.build if isinstance(fn, Module) else fn
        try:
            signature = inspect.signature(function)
            bound = signature.bind(*args, **kwargs)
        except (TypeError, ValueError) as error:
            raise IllTyped(f"the function cannot take these arguments: {error}") from None
        with Graph(self, getattr(fn, "__name__", type(fn).__name__)) as graph:
            for name, value in bound.arguments.items():
                annotation = signature.parameters[name].annotation
                bound.arguments[name] = _as_inputs(value, name, "TensorByRef" in str(annotation))
            result = function(*bound.args, **bound.kwargs)
            results = (
                result if isinstance(result, tuple | list) else [result] * (result is not None)
            )
            for output in results:
                add_output(output)
        return graph

    def _claim(self, name: str | None, default: str) -> str:
        """A name that no other stream or variable has."""
        stem = default if name is None else expect(name, str, "the name") or default
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(len(self._names))))
        free = next(candidate for candidate in names if candidate not in self._names)
        self._names.add(free)
        return free


def _as_inputs(value: Any, name: str, by_reference: bool) -> Any:
    if isinstance(value, Tensor | TensorSpec):
        tensor = graph_input(value.shape, value.dtype, name, by_reference)
        return tensor.shaped_like(value) if isinstance(value, Tensor) else tensor
    if type(value) in (list, tuple):
        return type(value)(_as_inputs(x, f"{name}_{n}", by_reference) for n, x in enumerate(value))
    if type(value) is dict:
        return {key: _as_inputs(x, str(key), by_reference) for key, x in value.items()}
    return value


class Module:
    """`create_graph` calls the `build` method of a subclass."""

    build: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)


class Graph:
    """A graph being recorded. Operations go into that of the innermost `with` block."""

    def __init__(self, ir: Ir, name: str) -> None:
        self.ir, self.name = ir, name
        self._builder = GraphBuilder()
        self._inputs: list[Tensor] = []  # of the main graph, its variables
        self._outputs: list[Tensor] = []
        self._output_nodes: list[Node] = []
        self._by_reference: set[Tensor] = set()
        self._sealed: RecordedGraph | None = None
        self._is_recording = False
        ir._graphs.append(self)

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor._graph is self

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return () if self is self.ir.main_graph else tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    def __enter__(self) -> Self:
        open_graphs.set((*open_graphs.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        open_graphs.set(open_graphs.get()[:-1])

    def __repr__(self) -> str:
        return f"graph {self.name!r}"

    def _body(self) -> RecordedGraph:
        """What has been recorded so far."""
        inputs = tuple(self._builder.inputs)
        finals = enumerate(tensor._node for tensor in self._inputs)
        changed = {number: last for number, last in finals if last is not inputs[number]}
        return RecordedGraph(tuple(self._builder.nodes), inputs, tuple(self._output_nodes), changed)


def current_graph() -> Graph:
    """The graph to add to."""
    graphs = open_graphs.get()
    require(bool(graphs), "no graph is open: do this inside `with ir.main_graph:`")
    require(graphs[-1]._sealed is None, f"{graphs[-1]} has been called, and so cannot change")
    return graphs[-1]


def recorder() -> GraphBuilder:
    return current_graph()._builder


@public
def gcg() -> Graph:
    """The current graph."""
    return current_graph()


@public
def gmg() -> Graph:
    """The main graph of the current graph's program."""
    return current_graph().ir.main_graph


def _method(name: str, swapped: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        function = OPERATIONS[name]
        result: Tensor = function(*args, self) if swapped else function(self, *args, **kwargs)
        return result

    return method


class Tensor:
    """A name for a value of a graph. An in-place operation binds it to a new value.

    `==` compares identity, so that tensors can be keys. See `ops.equal`.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, node: Node, name: str | None = None) -> None:
        self._graph, self._node, self._origin = current_graph(), node, caller("")
        self.name = name or (node.origins[-1].op.removeprefix("ops.") if node.origins else "tensor")
        self.spec = spec_of(node.type)
        self._data: Array | None = None  # of a variable or a constant
        self.meta_shape: tuple[int, ...] = ()  # of the whole, if it is one replica's shard
        # An alias has no value of its own, but shows that of its base.
        self._base, self._views = self, tuple[View, ...]()

    @property
    def _is_constant(self) -> bool:
        return isinstance(self, Constant)

    def shaped_like(self, other: Tensor) -> Self:
        """Makes it a shard of the same whole, if `other` is one of its shape."""
        if other.meta_shape and other.shape == self.shape:
            self.meta_shape = other.meta_shape
        return self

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
        raise error_at(caller("bool"), reason)

    def __setitem__(self, index: object, value: object) -> None:
        reason = f"indexing copies from {self}: change it through ops.slice_ or ops.dynamic_update_"
        raise error_at(caller("[]"), reason)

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
    __getitem__, detach, copy_to_ipu = _method("index"), _method("detach"), _method("ipu_copy")
    reshape, reshape_ = _method("reshape"), _method("reshape_")
    flatten, flatten_ = _method("flatten"), _method("flatten_")
    transpose, transpose_ = _method("transpose"), _method("transpose_")
    T, T_ = property(transpose), property(transpose_)


class TensorByRef(Tensor):
    """Annotates a parameter of a graph's function, whose changes in place the caller sees."""


class Constant(Tensor):
    """It never changes."""


class Variable(Tensor):
    """It keeps its value from run to run."""

    _dealing: Dealing

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self._dealing.grouping or self._graph.ir.replica_grouping()

    @property
    def shape_on_host(self) -> tuple[int, ...]:
        return self._dealing.host_shape

    @property
    def shape_on_replica(self) -> tuple[int, ...]:
        return self.shape


def _apply_views(tensor: Tensor, node: Node) -> Node:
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
    return _apply_views(tensor, tensor._base._node)


def write(tensor: Tensor, value: Node) -> Tensor:
    """Gives a tensor, and all of its aliases, a new value."""
    g, base = recorder(), tensor._base
    require(not base._is_constant, f"{base} is a constant, and cannot be changed")
    require(value.type == type_of(tensor.spec), f"{tensor} cannot hold {spec_of(value.type)}")
    if tensor is not base and base.nelms:
        flat = g.reshape(base._node, [base.nelms])
        places = _apply_views(tensor, g.reshape(g.iota(base.nelms), base.shape))
        value = g.reshape(g.add(ops.Scatter(None, False), flat, value, places), base.shape)
    base._node = value if base.nelms else base._node
    return tensor


def alias(tensor: Tensor, view: View) -> Tensor:
    """A view through which changes in place pass, in both directions."""
    result = Tensor(view(read(tensor)))
    result._base, result._views = tensor._base, (*tensor._views, view)
    return result


@public
def graph_input(
    shape: Any, dtype: Any, name: str | None = None, by_ref: bool = False, meta_shape: Any = ()
) -> Tensor:
    """A further input of the current graph. By reference, the caller sees changes in place."""
    graph = current_graph()
    require(graph is not graph.ir.main_graph, "the main graph takes its inputs from streams")
    tensor = add_input(Tensor, TensorSpec(shape, dtype), name or f"input_{len(graph._inputs)}")
    tensor.meta_shape = shape_of(meta_shape or ())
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


def add_input(kind: type[Kind], spec: TensorSpec, name: str) -> Kind:
    tensor = kind(recorder().add(ops.Input(name, type_of(spec))), name)
    current_graph()._inputs.append(tensor)
    return tensor
