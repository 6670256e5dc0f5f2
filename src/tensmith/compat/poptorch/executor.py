"""What PopTorch's models for inference and for training have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from tensmith.compat.batching import Batching
from tensmith.compat.poptorch import files
from tensmith.compat.poptorch.options import Options, Seed
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.keys import drawing_from
from tensmith.frontends.torch.calls import Call, bind, signature_of
from tensmith.frontends.torch.trees import flatten

Arguments = tuple[list[Any], dict[str, Any]]
_IS_INSIDE = ContextVar("is_inside_executor", default=False)


def isRunningOnIpu() -> bool:
    """Whether the caller is the code of a wrapped model, as opposed to the same code in eager."""
    return torch.compiler.is_dynamo_compiling() or _IS_INSIDE.get()


class PoplarExecutor(ABC):
    """A model that is built for one set of shapes and modes. Other attributes are the model's."""

    _is_training: bool

    def __init__(self, model: Callable[..., Any], options: Options | None) -> None:
        if not isinstance(options, Options | None):
            raise TensmithError(f"options must be an Options, got {type(options).__name__}")
        self.model: Any = model.model if isinstance(model, PoplarExecutor) else model
        self.options = Options() if options is None else options
        self._batching = self.options._use(self._is_training)
        self._signature = signature_of(self.model)
        self._fixed: files.Fixed | None = None
        self._is_attached = False
        self._seed: Seed | None = None
        self._generator: torch.Generator | None = None  # None follows torch.manual_seed.

    @abstractmethod
    def _build(self, micro_batch: Arguments) -> None: ...

    @abstractmethod
    def _run(self, micro_batches: Sequence[Arguments]) -> Any: ...

    @abstractmethod
    def _release(self) -> None:
        """Lets go of all builds."""

    def _saved_optimizer(self) -> torch.optim.Optimizer | None:
        return None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._prepared(args, kwargs) as micro_batches:
            self._is_attached = True
            with drawing_from(self._own_generator()):
                return self._run(micro_batches)

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.model, name)

    def __repr__(self) -> str:
        return repr(self.model)

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        with self._prepared(args, kwargs) as micro_batches:
            self._build(micro_batches[0])

    def isCompiled(self) -> bool:
        return self._fixed is not None

    def destroy(self) -> None:
        """A later call compiles again, for its own shapes and the model's modes of that time."""
        self._fixed, self._is_attached = None, False
        self._release()

    def copyWeightsToDevice(self) -> None:  # noqa: B027
        """There is nothing to copy: a write to a weight counts from the next call."""

    def copyWeightsToHost(self) -> None:  # noqa: B027
        """There is nothing to copy: a step updates the model's own tensors."""

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    def attachToDevice(self) -> None:
        self._compiled_for("attachToDevice")
        if self._is_attached:
            raise TensmithError("the model is already attached")
        self._is_attached = True

    def detachFromDevice(self) -> None:
        self._compiled_for("detachFromDevice")
        if not self._is_attached:
            raise TensmithError("the model is not attached")
        self._is_attached = False

    @property
    def rng_state(self) -> list[int]:
        """To be assigned later, which repeats the random numbers from here."""
        return (self._own_generator() or torch.default_generator).get_state().tolist()

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        generator = torch.Generator()
        try:
            generator.set_state(torch.tensor(state, dtype=torch.uint8))
        except (RuntimeError, TypeError, ValueError):
            raise TensmithError("rng_state takes only a value that it has given") from None
        self._generator, self._seed = generator, self.options._seed

    def compileAndExport(
        self, filename: str | os.PathLike[str], *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def save(
        self,
        filename: str | os.PathLike[str],
        export_model: bool = True,
        save_rng_state: bool = True,
    ) -> None:
        fixed = self._compiled_for("save")
        rng_state = self.rng_state if save_rng_state else None
        header = files.Header(self._is_training, files.describe(self._batching), fixed, rng_state)
        objects = (self.model, self.options, self._saved_optimizer()) if export_model else None
        files.write(filename, header, objects)

    def loadExecutable(self, filename: str | os.PathLike[str]) -> None:
        """Takes the file's shapes, modes and random state. It unpickles nothing."""
        header = files.read_header(filename)
        if header.is_training != self._is_training:
            wrapper = "trainingModel" if header.is_training else "inferenceModel"
            raise TensmithError(f"{os.fspath(filename)!r} is for a model that {wrapper} wraps")
        for name, value in files.describe(self._batching).items():
            if header.batching.get(name) != value:
                raise TensmithError(
                    f"{os.fspath(filename)!r} was compiled with other options: "
                    f"its {name} is {header.batching.get(name)}, and this model's is {value}"
                )
        if header.fixed.modes.keys() != self._modules().keys():
            raise TensmithError(f"{os.fspath(filename)!r} is for a model with other modules")
        if header.rng_state is not None:
            self.rng_state = header.rng_state
        self._fixed, self._is_attached = header.fixed, True

    @contextmanager
    def _prepared(self, args: Any, kwargs: Any) -> Iterator[list[Arguments]]:
        """Gives the micro-batches of a call, with the model compiled and in the modes of then."""
        call = bind(self._signature, args, kwargs)
        names = call.arguments.tensor_names
        inputs = {
            name: f"shape {tuple(tensor.shape)} and dtype {tensor.dtype}"
            for name, tensor in zip(names, call.tensors, strict=True)
        }
        modules = self._modules()
        fixed = self._fixed or files.Fixed(inputs, {n: x.training for n, x in modules.items()})
        _check_inputs(fixed.inputs, inputs)
        micro_batches = [_unpacked(call, x) for x in self._batching.split(names, call.tensors)]
        switched = [x for n, x in modules.items() if fixed.modes.get(n, x.training) != x.training]
        token = _IS_INSIDE.set(True)
        try:
            _switch_modes(switched)
            if self._fixed is None:
                self._build(micro_batches[0])
                self._fixed, self._is_attached = fixed, True
            yield micro_batches
        finally:
            _switch_modes(switched)
            _IS_INSIDE.reset(token)

    def _modules(self) -> dict[str, nn.Module]:
        owner = getattr(self.model, "__self__", self.model)
        return dict(owner.named_modules()) if isinstance(owner, nn.Module) else {}

    def _own_generator(self) -> torch.Generator | None:
        if (seed := self.options._seed) is not None and seed is not self._seed:
            self._generator, self._seed = torch.Generator().manual_seed(seed.value), seed
        return self._generator

    def _compiled_for(self, method: str) -> files.Fixed:
        if self._fixed is None:
            raise TensmithError(
                f"{method} needs a model that is compiled and not destroyed: "
                "call it, or its compile(), first"
            )
        return self._fixed


def joined(batching: Batching, results: Sequence[Any]) -> Any:
    """The result of a call, from those of its micro-batches."""
    if len(results) == batching.replicas == 1:
        return results[0]
    tensors: list[list[Tensor]] = [[] for _ in results]
    structures = {flatten(x, own, "result") for x, own in zip(results, tensors, strict=True)}
    if len(structures) > 1:
        raise TensmithError(
            "the micro-batches of a call give results that differ in more than their tensors: "
            "return what changes as a tensor"
        )
    return structures.pop().build(map(batching.join, zip(*tensors, strict=True)))


def _unpacked(call: Call, tensors: Sequence[Tensor]) -> Arguments:
    return call.unpack(call.arguments.build(iter(tensors)))


def _check_inputs(built: Mapping[str, str], given: Mapping[str, str]) -> None:
    for name in {**built, **given}:
        if built.get(name) != given.get(name):
            raise TensmithError(
                f"argument {name}: the model was compiled for "
                f"{built.get(name, 'no tensor')}, but got {given.get(name, 'none')}. "
                "Use tensmith.compile or tensmith.train_step for a model whose inputs change."
            )


def _switch_modes(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        module.training = not module.training
