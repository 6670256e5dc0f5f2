"""Each mistake is named, at the line that made it."""

import operator

import numpy as np
import pytest

from tensmith import TensmithError, builder
from tensmith.builder import Ir, Session, ops


def refused(function, pattern):
    """The function is one line long."""
    with pytest.raises(TensmithError, match=pattern) as caught:
        function()
    assert f"test_mistakes.py:{function.__code__.co_firstlineno}" in str(caught.value)


def test_operations():
    ir, other = Ir(), Ir()
    refused(lambda: builder.constant(1), "no graph is open")
    with other.main_graph:
        foreign, far = builder.variable(1.0, name="foreign"), builder.h2d_stream([], "int8", "far")
    with ir.main_graph:
        x, n = builder.variable(np.ones((2, 3)), name="x"), builder.constant(1, name="n")
        byte = builder.constant(1.0, builder.float8_143)
        sink = builder.d2h_stream([2], builder.float32, "sink")
        negate = ir.create_graph(ops.negate, x)
        total = ir.create_graph(ops.sum, x)
        refused(lambda: x + foreign, "'foreign'.*of another Ir")
        refused(lambda: ir.create_graph(lambda y: y + x, x), "'x'.*belongs to graph 'main'")
        refused(lambda: ops.host_load(far), "'far'.*another Ir")
        refused(lambda: ops.host_load(sink), "must be a HostToDeviceStream")
        refused(lambda: ops.host_store(sink, x), r"float32\[2, 3\].*'sink'.*takes float32\[2\]")
        refused(lambda: x + x.T, r"add\(float32\[2, 3\], float32\[3, 2\]\).*broadcast")
        refused(lambda: operator.setitem(x, 0, 1), "ops.slice_")
        refused(lambda: x @ x, "inner extents")
        refused(lambda: x + n, "one type")
        refused(lambda: n * 0.5, "0.5 does not fit in int32")
        refused(lambda: ops.exp(n), "takes floats")
        refused(lambda: byte + byte, "FP8 has no arithmetic")
        refused(lambda: ops.pow2scale_cast_from_fp8(byte, 32, "float16"), "from -32 to 31")
        refused(lambda: ops.matmul_pow2scaled(x, byte, n), "float8_143 or float8_152")
        refused(lambda: ops.add_(n, 1), "'n'.*is a constant")
        refused(lambda: ops.sum(x, 2), "no axis 2")
        refused(lambda: x.reshape([4, -1]), "6 elements do not fill")
        refused(lambda: x[2], "from -2 to 1")
        refused(lambda: bool(x), "ops.conditional")
        refused(lambda: builder.variable(2**40), "does not fit in int32")
        refused(lambda: builder.variable("text"), "expected numbers")
        refused(lambda: builder.h2d_stream([-1], builder.int8), "an extent")
        refused(lambda: builder.h2d_stream([1 << 30] * 2, builder.int8), "at the most")
        refused(lambda: builder.h2d_stream([1], np.complex64), "complex64 is not one of")
        refused(lambda: ops.call(negate), "nothing is given for input 't'")
        refused(lambda: ops.call(negate, n), r"is float32\[2, 3\], got tensor 'n'")
        refused(lambda: ops.repeat(total, 2, x), "must be like its first inputs")
        refused(lambda: ops.conditional(n > 0, negate, total, [x], [x]), "gives")
        ops.call(negate, x)
    with negate:
        refused(lambda: builder.constant(1), "has been called")
    refused(lambda: setattr(ir, "num_host_transfers", 0), "from 1")
    refused(lambda: Session(ir, "gpu"), "'gpu'")


def test_a_tensor_changed_by_reference_has_no_second_name():
    def bump(a: builder.TensorByRef, b):
        a += b

    ir = Ir()
    with ir.main_graph:
        x = builder.variable([1, 2])
        graph = ir.create_graph(bump, x, x)
        refused(lambda: ops.call(graph, x, x.flatten_()), "only once")


def test_runs(device):
    ir = Ir()
    with ir.main_graph:
        a, b = (builder.h2d_stream([2], builder.int32, name) for name in "ab")
        out, count = (
            builder.d2h_stream([2], builder.int32, "out"),
            builder.variable(0, name="count"),
        )
        count += 1
        y = ops.gather(ops.host_load(a), ops.host_load(b))
        ops.host_store(out, y)
    x = np.int32([1, 0])
    session = Session(ir, device)
    refused(lambda: session.run({a: x}), "no array for stream 'b'")
    refused(lambda: session.run({a: x, b: x, out: x}), "'out'.*is not an input")
    refused(lambda: session.run({a: x, "b": x}), "'b' is not an input")
    refused(lambda: session.run({a: x, b: x[:1]}), r"'b'.*expected shape \(2,\), got \(1,\)")
    wide = {a: x, b: np.int64(x)}
    refused(
        lambda: session.run(wide, downcast_inputs=False), "'b'.*expected dtype int32, got int64"
    )
    refused(lambda: session.run({a: x, b: [0, 2**32]}), "does not fit")
    refused(lambda: session.run_with_outputs({a: x, b: x}, {}), "no array for stream 'out'")
    refused(lambda: session.run_with_outputs({a: x, b: x}, {out: list(x)}), "written to")
    refused(lambda: session.get_tensor_data(y), "not a variable")
    refused(lambda: session.write_variable_data(count, x), "'count'.*expected shape")
    with pytest.raises(TensmithError, match=r"gather \(test_mistakes.py:\d+\).*from -2 to 1"):
        session.run({a: x, b: x + 1})
    assert session.get_tensor_data(count) == 0
    assert session.run({a: x, b: [1, 1]}, downcast_inputs=True)[out].tolist() == [0, 0]


@pytest.mark.parametrize("transfers", [1, 2])
def test_no_transfer_is_lost(device, transfers):
    ir = Ir()
    ir.num_host_transfers = transfers
    with ir.main_graph:
        out, wanted = builder.d2h_stream([], builder.int32, "out"), builder.variable(1)
        send = ir.create_graph(lambda x: ops.host_store(out, x), wanted)
        skip = ir.create_empty_graph()
        for number in range(3):
            ops.conditional(wanted > number, send, skip, [wanted + number])
        session = Session(ir, device)
        ops.repeat(send, 3, wanted)
    refused(lambda: Session(ir, device), f"'out'.*3 times in a run.*is {transfers}")
    assert session.run()[out].tolist() == (1 if transfers == 1 else [1, 0])
    session.write_variable_data(wanted, np.int32(3))
    with pytest.raises(TensmithError, match=r"'out'.*too often"):
        session.run()
