"""A model's builds: finds the one for a call, and makes it anew when the model has changed."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from tensmith.core import hooks
from tensmith.core.forking import fork_safe
from tensmith.core.progress import log
from tensmith.core.warnings import warn_caller
from tensmith.frontends.torch import dynamic
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.gpu import options_on
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.capture import Capture, capture_model, capture_program
from tensmith.frontends.torch.changes.snapshot import Snapshot
from tensmith.frontends.torch.changes.watch import Change
from tensmith.frontends.torch.numbering import Numbering
from tensmith.frontends.torch.program import Model
from tensmith.frontends.torch.tracer import Tracer
from tensmith.frontends.torch.tracing import tracing_lock
from tensmith.options import Options
from tensmith.runtime.observing import unobserved

MANY_BUILDS = 8
KEPT_BUILDS = 32  # each holds its own packed weights
_SET_ASIDE = 3  # builds for other values of settings, which may come back, as when adapters switch
_SLOW_TO_HASH = 4 << 20  # bytes


class Shared:
    """What the entry points of one compiled model have in common."""

    def __init__(self, options: Options, calibrate: Callable[[], None] | None = None) -> None:
        """Only a model with several entries has `calibrate`, which does that on all of them."""
        self.options, self._calibrate = options, calibrate
        self._state: dict[str, Tensor] = {}  # what any of several entries updates
        self.generation = 0  # of that. A build for an earlier one may take state for a weight.
        self.lock = fork_safe(threading.RLock())  # keeps out calls that change state
        self.snapshot = Snapshot() if options.freeze else None
        self.first_state: dict[int, tuple[Tensor, Tensor]] = {}  # each buffer, and a copy
        self._warned: set[str] = set()
        self.make_tracer: Callable[[Any], Tracer] = Tracer
        self.is_probed = True  # whether a trace is all that the model does, and so can be compared

    def calibrate(self) -> None:
        if self._calibrate and self.options.calibrator.is_pending:
            with self.lock, self.as_built():
                self._calibrate()

    def with_state(self, capture: Capture) -> Capture:
        """Takes note of what it updates, and has it read as state what any entry does."""
        if self._calibrate is None:
            return capture
        for name, tensor in capture.boundary.named_state.items():
            if not any(tensor is known for known in self._state.values()):
                self._state[name] = tensor
                self.generation += 1
        return capture.with_state(self._state)

    def as_built(self) -> AbstractContextManager[None]:
        """For running the model's own code, with `tracing_lock` held."""
        return self.snapshot.applied() if self.snapshot else nullcontext()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_caller(message)


class Builds:
    def __init__(
        self, name: str, model: Model, shared: Shared, on_switch: Callable[[Build], None]
    ) -> None:
        """`on_switch` hears of each build that becomes current."""
        self._name, self._model, self._shared, self._on_switch = name, model, shared, on_switch
        self._current: dict[Hashable, Build] = {}
        self._set_aside: deque[tuple[Hashable, Build]] = deque(maxlen=_SET_ASIDE)
        self.traced_ahead: Capture | None = None  # for the first build
        self._signatures = self._changes = 0  # that have each caused a build

    def __contains__(self, key: Hashable) -> bool:
        return (key, self._shared.generation) in self._current

    def __len__(self) -> int:
        return len(self._current)

    def __iter__(self) -> Iterator[Build]:
        return iter(list(self._current.values()))

    def find(
        self,
        key: Hashable,
        call: Call,
        axes: dynamic.Axes,
        like: Build | None = None,
        before_call: bool = False,
        name: str | None = None,
    ) -> Build:
        """`like` is a build to take instead of a new one, if the trace turns out the same.

        `name` is that of a further trace.
        """
        build = self._current.get(key := (key, self._shared.generation))
        if build is None or build.capture.watch.change(before_call):
            with (
                tracing_lock(),
                unobserved(),
            ):  # Another thread may have just done the same.
                build = self._refreshed(key) or self._add(key, call, axes, like, name)
                if before_call:  # The barriers go up now, and not in the call after this.
                    build.capture.watch.change()
        if build.capture.watch.weights.hashed_bytes > _SLOW_TO_HASH:
            self._shared.warn(
                "each call has to read through weights that could be written past PyTorch, because "
                "NumPy, DLPack or another process shares their memory. To spare that time, drop "
                "those arrays, give the model clones, or pass freeze=True to tensmith.compile."
            )
        return build

    def _refreshed(self, key: Hashable) -> Build | None:
        """One that is right for the model as it is, once any new weights have been packed."""
        if (current := self._current.get(key)) is None:
            return None
        build, change = current, current.capture.watch.change(False)
        if change is Change.SETTING:
            for entry in [x for x in self._set_aside if x[0] == key]:
                other = entry[1].capture.watch.change(False)
                if other is not Change.SETTING:
                    self._set_aside.remove(entry)
                if other in (None, Change.VALUES):
                    build, change = entry[1], other
                    break
            self._set_aside.append((key, current))
        if change and build.calibration is self._shared.options.calibrator.calibration:
            self._shared.options.calibrator.weights_changed()
        if change is Change.VALUES:
            self._shared.calibrate()
            build.refresh()
        elif change:
            self._count_change(current)
            del self._current[key]
            self._signatures -= 1
            return None
        if build is not current:
            self._current[key] = build
            self._on_switch(build)
        return build

    def _add(
        self, key: Hashable, call: Call, axes: dynamic.Axes, like: Build | None, name: str | None
    ) -> Build:
        dynamic.check_extents(axes, [tensor.shape for tensor in call.tensors])
        with self._shared.lock, self._shared.as_built():
            traced = self._capture(call, axes) if like else None
            if like and traced and _are_alike(traced, like.traced, call):
                self._current[key] = like
                return like
            with hooks.around_build():
                options = options_on(call.device, self._shared.options)
                options.target.check_tools()
                self._shared.calibrate()
                traced = traced or self._capture(call, axes)
                if name and axes and not any(x.left_to_pytorch for x in self):
                    options = replace(options, fallback=False)  # A static build may need none.
                build = Build(
                    name or self._name, self._model, traced, call, options, self._shared.is_probed
                )
                self._signatures += not (name and call.tensors[0].is_meta)  # as when saving
                self._current[key] = build
                self._on_switch(build)
        if len(self._current) > KEPT_BUILDS:
            del self._current[next(iter(self._current))]
        self._remark_on(build)
        return build

    def trace(self, call: Call, axes: dynamic.Axes) -> Capture:
        if self.traced_ahead:
            return self.traced_ahead
        log.info("Tracing the model")
        if isinstance(self._model, ExportedProgram):
            return capture_program(self._model, call)
        earlier = next((x.call for x in self if x.capture.withholds), None)
        return capture_model(self._model, call, axes, earlier, self._shared.make_tracer)

    def _capture(self, call: Call, axes: dynamic.Axes) -> Capture:
        capture, self.traced_ahead = self._shared.with_state(self.trace(call, axes)), None
        snapshot = self._shared.snapshot
        return snapshot.freeze(capture) if snapshot else capture

    def _count_change(self, build: Build) -> None:
        self._changes += 1
        if self._changes == MANY_BUILDS:
            self._shared.warn(
                f"the model has been built again {MANY_BUILDS} times, lately because "
                f"{build.capture.watch.cause} has changed. Pass a value that often changes as a "
                "tensor or, if it does not matter, pass freeze=True to tensmith.compile."
            )

    def _remark_on(self, build: Build) -> None:
        if self._signatures == MANY_BUILDS:
            self._shared.warn(
                f"the model has been built {MANY_BUILDS} times, for different input shapes or "
                "Python arguments. Pass a number that often changes as a tensor, and use a size as "
                "x.shape[n], not through len(), int() or range(), which fix it."
            )
        if remark := build.remark:
            self._shared.warn(remark)


def _are_alike(one: Capture, other: Capture, call: Call) -> bool:
    numbering = Numbering()
    first, second = (
        (x.results, x.boundary.updates, numbering.of(x.boundary, x.boundary.outputs, call.aliases))
        for x in (one, other)
    )
    return first == second and one.sizes.conditions(()) == other.sizes.conditions(())
