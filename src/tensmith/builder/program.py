"""A whole program: its graphs and its streams."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from tensmith.builder.graphs import Graph, current_graph
from tensmith.builder.mistakes import caller, expect, integer, public
from tensmith.builder.records import DeviceToHostStream, HostToDeviceStream, Stream, TensorSpec
from tensmith.builder.tensors import Tensor, add_output, graph_input
from tensmith.graph.ir import IllTyped, require

Kind = TypeVar("Kind", bound=Stream)


class TensorByRef(Tensor):
    """Annotates a parameter of a graph's function, whose changes in place the caller sees."""


class Module:
    """`create_graph` calls the `build` method of a subclass."""

    build: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)


class Ir:
    @public
    def __init__(self, replication: int = 1) -> None:
        self.replication_factor = replication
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
        return 1

    @replication_factor.setter
    @public
    def replication_factor(self, count: int) -> None:
        require(count == 1, f"there is one replica, which uses every core, and not {count!r}")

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
        return graph_input(value.shape, value.dtype, name, by_reference)
    if type(value) in (list, tuple):
        return type(value)(_as_inputs(x, f"{name}_{n}", by_reference) for n, x in enumerate(value))
    if type(value) is dict:
        return {key: _as_inputs(x, str(key), by_reference) for key, x in value.items()}
    return value


@public
def h2d_stream(shape: Any, dtype: Any, name: str | None = None) -> HostToDeviceStream:
    """An input of the program. The shape is that of one transfer."""
    return _add_stream(HostToDeviceStream, TensorSpec(shape, dtype), name, "input")


@public
def d2h_stream(shape: Any, dtype: Any, name: str | None = None) -> DeviceToHostStream:
    """An output of the program. The shape is that of one transfer."""
    return _add_stream(DeviceToHostStream, TensorSpec(shape, dtype), name, "output")


def _add_stream(kind: type[Kind], spec: TensorSpec, name: str | None, default: str) -> Kind:
    ir = current_graph().ir
    stream = kind(ir._claim(name, default), spec, caller(""))
    ir._streams.append(stream)
    return stream
