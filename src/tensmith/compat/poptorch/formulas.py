"""The updates in which PopTorch differs from torch, as formulas for a `TrainStep`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensmith.frontends.torch.autograd import optimizers
from tensmith.frontends.torch.autograd.optimizers import Kind, State, average, decayed, unbiasing


def _sgd(state: State, gradient: Tensor, group: Any) -> None:
    """Unlike torch's, it dampens the first step too, and does so with no momentum."""
    gradient = decayed(state, gradient, group)
    change = gradient if group.dampening is None else (1 - group.dampening) * gradient
    if group.momentum is not None:
        change = state["momentum_buffer"] = group.momentum * state["momentum_buffer"] + change
        if group.nesterov:
            change = gradient + group.momentum * change
    state["weights"] = state["weights"] - group.lr * change


def _adam_direction(state: State, gradient: Tensor, group: Any) -> Tensor:
    state["step"] = state["step"] + 1
    first = average(state, "exp_avg", group.beta1, gradient)
    second = average(state, "exp_avg_sq", group.beta2, gradient * gradient)
    if group.amsgrad:
        second = state["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(second)
    if group.bias_correction:
        first = first / unbiasing(group.beta1, state["step"])
        second = second / unbiasing(group.beta2, state["step"])
    direction: Tensor = first / (second.sqrt() + group.eps)
    return direction


def _adam(state: State, gradient: Tensor, group: Any) -> None:
    direction = _adam_direction(state, decayed(state, gradient, group), group)
    state["weights"] = state["weights"] - group.lr * direction


def _lamb(state: State, gradient: Tensor, group: Any) -> None:
    weights, change = state["weights"], _adam_direction(state, gradient, group)
    if group.weight_decay is not None:
        change = change + group.weight_decay * weights
    weight_norm = weights.square().sum().sqrt().clamp(max=group.max_weight_norm)
    change_norm = change.square().sum().sqrt()
    trust = torch.where((weight_norm == 0) | (change_norm == 0), 1, weight_norm / change_norm)
    state["weights"] = weights - group.lr * trust * change


def _tensorflow_rmsprop(state: State, gradient: Tensor, group: Any) -> None:
    """Epsilon is under the root, and the momentum holds the rate."""
    gradient, state["step"] = decayed(state, gradient, group), state["step"] + 1
    square = average(state, "square_avg", group.alpha, gradient * gradient)
    if group.centered:
        square = square - average(state, "grad_avg", group.alpha, gradient).square()
    change = group.lr * gradient / (square + group.eps).sqrt()
    if group.momentum is not None:
        change = state["momentum_buffer"] = group.momentum * state["momentum_buffer"] + change
    state["weights"] = state["weights"] - change


SGD = Kind(_sgd, ("momentum", "dampening"), {"momentum_buffer": "momentum"}, has_wide_state=True)
ADAM = replace(optimizers.ADAM, formula=_adam, switches=("bias_correction",), has_wide_state=True)
LAMB = replace(
    ADAM,
    formula=_lamb,
    numbers=(*ADAM.numbers, "max_weight_norm"),
    state={"step": "", "exp_avg": "", "exp_avg_sq": ""},
)
RMSPROP = replace(optimizers.RMSPROP, has_wide_state=True)
TENSORFLOW_RMSPROP = replace(RMSPROP, formula=_tensorflow_rmsprop, ones=("square_avg",))
