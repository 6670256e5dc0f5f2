"""The negative log-likelihood. Classes lie along the last axis."""

from typing import Any

import numpy as np

from tensmith.builder.checks import integer
from tensmith.builder.graphs import Tensor, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops.operands import factor, narrowed, positions, widened
from tensmith.core.terms import Term
from tensmith.graph.ir import Node, require

__all__ = ["nll_loss", "nll_loss_with_softmax_grad"]


def _targets(
    probs: Node, labels: Any, ignore_index: Any, reduction: str
) -> tuple[Term, Term, Term]:
    """Whether each class is a row's label, whether the row counts, and the weight that it has."""
    g, given = recorder(), positions(labels)
    require(reduction in ("mean", "sum", "none"), "the reduction must be mean, sum or none")
    require(probs.rank > 0 and given.shape == probs.shape[:-1], "each row needs one label")
    label = g.term(g.reshape(given, (*given.shape, 1)))
    counts = (
        label.equals(label)
        if ignore_index is None
        else label.differs(integer(ignore_index, "ignore_index"))
    )
    fits = ~counts | ((label >= 0) & (label < probs.shape[-1]))
    counts = g.term(g.checked(counts.value, fits.value, "a label is not among the classes"))
    weight = counts.to(probs.dtype)
    if reduction == "mean":
        weight /= g.term(g.reduce("add", weight.value, range(probs.rank))).call("at_least", 1)
    return label.equals(g.term(g.iota(probs.shape[-1]))) & counts, counts, weight


@operation
def nll_loss(
    probs: Tensor,
    labels: Any,
    ignore_index: int | None = None,
    reduction: str = "mean",
    log_prob: bool = False,
) -> Tensor:
    """A mean is over the rows that are not ignored."""
    g, (x,) = recorder(), widened(probs, floats=True)
    is_label, counts, weight = _targets(x, labels, ignore_index, reduction)
    picked = g.term(g.reduce("add", is_label.pick(g.term(x), 0).value, [x.rank - 1]))
    if not log_prob:  # A softmax that has underflowed must not give an infinite gradient.
        picked = picked.call("at_least", float(np.finfo(x.dtype).tiny)).call("log")
    losses = counts.pick(-picked * weight, 0).value
    if reduction == "none":
        return narrowed(g.reshape(losses, x.shape[:-1]), probs)
    return narrowed(g.reshape(g.reduce("add", losses, range(x.rank)), ()), probs)


@operation
def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Any,
    loss_grad: Any = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient for the operand of the softmax that gave `probs`."""
    g, (x,) = recorder(), widened(probs, floats=True)
    is_label, _, weight = _targets(x, labels, ignore_index, reduction)
    if reduction == "none" and isinstance(loss_grad, Tensor) and loss_grad.shape == x.shape[:-1]:
        scale = g.term(g.reshape(g.cast(widened(loss_grad)[0], x.dtype), weight.value.shape))
    else:
        scale = factor(loss_grad, x.dtype, "loss_grad")
    gradient = (g.term(x) - is_label.to(x.dtype)) * (weight * scale)
    return nll_loss(probs, labels, ignore_index, reduction), narrowed(gradient, probs)
