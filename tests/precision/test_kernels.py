"""Products of narrow numbers, against integer arithmetic, on every instruction set."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Convnet, Encoder, images, relative, sentences
from oracle import FLOATS, assert_same, graph_of, native, optimised, small_integers
from references import interpreted
from standalone import FOR_ARM, SANITIZING, UNRANDOMISED, ZIG, needs_arm, run_standalone

import tensmith
from tensmith.core.dtypes import FLOAT32, INT8, INT32, UINT8
from tensmith.core.origin import Origin
from tensmith.frontends.torch.calls import bind, signature_of
from tensmith.frontends.torch.capture import capture_model
from tensmith.frontends.torch.dynamic import read_axes
from tensmith.frontends.torch.importer import import_graph
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.interpreter import interpret
from tensmith.kernel import interpreter as kernel_interpreter
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.verifier import verify_procedure
from tensmith.library.lowering import lower
from tensmith.quant.recipe import Recipe
from tensmith.schedule.steps import schedule
from tensmith.targets.cpu.emit import emit
from tensmith.targets.cpu.isa import AVX2, AVX512_BF16, GENERIC, ISAS, NEON, NEON_DOT, NEON_MMLA
from tensmith.targets.cpu.packing import PackedStores, pack_stores
from tensmith.targets.cpu.storage import allocate

HERE = [isa for isa in ISAS if isa.runs_here()]
EMULATED = [
    pytest.param(isa, marks=needs_arm) for isa in (NEON, NEON_DOT, NEON_MMLA) if isa not in HERE
]


@pytest.fixture(params=[*HERE, *EMULATED], ids=lambda isa: isa.name)
def run(request, tmp_path):
    def run(graph, arrays, recipe=FLOATS):
        if request.param.runs_here():
            return native(graph, request.param, recipe=recipe).run(arrays)
        return run_standalone(graph, request.param, arrays, tmp_path, *FOR_ARM, recipe)

    return run


@pytest.fixture(params=["cc", "clang"])
def compiler(request, monkeypatch):
    """They differ in what they let assembly do with a register."""
    if request.param == "clang":
        monkeypatch.setenv("CC", " ".join(ZIG))


class Products:
    """A graph of products of codes with scales of 1, and what they must give."""

    def __init__(self):
        self.g, self.arrays, self.outputs, self.expected = GraphBuilder(), [], [], []
        self.g.origins = (Origin("product"),)

    def add(self, x, zero, weights, stride=1, groups=1, dilation=1):
        g, centred = self.g, torch.from_numpy(x.astype(float) - zero)
        left = self._real(g.input(f"x{len(self.arrays)}", x.dtype, x.shape), zero)
        right, wide = self._real(g.constant(weights), 0), torch.from_numpy(weights.astype(float))
        if weights.ndim == 2:
            self.outputs.append(g.add(ops.MatMul(), left, right))
            exact = centred @ wide
        else:
            window = ops.Window(weights.shape[2:], (stride,) * 2, (dilation,) * 2)
            margin = weights.shape[-1] // 2
            padded = g.pad(left, [(margin, margin)] * 2)
            self.outputs.append(g.add(ops.Conv(window, groups), padded, right))
            exact = F.conv2d(centred, wide, None, stride, margin, dilation, groups)
        self.arrays.append(x)
        self.expected.append(exact.float().numpy())

    def _real(self, codes, zero):
        settings = self.g.literal(1, FLOAT32), self.g.literal(zero, INT32)
        return self.g.add(ops.Dequantize(), codes, *settings)

    def check(self, run):
        assert_same(run(self.g.finish(self.outputs), self.arrays), self.expected, tolerance=0)


@pytest.mark.sample(4)
def test_sums_of_bytes_are_exact(run):
    rng, products = np.random.default_rng(0), Products()

    def codes(dtype, *shape):
        """Mostly the extremes, with which 16-bit sums would saturate."""
        limits = np.iinfo(dtype)
        return (
            rng.integers(4 * limits.min - 400, 4 * limits.max, shape)
            .clip(limits.min, limits.max)
            .astype(dtype)
        )

    products.add(codes(UINT8, 15, 67), 3, codes(INT8, 67, 35))
    products.add(codes(INT8, 2, 5, 64), -7, codes(INT8, 64, 16) // 2)
    products.add(codes(UINT8, 1, 3, 17, 15), 128, codes(INT8, 20, 3, 3, 3), stride=2)
    products.add(codes(INT8, 2, 12, 6, 7), 5, codes(INT8, 10, 6, 3, 3), groups=2)
    products.add(codes(UINT8, 1, 70, 9, 19), 9, codes(INT8, 70, 1, 3, 3), groups=70)
    products.add(codes(UINT8, 2, 64, 9, 14), 0, codes(INT8, 64, 1, 3, 3), stride=2, groups=64)
    products.add(codes(INT8, 1, 24, 11, 11), -3, codes(INT8, 24, 1, 5, 5), groups=24)
    products.add(codes(UINT8, 1, 16, 9, 9), 200, codes(INT8, 16, 1, 3, 3), groups=16, dilation=2)
    products.check(run)


@pytest.mark.parametrize(
    ("shape", "outputs"), [((1, 36, 14, 19), 41), ((3, 132, 7, 8), 17), ((1, 512, 8, 8), 33)]
)
def test_winograd_is_exact_on_bytes(shape, outputs, run):
    rng, products = np.random.default_rng(1), Products()
    x = rng.integers(-500, 750, shape).clip(0, 255).astype(UINT8)
    weights = rng.integers(-400, 400, (outputs, shape[1], 3, 3)).clip(-128, 127)
    weights = (weights * (rng.random(weights.shape) < 100 / shape[1])).astype(INT8)
    # The largest sums that it takes, of either sign, and then one beyond those.
    x[0, :, :5, :5], weights[:2], deep = 255, 0, min(shape[1], 114)
    weights[0, :deep], weights[1, :deep] = 127, -128
    products.add(x, 7, weights)
    products.add(x, 0, np.full_like(weights, 127))
    products.add(np.concatenate([x, ~x], 1), 9, np.concatenate([weights, weights[::-1]]), groups=2)
    graph = optimised(products.g.finish(products.outputs), AVX2)
    count = sum(isinstance(node.op, ops.IntegerWinogradConv) for node in graph.nodes)
    assert count == (3 if shape[1] < 114 else 2)
    products.check(run)


def test_winograd_on_bytes_stays_in_its_buffers_at_any_size():
    rng, products = np.random.default_rng(2), Products()
    weights = rng.integers(-128, 128, (33, 36, 3, 3)).astype(INT8)
    products.add(rng.integers(0, 256, (1, 36, 7, 10)).astype(UINT8), 3, weights)
    graph, machine = optimised(products.g.finish(products.outputs), AVX2), AVX2.machine(2)
    assert any(isinstance(node.op, ops.IntegerWinogradConv) for node in graph.nodes)
    program = lower(schedule(graph, machine), machine)
    verify_procedure(program)
    (result,) = kernel_interpreter.interpret(program, products.arrays, {})
    assert np.array_equal(result, products.expected[0].ravel())

    x = torch.randn(1, 32, 24, 24)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(32, 32, 3, padding=1) for _ in range(2)))
    axes = ({axis: torch.export.Dim(f"axis{axis}", max=64) for axis in (0, 2, 3)},)
    fast = tensmith.compile(model, (x,), dynamic_shapes=axes, precision="int8", calibration=[x])
    for shape in ((1, 32, 1, 1), (3, 32, 9, 2), (2, 32, 31, 41)):
        x = torch.randn(shape)
        assert relative(fast(x), model(x)) < 0.04


def test_a_sum_too_large_for_int32_is_split(run):
    products, depth = Products(), 70_001
    weights = np.stack([np.full(depth, x, INT8) for x in (127, -128, 1)], 1)
    products.add(np.full((2, depth), 255, UINT8), 0, weights)
    assert products.expected[0].max() > 2**31
    products.check(run)


def test_ties_nan_and_infinity_at_a_quantize(run):
    g, values = GraphBuilder(), [0.25, 0.75, -0.25, -0.75, math.nan, math.inf, -math.inf, 3e38]
    g.origins = (Origin("quantize"),)
    x, factor, zero = g.input("x", FLOAT32, (40,)), g.literal(2, FLOAT32), g.literal(10, INT32)
    kinds = ops.Quantize(UINT8, 0, 255), ops.Quantize(INT8, -127, 127)
    graph = g.finish([g.add(op, x, factor, zero) for op in kinds])
    arrays = [np.array(values * 5, FLOAT32)]
    for unsigned, signed in (run(graph, arrays), interpret(graph, arrays)):
        assert unsigned.tolist() == [10, 12, 10, 8, 10, 255, 0, 255] * 5
        assert signed.tolist() == [10, 12, 10, 8, 10, 127, -127, 127] * 5


@pytest.mark.usefixtures("compiler")
@pytest.mark.sample(3)
def test_requantised_sums_saturate_at_any_size_zero_and_range(run):
    rng, g = np.random.default_rng(0), GraphBuilder()
    g.origins = (Origin("requantize"),)
    magnitudes = 2 ** rng.integers(1, 32, (5, 1))
    sums = rng.integers(-magnitudes, magnitudes, (5, 119)).astype(INT32)
    sums[0, :4] = -(2**31), 2**31 - 1, 1, 3
    x, given = g.input("x", INT32, sums.shape), g.input("zero", INT32, (5, 1))
    zeros = np.array([[0], [-9], [255], [300], [17]], INT32)
    outputs, expected = [], []
    for multiplier, zero, low, high in [
        (0.5, 0, 0, 255),
        (0.001, 255, 0, 255),
        (3.0, 7, 0, 255),
        (0.5, -5, 0, 255),
        (0.25, 9, 9, 200),
        (3.0, zeros, 0, 255),
    ]:
        settings = (
            g.constant(np.full(119, multiplier, FLOAT32)),
            given if zero is zeros else g.literal(zero, INT32),
        )
        outputs.append(g.add(ops.Quantize(UINT8, low, high), x, *settings))
        scaled = sums.astype(FLOAT32) * np.float32(multiplier)
        expected.append((np.rint(scaled.astype(float)) + zero).clip(low, high).astype(UINT8))
    assert_same(run(g.finish(outputs), [sums, zeros]), expected)


def test_saturated_stores_wait_for_each_other_but_not_past_a_reader():
    k = KernelBuilder("stores", AVX512_BF16.machine(1))
    sums, codes = k.scratch(INT32, 160), k.scratch(UINT8, 160)
    for n in range(10):
        place = 16 * n + k.lane()
        k.store(codes, place, k.apply("saturate", k.load(sums, place)))
        if n == 6:
            k.load(codes, place)
    statements = pack_stores(k.finish().body, lambda store: True)
    assert [len(x.stores) for x in statements if isinstance(x, PackedStores)] == [4, 3, 3]


def by_tflite(x, multiplier, rounding):
    """From the definitions, in fractions."""
    fraction, exponent = math.frexp(multiplier)
    half = Fraction(1, 2)
    exact = Fraction(x * math.floor(fraction * 2**31 + 0.5), 2**31)
    if rounding is ops.Rounding.TFLITE_ONCE:
        return math.floor(exact * Fraction(2) ** exponent + half)
    high = math.floor(exact * 2 ** max(exponent, 0) + half)
    return int(math.copysign(math.floor(Fraction(abs(high), 2 ** max(-exponent, 0)) + half), high))


@pytest.mark.parametrize("rounding", [ops.Rounding.TFLITE_ONCE, ops.Rounding.TFLITE_TWICE])
@pytest.mark.sample(6)
def test_the_roundings_of_tflite(rounding, run):
    multipliers = np.array([0.25, 0.5, 0.1, 0.0123, 1 - 2**-40, 1.5, 3e-5, 0.75])
    sums = np.concatenate([np.arange(-40, 40), np.arange(-40, 40) * 49_999])
    x = np.repeat(sums[:, None], len(multipliers), 1).astype(INT32)
    g = GraphBuilder()
    g.origins = (Origin("requantize"),)
    operands = g.input("x", INT32, x.shape), g.constant(multipliers), g.literal(-3, INT32)
    graph = g.finish([g.add(ops.Quantize(INT8, -128, 127, rounding), *operands)])
    expected = [[by_tflite(int(n), m, rounding) - 3 for m in multipliers] for n in sums]
    for (result,) in (run(graph, [x]), interpret(graph, [x])):
        np.testing.assert_array_equal(result, np.clip(expected, -128, 127))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.sample(6)
def test_numbers_that_a_narrow_float_holds_give_exact_products(precision, run):
    matrix, filters = small_integers(37, 21), small_integers(20, 6, 3, 3)
    matrix[0], filters[:, 0, 0, 0] = 448, 448  # so that each scale is 1

    def model(x, image):
        return x @ matrix, F.conv2d(image, filters, padding=1)

    inputs = small_integers(9, 37), small_integers(1, 6, 7, 8)
    results = run(graph_of(model, *inputs), [x.numpy() for x in inputs], Recipe(precision))
    assert_same(results, [y.numpy() for y in model(*inputs)], tolerance=0)


# On a CPU without the instruction, portable C stands in for it.
WITH_BF16 = replace(HERE[0], dots=HERE[0].dots | {"dot_bf16"})


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 1, 2), (7, 19, 6), (37, 35, 34)])
def test_attention_that_rounds_its_factors(queries, keys, width):
    q, k, v = (torch.randn(2, n, width) for n in (queries, keys, keys))
    bias, g = torch.randn(queries, keys), GraphBuilder()
    g.origins = (Origin("attention"),)
    arrays = [x.numpy() for x in (q, k, v, bias)]
    inputs = [g.input(f"x{n}", FLOAT32, x.shape) for n, x in enumerate(arrays)]
    graph = g.finish([g.add(ops.Attention(0.3, rounds=True), *inputs)])

    q, k, v = (x.bfloat16().float() for x in (q, k, v))
    scores = 0.3 * q @ k.mT + bias
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    expected = (weights.bfloat16().float() @ v / weights.sum(-1, keepdim=True)).numpy()
    machine = AVX512_BF16.machine(2)
    program = lower(schedule(graph, machine), machine)
    verify_procedure(program)
    for (result,) in (
        interpret(graph, arrays),
        kernel_interpreter.interpret(program, arrays, {}),
        native(graph, WITH_BF16).run(arrays),
    ):
        # The odd weight lands on the next bfloat16, and moves the row that it is in.
        errors = np.abs(result.reshape(expected.shape) - expected)
        assert np.quantile(errors, 0.9) < 1e-6
        assert errors.max() < 5e-3


def test_attention_rounds_only_between_coarse_layers_and_with_an_instruction_for_it():
    graph = graph_of(Encoder(), *sentences(1))

    def rounds(isa, *recipe, **options):
        nodes = optimised(graph, isa, Recipe(*recipe, **options)).nodes
        (attention,) = (node.op for node in nodes if isinstance(node.op, ops.Attention))
        return attention.rounds

    assert rounds(AVX512_BF16, "int8") and rounds(AVX512_BF16, "bf16")
    assert not rounds(AVX512_BF16, "fp32") and not rounds(AVX512_BF16, "fp8")
    assert not rounds(AVX512_BF16, "int8", keep_float=("mix",))
    assert not rounds(AVX512_BF16.base, "int8")


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_transformer_of_any_length_with_products_of_bf16(precision):
    model, axes = Encoder(), {1: torch.export.Dim("length", max=64)}
    call = bind(signature_of(model), sentences(2), {})
    captured = capture_model(model, call, read_axes((axes, axes), call, signature_of(model)))
    executable = native(import_graph(captured), WITH_BF16, recipe=Recipe(precision))
    for length in (2, 17, 33):
        inputs = sentences(2, length)
        (result,) = executable.run([x.numpy() for x in inputs])
        assert 1e-4 < relative(result, model(*inputs)) < (0.03 if precision == "int8" else 0.01)


def test_rounding_for_a_product_goes_to_even_and_flushes(run):
    values = [1 + 2**-8, 1 + 3 * 2**-8, -1e-39, 2**-126, math.inf, 3.4e38, math.nan, -0.3]
    x, g = np.array(values * 5, FLOAT32), GraphBuilder()
    g.origins = (Origin("round"),)
    graph = g.finish([g.cast(g.apply("to_bf16", g.input("x", FLOAT32, x.shape)), FLOAT32)])
    expected = [1, 1 + 2**-6, 0, 2**-126, math.inf, math.inf, math.nan, -0.30078125] * 5
    for (result,) in (run(graph, [x]), interpret(graph, [x])):
        np.testing.assert_array_equal(result, expected)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model, x = Convnet(), images(2)
    fast = tensmith.compile(model, (x,), precision="int8", calibration=[images(16)], threads=3)
    return graph_of(model, x), [x.numpy()], fast._latest.whole().recipe, [fast(x).numpy()]


@pytest.mark.usefixtures("compiler")
@pytest.mark.sample(4)
def test_an_integer_network_gives_the_same_bits_everywhere(network, run):
    graph, arrays, recipe, expected = network
    assert_same(run(graph, arrays, recipe), expected, tolerance=0)


@pytest.mark.long
def test_and_in_both_interpreters_and_on_one_thread(network):
    graph, arrays, recipe, expected = network
    final, machine = optimised(graph, AVX512_BF16, recipe), AVX512_BF16.machine(2)
    assert_same(interpret(final, arrays), expected, tolerance=0)
    program = lower(schedule(final, machine), machine)
    verify_procedure(program)
    assert_same(kernel_interpreter.interpret(program, arrays, {}), [expected[0].ravel()], 0)
    assert_same(native(graph, HERE[0], 1, recipe).run(arrays), expected, tolerance=0)


@pytest.mark.parametrize("isa", [HERE[0], GENERIC], ids=lambda isa: isa.name)
def test_no_access_leaves_its_tensor(network, isa, tmp_path):
    graph, arrays, recipe, expected = network
    results = run_standalone(graph, isa, arrays, tmp_path, SANITIZING, UNRANDOMISED, recipe)
    assert_same(results, expected, tolerance=0)


@pytest.mark.parametrize("precision", ["int8", "bf16", "fp8"])
@pytest.mark.long
def test_a_transformer_means_the_same_at_every_stage(precision, tmp_path):
    inputs, recipe = sentences(2, 7), Recipe(precision)
    graph, arrays = graph_of(Encoder(), *inputs), [x.numpy() for x in inputs]
    expected = interpreted(optimised(graph, HERE[0], recipe), arrays)
    results = run_standalone(graph, HERE[0], arrays, tmp_path, SANITIZING, UNRANDOMISED, recipe)
    # A sum in another order may move a number to the next code.
    assert_same(results, expected, tolerance=2e-5 if precision == "fp8" else 5e-3)


@pytest.mark.parametrize(
    ("name", "precision", "instruction"),
    [
        ("avx512_vnni", "int8", "vpdpbusd"),
        ("avx2_vnni", "int8", "vpdpbusd"),
        ("avx2", "int8", "vpmaddubsw"),
        ("neon_mmla", "int8", "smmla"),
        ("neon_mmla", "bf16", "bfmmla"),
        ("neon_dot", "int8", "sdot"),
        ("neon", "int8", "smull"),
        ("avx512_bf16", "bf16", "vdpbf16ps"),
    ],
)
def test_each_instruction_set_uses_its_instruction(name, precision, instruction):
    isa = next(isa for isa in ISAS if isa.name == name)
    machine, graph = isa.machine(2), graph_of(Encoder(), *sentences(1))
    program = lower(schedule(optimised(graph, isa, Recipe(precision)), machine), machine)
    assert isa.least_for(program) is isa
    source = emit(program, allocate(program), isa, [()] * len(program.steps), ()).source
    assert instruction in source.text
