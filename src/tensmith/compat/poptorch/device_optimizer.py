"""The optimiser as an IPU holds it: settings as of the last `setOptimizer`, and lasting state."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tensmith.compat.poptorch import formulas, optim
from tensmith.errors import TensmithError
from tensmith.frontends.torch.autograd.optimizers import FormulaOptimizer, Kind, known_kind

_KINDS: dict[type[torch.optim.Optimizer], Kind] = {
    torch.optim.SGD: formulas.SGD,
    torch.optim.Adam: formulas.ADAM,
    torch.optim.AdamW: formulas.ADAM,
    torch.optim.RMSprop: formulas.RMSPROP,
    optim.LAMB: formulas.LAMB,
}


class DeviceOptimizer(FormulaOptimizer):
    """It outlives the user's optimisers, so that a new one of the same form needs no new build.

    Its `state` is the very dict of the latest, whose `state_dict()` is therefore always true.
    """

    def __init__(self, source: torch.optim.Optimizer) -> None:
        kind = _kind_of(source)
        super().__init__(_groups_of(source), kind)
        self.source = source
        self.take(source)

    def take(self, source: torch.optim.Optimizer) -> None:
        kind = _kind_of(source)
        loss_scale = _positive(source, "loss_scaling", 1.0)
        limit = _positive(source, "max_grad_norm", math.inf)
        if source.state is not self.state and source is not self.source:
            self._hand_over(source, kind)
        self.source, self.kind, self.state = source, kind, source.state
        self.param_groups = _groups_of(source)
        self.loss_scale, self.max_grad_norm = loss_scale, None if limit == math.inf else limit

    def follow_checkpoint(self) -> None:
        """`load_state_dict` gives an optimiser a new dict, and its settings count at once."""
        if self.source.state is not self.state:
            self.take(self.source)

    def _hand_over(self, successor: torch.optim.Optimizer, kind: Kind) -> None:
        """One with no state of its own goes on from the moments so far."""
        if kind is self.kind and not successor.state:
            for group in successor.param_groups:
                for weights in filter(self.state.__contains__, group["params"]):
                    successor.state[weights] = _copy_of(self.state[weights])
        # The step goes on writing to its own tensors, which the last optimiser must let go.
        for weights, state in self.state.items():
            self.state[weights] = _copy_of(state)


def _kind_of(source: object) -> Kind:
    if kind := known_kind(source, _KINDS):
        return formulas.TENSORFLOW_RMSPROP if getattr(source, "use_tf_variant", False) else kind
    raise TensmithError(
        "the optimiser must be SGD, Adam, AdamW or RMSprop, of torch.optim or poptorch.optim, "
        f"or poptorch.optim.LAMB, with no step of its own. Got {type(source).__name__}"
    )


def _groups_of(source: torch.optim.Optimizer) -> list[dict[str, Any]]:
    shared = {"bias_correction": getattr(source, "bias_correction", True)}
    return [
        _copy_of(group) | shared | {"params": list(group["params"])}
        for group in source.param_groups
    ]


def _copy_of(values: dict[str, Any]) -> dict[str, Any]:
    return {name: x.clone() if isinstance(x, Tensor) else x for name, x in values.items()}


def _positive(source: torch.optim.Optimizer, name: str, default: float) -> float:
    value = getattr(source, name, default)
    if value != default and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise TensmithError(f"{name} must be a positive number, got {value!r}")
    return float(value)
