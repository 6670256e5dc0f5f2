"""torch's optimisers as formulas to trace, over the tensors of the user's own optimiser.

Rates and other numbers are tensors too, so that a scheduler needs no new build.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, optim

from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals

State = dict[str, Tensor]
# From a gradient and the settings of its group, it replaces a parameter's "weights" and its state.
Formula = Callable[[State, Tensor, Any], None]


def decayed(state: State, gradient: Tensor, group: Any) -> Tensor:
    gradient = -gradient if group.maximize else gradient
    if group.weight_decay is not None and group.decoupled_weight_decay:
        state["weights"] = state["weights"] * (1 - group.lr * group.weight_decay)
    elif group.weight_decay is not None:
        gradient = gradient + group.weight_decay * state["weights"]
    return gradient


def average(state: State, name: str, kept: Tensor, value: Tensor) -> Tensor:
    state[name] = kept * state[name] + (1 - kept) * value
    return state[name]


def _sgd(state: State, gradient: Tensor, group: Any) -> None:
    gradient = decayed(state, gradient, group)
    if group.momentum is not None:
        share = 1 if group.dampening is None else 1 - group.dampening * state["has_momentum"]
        speed = group.momentum * state["momentum_buffer"] + share * gradient
        gradient = gradient + group.momentum * speed if group.nesterov else speed
        state |= {"momentum_buffer": speed, "has_momentum": torch.ones(())}
    state["weights"] = state["weights"] - group.lr * gradient


def _adam(state: State, gradient: Tensor, group: Any) -> None:
    gradient, state["step"] = decayed(state, gradient, group), state["step"] + 1
    first = average(state, "exp_avg", group.beta1, gradient)
    second = average(state, "exp_avg_sq", group.beta2, gradient * gradient)
    if group.amsgrad:
        second = state["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(second)
    rate = group.lr / unbiasing(group.beta1, state["step"])
    spread = second.sqrt() * unbiasing(group.beta2, state["step"]).rsqrt() + group.eps
    state["weights"] = state["weights"] - rate * (first / spread)


def unbiasing(beta: Tensor, step: Tensor) -> Tensor:
    return 1 - (step.double() * beta.log()).exp()


def _rmsprop(state: State, gradient: Tensor, group: Any) -> None:
    gradient, state["step"] = decayed(state, gradient, group), state["step"] + 1
    square = average(state, "square_avg", group.alpha, gradient * gradient)
    if group.centered:
        square = square - average(state, "grad_avg", group.alpha, gradient).square()
    change = gradient / (square.sqrt() + group.eps)
    if group.momentum is not None:
        change = state["momentum_buffer"] = group.momentum * state["momentum_buffer"] + change
    state["weights"] = state["weights"] - group.lr * change


@dataclass(frozen=True, eq=False)
class Kind:
    """An optimiser's formula, and all that it reads."""

    formula: Formula
    numbers: tuple[str, ...]  # of a group
    state: Mapping[str, str]  # of a parameter, each with the setting that brings it, if any
    switches: tuple[str, ...] = ()  # of a group, besides torch's. A change builds again.
    ones: tuple[str, ...] = ()  # the state that starts at 1, and not at 0
    has_wide_state: bool = False  # in float32, even for narrower weights

    def dtype_for(self, weights: Tensor) -> torch.dtype:
        """Of a parameter's state, and of the sum of its gradients."""
        return _wide(weights) if self.has_wide_state else weights.dtype


class FormulaOptimizer(optim.Optimizer):
    """An optimiser that brings its own formula, and steps only as a part of a `TrainStep`."""

    def __init__(self, groups: list[dict[str, Any]], kind: Kind) -> None:
        super().__init__(groups, {})
        self.kind = kind


ADAM = Kind(
    _adam,
    ("beta1", "beta2", "eps"),
    {"step": "", "exp_avg": "", "exp_avg_sq": "", "max_exp_avg_sq": "amsgrad"},
)
RMSPROP = Kind(
    _rmsprop,
    ("alpha", "eps", "momentum"),
    {"step": "", "square_avg": "", "grad_avg": "centered", "momentum_buffer": "momentum"},
)
_KINDS: dict[type[optim.Optimizer], Kind] = {
    optim.SGD: Kind(
        _sgd,
        ("momentum", "dampening"),
        {"momentum_buffer": "momentum", "has_momentum": "dampening"},
    ),
    optim.Adam: ADAM,
    optim.AdamW: ADAM,
    optim.RMSprop: RMSPROP,
}
_SWITCHES = ("maximize", "nesterov", "amsgrad", "centered", "decoupled_weight_decay")
_IDLE_AT_ZERO = ("weight_decay", "momentum", "dampening")  # and then None to a formula
_SCALARS = ("step", "has_momentum")
_PRIVATE = "has_momentum"  # torch tells it by the lack of a buffer.


def known_kind(optimizer: object, kinds: Mapping[type[optim.Optimizer], Kind]) -> Kind | None:
    """A subclass will do, if its step is its parent's."""
    for known, kind in kinds.items():
        step = getattr(type(optimizer), "step", None)
        if isinstance(optimizer, known) and inspect.unwrap(step) is inspect.unwrap(known.step):  # type: ignore[arg-type]
            if internals.has_hooks(optimizer):
                raise TensmithError("the optimiser has hooks around its step, which would not run")
            return kind
    return None


def kind_of(optimizer: object) -> Kind:
    if isinstance(optimizer, FormulaOptimizer):
        return optimizer.kind
    if kind := known_kind(optimizer, _KINDS):
        return kind
    raise TensmithError(
        f"train_step takes torch's SGD, Adam, AdamW or RMSprop, got {type(optimizer).__name__}. "
        'For any other, use torch.compile(model, backend="tensmith") and call its step yourself.'
    )


def structure_of(optimizer: optim.Optimizer) -> Hashable:
    """All of an optimiser that the code depends on."""
    kind = kind_of(optimizer)
    return kind, *(
        (
            *(bool(group.get(x)) for x in (*_SWITCHES, *kind.switches, *_IDLE_AT_ZERO)),
            *((id(x), x.requires_grad, x.dtype, internals.has_hooks(x)) for x in group["params"]),
        )
        for group in optimizer.param_groups
    )


class Update:
    """The tensors that a step reads and writes for an optimiser of one structure."""

    def __init__(self, optimizer: optim.Optimizer, names: Mapping[int, str]) -> None:
        """`names` are those of the model's parameters, by their ids."""
        self._optimizer, self._kind, self._names = optimizer, kind_of(optimizer), names
        self._numbers: list[State] = []  # of each group
        self._states: dict[Tensor, State] = {}
        self._group_of: dict[Tensor, int] = {}
        self._used: set[Tensor] = set()  # The others get no gradient, and so no state.
        for number, group in enumerate(optimizer.param_groups):
            own = (
                x
                for x in ("lr", "weight_decay", *self._kind.numbers)
                if x not in _IDLE_AT_ZERO or group[x]
            )
            self._numbers.append({name: torch.zeros((), dtype=torch.float64) for name in own})
            for weights in (x for x in group["params"] if x.requires_grad):
                self._check(weights)
                kept = (name for name, need in self._kind.state.items() if not need or group[need])
                self._states[weights] = {x: self._zeros(x, weights) for x in kept}
                self._group_of[weights] = number
        if not self._states:
            raise TensmithError("none of the optimiser's parameters requires a gradient")

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._states)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for number, numbers in enumerate(self._numbers):
            yield from ((f"optimizer.param_groups.{number}.{key}", x) for key, x in numbers.items())
        for weights, state in self._states.items():
            yield from (
                (f"optimizer.state.{self._names[id(weights)]}.{key}", x) for key, x in state.items()
            )

    def changes(
        self, weights: Tensor, gradient: Tensor, stand_in: Callable[[Tensor], Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """While tracing: each tensor that a parameter's update changes, with its new value."""
        self._used.add(weights)
        number, wide = self._group_of[weights], _wide(weights)
        settings = self._optimizer.param_groups[number]
        switches = {x: settings.get(x) for x in (*_SWITCHES, *self._kind.switches)}
        numbers = {name: stand_in(x) for name, x in self._numbers[number].items()}
        group = SimpleNamespace(**dict.fromkeys(_IDLE_AT_ZERO) | switches | numbers)
        own = self._states[weights] | {"weights": weights}
        old = {name: stand_in(x) for name, x in own.items()}
        state = {name: x.to(wide) for name, x in old.items()}
        self._kind.formula(state, gradient.to(wide), group)
        return [(x, state[name]) for name, x in old.items()]

    def read(self) -> None:
        """Takes on what the user has changed: a rate, or all state, as `load_state_dict` does."""
        for group, numbers in zip(self._optimizer.param_groups, self._numbers, strict=True):
            betas = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
            for name, x in numbers.items():
                x.fill_(betas[name] if name in betas else group[name])
        for weights, state in self._states.items():
            theirs = self._optimizer.state.get(weights, {})
            for name, x in state.items():
                given = (
                    theirs.get("momentum_buffer") is not None
                    if name == _PRIVATE
                    else theirs.get(name)
                )
                if given is None:
                    x.fill_(1 if name in self._kind.ones else 0)
                elif given is not x:
                    x.copy_(torch.as_tensor(given))

    def publish(self) -> None:
        """After an update, the optimiser has these very tensors as its state."""
        for weights in self._used:
            if state := {k: x for k, x in self._states[weights].items() if k != _PRIVATE}:
                self._optimizer.state[weights].update(state)
        internals.note_step(self._optimizer)

    def _check(self, weights: Tensor) -> None:
        if (name := self._names.get(id(weights))) is None:
            raise TensmithError(
                f"the optimiser has a parameter of shape {tuple(weights.shape)} that is not the "
                "model's: make it one, or build the optimiser from this model's parameters"
            )
        if internals.has_hooks(weights) or weights.is_complex() or not weights.is_cpu:
            raise TensmithError(
                f"{name} must be a real tensor on the CPU, with no hooks on its gradient"
            )

    def _zeros(self, name: str, weights: Tensor) -> Tensor:
        if name in _SCALARS:
            return torch.zeros(())
        return torch.zeros(weights.shape, dtype=self._kind.dtype_for(weights))


def _wide(weights: Tensor) -> torch.dtype:
    return torch.promote_types(weights.dtype, torch.float32)
