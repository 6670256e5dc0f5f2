"""PopTorch's `Options`. Those that decide results are kept, and those about IPUs are ignored."""

import ast
import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from tensmith.compat.batching import Batching, CommGroupType, OutputMode
from tensmith.compat.poptorch.enums import ReductionType
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.runtime.files import mapped

_Choice = TypeVar("_Choice", bound=Enum)

# What happens instead, where that is worth saying.
_IPU_OPTIONS = {
    "enableExecutableCaching": "built code is always cached, in TENSMITH_CACHE_DIR",
    "enableSyntheticData": "the model computes on its real arguments",
    "updatableNamedBuffers": "a write to any buffer counts from the next call",
} | dict.fromkeys(
    (
        *("anchorTensor", "appendToLocationExcludes", "autoRoundNumIPUs"),
        *("connectionType", "disableModuleNamescope", "enableProfiling", "enableStableNorm"),
        *("logCycleCount", "logDir", "maxRepeatLogs", "modelName"),
        *("relaxOptimizerAttributesChecks", "setAvailableMemoryProportion"),
        *("setExecutionStrategy", "showCompilationProgressBar", "sourceLocationExcludes"),
        *("syncPattern", "useIpuId", "useIpuModel", "useOfflineIpuTarget"),
    ),
    "",
)
_IPU_GROUPS = ("Jit", "TensorLocations")
_IPU_TRAINING_OPTIONS = (
    "setConvolutionDithering",
    "setMeanAccumulationAndReplicationReductionStrategy",
)
_NO_TRAPS = "compiled code raises no floating-point exceptions: test results with torch.isfinite"
# PopART's own settings that would change results: the one value that is taken, and why.
_POPART_DEFAULTS = {
    "accumulationFactor": (1, "use Options.Training.gradientAccumulation"),
    "accumulationAndReplicationReductionType": (
        ReductionType.Mean.value,
        "use Options.Training.accumulationAndReplicationReductionType",
    ),
    "enableFloatingPointChecks": (False, _NO_TRAPS),
    "replicatedGraphCount": (1, "use Options.replicationFactor"),
}
_ENUMS: dict[str, type[Enum]] = {
    "AnchorMode": OutputMode,
    "OutputMode": OutputMode,
    "CommGroupType": CommGroupType,
    "ReductionType": ReductionType,
}
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Seed:
    """One call of `randomSeed`. A model starts its random numbers again when it sees a new one."""

    value: int


class Options:
    """PopTorch's options. The setters have its names and parameters, and return `self`."""

    __slots__ = ("_batching", "_is_in_use", "_seed")  # so that assigning to an option is an error

    def __init__(self) -> None:
        self._batching, self._is_in_use = Batching(), False
        self._seed: Seed | None = None

    def __getattr__(self, name: str) -> Any:
        if name in _GROUPS:
            return _GROUPS[name](name, self)
        if name in _IPU_OPTIONS:
            return _ignoring(name, _IPU_OPTIONS[name], self)
        raise AttributeError(f"Options has no option {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is not in use."""
        return Options, (), (None, {"_batching": self._batching, "_seed": self._seed})

    @property
    def device_iterations(self) -> int:
        return self._batching.iterations

    @property
    def replication_factor(self) -> int:
        return self._batching.replicas

    @property
    def input_group_size(self) -> int:
        return self._batching.group_size

    @property
    def output_mode(self) -> OutputMode:
        return self._batching.mode

    @property
    def random_seed(self) -> int | None:
        return None if self._seed is None else self._seed.value

    def deviceIterations(self, device_iterations: int) -> Self:
        return self._set(iterations=positive("deviceIterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Self:
        return self._set(replicas=positive("replicationFactor", replication_factor))

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        return self._set(broadcasts_buffers=bool(broadcast_buffers))

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        size = positive("the group size of inputReplicaGrouping", input_group_size)
        grouping = _choice("inputReplicaGrouping", CommGroupType, input_group_type)
        if grouping is CommGroupType.All or (grouping is CommGroupType.NoGrouping and size > 1):
            raise TensmithError(
                f"inputReplicaGrouping cannot form groups of {size} with {grouping.name}: "
                "use CommGroupType.Consecutive or CommGroupType.Orthogonal"
            )
        return self._set(group_size=size, grouping=grouping)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        mode, period = _choice("outputMode", OutputMode, output_mode), 1
        if mode is OutputMode.EveryN:
            period = positive("the period of OutputMode.EveryN", output_return_period)
        return self._set(mode=mode, period=period)

    def anchorMode(self, anchor_mode: OutputMode, anchor_return_period: int | None = None) -> Self:
        return self.outputMode(anchor_mode, anchor_return_period)

    def randomSeed(self, random_seed: int) -> Self:
        """As in PopTorch, this seeds the model's own random numbers, and PyTorch's too."""
        if isinstance(random_seed, bool) or not isinstance(random_seed, Integral):
            raise TensmithError(f"randomSeed must be an integer, got {random_seed!r}")
        torch.manual_seed(random_seed)
        self._seed = Seed(int(random_seed))
        return self

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Reads a call such as `deviceIterations(4)` from each line, parsed and never run."""
        loaded = self.clone()
        for number, line in enumerate(_lines_of(filepath), 1):
            try:
                for statement in ast.parse(line.strip()).body:
                    _apply(
                        loaded, statement.value if isinstance(statement, ast.Expr) else statement
                    )
            except (SyntaxError, AttributeError, TypeError, ValueError, RuntimeError) as error:
                reason = error.msg if isinstance(error, SyntaxError) else error
                raise TensmithError(f"{Path(filepath).name}:{number}: {reason}") from None
        self._set(**vars(loaded._batching))
        self._seed = loaded._seed
        return self

    def clone(self) -> "Options":
        return copy.copy(self)

    def _set(self, **fields: Any) -> Self:
        changed = replace(self._batching, **fields)
        if self._is_in_use and changed != self._batching:
            raise TensmithError(
                "a model or a DataLoader has these options already, and would not see the change: "
                "set it on options.clone(), and pass that to a new one"
            )
        self._batching = changed
        return self

    def _use(self, is_training: bool = False) -> Batching:
        self._batching.check(is_training)
        self._is_in_use = True
        return self._batching


class _Group:
    """A group of options, such as `Options.Jit`. A setter that it does not define is ignored."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options

    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name.startswith("_"):
            raise AttributeError(name)
        return _ignoring(f"{self._name}.{name}", "", self)


class _Training(_Group):
    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name not in _IPU_TRAINING_OPTIONS:  # A misspelt one would change results.
            raise AttributeError(f"Options.Training has no option {name!r}")
        return super().__getattr__(name)

    @property
    def gradient_accumulation(self) -> int:
        return self._options._batching.accumulation

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        self._options._set(accumulation=positive("gradientAccumulation", gradient_accumulation))
        return self

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise TensmithError(
                "accumulationAndReplicationReductionType takes ReductionType.Mean or "
                f"ReductionType.Sum, got {reduction_type!r}"
            )
        self._options._set(averages=reduction_type is ReductionType.Mean)
        return self

    accumulationReductionType = accumulationAndReplicationReductionType  # in earlier releases

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        if enabled:
            raise TensmithError(
                "setAutomaticLossScaling is not supported: give the optimiser a loss_scaling"
            )
        return self


class _Distributed(_Group):
    """There is one process."""

    processId, numProcesses = 0, 1

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        if (process_id, num_processes) != (self.processId, self.numProcesses):
            raise TensmithError(
                f"process {process_id} of {num_processes} cannot be configured: use "
                "replicationFactor, or tensmith.train_step with DistributedDataParallel"
            )
        return self


class _Precision(_Group):
    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        if enabled:
            raise TensmithError(f"enableFloatingPointExceptions is not supported: {_NO_TRAPS}")
        return self


class _Popart(_Group):
    def set(self, key: str, value: object) -> Self:
        default, instead = _POPART_DEFAULTS.get(key, (value, ""))
        if instead and value != default:
            raise TensmithError(f"PopART's {key} must stay {default}: {instead}")
        return self.__getattr__("set")()


_GROUPS: dict[str, type[_Group]] = {
    "Training": _Training,
    "Distributed": _Distributed,
    "Precision": _Precision,
    "_Popart": _Popart,
}
_GROUPS |= dict.fromkeys(_IPU_GROUPS, _Group)


def _ignoring(name: str, instead: str, result: Any) -> Callable[..., Any]:
    def setter(*args: Any, **kwargs: Any) -> Any:
        text = f"Options.{name} is an IPU option with no meaning on a CPU, and is ignored"
        warn_caller(f"{text}: {instead}" if instead else text)
        return result

    return setter


def positive(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise TensmithError(f"{what} must be a positive integer, got {value!r}")
    return int(value)


def _choice(setter: str, kind: type[_Choice], value: object) -> _Choice:
    if not isinstance(value, kind):
        names = ", ".join(f"{kind.__name__}.{x.name}" for x in kind)
        raise TensmithError(f"{setter} takes one of {names}, got {value!r}")
    return value


def _lines_of(path: str | os.PathLike[str]) -> list[str]:
    try:
        if len(data := mapped(path)) > _MAX_FILE_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        return str(data, "utf-8-sig").splitlines()
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TensmithError(f"cannot read the options in {str(path)!r}: {reason}") from None


def _apply(options: Options, call: ast.AST) -> Any:
    """Makes a chain of calls, such as `deviceIterations(2).Training.gradientAccumulation(1)`."""

    def member(node: ast.AST) -> Any:
        match node:
            case ast.Name(name) if _is_settable(name):
                return getattr(options, name)
            case ast.Attribute(owner, name) if _is_settable(name):
                is_call = isinstance(owner, ast.Call)
                return getattr(_apply(options, owner) if is_call else member(owner), name)
        raise ValueError(f"{ast.unparse(node)} cannot be set from a file")

    if not isinstance(call, ast.Call):
        raise ValueError("expected a call such as deviceIterations(4)")
    keywords = {str(x.arg): _argument(x.value) for x in call.keywords}
    return member(call.func)(*map(_argument, call.args), **keywords)


def _is_settable(name: str) -> bool:
    return name in _GROUPS or not (name.startswith("_") or name in ("clone", "loadFromFile"))


def _argument(node: ast.expr) -> object:
    """An argument's value. A non-literal stays text, which only an ignored option takes."""
    match node:
        case ast.Attribute(ast.Attribute(ast.Name("poptorch"), kind), name) if kind in _ENUMS:
            return _ENUMS[kind].__members__.get(name, name)
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
