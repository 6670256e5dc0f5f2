"""Takes a model through the compiler stage by stage, and compares each stage with eager."""

import os
from functools import partial

import numpy as np
import torch

from tensmith import pipeline
from tensmith.core.trees import FORWARD
from tensmith.frontends.torch.calls import bind, signature_of
from tensmith.frontends.torch.capture import capture_model
from tensmith.frontends.torch.importer import import_graph
from tensmith.frontends.torch.internals import tree_leaves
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
TOLERANCE = 2e-5  # of the largest magnitude in a result


def small_integers(*shape):
    """Floats whose sums of products are exact, in any order."""
    return torch.randint(-3, 4, shape).float()


def graph_of(model, *inputs):
    return import_graph(capture_model(model, bind(signature_of(model), inputs, {})))


def eager(model, *inputs):
    with torch.no_grad():
        return [result.numpy() for result in tree_leaves(model(*inputs))]


def optimised(graph, isa=AVX512, recipe=FLOATS):
    machine = isa.machine(2)
    first, last = (
        [partial(everywhere, rewrite) for rewrite in passes]
        for passes in (pipeline.FIRST_PASSES, last_passes(machine))
    )
    for rewrite in (*first, lambda x: quantise(Entry.of(x), recipe, machine), *last):
        graph = rewrite(graph)
        verify_graph(graph)
    return graph


def native(graph, isa, threads=2, recipe=FLOATS):
    options = Options(CpuTarget(Platform.here(isa), threads), Calibrator(recipe))
    return pipeline.compile_part(Entry.of(graph), options).load(FORWARD)


def assert_same(results, references, tolerance=TOLERANCE, stage=""):
    assert len(results) == len(references)
    for number, (result, reference) in enumerate(zip(results, references, strict=True)):
        label = f"output {number} {stage}"
        assert (result.dtype, result.shape) == (reference.dtype, reference.shape), label
        if reference.dtype.kind in "biu":
            np.testing.assert_array_equal(result, reference, err_msg=label)
        else:
            scale = float(np.abs(reference[np.isfinite(reference)]).max(initial=0))
            np.testing.assert_allclose(result, reference, 0, tolerance * scale, err_msg=label)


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
        assert_same(flat, [x.reshape(-1) for x in references], tolerance, "in the kernel IR")
    for isa in reversed(isas):
        executable = native(graph, isa)
        assert_same(executable.run(arrays), references, tolerance, f"on {isa.name}")
    return executable.plan.steps


def check(model, *inputs, **settings):
    references = eager(model, *inputs)
    assert any(np.any(np.isfinite(x) & (x != 0)) for x in references), "the test shows nothing"
    arrays = [tensor.numpy() for tensor in inputs]
    return check_graph(graph_of(model, *inputs), arrays, references, **settings)
