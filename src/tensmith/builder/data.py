"""The data of a program: variables, constants, and the streams to and from the host."""

from typing import Any, TypeVar

from tensmith.builder import arrays, dtypes
from tensmith.builder.checks import caller, public
from tensmith.builder.fp8_utils import to_fp8
from tensmith.builder.graphs import Tensor, add_input, current_graph, recorder
from tensmith.builder.records import DeviceToHostStream, HostToDeviceStream, Stream, TensorSpec
from tensmith.core.dtypes import FLOAT8S, UINT8, Array
from tensmith.graph.ir import require

Kind = TypeVar("Kind", bound=Stream)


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
    tensor = add_input(TensorSpec(array.shape, array.dtype), graph.ir._claim(name, "variable"))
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


def _prepared(data: Any, dtype: Any, downcast: bool, scale: int, nan_on_overflow: bool) -> Array:
    require(not isinstance(data, Tensor), "the data must be an array, and not a tensor of a graph")
    array = arrays.as_array(data)
    own = arrays.downcast(array.dtype) if downcast else array.dtype
    kind = dtypes.unwrap(own if dtype is None else dtype)
    if kind in FLOAT8S and array.dtype not in (kind, UINT8):
        return to_fp8(arrays.converted(array, dtypes.float64.dtype), kind, scale, nan_on_overflow)
    require(scale == 0, "log2_scale is only for data that is converted to FP8")
    return arrays.converted(array, kind)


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
