"""Takes a model through the compiler stage by stage, and compares each stage with eager."""

import os
from functools import partial

import numpy as np
import torch
from references import Reference, distance, eager

from tensmith import pipeline
from tensmith.core.trees import FORWARD
from tensmith.frontends.torch.calls import bind, signature_of
from tensmith.frontends.torch.capture import capture_model
from tensmith.frontends.torch.importer import import_graph
from tensmith.graph import interpreter as graph_interpreter
from tensmith.graph.program import Entry
from tensmith.graph.rewrite import everywhere
from tensmith.graph.verifier import verify_graph
from tensmith.kernel import interpreter as kernel_interpreter
from tensmith.kernel.verifier import verify_procedure
from tensmith.library.lowering import lower
from tensmith.options import Options
from tensmith.quant.calibrator import Calibrator
from tensmith.quant.quantise import quantise
from tensmith.quant.recipe import Recipe
from tensmith.schedule.steps import schedule
from tensmith.targets.cpu.isa import AVX512, ISAS
from tensmith.targets.cpu.pipeline import CpuTarget, last_passes
from tensmith.targets.cpu.platform import Platform

RUNNABLE = [isa for isa in ISAS if isa.runs_here() and isa.base is None]  # for floats
CHECKED = RUNNABLE if os.environ.get("ALL_ISAS") else RUNNABLE[:1]
FLOATS = Recipe()
TOLERANCE = 2e-5  # of each element


def small_integers(*shape):
    """Floats whose sums of products are exact, in any order."""
    return torch.randint(-3, 4, shape).float()


def graph_of(model, *inputs):
    return import_graph(capture_model(model, bind(signature_of(model), inputs, {})))


def optimised(graph, isa=AVX512, recipe=FLOATS):
    machine = isa.machine(2)
    first, last = (
        [partial(everywhere, rewrite) for rewrite in passes]
        for passes in ((*pipeline.FIRST_PASSES, *CpuTarget.further_passes), last_passes(machine))
    )
    for rewrite in (*first, lambda x: quantise(Entry.of(x), recipe, machine), *last):
        graph = rewrite(graph)
        verify_graph(graph)
    return graph


def native(graph, isa, threads=2, recipe=FLOATS):
    options = Options(CpuTarget(Platform.here(isa), threads), Calibrator(recipe))
    return pipeline.compile_part(Entry.of(graph), options).load(FORWARD)


def assert_same(results, references, tolerance=TOLERANCE, stage=""):
    """References come from `eager`, or are plain arrays. A tolerance of 0 asks for equality."""
    assert len(results) == len(references)
    for number, (result, given) in enumerate(zip(results, references, strict=True)):
        label, reference = f"output {number} {stage}", Reference.of(given)
        expected = reference.eager
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape), label
        if expected.dtype.kind in "biu" or not tolerance:
            np.testing.assert_array_equal(result, expected, err_msg=label)
            continue
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(result[~is_finite], expected[~is_finite], err_msg=label)
        centres, bounds = allowed(reference, tolerance)
        is_wrong = is_finite & (~np.isfinite(result) | (distance(result, centres) > bounds))
        first = "".join(
            f"\n  at {at}: {result[at]!s}, for {centres[at]:.9g} within {bounds[at]:.2g}"
            for at in map(tuple, np.argwhere(is_wrong)[:5].tolist())
        )
        assert not is_wrong.any(), f"{label}: {is_wrong.sum()} of {result.size} are wrong{first}"


def allowed(reference, tolerance):
    """For each element, its value and how far from it a result may be.

    That is `tolerance` of the element plus its own spread, but never more than `tolerance` of the
    largest element: bad conditioning must not excuse everything.
    """
    rounded, exact, spread = reference
    ceiling = tolerance * float(np.abs(rounded[np.isfinite(rounded)]).max(initial=0))
    gap = distance(rounded, exact)
    # Where float32 overflows on the way or lands beyond a jump, eager defines the result.
    agrees = np.isfinite(exact) & (gap <= ceiling)
    centres = np.where(agrees, exact, rounded).astype(float)
    floor = np.maximum(spread, 2 * gap * agrees) + np.finfo(rounded.dtype).tiny
    return centres, np.minimum(tolerance * np.abs(centres) + floor, ceiling)


def check_graph(graph, arrays, references, tolerance=TOLERANCE, interpret=True, isas=CHECKED):
    """Returns the plan. Interpreting kernels finds stray accesses, but suits only small models."""
    verify_graph(graph)
    assert_same(graph_interpreter.interpret(graph, arrays), references, tolerance, "as imported")
    final = optimised(graph)
    assert_same(graph_interpreter.interpret(final, arrays), references, tolerance, "after passes")
    machine = AVX512.machine(2)
    program = lower(schedule(final, machine), machine)
    verify_procedure(program)
    if interpret:
        sizes = graph_interpreter.bind_dimensions(final, arrays)
        flat = kernel_interpreter.interpret(program, arrays, sizes)
        flattened = [Reference.of(x).flat() for x in references]
        assert_same(flat, flattened, tolerance, "in the kernel IR")
    for isa in reversed(isas):
        executable = native(graph, isa)
        assert_same(executable.run(arrays), references, tolerance, f"on {isa.name}")
    return executable.plan.steps


def check(model, *inputs, **settings):
    references = eager(model, *inputs, with_spread=settings.get("tolerance") != 0)
    shown = (np.isfinite(x.eager) & (x.eager != 0) for x in references)
    assert any(map(np.any, shown)), "the test shows nothing"
    arrays = [tensor.numpy() for tensor in inputs]
    return check_graph(graph_of(model, *inputs), arrays, references, **settings)
