"""The compiler by itself: a `Program` that no front end has made, where there is no PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tensmith import load, pipeline
from tensmith.core.constants import Data, Weight
from tensmith.core.dtypes import FLOAT32, INT64
from tensmith.core.origin import Origin
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.program import Entry, Program
from tensmith.options import read_options
from tensmith.runtime.tsm import read_artifact, write_artifact

SLOTS, WIDTH = 40, 96


def memory_program(matrix):
    """`write` projects a vector into a slot. `read` projects a query, and scores the slots."""
    weight = Weight("projection")
    data = Data.of_weight(weight, FLOAT32, matrix.shape, matrix.view)

    def projecting():
        g = GraphBuilder()
        g.origins = (Origin("project", "projection"),)
        return g, g.add(ops.MatMul(), g.input("x", FLOAT32, (1, WIDTH)), g.constant(data))

    g, row = projecting()
    slot, slots = g.input("slot", INT64, (1,)), g.input("slots", FLOAT32, (SLOTS, WIDTH))
    write = g.finish([g.add(ops.Scatter(None, False), slots, row, slot)])
    g, query = projecting()
    slots = g.input("slots", FLOAT32, (SLOTS, WIDTH))
    read = g.finish([g.reduce("add", g.apply("multiply", slots, query), [1])])
    entries = (
        Entry.of(write, "write", ["slots"], updated=["slots"]),
        Entry.of(read, "read", ["slots"]),
    )
    first = np.zeros((SLOTS, WIDTH), np.float32)
    return Program({x.name: x for x in entries}, {weight.name: weight}, {"slots": first.view})


def build_and_run(path):
    random = np.random.default_rng(0)
    matrix = random.standard_normal((WIDTH, WIDTH), np.float32)
    vectors = random.standard_normal((SLOTS, 1, WIDTH), np.float32)
    writes = [("write", (x, np.array([slot]))) for slot, x in enumerate(vectors)]
    data = [*writes[:20], *(("read", (x,)) for x in vectors[:8])]

    options = read_options(precision="int8", calibration=data)
    compiled = pipeline.compile(memory_program(matrix), options)
    report = pipeline.report(compiled, options)
    assert 1e-3 < report.error < 0.03 and [x.module for x in report.modules] == ["projection"]
    assert all(
        "matmul_int8" in [x.name for x in compiled.listing(name)[0]] for name in ("write", "read")
    )
    write_artifact(compiled.artifact(), path)
    assert read_artifact(path).weights.size < 1.5 * matrix.size

    model = load(path)
    session = model.session()
    for name, arguments in writes:
        session.entries[name](*arguments)
    (scores,), projected = session.entries["read"](vectors[33]), vectors[:, 0] @ matrix
    expected = projected @ projected[33]
    assert np.linalg.norm(scores[:, 0] - expected) < 0.03 * np.linalg.norm(expected)
    assert scores.argmax() == 33 and not model.state["slots"].any()


def test_a_quantised_program_with_two_entries_and_state_needs_no_pytorch(tmp_path):
    script = "import runpy, sys; sys.modules['torch'] = None; "
    script += "runpy.run_path(sys.argv[1])['build_and_run'](sys.argv[2])"
    subprocess.run([sys.executable, "-c", script, Path(__file__), tmp_path / "m.tsm"], check=True)
    assert list(load(tmp_path / "m.tsm").entries) == ["write", "read"]
