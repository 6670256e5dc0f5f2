"""Finds the recipe that a user's options ask for: it calibrates, and then meets `max_error`."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tensmith.core.progress import log
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.ops.control import with_inner_nodes
from tensmith.graph.program import Program
from tensmith.quant.accuracy import Loadable, Report, Trials
from tensmith.quant.batches import Named, Sample, as_batch, check_data, samples_of
from tensmith.quant.calibration import Calibration, calibrate
from tensmith.quant.recipe import Recipe, matches
from tensmith.quant.reference import Reference

_MOST_KEPT_BYTES = 256 << 20  # of the calibration data that an iterator gives


class Calibrator:
    """Calibrates a model once. Its builds for other shapes share the scales, and so agree."""

    def __init__(
        self, recipe: Recipe, data: Iterable[Any] | None = None, max_error: float | None = None
    ) -> None:
        if data is not None:
            check_data(data, "calibration")
            if recipe.precision == "fp32":
                raise TensmithError('calibration needs a lower precision, such as precision="int8"')
        elif max_error is not None:
            raise TensmithError("max_error needs calibration data, to measure the error on")
        self.asked, self._data, self._max_error = recipe, data, max_error
        self.calibration: Calibration | None = None
        self._settled: Recipe | None = recipe if recipe.precision == "fp32" else None
        self._is_read = False

    @property
    def has_data(self) -> bool:
        return self._data is not None

    @property
    def given(self) -> tuple[Iterable[Any] | None, float | None]:
        """The data and `max_error`."""
        return self._data, self._max_error

    @property
    def is_pending(self) -> bool:
        return self._settled is None

    def weights_changed(self) -> None:
        if self.has_data:
            self.calibration = self._settled = None

    def recipe(
        self, reference: Callable[[], Reference], build: Callable[[Recipe], Loadable]
    ) -> Recipe:
        """Found once. `build` is called only where an error has to be measured."""
        self._settled = self._settled or self._settle(reference(), build)
        return self._settled

    def report(self, reference: Reference, built: Loadable, data: Iterable[Any] | None) -> Report:
        samples = self.calibration.held_out if self.calibration else ()
        if data is not None:
            check_data(data, "the data")
            samples = list(reference.in_sequence(samples_of(data, reference.program, "report")))
        elif not samples:
            raise TensmithError("no calibration data was held out: pass some batches to report()")
        trials = Trials(reference, samples)
        error = trials.error(built.recipe, built)
        return Report(error, len(samples), tuple(trials.sensitivities(built.recipe)))

    def _settle(self, reference: Reference, build: Callable[[Recipe], Loadable]) -> Recipe:
        recipe, samples = self.asked, None
        _check_patterns(reference, recipe)
        if not self.has_data:
            _refuse_uncalibrated(reference, recipe)
        else:
            self.calibration = found = self.calibration or self._calibrate(reference)
            recipe = replace(recipe, statistics=found.statistics)
            if self._max_error is None:
                samples = found.held_out or found.last
            elif found.held_out:
                trials = Trials(reference, found.held_out)
                recipe = _cheapest_within(self._max_error, recipe, trials, build)
            else:
                raise TensmithError(
                    "max_error needs two samples or more, so that one can be held out"
                )
        is_idle = not reference.quantised_modules(recipe)
        error = samples and (lambda: Trials(reference, samples).error(recipe, build(recipe)))
        for message in reference.quantiser.warnings(recipe, is_idle, error or None):
            warn_caller(message)
        return recipe

    def _calibrate(self, reference: Reference) -> Calibration:
        assert self._data is not None
        if self._is_read and isinstance(self._data, Iterator):
            raise TensmithError(
                "the model has changed or a build has failed, and the iterator of calibration data "
                "is used up: compile again, with a list or a DataLoader"
            )
        self._is_read = True
        log.info("Calibrating")
        samples = samples_of(self._data, reference.program, "calibration")
        if isinstance(self._data, Iterator):
            samples = self._keeping(samples, reference.program)
        return calibrate(reference, samples, self.asked, self._max_error is not None)

    def _keeping(self, samples: Iterable[Sample], program: Program) -> Iterator[Sample]:
        """Copies take the place of an iterator, so that a changed model can be calibrated again."""
        kept, size = list[Named](), 0
        for sample in samples:
            size += sum(x.nbytes for x in sample.arrays)
            if size <= _MOST_KEPT_BYTES:
                name = sample.name.removeprefix("calibration ")
                kept.append(Named(name, as_batch(sample, program)))
            else:
                kept.clear()
            yield sample
        self._data = kept or self._data


def _cheapest_within(
    limit: float, recipe: Recipe, trials: Trials, build: Callable[[Recipe], Loadable]
) -> Recipe:
    def is_met(candidate: Recipe) -> bool:
        return trials.error(candidate, build(candidate)) <= limit

    modules_of = trials.reference.quantised_modules
    if not modules_of(recipe) or (trials.error(recipe) <= limit and is_met(recipe)):
        return recipe
    log.info("Choosing precisions")
    wider = trials.fallback_order(recipe)[1:]
    start = bisect.bisect_left(wider, True, key=lambda candidate: trials.error(candidate) <= limit)
    # A build rounds in other places than a trial, and so may need a step or two more.
    for number in dict.fromkeys(min(start + 2**n - 1, len(wider) - 1) for n in range(32)):
        if start < len(wider) and is_met(wider[number]):
            return wider[number]
    closest = wider[-1] if wider else recipe
    left = ", ".join(f"{m or 'the model'} in {p}" for m, p in modules_of(closest).items())
    raise TensmithError(
        f"no mix of precisions meets max_error={limit:g}: the closest, with only {left}, has "
        f"an error of {trials.error(closest):.2g}. Raise max_error, or stay in float32."
    )


def _check_patterns(reference: Reference, recipe: Recipe) -> None:
    nodes = with_inner_nodes(node for own in reference.own.values() for node in own.graph.nodes)
    modules = {origin.module for node in nodes for origin in node.origins}
    for pattern in recipe.keep_float:
        if not any(matches(module, pattern) for module in modules):
            names = (repr(x.module) for own in reference.own.values() for x in own.at_any_depth)
            some = ", ".join(list(dict.fromkeys(names))[:3])
            raise TensmithError(
                f"keep_float: {pattern!r} matches no module that is called; some are {some}"
            )


def _refuse_uncalibrated(reference: Reference, recipe: Recipe) -> None:
    """A convolution's scales must be known ahead. A few such layers simply stay as they are."""
    layers = (layer for own in reference.own.values() for layer in own.all)
    wanted = [x for x in layers if recipe.precision_of(x.module) == "int8"]
    convolutions = sum(x.cost for x in wanted if isinstance(x.node.op, ops.Conv))
    if 2 * convolutions > sum(x.cost for x in wanted):
        raise TensmithError("convolutions in int8 need data: pass some real inputs as calibration")
