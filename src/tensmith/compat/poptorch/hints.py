"""Hints for placement and memory on IPUs. They change no result, so here they do nothing."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError

_Value = TypeVar("_Value")


class _Scope:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


class Block(_Scope):
    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self.user_id, self.ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        pass

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        pass


class NameScope(_Scope):
    def __init__(self, name: str) -> None:
        self.name = name


def BeginBlock(
    layer_to_call: _Value, user_id: str | None = None, ipu_id: int | None = None
) -> _Value:
    if not callable(layer_to_call):
        got = type(layer_to_call).__name__
        raise TensmithError(f"BeginBlock takes an nn.Module or a function, got {got}")
    return layer_to_call


def BlockFunction(
    user_id: str | None = None, ipu_id: int | None = None
) -> Callable[[_Value], _Value]:
    return lambda function: function


def removeBlocks(module: torch.nn.Module) -> None:
    pass


class _Settings:
    """Takes any arguments, and has the setters that a subclass names."""

    _setters: tuple[str, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name not in self._setters:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}")
        return lambda *args, **kwargs: self


class Stage(_Settings):
    _setters = ("ipu",)


class Phase(_Settings):
    _setters = ("ipus", "stage", "ipu")


class PipelinedExecution(_Settings):
    _setters = ("stage", "ipu")


class ShardedExecution(PipelinedExecution):
    pass


class ParallelPhasedExecution(_Settings):
    _setters = ("phase", "stage", "ipus", "ipu", "useSeparateBackwardPhase")


class SerialPhasedExecution(_Settings):
    _setters = (*ParallelPhasedExecution._setters, "setTensorsLiveness")


class TensorLocationSettings(_Settings):
    _setters = (
        *("minElementsForOffChip", "minElementsForReplicatedTensorSharding", "useOnChipStorage"),
        *("useReplicatedTensorSharding", "useIOTilesToLoad", "useIOTilesToStore"),
    )


class MultiConv(_Settings, _Scope):
    _setters = (
        *("availableMemoryProportions", "partialsTypes", "enableConvDithering", "planType"),
        *("perConvReservedTiles", "cycleBackOff"),
    )


def recomputationCheckpoint(*tensors: Any) -> Any:
    """The compiler decides for itself what a backward pass computes again."""
    given = tensors[0] if len(tensors) == 1 else tensors
    for tensor in given if isinstance(given, list | tuple) else [given]:
        _checked("recomputationCheckpoint", tensor)
    return given


def nop(tensor: Tensor) -> Tensor:
    return _checked("nop", tensor)


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    return _checked("set_available_memory", tensor)


def set_overlap_for_input(input_tensors: _Value, mode: object) -> _Value:
    return input_tensors


def set_overlap_for_output(output_tensors: _Value, mode: object) -> _Value:
    return output_tensors


def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: object, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    return torch.matmul(lhs, rhs)


def ipu_print_tensor(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    warn_caller("ipu_print_tensor prints nothing: return the tensor from the model to see it")
    return _checked("ipu_print_tensor", tensor)


def setLogLevel(level: str | int) -> None:
    pass


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    return False


def ipuHardwareVersion() -> int:
    """PopTorch's value for an unknown version, so that a program which asks goes on."""
    return -1


def _checked(function: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TensmithError(f"{function} takes a tensor, got {type(value).__name__}")
    return value
