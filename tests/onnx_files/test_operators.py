"""Operators with seeded random settings and dynamic sizes, beside ONNX Runtime."""

import random

import numpy as np
import pytest
from onnx import helper

import tensmith
from onnx_files.making import assert_same, check, expected, normal, one_node, parsed
from tensmith.core.shapes import sizes_for
from tensmith.frontends.onnx.importer import import_program
from tensmith.frontends.onnx.inputs import Request
from tensmith.frontends.onnx.reading import read
from tensmith.options import read_options


def sliding(r, count):
    def each(low, high):
        return [r.randint(low, high) for _ in range(count)]

    size = each(1, 4)
    pads = [r.randrange(n) for n in size * 2]
    return {"kernel_shape": size, "strides": each(1, 3), "dilations": each(1, 2), "pads": pads}


def images(r, channels, count):
    return [
        normal(r.randint(1, 2), channels, *(r.randint(8, 13) for _ in range(count))) for _ in "ab"
    ]


def convolution(r):
    count, groups, op = r.randint(1, 2), r.randint(1, 2), r.choice(["Conv", "ConvTranspose"])
    settings, outputs = sliding(r, count), 3 * groups
    shape = (outputs, 2) if op == "Conv" else (2 * groups, 3)
    if op == "ConvTranspose":
        settings["output_padding"] = [r.randrange(n) for n in settings["strides"]]
    if r.random() < 0.3:
        del settings["pads"], settings["dilations"]
        settings["auto_pad"] = r.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    weights = normal(*shape, *settings["kernel_shape"]), normal(outputs)
    return op, images(r, 2 * groups, count), weights, settings | {"group": groups}


def pooling(r):
    count, op = r.randint(1, 2), r.choice(["MaxPool", "AveragePool", "LpPool"])
    settings = sliding(r, count) | {"ceil_mode": r.randint(0, 1)}
    if op == "AveragePool":
        settings |= {"count_include_pad": r.randint(0, 1), "dilations": [1] * count}
    return op, images(r, 2, count), (), settings


def slicing(r):
    ends = [*range(-14, 15), 2**63 - 1, -(2**63) + 1]
    starts, stops = ([r.choice(ends) for _ in "ab"] for _ in "ab")
    steps = [r.choice([1, 1, 2, 3, -1, -2]) for _ in "ab"]
    # Backwards, ONNX Runtime reads the largest end as "to the start", unlike the standard.
    stops = [min(n, 99) if step < 0 else n for n, step in zip(stops, steps, strict=True)]
    return "Slice", images(r, 2, 2), [starts, stops, [2, -1], steps], {}


def padding(r):
    mode = r.choice(["constant", "reflect", "edge", "wrap"])
    a, b, c, d = (r.randint(-2 * (mode == "constant"), 4) for _ in range(4))
    return "Pad", images(r, 2, 2), [[0, 0, a, b, 0, 0, c, d]], {"mode": mode}


def resizing(r):
    settings = {
        "mode": r.choice(["nearest", "linear", "cubic"]),
        "nearest_mode": r.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        "coordinate_transformation_mode": r.choice(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
    }
    scales = np.array([1, 1, *(r.choice([0.5, 0.75, 1.5, 2, 3]) for _ in "ab")], np.float32)
    return "Resize", images(r, 2, 2), [None, scales], settings


FAMILIES = [convolution, pooling, slicing, padding, resizing]


def drawn(family, seed):
    op, inputs, constants, settings = family(random.Random(seed))
    return one_node(op, {"x": inputs[0]}, constants, **settings), [{"x": x} for x in inputs]


@pytest.mark.parametrize("family", FAMILIES)
def test_one_graph_serves_all_sizes(family):
    for seed in range(60):
        model, feeds = drawn(family, seed)
        (entry,) = import_program(
            read(model), Request(), read_options().target
        ).program.entries.values()
        graph = entry.graph
        for feed in feeds:
            references, shapes = expected(model, feed), [feed["x"].shape]
            assert_same(entry.interpret([feed["x"]])[0], references)
            is_served = sizes_for(
                [graph.inputs[0].shape], shapes, graph.dimensions, graph.conditions
            )
            assert is_served or not references[0].size, seed


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(8)
def test_native_code(family, seed):
    model, feeds = drawn(family, seed)
    check(model, *feeds)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op, gates", [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.sample(2)
def test_recurrent_layers_stop_at_each_length(op, gates, direction):
    ways = 1 + (direction == "bidirectional")
    weights = normal(ways, gates * 5, 3), normal(ways, gates * 5, 5) / 2, normal(ways, gates * 10)
    feeds = [{"x": normal(n, 2, 3), "n": np.array([n, 2], np.int32)} for n in (4, 7)]
    model = one_node(op, feeds[0], weights, 2 + (op == "LSTM"), hidden_size=5, direction=direction)
    model.graph.node[0].input[:] = ["x", "c0", "c1", "c2", "n"]
    assert len(check(model, *feeds)._builds) == 1


def test_suppression_in_several_images_and_classes():
    def feed(count):
        corners = normal(2, count, 2)
        boxes = np.concatenate([corners, corners + 1 + normal(2, count, 2, seed=1) / 4], 2)
        return {"boxes": boxes, "scores": normal(2, 3, count)}

    constants = [[5], np.float32([0.3]), np.float32([-0.5])]
    check(one_node("NonMaxSuppression", feed(9), constants), feed(9), feed(200), feed(1))


X, ROW = normal(2, 5, 16), normal(16)
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32)
BYTES = np.random.default_rng(0).integers(0, 256, (3, 16, 16), np.uint8)
STEP, ZERO = np.float32(0.037), np.uint8(120)
TRIPLE = [STEP, ZERO]
WEIGHTS = (BYTES[0] // 2).astype(np.int8) - 64  # ONNX Runtime saturates wider ones on AVX2.
IDS = BYTES[0, :2, :5].astype(np.int32) % 7
QKV = [normal(16, 48) / 4, normal(48)]
CONTRIBUTED = {
    "Gelu": ([], {}),
    "BiasGelu": ([ROW], {}),
    "FastGelu": ([ROW], {}),
    "QuickGelu": ([], {"alpha": 1.5}),
    "FusedMatMul": ([normal(4, 16)], {"transB": 1, "alpha": 0.5}),
    "SkipLayerNormalization": ([X[::-1], ROW, -ROW, ROW], {"epsilon": 1e-5}),
    "SkipSimplifiedLayerNormalization": ([X[::-1], ROW], {"epsilon": 1e-5}),
    "Attention": ([*QKV, MASK], {"num_heads": 2}),
    "Attention causal": ([*QKV, MASK.sum(1, np.int32)], {"num_heads": 2, "unidirectional": 1}),
    "MultiHeadAttention": ([X[::-1], -X, QKV[1], MASK], {"num_heads": 4}),
    "MultiHeadAttention past": (
        [X[::-1], -X, None, None, None, normal(2, 4, 3, 4), normal(2, 4, 3, 4, seed=1)],
        {"num_heads": 4, "unidirectional": 1, "outputs": 3},
    ),
    "RotaryEmbedding": ([IDS.astype(np.int64), normal(9, 4), normal(9, 4, seed=1)], {}),
    "RotaryEmbedding part": (
        [[2], normal(9, 2), normal(9, 2, seed=1)],
        {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 4},
    ),
    "DynamicQuantizeMatMul": ([WEIGHTS, abs(ROW) / 99, None, ROW], {}),
    "MatMulNBits": ([BYTES[0, :, :8].reshape(16, 1, 8), ROW], {"K": 16, "N": 16, "block_size": 16}),
    "MatMulNBits zeros": (
        [BYTES[0, :, :8].reshape(16, 1, 8), ROW, BYTES[1, 0]],
        {"K": 16, "N": 16, "block_size": 16, "bits": 4},
    ),
    "EmbedLayerNormalization": (
        [IDS % 2, normal(7, 16), normal(9, 16), normal(2, 16), ROW, -ROW, MASK],
        {"x": IDS, "outputs": 2},
    ),
    "FusedConv": (
        [normal(3, 5, 3), normal(3)],
        {"activation": "Clip", "activation_params": [0.0, 2.0]},
    ),
    "FusedGemm": ([normal(16, 4)], {"x": X[0], "activation": "LeakyRelu", "activation_alpha": 0.1}),
    "MatMulIntegerToFloat": ([WEIGHTS, STEP, ROW / 99, ZERO], {"x": BYTES}),
    "QAttention": (
        [np.tile(WEIGHTS, 3), QKV[1], STEP, STEP / 9, MASK, ZERO],
        {"x": BYTES[:2, :5], "num_heads": 2},
    ),
    "QLinearAdd": ([*TRIPLE, BYTES[::-1], *TRIPLE, STEP * np.float32(1.37), ZERO], {"x": BYTES}),
    "QLinearMul": ([*TRIPLE, BYTES[::-1], *TRIPLE, STEP * np.float32(3.71), ZERO], {"x": BYTES}),
    "QLinearSigmoid": ([*TRIPLE, STEP / 9, np.uint8(0)], {"x": BYTES}),
    "QLinearLeakyRelu": ([*TRIPLE, *TRIPLE], {"x": BYTES, "alpha": 0.137}),
    "QLinearGlobalAveragePool": ([*TRIPLE, STEP * np.float32(0.37), ZERO], {"x": BYTES}),
    "QGemm": (
        [*TRIPLE, WEIGHTS, abs(ROW) / 99, np.zeros(16, np.int8), BYTES[0, 0].astype(np.int32)],
        {"x": BYTES[0], "transB": 1},
    ),
}


@pytest.mark.parametrize("name", CONTRIBUTED)
@pytest.mark.sample(5)
def test_the_operators_of_onnx_runtime(name):
    constants, settings = CONTRIBUTED[name][0], dict(CONTRIBUTED[name][1])
    feed = {"x": settings.pop("x", X)}
    op = f"com.microsoft.{name.split()[0]}"
    check(one_node(op, feed, constants, is_dynamic=False, **settings), feed, tolerance=1e-4)


@pytest.mark.parametrize("zeros", [None, BYTES[1, 0, :10].repeat(2)], ids=["symmetric", "zeros"])
@pytest.mark.sample(1)
def test_weights_in_four_bits_stay_narrow_where_int8_activations_are_allowed(zeros):
    constants = [np.resize(BYTES, (20, 2, 32)), abs(normal(40)) / 9, zeros]
    feed, settings = {"x": normal(2, 3, 100)}, {"K": 100, "N": 20, "block_size": 64}
    exact, rough = (
        one_node("com.microsoft.MatMulNBits", feed, constants, accuracy_level=n, **settings)
        for n in (0, 4)
    )
    check(exact, feed)
    compiled, (wanted,) = tensmith.compile(rough), expected(exact, feed)
    assert np.linalg.norm(compiled(**feed) - wanted) < 0.01 * np.linalg.norm(wanted)
    assert compiled.compiled.artifact().weights.size < 20 * 100 * 2


@pytest.mark.parametrize("settings", [{}, {"do_rotary": 1}, {"local_window_size": 3, "scale": 0.2}])
@pytest.mark.sample(1)
def test_grouped_attention_extends_its_past(settings):
    def feed(past, new, spare=0):
        tensors = {
            "q": normal(1, new, 64),
            "k": normal(1, new, 32),
            "v": normal(1, new, 32, seed=1),
        }
        tensors |= {name: normal(1, 2, past + spare, 16, seed=n) for n, name in enumerate("KV")}
        return tensors | {
            "last": np.int32([past + new - 1]),
            "total": np.array(past + new, np.int32),
        }

    tables = [normal(9, 8), normal(9, 8, seed=1)] * settings.get("do_rotary", 0)
    heads = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": -1}
    model = one_node("com.microsoft.GroupQueryAttention", feed(1, 1), tables, 3, **heads | settings)
    for x, axis in zip(model.graph.input, [2, 2, 2, 3, 3], strict=False):
        x.type.tensor_type.shape.dim[axis].dim_value = feed(1, 1)[x.name].shape[axis]
    compiled = check(model, feed(0, 5), feed(5, 1), feed(3, 4))
    assert len(compiled._builds) <= 2
    with pytest.raises(tensmith.TensmithError, match="room to spare"):
        compiled.run(feed(3, 1, spare=2))


def corner(op, x, *constants, **settings):
    feed = x if isinstance(x, dict) else {"x": x}
    return one_node(op.replace("ms.", "com.microsoft."), feed, constants, **settings), feed


def causal(*constants, x=X, **settings):
    return corner("ms.MultiHeadAttention", x, *constants, num_heads=2, unidirectional=1, **settings)


def grouped(*constants, **settings):
    feed = {"q": normal(2, 3, 64), "k": normal(2, 3, 32), "v": normal(2, 3, 32, seed=1)}
    operands = None, None, np.int32([2, 2]), np.int32(3), *constants
    return corner(
        "ms.GroupQueryAttention",
        feed,
        *operands,
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        **settings,
    )


def nearest(extent, scale, mode):
    x = np.arange(extent, dtype=np.float32).reshape(1, 1, 1, -1)
    return corner("Resize", x, None, np.float32([1, 1, 1, scale]), nearest_mode=mode)


def quantised_softmax(opset, step):
    model, feed = corner("ms.QLinearSoftmax", BYTES, *TRIPLE, np.float32(step), np.uint8(0), axis=1)
    model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return model, feed


IMAGE, PAST = normal(1, 2, 7, 8), normal(2, 2, 2, 3, 8)
HALVES = normal(9, 16).astype(np.float16)
VALID = {"kernel_shape": [3, 2], "strides": [3, 3], "auto_pad": "VALID", "ceil_mode": 1}
CORNERS = {
    "valid ceiling of maxima": corner("MaxPool", IMAGE, outputs=2, **VALID),
    "valid ceiling of means": corner("AveragePool", IMAGE, **VALID),
    "tie down": nearest(16, 1.3, "round_prefer_floor"),
    "tie up": nearest(20, 0.3, "round_prefer_ceil"),
    "statistics of each element": corner(
        "BatchNormalization", IMAGE, *abs(normal(4, 2, 7, 8)), opset=7, spatial=0
    ),
    "empty part": corner("Concat", X, normal(0, 0, 0), axis=1),
    "unique rows": corner(
        "Unique", BYTES[0, :, :3].astype(np.int64) % 2, axis=0, sorted=0, outputs=4
    ),
    "empty sequence": corner(
        "LSTM",
        X,
        normal(1, 16, 16),
        normal(1, 16, 4),
        None,
        np.int32([2, 0, 1, 0, 2]),
        *normal(2, 1, 5, 4),
        hidden_size=4,
        outputs=3,
    ),
    "quantised float16": corner("QuantizeLinear", X.astype(np.float16), np.float16(0.013), ZERO),
    "scales of each matrix": corner(
        "QLinearMatMul",
        BYTES,
        *TRIPLE,
        np.stack([WEIGHTS] * 3),
        abs(normal(3, 1, 16)) / 99,
        np.zeros((3, 1, 16), np.int8),
        STEP * 9,
        ZERO,
    ),
    "fewer keys": causal(*normal(2, 2, 3, 16)),
    "more keys": causal(*normal(2, 2, 7, 16)),
    "one query": causal(*normal(2, 2, 7, 16), x=X[:, :1]),
    "keys by head": causal(*normal(2, 2, 2, 7, 8), QKV[1]),
    "fewer keys and a past": causal(*normal(2, 2, 3, 16), None, None, None, *PAST, outputs=3),
    "ends and starts": corner("ms.Attention", X, *QKV, np.int32([5, 4, 1, 2]), num_heads=2),
    "quantised past": corner(
        "ms.QAttention",
        BYTES[:2, :5],
        np.tile(WEIGHTS, 3),
        QKV[1],
        STEP,
        STEP / 99,
        None,
        ZERO,
        np.int8(0),
        PAST,
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    "softcap": grouped(softcap=2.0, k_quant_type="NONE"),
    "first positions": grouped(*normal(2, 9, 8), [[4, 1, 2], [1, 2, 3]], do_rotary=1),
    "batch second": corner(
        "ms.FusedMatMul", normal(5, 2, 16), normal(5, 2, 3), transBatchA=1, transBatchB=1, transA=1
    ),
    "no activation": corner("ms.FusedConv", IMAGE, normal(2, 2, 1, 1), normal(2), IMAGE),
    "selu": corner(
        "ms.FusedGemm",
        X[0],
        normal(16, 4),
        activation="Selu",
        activation_alpha=0.3,
        activation_gamma=1.2,
    ),
    "float16 of integers": corner(
        "ms.MatMulIntegerToFloat", BYTES % 8, WEIGHTS, *np.float16([0.5, 0.25])
    ),
    "float16 embedding": corner(
        "ms.EmbedLayerNormalization", IDS, None, HALVES, HALVES, None, *HALVES[:2], outputs=2
    ),
    "quantised choice": corner(
        "ms.QLinearWhere",
        BYTES > 99,
        BYTES,
        *TRIPLE,
        BYTES[::-1],
        STEP * 2,
        ZERO,
        STEP * np.float32(1.37),
        ZERO,
    ),
    "quantised softmax": quantised_softmax(13, 1 / 256),
    "quantised softmax of many axes": quantised_softmax(11, 0.0051),
}


@pytest.mark.parametrize("name", CORNERS)
def test_rare_settings(name):
    model, feed = CORNERS[name]
    request = Request(examples={name: x.shape for name, x in feed.items()}, is_fixed=True)
    (entry,) = import_program(read(model), request, read_options().target).program.entries.values()
    assert_same(entry.interpret(list(feed.values()))[0], expected(model, feed))


@pytest.mark.parametrize("name", CORNERS)
@pytest.mark.sample(2)
def test_rare_settings_in_native_code(name):
    check(*CORNERS[name])


def test_attention_extends_its_past_in_one_build():
    text = """g (float[B, L, 16] x, float[2, B, 2, past, 8] old) => (y, new) {
        y, new = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, "", old)
    }"""
    feeds = {"x": X, "old": PAST[:, :, :, :0]}, {"x": X[:, :1], "old": PAST}, {"x": X, "old": PAST}
    assert len(check(parsed(text, w=QKV[0], b=QKV[1]), *feeds)._builds) == 1


def test_a_map_gives_several_sequences():
    text = """g (float[2, 3] x) => (y, z) {
        each = SequenceConstruct(x, x)
        a, b = SequenceMap(each) <body = b (float[2, 3] v) => (float[2, 3] p, float[2, 3] q) {
            p = Neg(v)  q = Abs(v)
        }>
        y = ConcatFromSequence<axis=0>(a)  z = ConcatFromSequence<axis=1>(b)
    }"""
    check(parsed(text), {"x": normal(2, 3)})


def test_a_loop_may_declare_its_counter_as_a_vector():
    text = """g (float[N, 3] x) => (rows) {
        n = Shape<end=1>(x)
        rows = Loop(n, yes) <body = b (int64[1] i, bool[1] c) => (bool[1] go, row) {
            row = Gather(x, i)  go = Identity(c)
        }>
    }"""
    check(parsed(text, yes=np.array([True])), {"x": normal(2, 3)})


def test_the_norms_that_onnx_runtime_writes_into_an_old_opset():
    text = """g (float[N, 8] x) => (y, z) {
        y = LayerNormalization<axis=-1, epsilon=0.001>(x, w, w)
        z = SimplifiedLayerNormalization<axis=-1, epsilon=0.001>(x, w)
    }"""
    check(parsed(text, opset=11, w=normal(8)), {"x": normal(3, 8)})
