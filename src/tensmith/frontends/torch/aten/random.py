"""Random numbers, and the layers that use them."""

import math
from typing import Any

import numpy as np

from tensmith.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, DType, finfo
from tensmith.core.symbolic import Size
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.table import Builder, Operand, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import distributions
from tensmith.graph.ir import Node

_LARGEST_RATE = 2.0**62  # Eager counts in an int64.


def _require(holds: bool, rule: str) -> None:
    """Eager's kernels check these, and tracing does not."""
    if not holds:
        raise Unsupported(rule)


def _stored(g: Builder) -> DType:
    """The result's type, before any widening."""
    kind = g.result_types()[0]
    assert kind is not None
    return kind.dtype


def _real(g: Builder) -> DType:
    _require(g.dtype in FLOATS, f"it cannot give {g.dtype}")
    return g.dtype


# Uniform


@imports("rand", "rand_like", "rand.generator", "rand_like.generator")
def _rand(g: Builder, *_: Any) -> Any:
    return _uniform(g, None, 0, 1)


@imports("uniform")
def _uniform(g: Builder, x: Node | None, low: float, high: float, *_: Any) -> Any:
    """Rounding, to a narrow type above all, must not reach `high`."""
    dtype, kind = _real(g), _stored(g)
    most = float(finfo(kind).max)
    _require(-most <= low <= high <= most and high - low <= most, f"bad bounds for {kind}")
    highest = float(np.nextafter(kind.type(high), kind.type(low)))
    return (g.random.uniform(g.shape, dtype) * (high - low) + low).call("at_most", highest).value


def _exact_integers(dtype: DType) -> tuple[int, int]:
    """The ends of the range in which a type holds every integer."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    most = 1 if dtype == BOOL else 2 ** (finfo(dtype).nmant + 1)
    return 0 if dtype == BOOL else -most, most


def _integers(g: Builder, low: Any, high: Any) -> Node:
    """From `low` up to `high`, which are sizes or tensors."""
    kind, (least, most) = _stored(g), _exact_integers(_stored(g))
    rule = f"the bounds must be in order, and {kind} must hold every integer between them"
    span: Size | Node
    if isinstance(low, int) and isinstance(high, int):
        _require(least <= low < high <= most + 1, rule)
        span = high - low
        if span == 2**63:
            return g.operand(((g.random.bits(g.shape) & span - 1) + low).value)
        _require(span < 2**63, "a range of over 2**63 integers is not supported")
    else:
        first, end = g.t(low, INT64), g.t(high, INT64)
        g.insist(((first >= least) & (first < end) & (end - 1 <= most)).value, rule)
        is_size = not (isinstance(low, Node) or isinstance(high, Node))
        span = high - low if is_size else (end - first).call("at_least", 1).value
    return g.operand((g.random.below(g.shape, span) + g.t(low, INT64)).value)


@imports("random")
def _random(g: Builder, *_: Any) -> Node:
    return _integers(g, 0, _exact_integers(_stored(g))[1] + 1)


@imports("randint", "randint.generator")
def _randint(g: Builder, high: Operand, *_: Any) -> Node:
    return _integers(g, 0, high)


@imports("randint.low", "randint.low_generator")
def _randint_from(g: Builder, low: Operand, high: Operand, *_: Any) -> Node:
    return _integers(g, low, high)


@imports("random.to", "randint_like", "randint_like.generator")
@imports("randint_like.Tensor", "randint_like.Tensor_generator")
def _randint_like(g: Builder, x: Node, high: Operand, *_: Any) -> Node:
    return _integers(g, 0, high)


@imports("randint_like.low_dtype", "randint_like.low_generator_dtype")
def _randint_like_from(g: Builder, x: Node, low: Operand, high: Operand, *_: Any) -> Node:
    return _integers(g, low, high)


@imports("randperm", "randperm.generator")
def _randperm(g: Builder, count: Size, *_: Any) -> Node:
    if (kind := _stored(g)) != INT64:
        fits = g.t(count, INT64) - 1 <= _exact_integers(kind)[1]
        g.insist(fits.value, f"{kind} cannot hold so many integers")
    return g.operand(g.random.permutation(g.shape[0]))


# Other continuous distributions


@imports("randn", "randn_like", "randn.generator", "randn_like.generator")
def _randn(g: Builder, *_: Any) -> Any:
    return g.random.normal(g.shape, _real(g)).value


@imports("normal.float_float", "normal.float_Tensor", "normal.Tensor_float", "normal.Tensor_Tensor")
def _normal(g: Builder, mean: Operand, deviation: Operand, *_: Any) -> Any:
    rule, spread = "the standard deviation must not be negative", g.t(deviation, _real(g))
    if isinstance(deviation, int | float):
        _require(deviation >= 0, rule)
    else:
        spread = g.term(g.checked(spread.value, (spread >= 0).value, rule))
    return (g.random.normal(g.shape, g.dtype) * spread + g.t(mean)).value


@imports("normal_functional")
def _fill_normal(g: Builder, x: Node, mean: float, deviation: float, *_: Any) -> Any:
    return _normal(g, mean, deviation)


@imports("log_normal")
def _log_normal(g: Builder, x: Node, mean: float, deviation: float, *_: Any) -> Node:
    _require(deviation > 0, "the standard deviation must be positive")
    return g.apply("exp", _normal(g, mean, deviation))


@imports("exponential")
def _exponential(g: Builder, x: Node, rate: float, *_: Any) -> Any:
    _require(rate > 0, "the rate must be positive")
    return (g.random.exponential(g.shape, _real(g)) * (1 / rate)).value


@imports("cauchy")
def _cauchy(g: Builder, x: Node, median: float, scale: float, *_: Any) -> Any:
    _require(scale > 0, "the scale must be positive")
    return (g.random.cauchy(g.shape, _real(g)) * scale + median).value


def _positive(g: Builder, x: Term) -> Term:
    """As in eager, a result does not underflow to 0, so that its logarithm is finite."""
    return x.call("at_least", float(finfo(_stored(g)).tiny))


@imports("_standard_gamma")
def _gamma(g: Builder, alpha: Node, *_: Any) -> Node:
    return g.operand(_positive(g, distributions.gamma(g.random, g.t(alpha, FLOAT64))).value)


@imports("_sample_dirichlet")
def _dirichlet(g: Builder, alpha: Node, *_: Any) -> Node:
    parts = distributions.gamma(g.random, g.t(alpha, FLOAT64))
    parts = parts.call("at_least", float(np.finfo(FLOAT64).tiny))
    shares = _positive(g, parts / g.term(g.reduce("add", parts.value, [alpha.rank - 1])))
    highest = 1 - float(finfo(_stored(g)).epsneg)
    return g.operand(shares.call("at_most", highest).value)


# Other discrete distributions


@imports("bernoulli.p", "bernoulli.Tensor")
def _bernoulli(g: Builder, x: Node, chance: Node | float, *_: Any) -> Node:
    rule = "a probability must be from 0 to 1"
    if isinstance(chance, Node):
        _require(chance.dtype in FLOATS, "a probability must be a float")
        p = g.term(chance)
        p = g.term(g.checked(chance, ((p >= 0) & (p <= 1)).value, rule))
    else:
        _require(0 <= chance <= 1, rule)
        p = g.t(chance, FLOAT32)
    return g.operand((g.random.uniform(g.shape, p.dtype) < p).value)


@imports("bernoulli")
def _bernoulli_of(g: Builder, chance: Node, *_: Any) -> Node:
    return _bernoulli(g, chance, chance)


@imports("geometric")
def _geometric(g: Builder, x: Node, chance: float, *_: Any) -> Node:
    _require(0 < chance < 1, "the probability must be between 0 and 1")
    failures = g.random.exponential(g.shape, FLOAT64) * (-1 / math.log1p(-chance))
    return g.operand((failures.call("floor") + 1).value)


@imports("poisson")
def _poisson(g: Builder, x: Node, *_: Any) -> Node:
    rate = g.t(x, FLOAT64)
    is_valid = (rate >= 0) & (rate <= _LARGEST_RATE)
    g.insist(is_valid.value, "a rate must be from 0 to 2**62")
    return g.operand(distributions.poisson(g.random, is_valid.pick(rate, 0)).value)


@imports("multinomial")
def _multinomial(g: Builder, x: Node, count: Size, replaces: bool, *_: Any) -> Node:
    _require(x.dtype in FLOATS, "the probabilities must be floats")
    length, given = x.shape[-1], g.term(x)
    _require(length != 0, "there is nothing to pick from")
    fits = (g.t(count, INT64) > 0) & (g.t(1 if replaces else count, INT64) <= length)
    g.insist(fits.value, "it picks at least one, and without replacement no more than there are")
    is_valid = (given >= 0) & (given < math.inf)
    g.insist(is_valid.value, "a probability is negative, infinite or NaN")
    rows = g.reshape(is_valid.pick(given, 0).value, (1, length) if x.rank == 1 else x.shape)
    g.insist(g.apply("less", 0, g.reduce("maximum", rows, [1])), "the probabilities are all 0")
    is_independent = replaces or count == 1
    pick = distributions.with_replacement if is_independent else distributions.without_replacement
    return g.reshape(pick(g.random, g.cast(rows, FLOAT64), count), g.shape)


# Layers


def dropped_out(g: Builder, x: Node, chance: float) -> list[Node]:
    """With the mask of what is kept. As in eager, a NaN that is dropped stays a NaN."""
    _require(0 <= chance <= 1, "the probability of dropout must be from 0 to 1")
    is_kept = g.random.uniform(x.shape, FLOAT32) > chance
    scale = g.t(1 / (1 - chance) if chance < 1 else 0, x.dtype)
    return [(g.term(x) * is_kept.pick(scale, 0)).value, is_kept.value]


@imports("native_dropout")
def _dropout(g: Builder, x: Node, chance: float, is_on: bool | None) -> list[Node]:
    if is_on is False:
        return [x, g.full(x.shape, True, BOOL)]
    _real(g)
    return dropped_out(g, x, chance)


@imports("rrelu_with_noise_functional")
def _rrelu(
    g: Builder, x: Node, noise: Node, low: float, high: float, is_on: bool, *_: Any
) -> list[Node]:
    value = g.t(x)
    if not is_on:
        return [(value > 0).pick(value, value * ((low + high) / 2)).value, noise]
    _require(low <= high, "the lower slope must not be above the upper")
    slopes = (value <= 0).pick(g.random.uniform(g.shape, g.dtype) * (high - low) + low, 1)
    return [(value * slopes).value, slopes.value]
