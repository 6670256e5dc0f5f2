"""Streams, variables, loops, branches and sequences."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from oracle import check_graph

import tensmith
from tensmith import builder
from tensmith.builder import Ir, Session, in_sequence, ops


def accumulator(transfers, width=3):
    """Adds each transfer, times a matrix, to a variable, and sends the totals back."""
    ir = Ir()
    with ir.main_graph:
        rows = builder.h2d_stream([width], builder.float32, "rows")
        sums = builder.d2h_stream([width], builder.float32, "sums")
        total = builder.variable(np.zeros(width), name="total")
        matrix = builder.variable(2 * np.eye(width), name="matrix")

        def step(total: builder.TensorByRef, matrix):
            total += ops.host_load(rows) @ matrix
            ops.host_store(sums, total)

        ops.repeat(ir.create_graph(step, total, matrix), transfers, total, matrix)
    ir.num_host_transfers = transfers
    return ir, rows, sums, total, matrix


def test_variables_last_and_can_be_written(device):
    ir, rows, sums, total, matrix = accumulator(4)
    data = np.arange(12, dtype=np.float32).reshape(4, 3)
    with Session(ir, device) as session:
        assert (session.run({rows: data})[sums] == 2 * data.cumsum(0)).all()
        assert (session.run({rows: data})[sums] == 2 * (data.cumsum(0) + data.sum(0))).all()
        assert (session.get_tensor_data(total) == 4 * data.sum(0)).all()
        session.write_variable_data(total, np.ones(3, np.float32))
        session.write_variable_data(matrix, -np.eye(3, dtype=np.float32))
        outputs = session.create_host_outputs()
        session.run_with_outputs({rows: data}, outputs)
    assert (outputs[sums] == 1 - data.cumsum(0)).all()
    assert not Session(ir, device).get_tensor_data(total).any()


def test_a_saved_program_has_the_streams_names_and_the_state_of_then(device, tmp_path):
    ir, rows, *_ = accumulator(2)
    data = np.ones((2, 3), np.float32)
    with Session(ir, device) as session:
        session.run({rows: data})
        session.save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    assert [loaded(rows=data)["sums"][:, 0].tolist() for _ in range(2)] == [[6, 8], [10, 12]]


def test_a_loop_is_native_has_packed_weights_and_fills_its_stream_in_place():
    def cost(transfers):
        session = Session(accumulator(transfers, 64)[0], "ipu_model")
        return session.source.count("LAUNCH("), session._compiled()[1].plan.arena_bytes

    assert cost(2) == cost(100_000) and cost(2)[1] < 64 * 64 * 4


def test_it_needs_no_torch():
    script = """
import sys
sys.modules["torch"] = None
import tensmith.builder as popxl
import tensmith.builder.ops as ops
ir = popxl.Ir()
with ir.main_graph:
    out = popxl.d2h_stream([], popxl.int32)
    ops.host_store(out, popxl.variable(6) * 7)
with popxl.Session(ir, "ipu_model") as session:
    print(session.run()[out])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "42\n"


def test_a_session_is_a_build_and_new_values_are_not():
    ir, rows, _, _, matrix = accumulator(1)
    builds = []
    with tensmith.register_post_compile_hook(lambda: builds.append(1)), Session(ir) as session:
        session.write_variable_data(matrix, np.ones((3, 3), np.float32))
        session.run({rows: np.ones(3, np.float32)})
    assert builds == [1]


def test_outputs_are_fed_back_and_inputs_may_be_named(compute):
    class Affine(builder.Module):
        def build(self, x, times):
            self.bias = builder.graph_input(x.shape, x.dtype, "bias")
            self.bias += 1  # which lasts from turn to turn, and which the caller does not see
            return x * times + self.bias

    def program(x, bias):
        layer = Affine()
        graph = builder.gcg().ir.create_graph(layer, x.spec, times=2)
        named = {layer.bias: bias}
        repeated = [ops.repeat(graph, count, x, inputs_dict=named)[0] for count in (0, 1, 3)]
        return *repeated, *ops.call(graph, [x, bias]), bias

    assert compute(program, np.array(1), np.array(10)) == [1, 13, 89, 13, 10]


def plan_of(build):
    ir = Ir()
    with ir.main_graph:
        x = ops.host_load(builder.h2d_stream([8, 8], builder.float32))
        for y in build(x):
            ops.host_store(builder.d2h_stream(y.shape, y.dtype), y)
    plan = Session(ir).plan
    assert all(origin.file == __file__ for step in plan for origin in step.origins)
    return [" ".join(op.removeprefix("ops.") for op in step.ops) for step in plan]


def test_a_sequence_is_kept_and_a_free_block_in_it_is_one_unit():
    def three(x):
        c = x + 1
        return x @ x, c * 2

    def nested(x):
        with in_sequence():
            first = ops.exp(x)
            with in_sequence(False):
                results = three(x)
            return *results, ops.sin(first)

    def called(x):
        graph = builder.gcg().ir.create_graph(three, x)
        with in_sequence():
            first = ops.exp(x)
            return *ops.call(graph, x), ops.sin(first)

    assert plan_of(three) == ["matmul", "add mul"]
    assert plan_of(in_sequence()(three)) == ["add", "matmul", "mul"]
    assert plan_of(nested) == plan_of(called) == ["exp", "matmul", "add mul", "sin"]


def random_block(draw, depth):
    """Statements on three registers. A block in a statement changes them by reference."""
    kinds = ["load", "store", "store", "mix", "poke"] + ["call", "repeat", "branch"] * (depth > 0)
    block = []
    for kind in draw.choices(kinds, k=draw.randint(2, 4)):
        inner = [random_block(draw, depth - 1) for _ in range(2 * (kind in kinds[5:]))]
        block.append((kind, draw.randrange(3), draw.randrange(3), inner))
    return block


def simulate(block, r, data, stored):
    for kind, a, b, inner in block:
        if kind == "load":
            r[a] = next(data)
        elif kind == "store":
            stored.append(r[a])
        elif kind == "mix":
            r[a] = r[a] * 3 + r[b] + 1
        elif kind == "poke":
            r[a] = np.where(np.arange(3) == r[b][0] % 2, r[b][2], r[a])
        else:
            chosen = inner[int(kind == "branch" and r[a][b] % 2 == 0)]
            for _ in range(a + b if kind == "repeat" else 1):
                simulate(chosen, r, data, stored)


def record(block, r, source, sink):
    def graph_of(inner):
        def body(*registers: builder.TensorByRef):
            record(inner, registers, source, sink)

        return builder.gcg().ir.create_graph(body, *r)

    for kind, a, b, inner in block:
        with in_sequence(a == 0):
            if kind == "load":
                ops.var_updates.copy_var_update_(r[a], ops.host_load(source))
            elif kind == "store":
                ops.host_store(sink, r[a])
            elif kind == "mix":
                ops.var_updates.copy_var_update_(r[a], r[a] * 3 + r[b] + 1)
            elif kind == "poke":
                ops.dynamic_update_(r[a], abs(r[b][0] % 2), r[b][2:], [0], [1])
            elif kind == "branch":
                ops.conditional(abs(r[a][b] % 2) > 0, *map(graph_of, inner), r, r)
            elif kind == "repeat":
                ops.repeat(graph_of(inner[0]), a + b, r)
            else:
                ops.call(graph_of(inner[0]), r)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "8"))))
def test_random_programs_agree_with_python_at_every_stage(seed):
    block = random_block(random.Random(seed), 3)
    data = np.random.default_rng(seed).integers(-99, 99, (1000, 3), np.int32)
    rows, registers, stored = iter(data[3:]), list(data[:3]), []
    simulate(block, registers, rows, stored)
    ir = Ir()
    ir.num_host_transfers = count = max(2, len(stored), 997 - len(list(rows))) + seed % 2
    with ir.main_graph:
        source, sink = (
            make([3], builder.int32) for make in (builder.h2d_stream, builder.d2h_stream)
        )
        variables = [builder.variable(x) for x in data[:3]]
        record(block, variables, source, sink)
    session = Session(ir, "reference")
    changed = list(session._recorded.main.changed)
    assert all((registers[n] == data[n]).all() for n in {0, 1, 2}.difference(changed))
    stored += [np.zeros(3, np.int32)] * (count - len(stored))
    graph = session._linked().entries["forward"].graph
    expected = [np.stack(stored), *(registers[n] for n in changed)]
    check_graph(graph, [data[3 : 3 + count], *data[changed]], expected)
