"""PopTorch's inference interface, running on the CPU.

import tensmith.compat.poptorch as poptorch
"""

import warnings
from collections.abc import Callable
from typing import Any, Self

from tensmith.errors import TensmithError
from tensmith.frontend.calls import bind, signature_of
from tensmith.hooks import register_post_compile_hook as registerPostCompileHook
from tensmith.hooks import register_pre_compile_hook as registerPreCompileHook
from tensmith.interface.compiled import CompiledModel, compile

__all__ = ["Options", "inferenceModel", "registerPostCompileHook", "registerPreCompileHook"]

_WHOLE_BATCH = "each call runs its whole batch at once"
_EVERY_RESULT = "each call returns all of its results"
# What happens instead, where that is worth saying.
_IPU_OPTIONS = {
    "deviceIterations": _WHOLE_BATCH,
    "replicationFactor": _WHOLE_BATCH,
    "inputReplicaGrouping": _WHOLE_BATCH,
    "anchorMode": _EVERY_RESULT,
    "outputMode": _EVERY_RESULT,
    "enableExecutableCaching": "built code is always cached, in TENSMITH_CACHE_DIR",
    "randomSeed": "compiled models draw no random numbers",
} | dict.fromkeys(
    (
        *("anchorTensor", "appendToLocationExcludes", "autoRoundNumIPUs", "broadcastBuffers"),
        *("connectionType", "disableModuleNamescope", "enableProfiling", "enableStableNorm"),
        *("enableSyntheticData", "loadFromFile", "logCycleCount", "logDir", "maxRepeatLogs"),
        *("modelName", "relaxOptimizerAttributesChecks", "setAvailableMemoryProportion"),
        *("setExecutionStrategy", "showCompilationProgressBar", "syncPattern", "useIpuId"),
        *("useIpuModel", "useOfflineIpuTarget"),
    ),
    "",
)
_IPU_GROUPS = ("Distributed", "Jit", "Precision", "TensorLocations", "Training", "_Popart")


def _ignoring(name: str, instead: str, result: Any) -> Callable[..., Any]:
    def setter(*args: Any, **kwargs: Any) -> Any:
        text = f"Options.{name} is an IPU option with no meaning on a CPU, and is ignored"
        warnings.warn(f"{text}: {instead}" if instead else text, stacklevel=2)
        return result

    return setter


class _Group:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name.startswith("_"):
            raise AttributeError(name)
        return _ignoring(f"{self._name}.{name}", "", self)


class Options:
    """All of PopTorch's options are about IPUs. Setting one warns that it changes nothing."""

    def __getattr__(self, name: str) -> Any:
        if name in _IPU_GROUPS:
            return _Group(name)
        if name in _IPU_OPTIONS:
            return _ignoring(name, _IPU_OPTIONS[name], self)
        raise AttributeError(f"Options has no option {name!r}")

    def clone(self) -> "Options":
        return Options()


class _Executor:
    """A model that is built once, for one set of shapes. Other attributes are the model's."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model = model
        self._compiled: CompiledModel = compile(model)
        self._signature = signature_of(model)
        self._inputs: dict[str, str] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.compile(*args, **kwargs)
        return self._compiled(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.model, name)

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        call = bind(self._signature, args, kwargs)
        names = call.arguments.tensor_names("")
        inputs = {
            name: f"shape {tuple(tensor.shape)} and dtype {tensor.dtype}"
            for name, tensor in zip(names, call.tensors, strict=True)
        }
        if self._inputs is None:
            self._compiled._build_for(call)
            self._inputs = inputs
        for name in self._inputs | inputs:
            if self._inputs.get(name) != inputs.get(name):
                raise TensmithError(
                    f"argument {name}: the model was compiled for "
                    f"{self._inputs.get(name, 'no tensor')}, but got {inputs.get(name, 'none')}. "
                    "Use tensmith.compile for a model whose inputs change."
                )

    def isCompiled(self) -> bool:
        return self._inputs is not None

    def copyWeightsToDevice(self) -> None:
        """Packs the weights again. Only edits that cannot be noticed need it."""
        self._compiled._repack()


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> _Executor:
    if not isinstance(options, Options | None):
        raise TensmithError(f"options must be an Options, got {type(options).__name__}")
    return _Executor(model)
