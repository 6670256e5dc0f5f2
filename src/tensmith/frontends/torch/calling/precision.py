"""Carries out the options that lower a model's precision, for each of its builds."""

import bisect
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tensmith import pipeline
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.accuracy import Trials
from tensmith.frontends.torch.calling.batches import Named, Sample, check_data, samples_of
from tensmith.frontends.torch.calling.calibration import Calibration, Graphs, calibrate
from tensmith.frontends.torch.calls import Call
from tensmith.graph import ops
from tensmith.graph.ops.control import with_inner_nodes
from tensmith.quant.layers import Layers
from tensmith.quant.quantise import precision_of
from tensmith.quant.recipe import PRECISIONS, Recipe, matches

_MOST_KEPT_BYTES = 256 << 20  # of the calibration data that an iterator gives


def recipe_from(
    precision: object, keep_float: object, max_error: object, io: object = None
) -> Recipe:
    precision = precision if precision is not None else "fp32" if max_error is None else "int8"
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise TensmithError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    patterns = () if keep_float is None else keep_float
    if not isinstance(patterns, list | tuple | set) or not all(
        isinstance(x, str) for x in patterns
    ):
        raise TensmithError(
            f"keep_float must be a list of patterns for modules, got {keep_float!r}"
        )
    if io is not None and (not isinstance(io, str) or io != "int8"):
        raise TensmithError(f"io must be 'int8' or None, got {io!r}")
    return Recipe(precision, tuple(patterns), int8_ends=io is not None)


class Calibrator:
    """Calibrates a model once. Its builds for other shapes share the scales, and so agree."""

    def __init__(self, recipe: Recipe, data: Iterable[Any] | None, max_error: Any) -> None:
        if data is not None:
            check_data(data, "calibration")
            if recipe.precision == "fp32":
                raise TensmithError('calibration needs a lower precision, such as precision="int8"')
        if max_error is not None:
            if not isinstance(max_error, numbers.Real) or not 0 <= float(max_error) < math.inf:
                raise TensmithError(f"max_error must be a number from 0 up, got {max_error!r}")
            if data is None:
                raise TensmithError("max_error needs calibration data, to measure the error on")
        self._asked, self._data = recipe, data
        self.max_error: float | None = None if max_error is None else float(max_error)
        self.recipe = recipe
        self.calibration: Calibration | None = None
        self.is_settled = False  # on a mix of precisions
        self._is_read = False

    @property
    def has_data(self) -> bool:
        return self._data is not None

    def weights_changed(self) -> None:
        self.recipe, self.calibration = self._asked, None

    def calibrate(self, graphs: Graphs, call: Call) -> None:
        _check_patterns(graphs.own, self._asked)
        if self._data is None:
            _refuse_uncalibrated(graphs.own, self._asked)
        if self._data is None or self.calibration:
            return
        if self._is_read and isinstance(self._data, Iterator):
            raise TensmithError(
                "the model has changed or a build has failed, and the iterator of calibration data "
                "is used up: compile again, with a list or a DataLoader"
            )
        self._is_read = True
        pipeline.log.info("Calibrating")
        samples = samples_of(self._data, call, "calibration")
        if isinstance(self._data, Iterator):
            samples = self._keeping(samples, call)
        self.calibration = calibrate(
            graphs,
            samples,
            lambda name: self._asked.precision_of(name) == "int8",
            self.max_error is not None,
            self._asked.int8_ends,
        )
        self.recipe = replace(self._asked, profiles=self.calibration.profiles)
        self.is_settled = self.max_error is None

    def _keeping(self, samples: Iterable[Sample], call: Call) -> Iterator[Sample]:
        """Copies take the place of an iterator, so that a changed model can be calibrated again."""
        kept, size = list[Named](), 0
        for sample in samples:
            size += sum(x.nbytes for x in sample.tensors)
            if size <= _MOST_KEPT_BYTES:
                batch = call.arguments.build(x.clone() for x in sample.tensors)
                kept.append(Named(sample.name.removeprefix("calibration "), batch))
            else:
                kept.clear()
            yield sample
        self._data = kept or self._data

    def warn_if_idle(self, layers: Layers) -> None:
        if not any(precision_of(x, layers, self.recipe) != "fp32" for x in layers.all):
            warn_caller(
                f"nothing became {self.recipe.precision}: that takes convolutions, products or "
                "embeddings with constant float32 weights, outside any loop or branch"
            )

    def meet_max_error(self, trials: Trials, real_error: Callable[[Recipe], float]) -> None:
        """Settles on the cheapest recipe that does. `real_error` is last called for that one."""
        limit = self.max_error
        assert limit is not None
        if not trials.samples:
            raise TensmithError("max_error needs two samples or more, so that one can be held out")
        is_float = not trials.narrow_modules(self.recipe)
        if is_float or (trials.error(self.recipe) <= limit and real_error(self.recipe) <= limit):
            self.is_settled = True
            return
        pipeline.log.info("Choosing precisions")
        ladder = trials.ladder(self.recipe)[1:]
        start = bisect.bisect_left(ladder, True, key=lambda recipe: trials.error(recipe) <= limit)
        # A build rounds in other places than a trial, and so may need a step or two more.
        for number in dict.fromkeys(min(start + 2**n - 1, len(ladder) - 1) for n in range(32)):
            if start < len(ladder) and real_error(ladder[number]) <= limit:
                self.recipe, self.is_settled = ladder[number], True
                return
        closest = ladder[-1] if ladder else self.recipe
        left = ", ".join(
            f"{m or 'the model'} in {p}" for m, p in trials.narrow_modules(closest).items()
        )
        raise TensmithError(
            f"no mix of precisions meets max_error={limit:g}: the closest, with only {left}, has "
            f"an error of {trials.error(closest):.2g}. Raise max_error, or stay in float32."
        )


def _check_patterns(layers: Layers, recipe: Recipe) -> None:
    nodes = with_inner_nodes(layers.graph.nodes)
    modules = {origin.module for node in nodes for origin in node.origins}
    for pattern in recipe.keep_float:
        if not any(matches(module, pattern) for module in modules):
            some = ", ".join(list(dict.fromkeys(repr(x.module) for x in layers.all))[:3])
            raise TensmithError(
                f"keep_float: {pattern!r} matches no module that is called; some are {some}"
            )


def _refuse_uncalibrated(layers: Layers, recipe: Recipe) -> None:
    """A convolution's scales must be known ahead. A few such layers simply stay as they are."""
    wanted = [x for x in layers.all if recipe.precision_of(x.module) == "int8"]
    convolutions = sum(x.cost for x in wanted if isinstance(x.node.op, ops.Conv))
    if 2 * convolutions > sum(x.cost for x in wanted):
        raise TensmithError("convolutions in int8 need data: pass some real inputs as calibration")
