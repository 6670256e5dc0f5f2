"""Random numbers. Each draw is a pure function of its seed, which is two uint32s."""

from typing import Any

from tensmith.builder import dtypes
from tensmith.builder.checks import integer, real, shape_of
from tensmith.builder.graphs import Tensor, read, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops.elementwise import convert
from tensmith.builder.ops.operands import narrowed, terms
from tensmith.builder.replication import rows_of, stack
from tensmith.core.dtypes import FLOAT32, FLOATS, INT64, UINT32, DType, working
from tensmith.core.shapes import broadcast_shapes
from tensmith.graph import ops
from tensmith.graph.ir import require
from tensmith.graph.random import Generator

__all__ = ["dropout", "random_normal", "random_uniform", "shaped_dropout", "split_random_seed"]


def _generator(seed: Tensor) -> Generator:
    g, words = recorder(), read(seed, "the seed")
    require((words.dtype, words.shape) == (UINT32, (2,)), "the seed must be uint32[2]")
    low, high = (g.term(x).to(INT64) for x in rows_of(g, words, 0))
    return Generator(g, (high << 32 | low).value)


def _floats(dtype: Any) -> DType:
    kind = dtypes.unwrap(dtype)
    require(working(kind) in FLOATS, f"it gives floats, and not {dtypes.wrap(kind)}")
    return kind


@operation
def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    g, random = recorder(), _generator(seed)
    random.streams = 1  # so that they tell nothing of what the seed itself draws
    words = stack(g, [x.value for x in random.words((integer(n, "n", 1, 1 << 16),))], 1)
    return tuple(map(Tensor, rows_of(g, g.add(ops.Bitcast(UINT32), words), 0)))


@operation
def random_uniform(
    seed_tensor: Tensor,
    shape: Any,
    low: float = 0.0,
    high: float = 1.0,
    dtype: Any = dtypes.float32,
) -> Tensor:
    kind, low, high = _floats(dtype), real(low, "low"), real(high, "high")
    require(low <= high, "low must not be above high")
    share = _generator(seed_tensor).uniform(shape_of(shape), working(kind))
    return Tensor(convert((share * (high - low) + low).value, kind))


@operation
def random_normal(
    seed_tensor: Tensor,
    shape: Any,
    mean: float = 0.0,
    std: float = 1.0,
    dtype: Any = dtypes.float32,
) -> Tensor:
    kind = _floats(dtype)
    standard = _generator(seed_tensor).normal(shape_of(shape), working(kind))
    return Tensor(convert((standard * real(std, "std") + real(mean, "the mean")).value, kind))


@operation
def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Any, ratio: float) -> Tensor:
    """The mask has this shape, and broadcasts."""
    (x,), shape, ratio = terms(t, floats=True), shape_of(shape), real(ratio, "the probability")
    require(0 <= ratio < 1, f"the probability must be from 0 to below 1, got {ratio}")
    require(broadcast_shapes(shape, t.shape) == t.shape, f"a mask of {shape} does not broadcast")
    is_kept = _generator(seed_tensor).uniform(shape, FLOAT32) >= ratio
    return narrowed(is_kept.pick(x * (1 / (1 - ratio)), 0), t)


@operation
def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    return shaped_dropout(t, seed_tensor, read(t).shape, p)
