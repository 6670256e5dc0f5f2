"""Updates of a variable, or of any other tensor, in place, and the terms of optimisers.

Operands may have other types than the tensor that changes. A factor is a number or a scalar tensor.
"""

from typing import Any

from tensmith.builder.checks import axis_of
from tensmith.builder.graphs import Tensor, read, recorder, write
from tensmith.builder.operation import operation
from tensmith.builder.ops.elementwise import add_, convert
from tensmith.builder.ops.operands import alike, factor, narrowed, positions, terms
from tensmith.builder.ops.shapes import within
from tensmith.core.dtypes import FLOAT64
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ir import require

__all__ = [
    "accumulate_", "accumulate_mean_", "accumulate_moving_average_",
    "accumulate_moving_average_square_", "accumulate_square_", "accumulator_scale_",
    "accumulator_zero_", "adam_updater", "adam_var_update", "adamax_updater", "copy_var_update_",
    "lamb_updater", "sparse_accumulate_",
]  # fmt: skip


def _like(x: Term, other: Any) -> Term:
    """A tensor in the type of `x`."""
    return x.like(convert(read(other), x.dtype))


def _operands(t: Tensor, X: Tensor, f: Any) -> tuple[Term, Term, Term]:
    read(t, "the tensor to change")
    (old,) = terms(t)
    if isinstance(f, Tensor):
        return old, _like(old, X), _like(old, f)
    return old, _like(old, X), terms(Tensor(old.value), 1 if f is None else f)[1]


def _store(t: Tensor, value: Term) -> Tensor:
    return write(t, read(narrowed(value, t)))


@operation
def copy_var_update_(t: Tensor, X: Any) -> Tensor:
    read(t, "the tensor to change")
    return write(t, alike(t, X)[1])


@operation
def accumulate_(t: Tensor, X: Tensor, f: Any = None) -> Tensor:
    """`t += f*X`."""
    old, x, share = _operands(t, X, f)
    return _store(t, old + share * x)


@operation
def accumulate_square_(t: Tensor, X: Tensor, f: Any = 1.0) -> Tensor:
    old, x, share = _operands(t, X, f)
    return _store(t, old + share * x * x)


@operation
def accumulate_mean_(t: Tensor, X: Tensor, step: Any) -> Tensor:
    """`t` is the mean of `step` earlier values."""
    old, x, count = _operands(t, X, step)
    return _store(t, old * (count / (count + 1)) + x / (count + 1))


@operation
def accumulate_moving_average_(t: Tensor, X: Tensor, f: Any) -> Tensor:
    old, x, kept = _operands(t, X, f)
    return _store(t, kept * old + _rest(f, kept) * x)


@operation
def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Any) -> Tensor:
    old, x, kept = _operands(t, X, f)
    return _store(t, kept * old + _rest(f, kept) * x * x)


def _rest(f: Any, like: Term) -> Term:
    """`1 - f`, before a number near 1 is rounded."""
    return (1 - factor(f, FLOAT64, "the factor")).to(like.dtype)


@operation
def sparse_accumulate_(
    t: Tensor, X: Tensor, indices: Any, axis: int = 0, f: Any = None, W: Any = None
) -> Tensor:
    """Adds `f*X` where `gather(t, indices, axis)` reads."""
    g, (old, x, share), index = recorder(), _operands(t, X, f), positions(indices)
    axis = axis_of(axis, t.rank)
    gathered = (*t.shape[:axis], *index.shape, *t.shape[axis + 1 :])
    require(X.shape == gathered, f"the update must have the shape {gathered}")
    own = range(axis, axis + index.rank)
    rows = g.permute((share * x).value, [*own, *(n for n in range(X.rank) if n not in own)])
    index = within(index, -t.shape[axis], t.shape[axis] - 1)
    sums = g.add(ops.Scatter("add", True), g.move_axis(old.value, axis, 0), rows, index)
    return _store(t, g.term(g.move_axis(sums, 0, axis)))


@operation
def accumulator_scale_(t: Tensor, f: Any) -> Tensor:
    """A factor that is the number zero clears even a NaN."""
    if isinstance(f, int | float) and f == 0:
        return accumulator_zero_(t)
    old, _, scale = _operands(t, t, f)
    return _store(t, old * scale)


@operation
def accumulator_zero_(t: Tensor) -> Tensor:
    node = read(t, "the tensor to change")
    return write(t, recorder().broadcast(alike(t, 0)[1], node.shape))


def _unbiased(moment: Term, time_step: Tensor | None, beta: Any) -> Term:
    if time_step is None:
        return moment
    require(beta is not None, "a time step needs the betas")
    power = factor(time_step, FLOAT64, "the time step") * factor(beta, FLOAT64, "a beta").call(
        "log"
    )
    return moment / (1 - power.call("exp")).to(moment.dtype)


def _decayed(change: Term, like: Tensor, weight: Tensor | None, decay: Any) -> Tensor:
    if isinstance(decay, Tensor) or decay:
        require(weight is not None, "a weight decay needs the weight")
        change += factor(decay, change.dtype, "the weight decay") * _like(change, weight)
    return narrowed(change, like)


@operation
def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Any = None,
    beta1: Any = None,
    beta2: Any = None,
    epsilon: Any = 1e-7,
) -> Tensor:
    """What to subtract, times the rate. A time step is raised by 1, and corrects the bias."""
    (first,) = terms(acc_first_order, floats=True)
    time_step = None if time_step is None else add_(time_step, 1)
    second = _unbiased(_like(first, acc_second_order), time_step, beta2)
    spread = second.call("sqrt") + factor(epsilon, first.dtype, "epsilon")
    change = _unbiased(first, time_step, beta1) / spread
    return _decayed(change, acc_first_order, weight, weight_decay)


lamb_updater = adam_updater  # They differ in `adam_var_update`.


@operation
def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Any = None,
    beta1: Any = 0.9,
    epsilon: Any = 1e-7,
) -> Tensor:
    (first,) = terms(acc_first_order, floats=True)
    read(time_step, "the time step")
    spread = _like(first, acc_second_order) + factor(epsilon, first.dtype, "epsilon")
    change = _unbiased(first, add_(time_step, 1), beta1) / spread
    return _decayed(change, acc_first_order, weight, weight_decay)


@operation
def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Any = None,
    max_weight_norm: Any = None,
) -> Tensor:
    """LAMB's step. `r1` and `r2` are the `lamb_square` of `t` and `x`.

    Without a `max_weight_norm`, its ratio of trust is 1, and it is Adam's.
    """
    require(learning_rate is not None, "it needs a learning_rate")
    old, change, rate = _operands(t, x, learning_rate)
    size, step = (factor(r, old.dtype, "a squared norm").call("sqrt") for r in (r1, r2))
    limit = factor(0 if max_weight_norm is None else max_weight_norm, old.dtype, "max_weight_norm")
    size = size.call("minimum", limit)
    trust = (size.equals(0) | step.equals(0)).pick(1, size / step)
    return _store(t, old - trust * rate * change)
