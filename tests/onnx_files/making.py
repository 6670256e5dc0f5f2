"""Small ONNX models, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tensmith


def parsed(text, opset=18, **weights):
    head = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "own": 1]>'
    model = onnx.parser.parse_model(head + text)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def one_node(op, feed, constants=(), outputs=1, opset=19, is_dynamic=True, **attributes):
    """Its operands are the feed and then the constants. None leaves one out."""
    domain, _, op = op.rpartition(".")
    given = {f"c{n}": x for n, x in enumerate(constants)}
    names = [*feed, *("" if x is None else name for name, x in given.items())]
    results = [f"y{n}" for n in range(outputs)]
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [None] * x.ndim if is_dynamic else x.shape,
        )
        for name, x in feed.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        inputs,
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(np.asarray(x), k) for k, x in given.items() if x is not None],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def expected(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def assert_same(results, references, tolerance=2e-5):
    for got, wanted in zip(results, references, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


def check(model, *feeds, tolerance=2e-5, **options):
    compiled = tensmith.compile(model, **options)
    for feed in feeds:
        assert_same(compiled.run(feed), expected(model, feed), tolerance)
    return compiled


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
