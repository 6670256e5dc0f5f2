"""The data of a program: variables, constants, and the streams to and from the host."""

import math
from typing import Any, TypeVar

import numpy as np

from tensmith.builder import arrays, dtypes
from tensmith.builder.checks import caller, expect, integers, public, shape_of
from tensmith.builder.fp8_utils import to_fp8
from tensmith.builder.graphs import Constant, Tensor, Variable, add_input, current_graph, recorder
from tensmith.builder.grouping import Dealing, ReplicaGrouping
from tensmith.builder.records import DeviceToHostStream, HostToDeviceStream, Stream, TensorSpec
from tensmith.core.dtypes import FLOAT8S, UINT8, Array
from tensmith.graph.ir import require

Kind = TypeVar("Kind", bound=Stream)
_RETRIEVALS = (None, "one_per_group", "all_replicas")


@public
def variable(
    data: Any,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
    log2_scale: int | None = 0,
    nan_on_overflow: bool | None = True,
) -> Variable:
    """With several groups of replicas, the data has a row for each."""
    array = _prepared(data, dtype, downcast, log2_scale or 0, nan_on_overflow is not False)
    return _add_variable(array, name, replica_grouping, retrieval_mode, is_sharded=False)


@public
def replica_sharded_variable(
    data: Any,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
) -> tuple[Variable, Variable]:
    """Each replica of a group holds a flat part. PopXL's two results are one tensor here."""
    grouping = replica_grouping or current_graph().ir.replica_grouping()
    array = _prepared(data, dtype, downcast, 0, True)
    shard = _add_variable(array, name, grouping, retrieval_mode, is_sharded=True)
    shard.meta_shape = shard._dealing.shape
    return shard, shard


def _add_variable(
    array: Array, name: str | None, grouping: Any, retrieval: str | None, is_sharded: bool
) -> Variable:
    graph, shape = current_graph(), array.shape
    require(graph is graph.ir.main_graph, f"only the main graph has variables, and not {graph}")
    require(retrieval in _RETRIEVALS, "retrieval_mode must be one_per_group or all_replicas")
    if grouping is not None:
        count = expect(grouping, ReplicaGrouping, "replica_grouping").num_groups
        require(
            grouping.num_replicas == graph.ir.replication_factor, "the groups are of another Ir"
        )
        require(
            count == 1 or shape[:1] == (count,), f"the data needs a row for each of {count} groups"
        )
        shape = shape[count > 1 :]
        is_even = not is_sharded or math.prod(shape) % grouping.group_size == 0
        require(is_even, f"the data has no {grouping.group_size} equal shards")
    dealing = Dealing(grouping, shape, retrieval == "all_replicas", is_sharded)
    spec = TensorSpec(dealing.replica_shape, array.dtype)
    tensor = add_input(Variable, spec, graph.ir._claim(name, "variable"))
    tensor._data, tensor._dealing = array, dealing
    return tensor


@public
def constant(
    data: Any,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int = 0,
    nan_on_overflow: bool = True,
) -> Constant:
    array = _prepared(data, dtype, downcast, log2_scale, nan_on_overflow)
    tensor = Constant(recorder().constant(array), name or "constant")
    tensor._data = array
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


@public
def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> Array:
    """Distinct seeds for a stream, with an axis for each of the counts that is over 1."""
    counts = integers((batches_per_step, gradient_accumulation_factor, replicas), "a count", 1)
    shape = shape_of((*(n for n in counts if n > 1), 2))
    entropy = np.random.SeedSequence(integers((seed, offset), "the seed and the offset", 0, 2**64))
    return entropy.generate_state(math.prod(shape)).reshape(shape)
