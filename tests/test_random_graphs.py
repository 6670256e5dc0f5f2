"""Random programs against eager: at each stage, at any size, quantised, and under sanitizers.

`make test` draws a few seeds of each kind by the commit. RANDOM_GRAPHS=n takes the first n.
"""

import os
import random
from functools import partial

import numpy as np
import pytest
import rotation
import torch
from networks import relative
from oracle import (
    RUNNABLE,
    assert_same,
    check,
    check_graph,
    eager,
    graph_of,
    native,
    optimised,
    small_integers,
)
from random_graphs import FLOAT, QUANTISED, WHOLE, program_of
from references import arrays_of, expected_errors, interpreted
from standalone import SANITIZING, UNRANDOMISED, run_standalone
from torch.export import Dim

import tensmith
from tensmith.graph import ops
from tensmith.graph.interpreter import interpret
from tensmith.quant.recipe import Recipe
from tensmith.targets.cpu.isa import ISAS

POOL = 32  # All of these seeds must pass before a change to the programs lands.
TOLERANCE = 5e-5  # for a dozen steps
# Times the error that rounding each tensor would make. Calibration also clips a few values.
ROOM = {"int8": 3, "bf16": 1}


def seeds(name, count):
    if "RANDOM_GRAPHS" in os.environ:
        return pytest.mark.parametrize("seed", range(int(os.environ["RANDOM_GRAPHS"])))
    return pytest.mark.parametrize("seed", rotation.drawn(name, range(POOL), count))


def start(name, seed):
    """The source of choices, and a shape."""
    draw = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    channels, rows = draw.choices([1, 3, 8, 13, 17], k=2)
    return draw, [draw.randint(1, 2), channels, rows, draw.choice([3, 8, 13, 17])]


def case_of(draw, table, shapes):
    """A program, its inputs, their references, and the tolerance."""
    if table is WHOLE:
        inputs = [small_integers(*shape) for shape in shapes]
        model = program_of(draw, WHOLE, inputs)
        return model, inputs, [eager(model, x, with_spread=False) for x in inputs], 0
    inputs = [torch.randn(shape) for shape in shapes]
    while True:  # A program that magnifies rounding a hundredfold could show nothing.
        model = program_of(draw, table, inputs)
        references = [eager(model, x) for x in inputs]
        if all(y.spread.max() < 5e-4 * np.abs(y.exact).max() for ys in references for y in ys):
            return model, inputs, references, TOLERANCE


@seeds("whole", 2)
def test_whole_numbers_are_exact_at_every_stage(seed):
    draw, shape = start("whole", seed)
    x = small_integers(*shape)
    check(program_of(draw, WHOLE, [x]), x, tolerance=0, interpret=False)


@seeds("float", 2)
def test_floats_are_right_at_every_stage(seed):
    draw, shape = start("float", seed)
    model, (x,), (references,), tolerance = case_of(draw, FLOAT, [shape])
    check_graph(graph_of(model, x), [x.numpy()], references, tolerance, interpret=False)


@seeds("sanitized", 1)
def test_no_access_leaves_its_tensor(seed, tmp_path):
    draw, shape = start("sanitized", seed)
    model, (x,), (references,), tolerance = case_of(draw, (WHOLE, FLOAT)[seed % 2], [shape])
    graph, isa = graph_of(model, x), draw.choice(RUNNABLE)
    results = run_standalone(graph, isa, [x.numpy()], tmp_path, SANITIZING, UNRANDOMISED)
    assert_same(results, references, tolerance)


@seeds("dynamic", 1)
def test_one_build_serves_all_sizes(seed, tmp_path):
    draw, shape = start("dynamic", seed)
    sizes = {0: (4, 7, 1), 2: (14, 9, 19), 3: (11, 33, 16)}
    axes = draw.sample(list(sizes), draw.randint(1, 2))
    shapes = [[sizes[k][n] if k in axes else shape[k] for k in range(4)] for n in range(3)]
    model, inputs, references, tolerance = case_of(draw, (WHOLE, FLOAT)[seed % 2], shapes)
    dynamic = dict.fromkeys(axes, Dim.DYNAMIC)
    tensmith.compile(model, inputs[:1], dynamic_shapes=(dynamic,)).save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")  # Unlike the model, a file cannot build again.
    for x, expected in zip(inputs, references, strict=True):
        assert_same(list(loaded(x.numpy())), expected, tolerance, f"for {tuple(x.shape)}")


def narrow_case(precision, seed):
    """It has a layer that each precision narrows."""
    draw, shape = start(precision, seed)
    shape[1], name = draw.choice([4, 8, 13]), draw.choice(["conv", "pointwise", "linear"])
    first = partial(QUANTISED[name], y=None, n=draw.randrange(3, 20))
    batches = [torch.randn(shape) for _ in range(8)]
    rest = program_of(draw, QUANTISED, [first(batches[0])], (4, 8))
    return draw, lambda x: rest(first(x)), batches


def assert_near_float(results, model, x, precision):
    bounds = expected_errors(model, [x], precision)
    for result, reference, bound in zip(results, model(x), bounds, strict=True):
        assert relative(result, reference) < ROOM[precision] * bound


@seeds("int8", 1)
def test_int8_gives_the_bits_of_its_graph_and_is_near_float(seed):
    _, model, batches = narrow_case("int8", seed)
    x = batches[0]  # Calibration sees it, so little of it is clipped.
    fast = tensmith.compile(model, (x,), precision="int8", calibration=batches)
    results, recipe = arrays_of(fast(x)), fast._latest.whole().recipe
    assert_near_float(results, model, x, "int8")
    graph, best = graph_of(model, x), next(isa for isa in ISAS if isa.runs_here())
    final = optimised(graph, best, recipe)
    assert any(isinstance(node.op, ops.Quantize) for node in final.nodes)
    assert_same(results, interpret(final, [x.numpy()]), tolerance=0)


@pytest.mark.long
def test_a_tensor_that_is_read_along_two_axes_is_always_quantised_alike():
    def model(x):
        y = QUANTISED["pointwise"](x, None, 0)
        return QUANTISED["conv"](y, None, 4), QUANTISED["linear"](y, None, 4)

    x = torch.randn(1, 4, 8, 8)
    fast = tensmith.compile(model, (x,), precision="int8", calibration=[torch.randn(8, 4, 8, 8)])
    graph, recipe = graph_of(model, x), fast._latest.whole().recipe
    for _ in range(20):
        results = interpret(optimised(graph, recipe=recipe), [x.numpy()])
        assert_same(results, arrays_of(fast(x)), tolerance=0)


@seeds("bf16", 1)
def test_bf16_means_what_its_graph_does_and_is_near_float(seed):
    draw, model, (x, *_) = narrow_case("bf16", seed)
    # These round only weights. An activation that fell on a tie could go either way.
    graph, isa, recipe = graph_of(model, x), draw.choice(RUNNABLE), Recipe("bf16")
    results = native(graph, isa, recipe=recipe).run([x.numpy()])
    final = optimised(graph, isa, recipe)
    assert_near_float(results, model, x, "bf16")
    assert relative(results[-1], model(x)[-1]) > 1e-5
    assert_same(results, interpreted(final, [x.numpy()]), TOLERANCE)
