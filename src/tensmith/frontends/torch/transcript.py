"""Runs a model in eager, and writes down all that it does, as proof of which function it is.

If no value reaches Python, the operators and their arguments are the same for all inputs of these
shapes. Two models with equal transcripts then compute the same, whatever their Python state, the
files that they read, or the patches on their libraries.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calls import Call, is_ordinary
from tensmith.frontends.torch.changes.reach import Reach, unrecorded
from tensmith.frontends.torch.changes.watch import Watch
from tensmith.frontends.torch.trace_observer import READERS
from tensmith.frontends.torch.tracing import tracing
from tensmith.frontends.torch.trees import Structure, flatten

# Through these, values go in or out past the dispatcher.
_HATCHES = READERS | {"data_ptr", "untyped_storage", "storage", "__dlpack__", "apply_", "map_"}
_SHAPED_BY_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Transcript:
    text: str
    results: Structure
    watch: Watch  # While it sees no change, the model is still that function.


class _Unprovable(BaseException):
    """No `except Exception` of the model's catches it."""


def transcribe(model: nn.Module, call: Call) -> Transcript | None:
    """None where it would prove nothing. The model is then as it was."""
    reach, transcript = Reach(model), None
    try:
        with (
            tracing(model.parameters()),
            internals.as_if_exporting(),  # Libraries then take no shortcuts by the data.
        ):
            transcript = _settled(model, call, reach)
    except (TensmithError, _Unprovable):
        pass
    finally:
        if transcript is None:
            reach.restore()
    return transcript


def _settled(model: nn.Module, call: Call, reach: Reach) -> Transcript | None:
    """A first call may set things up, if the second does the same and changes nothing."""
    log, results = _run(model, call, reach)
    if reach.writes({}):
        before = reach.read()
        if _run(model, call, reach)[0].lines != log.lines or reach.writes(before):
            return None
    if reach.reseeds or reach.may_have_drawn:
        return None
    reach.follow_new_values()
    owned = (x for module in reach.modules for x in internals.own_tensors(module))
    watch = Watch(reach, {}, [*log.constants, *owned], ())
    digests = watch.weights.read()
    watch.weights.accept(digests)
    by_id = dict(zip(map(id, watch.weights.values), digests, strict=True))
    names = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
    values = [(names.get(id(x)), by_id.get(id(x))) for x in log.constants]
    # A plan names source lines, and an extension could work past the dispatcher.
    code = sorted(
        (x.co_filename, x.co_firstlineno, x.co_code, x.co_linetable) for x in reach.entered
    )
    return Transcript(repr((log.lines, values, code, sorted(reach.extensions))), results, watch)


def _run(model: nn.Module, call: Call, reach: Reach) -> tuple["_Log", Structure]:
    args, kwargs = call.unpack(call.arguments.build(iter(call.tensors)))
    log, outputs = _Log(call.tensors), list[Tensor]()
    with _WithoutHatches(), log, reach.recording():
        result = model(*args, **kwargs)
    results = flatten(result, outputs, "result")
    log.lines.append(repr((call.tree(), results.tree(), list(map(log.name, outputs)))))
    return log, results


class _WithoutHatches(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_data = getattr(func, "__self__", None) is Tensor.data
        if is_data or getattr(func, "__name__", "") in _HATCHES:
            raise _Unprovable
        with unrecorded():
            return func(*args, **(kwargs or {}))


class _Log(internals.DispatchMode):
    """It stops before an operator that would change anything but the call's own tensors."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lines: list[str] = []
        self.constants: list[Tensor] = []  # weights, and any other tensor from elsewhere
        self._names, self._count = WeakIdKeyDictionary(), itertools.count()
        self._foreign: set[int] = set()
        for x in inputs:
            self._declare(x)

    def name(self, x: Tensor) -> str:
        if x not in self._names:
            self._declare(x)
            self.constants.append(x)
        return str(self._names[x])

    def _declare(self, x: Tensor) -> None:
        if type(x) not in (Tensor, nn.Parameter) or not is_ordinary(x):
            raise _Unprovable
        self._names[x] = f"%{next(self._count)}"
        self._foreign.add(internals.memory_of(x))
        self.lines.append(repr((x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg())))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with unrecorded(), internals.unseen_by_overrides():
            kwargs = kwargs or {}
            named = internals.tree_map_only(Tensor, self.name, (args, kwargs))
            if func.namespace != "aten" or self._writes_outside(func, args, kwargs):
                raise _Unprovable
            if not _SHAPED_BY_DATA.isdisjoint(func.tags) and not _indexes_by_position(func, args):
                raise _Unprovable
            # The CPU's fused attention has that tag, though it takes no dropout.
            if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
                raise _Unprovable
            self.lines.append(f"{func}{named!r}")
            result = func(*args, **kwargs)
            for x in result if isinstance(result, list | tuple) else [result]:
                if isinstance(x, Tensor):
                    self._names[x] = f"%{next(self._count)}"
            return result

    def _writes_outside(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if "batch_norm" in func.__name__:  # Its schema does not say that it updates statistics.
            return any(x is True for x in args)
        written = internals.written_by(func, args, kwargs) if internals.mutates(func) else ()
        return any(internals.memory_of(x) in self._foreign for x in written)


def _indexes_by_position(func: Any, args: tuple[Any, ...]) -> bool:
    """Only a mask gives an indexed tensor a shape from the data."""
    return func is torch.ops.aten.index.Tensor and all(
        x is None or x.dtype in (torch.int32, torch.int64) for x in args[1]
    )
