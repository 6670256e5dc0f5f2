"""Builds for the shapes that an entry's first build does not serve. Each serves all that it can."""

import contextlib
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field

from tensmith.core.shapes import LARGEST_EXTENT
from tensmith.core.trees import trace_name
from tensmith.errors import TensmithError
from tensmith.frontends.torch import dynamic
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.builds import Builds
from tensmith.frontends.torch.calling.coverage import Domain
from tensmith.frontends.torch.calling.probing import Shapes
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.sizes import Range
from tensmith.frontends.torch.tracing import tracing_lock

_MOST_FAILURES = 2  # to trace a model with dynamic sizes, before its traces stay static


@dataclass(frozen=True)
class _Trace:
    name: str
    call: Call  # without its data
    axes: dynamic.Axes
    domain: Domain


@dataclass
class FurtherBuilds:
    """For calls that differ only in their shapes."""

    name: str
    key: Hashable
    builds: Builds
    retunes: bool  # for sizes far from those that a build was tuned for
    _traces: list[_Trace] = field(default_factory=list)
    _failures: int = 0

    def __post_init__(self) -> None:
        self._candidates = functools.lru_cache(1024)(functools.partial(_candidates, self._traces))

    def serving(self, call: Call, axes: dynamic.Axes, before_call: bool = False) -> Build:
        """`axes` are those that a new trace should leave dynamic."""
        shapes = tuple([x.shape for x in call.tensors])
        for x in self._candidates(shapes, len(self._traces)):
            build = self.builds.find((self.key, x.name), x.call, x.axes, None, before_call, x.name)
            if build.sizes_for(shapes) is not None and (not self.retunes or build.suits(shapes)):
                return build
        with tracing_lock():
            return self._add(call, dynamic.loosened(axes, call.tensors), shapes, before_call)

    def _add(self, call: Call, axes: dynamic.Axes, shapes: Shapes, before_call: bool) -> Build:
        name = trace_name(self.name, len(self._traces) + 1)
        find = functools.partial(self.builds.find, (self.key, name), call, before_call=before_call)
        build, was_tried = None, bool(axes) and self._failures < _MOST_FAILURES
        if was_tried:
            # If the fault is not that of dynamic sizes, the static build shows it.
            with contextlib.suppress(TensmithError):
                build = find(axes, name=name)
        if build is None:
            build, axes = find({}, name=name), {}
            self._failures += was_tried
        self._traces.append(_Trace(name, call.without_data(), axes, build.domain))
        return build


def _candidates(traces: list[_Trace], shapes: Shapes, count: int) -> list[_Trace]:
    return [x for x in traces[:count] if x.domain.sizes_for(shapes) is not None]


class SeenShapes:
    """Finds the axes that vary among calls, where the user has declared none."""

    def __init__(self, first: Call) -> None:
        self._first = [x.shape for x in first.tensors]
        self._axes: dict[tuple[int, int], dynamic.Axis] = {}

    def varying(self, call: Call) -> dynamic.Axes:
        """None for the first call's shapes, which keep their static build."""
        changed = [
            (number, position)
            for number, (x, first) in enumerate(zip(call.tensors, self._first, strict=True))
            for position in range(x.ndim)
            if x.shape[position] != first[position]
        ]
        for number, position in set(changed) - self._axes.keys():
            name = f"{call.arguments.tensor_names[number]}_{position}"
            self._axes[number, position] = dynamic.Axis(Range(name, 1, LARGEST_EXTENT), name, True)
        return dict(self._axes) if changed else {}
