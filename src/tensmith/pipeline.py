"""The compiler, from a `Program` to code. docs/architecture.md describes each stage."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from tensmith.core.progress import log
from tensmith.graph.program import Entry, Program
from tensmith.options import Options
from tensmith.passes.fold_constants import fold_all_but_narrow_weights
from tensmith.passes.fold_scales import fold_scales
from tensmith.passes.share import share_subexpressions
from tensmith.passes.simplify import simplify
from tensmith.passes.trim_windows import trim_windows
from tensmith.quant.accuracy import Report
from tensmith.quant.recipe import Recipe
from tensmith.quant.reference import Reference
from tensmith.targets.dump import Dump
from tensmith.targets.target import Compiled, Target

# For every target. They leave a graph as the quantiser wants to see it.
FIRST_PASSES = (
    simplify,
    trim_windows,
    fold_all_but_narrow_weights,
    simplify,  # again, with the masks and flags that folding has turned into literals
    share_subexpressions,
    fold_scales,
)


def compile(program: Program, options: Options, dump: Dump | None = None) -> Compiled:
    recipe, build = calibrate(program, options, dump)
    return build(recipe)


def calibrate(
    program: Program, options: Options, dump: Dump | None = None
) -> tuple[Recipe, Callable[[Recipe], Compiled]]:
    """All but the last step, and a function that takes it."""
    target, dump = options.target, dump or Dump(options.dump)
    program = program.with_entries(partial(prepare, target, dump))
    # The search for a recipe that meets `max_error` ends by building it.
    build = lru_cache(1)(partial(target.compile, program, dump=dump))
    return options.calibrator.recipe(partial(_reference, program, target), build), build


def compile_part(entry: Entry, options: Options) -> Compiled:
    """A piece of a larger model. It is not calibrated, and need have no layer to quantise."""
    target, dump = options.target, Dump(options.dump)
    program = Program({entry.name: prepare(target, dump, entry)})
    return target.compile(program, options.calibrator.asked, dump)


def report(compiled: Compiled, options: Options, data: Iterable[Any] | None = None) -> Report:
    """The error of a lower precision, on `data` or on what calibration held out."""
    return options.calibrator.report(_reference(compiled.program, options.target), compiled, data)


def prepare(target: Target, dump: Dump, entry: Entry) -> Entry:
    log.info("Folding weights")
    passes = (*target.first_passes, *FIRST_PASSES, *target.further_passes)
    graph = dump.run(passes, dump.graph("imported", entry.graph))
    entry = replace(entry, graph=graph)
    target.check_entry(entry)
    return entry


def _reference(program: Program, target: Target) -> Reference:
    return Reference(program, target.quantiser, partial(prepare, target, Dump(None)))
