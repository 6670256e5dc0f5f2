"""A compiled module whose first build goes to the disk cache, from which a later process runs it.

That build serves calls like the first, while the model stays as it is. Anything else traces.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tensmith.core import hooks
from tensmith.core.collecting import without_full_collections
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.call_cache import call_key, order_of
from tensmith.frontends.torch.calling.function import CompiledFunction
from tensmith.frontends.torch.calls import Call, bind, is_ordinary
from tensmith.frontends.torch.changes.weights import digest_of
from tensmith.frontends.torch.dtypes import is_lazy, to_tensor
from tensmith.frontends.torch.transcript import Transcript, transcribe
from tensmith.frontends.torch.trees import flatten
from tensmith.options import Options
from tensmith.runtime import instruments
from tensmith.runtime.executable import Executable
from tensmith.runtime.observing import unobserved
from tensmith.runtime.threads import resolve_threads
from tensmith.targets.cpu.build_cache import CachedBuild
from tensmith.targets.cpu.pipeline import CpuTarget

_FEWEST_WEIGHTS = 32  # tensors. A model with fewer is traced in a moment.
_MOST_BYTES = 1 << 30  # of weights, which the cache holds a copy of


def may_start_warm(model: object, options: Options) -> bool:
    if not isinstance(model, nn.Module) or options.target.name != "native":
        return False
    weights = [x for module in model.modules() for x in internals.own_tensors(module)]
    return (
        not (options.passes or options.dump or options.tune or options.freeze)
        and len(weights) >= _FEWEST_WEIGHTS
        and all(is_ordinary(x) and not nn.parameter.is_lazy(x) for x in weights)
        and sum(x.nbytes for x in weights) <= _MOST_BYTES
    )


@dataclass(frozen=True)
class _Stored:
    transcript: Transcript
    executable: Executable
    call: Call  # without its data
    layout: Hashable
    orders: dict[Hashable, tuple[int, ...]]  # by the key of each way to write the call

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(x.shape) for x in self.call.tensors)

    def run(self, key: Hashable, addresses: Sequence[int]) -> Any:
        arrays = self.executable.run_at(self.shapes, [addresses[n] for n in self.orders[key]])
        with internals.unseen_by_modes():
            return self.transcript.results.build(map(to_tensor, arrays))


def _layout_of(call: Call) -> Hashable:
    return call.arguments, *[(x.shape, x.stride(), x.dtype) for x in call.tensors]


class WarmStarting(CompiledFunction):
    def __init__(self, model: nn.Module, shared: Shared) -> None:
        super().__init__(model, shared)
        self._model, self._is_new = model, True
        self._stored: _Stored | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_new:
            self._start(bind(self._signature, args, kwargs))
        if stored := self._stored:
            key, addresses = call_key(args, kwargs)
            if key is not None and (key in stored.orders or self._learn(stored, key, args, kwargs)):
                if not stored.transcript.watch.change():
                    self._latest = None  # so that `plan` and `save` are of this call
                    return stored.run(key, addresses)
                self._stored = None
        return super().__call__(*args, **kwargs)

    def _learn(self, stored: _Stored, key: Hashable, args: Any, kwargs: dict[str, Any]) -> bool:
        call = bind(self._signature, args, kwargs)
        if _layout_of(call) != stored.layout:
            return False
        stored.orders[key] = order_of((*args, *kwargs.values()), call)
        return True

    def _build_example(self, call: Call) -> None:
        self._start(call)
        if not self._stored:
            super()._build_example(call)

    def _current(self, wanted: str) -> Build:
        if self._latest is None and (stored := self._stored):
            return self._build_for(stored.call)
        return super()._current(wanted)

    def _start(self, call: Call) -> None:
        """Takes the build for the first call from the cache, or makes it and puts it there."""
        self._is_new = False
        is_watched = hooks.are_registered() or instruments.listing() or instruments.counts_bytes()
        is_plain = call_key(*call.unpack(call.arguments.build(iter(call.tensors))))[0] is not None
        if is_watched or not is_plain or (settings := _settings_of(self._shared.options)) is None:
            return
        with unobserved(), without_full_collections():
            if (transcript := transcribe(self._model, call)) is None:
                return
            cached = CachedBuild([transcript.text, settings, torch.__version__])
            if artifact := cached.get():
                self._varying(call)
                executable = Executable(artifact)
                self._stored = _Stored(
                    transcript, executable, call.without_data(), _layout_of(call), {}
                )
                return
            super()._build_example(call)
            build = self._current("file")
            is_whole = build.reads_in_place and not (build.draws or build.capture.withholds)
            if is_whole and not transcript.watch.change(before_call=False):
                cached.put(build.whole().artifact())


def _settings_of(options: Options) -> str | None:
    """All else that a build depends on. None if its calibration data cannot be read twice."""
    assert isinstance(options.target, CpuTarget)
    (data, max_error), tensors = options.calibrator.given, list[Tensor]()
    if not isinstance(data, list | tuple | None):
        return None
    try:
        structure = flatten(data, tensors, "argument")
    except TensmithError:
        return None
    if not all(type(x) is Tensor and is_ordinary(x) and not is_lazy(x) for x in tensors):
        return None
    values = [(x.dtype, x.shape, x.stride(), digest_of(x)) for x in tensors]
    threads = options.target.threads, resolve_threads(options.target.threads)
    return repr((options.calibrator.asked, max_error, structure, values, threads))
