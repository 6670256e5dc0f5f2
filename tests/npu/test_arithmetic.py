"""One operator at a time, with scales drawn at random, against LiteRT's reference kernels."""

import os

import numpy as np
import pytest
from npu.oracles import LiteRT

from tensmith.core.dtypes import INT8, INT32
from tensmith.graph.interpreter import interpret
from tensmith.targets.npu import simulation
from tensmith.targets.npu.network import FIXED_SCALES, Network, NpuTensor, Operator
from tensmith.targets.npu.tflite_file import serialise

TRIALS = 10 * int(os.environ.get("RANDOM_GRAPHS", 4))
SHAPE = 1, 16, 16, 64
CLAMPS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]


def quantised(r, step, shape=SHAPE, zero_point=None):
    zero_point = int(r.integers(-128, 128)) if zero_point is None else zero_point
    return NpuTensor(shape, steps=np.full(1, step, np.float32), zero_point=zero_point)


def operator(kind, r):
    step = r.choice([1 / 256, 1 / 128, *np.exp(r.uniform(-7, 0, 6))])
    x, options = quantised(r, step), {}
    inputs, y = [x], quantised(r, step * np.exp(r.uniform(-2, 1)))
    if kind in FIXED_SCALES:
        y = quantised(r, FIXED_SCALES[kind][0], zero_point=FIXED_SCALES[kind][1])
    if kind in ("ADD", "SUB", "MUL"):
        inputs.append(quantised(r, 1 / 64 if kind == "MUL" else step * np.exp(r.uniform(-3, 3))))
        options = {"fused_activation_function": r.choice(CLAMPS)}
    if kind == "BATCH_MATMUL":
        depth = int(r.integers(1, 40))
        inputs = [
            quantised(r, step, (2, 64, depth), 0),
            quantised(r, r.random(), (2, depth, 64), 0),
        ]
        y = quantised(r, step * inputs[1].step * np.exp(r.uniform(4, 7)), (2, 64, 64))
    if kind in ("EXP", "LOG"):
        y = quantised(r, np.exp(r.uniform(-5, -2)))
    if kind == "PRELU":
        inputs.append(quantised(r, r.uniform(1e-3, 1e-2), (1, 1, 1, SHAPE[-1])))
    if kind == "MEAN":
        x.shape = 1, *map(int, r.integers(1, 9, 2)), 2000
        inputs.append(NpuTensor((2,), INT32, np.array([1, 2], INT32)))
        y.shape, options = (1, 1, 1, 2000), {"keep_dims": True}
    options |= {
        "LEAKY_RELU": {"alpha": float(np.float32(r.random()))},
        "GELU": {"approximate": bool(r.integers(2))},
        "SOFTMAX": {"beta": 1.0},
    }.get(kind, {})
    return Operator(kind, tuple(inputs), y, options, None)


@pytest.mark.parametrize(
    "kind",
    [
        "ADD",
        "SUB",
        "MUL",
        "MEAN",
        "SOFTMAX",
        "QUANTIZE",
        "RELU",
        "RELU6",
        "LEAKY_RELU",
        "PRELU",
        "LOGISTIC",
        "TANH",
        "HARD_SWISH",
        "ELU",
        "GELU",
        "ABS",
        "EXP",
        "LOG",
        "BATCH_MATMUL",
    ],
)
def test_every_bit(kind):
    for seed in range(TRIALS):
        r = np.random.default_rng(seed)
        op, host = operator(kind, r), simulation._Host(INT8)
        given = [x for x in op.inputs if x.data is None]
        network = Network(dict(enumerate(given)), {0: op.output}, (op,))
        graph = host.g.finish(
            host.delegate(network, [host.g.input("", INT8, x.shape) for x in given])
        )
        arrays = [r.integers(-128, 128, x.shape, INT8) for x in given]
        expected = LiteRT(serialise(network))(*arrays)
        np.testing.assert_array_equal(interpret(graph, arrays), expected, f"seed {seed}")
