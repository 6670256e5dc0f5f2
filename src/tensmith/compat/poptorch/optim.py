"""`poptorch.optim`: torch's optimisers with PopTorch's further arguments, and LAMB."""

import math
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tensmith.compat.poptorch import formulas
from tensmith.errors import TensmithError

_LARGEST_HALF = 65500.0  # PopTorch's max_weight_norm, unless one is given
_MOMENTS = {
    "loss_scaling": 1.0,
    "accum_type": torch.float32,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


class VariableAttributes:
    """The settings that may change after a model is compiled for an IPU. Here, all may."""

    def __init__(self, variable: Iterable[str], known: Iterable[str]) -> None:
        self._variable, self._known = set(variable), sorted(known)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(self._checked(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(self._checked(attr))

    def _checked(self, name: str) -> str:
        if name not in self._known:
            raise TensmithError(f"the optimiser has no {name!r}, but {', '.join(self._known)}")
        return name


class Optimizer(torch.optim.Optimizer):
    """The base of PopTorch's optimisers. An argument that is None takes its default."""

    _positional: ClassVar[tuple[str, ...]] = ()
    _extras: ClassVar[Mapping[str, Any]] = {}  # with their defaults. They become attributes.

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) > len(self._positional) or kwargs.keys() & self._positional[: len(args)]:
            raise TensmithError(
                f"{type(self).__name__} takes {', '.join(self._positional)} by position, "
                "and each argument once"
            )
        named = dict(zip(self._positional, args, strict=False)) | kwargs
        given = {name: x for name, x in named.items() if x is not None}
        self._configure(params, {name: x for name, x in given.items() if name not in self._extras})
        for name, default in self._extras.items():
            value = given.get(name, default)
            if name.endswith("accum_type") and value not in (torch.float16, torch.float32):
                raise TensmithError(f"{name} must be torch.float32 or torch.float16, got {value!r}")
            setattr(self, name, value)
        self.variable_attrs = VariableAttributes(given, {*self.defaults, *self._extras})

    def _configure(self, params: Any, settings: dict[str, Any]) -> None:
        super().__init__(params, **settings)

    def __getstate__(self) -> dict[str, Any]:
        extras = {name: getattr(self, name) for name in (*self._extras, "variable_attrs")}
        return super().__getstate__() | extras

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round the state to the type of its weights, and lose small moments."""
        super().load_state_dict(state_dict)
        numbers = (x for group in state_dict["param_groups"] for x in group["params"])
        parameters = (x for group in self.param_groups for x in group["params"])
        for number, weights in zip(numbers, parameters, strict=True):
            for name, value in state_dict["state"].get(number, {}).items():
                if isinstance(value, Tensor) and value.element_size() > weights.element_size():
                    self.state[weights][name] = value.clone()


class SGD(Optimizer, torch.optim.SGD):
    _positional = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
    _extras: ClassVar = {
        "loss_scaling": 1.0,
        "velocity_scaling": 1.0,
        "use_combined_accum": False,
        "accum_type": torch.float32,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }


class Adam(Optimizer, torch.optim.Adam):
    _positional = ("lr", "betas", "eps", "weight_decay", "amsgrad")
    _extras: ClassVar = _MOMENTS | {"max_grad_norm": math.inf}


class AdamW(Optimizer, torch.optim.AdamW):
    _positional = Adam._positional
    _extras: ClassVar = Adam._extras | {"bias_correction": True}


class RMSprop(Optimizer, torch.optim.RMSprop):
    _positional = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered")
    _extras: ClassVar = _MOMENTS | {"use_tf_variant": False}


class LAMB(Optimizer):
    """Adam, with each tensor's step scaled to the norm of its weights."""

    _positional = (
        *("lr", "betas", "eps", "weight_decay"),
        *("bias_correction", "loss_scaling", "max_weight_norm"),
    )
    _extras: ClassVar = _MOMENTS | {"bias_correction": True}
    bias_correction: bool

    def _configure(self, params: Any, settings: dict[str, Any]) -> None:
        defaults = {
            "lr": 1e-3,
            "betas": (0.9, 0.999),
            "eps": 1e-8,
            "weight_decay": 1e-2,
            "max_weight_norm": _LARGEST_HALF,
        }
        if unknown := settings.keys() - defaults.keys():
            raise TensmithError(f"LAMB has no argument {min(unknown)!r}")
        for name, value in settings.items():
            if name == "betas" and not (len(value) == 2 and all(0 <= x < 1 for x in value)):
                raise TensmithError(f"LAMB's betas must be two numbers in [0, 1), got {value!r}")
            if name != "betas" and not value >= 0:
                raise TensmithError(f"LAMB's {name} must not be negative, got {value!r}")
        super()._configure(params, {"defaults": defaults | settings})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """In eager, from each parameter's `.grad`."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                beta1, beta2 = torch.tensor(group["betas"], dtype=torch.float64)
                settings = SimpleNamespace(**group, beta1=beta1, beta2=beta2, amsgrad=False)
                settings.bias_correction = self.bias_correction
                for weights in group["params"]:
                    if weights.grad is not None:
                        self._update(weights, weights.grad, settings)
        return loss

    def _update(self, weights: Tensor, gradient: Tensor, settings: SimpleNamespace) -> None:
        wide = formulas.LAMB.dtype_for(weights)
        state = dict.fromkeys(formulas.LAMB.state, torch.zeros(())) | self.state[weights]
        state["weights"] = weights.to(wide)
        formulas.LAMB.formula(state, gradient.to(wide), settings)
        weights.copy_(state.pop("weights"))
        self.state[weights] = state
