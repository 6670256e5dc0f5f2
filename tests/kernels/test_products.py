"""Matrix products, convolutions and attention. Small integers make most sums exact."""

import random
from functools import partial

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import graph_of, native, optimised, small_integers
from torch import nn
from torch.export import Dim

import tensmith
from tensmith.core.origin import Origin
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.interpreter import interpret
from tensmith.library.lowering import lower
from tensmith.schedule.steps import schedule

# Tiles differ between instruction sets, so these tests take one more than the others do.
check = partial(oracle.check, isas=oracle.RUNNABLE[: len(oracle.CHECKED) + 1])


def with_integer_weights(model):
    for parameter in model.parameters():
        parameter.data = small_integers(*parameter.shape)
    return model


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 33, 100), (15, 7, 17), (29, 3, 50), (6, 5, 64)])
def test_linear_at_the_edges_of_tiles(shape):
    rows, depth, columns = shape
    model = with_integer_weights(nn.Linear(depth, columns))
    check(model, small_integers(rows, depth) + 5, tolerance=0)


def test_weights_larger_than_the_cache_and_rows_that_would_collide_in_it():
    model = with_integer_weights(nn.Sequential(nn.Linear(9, 1024), nn.ReLU(), nn.Linear(1024, 333)))
    check(model, small_integers(2, 31, 9), tolerance=0, interpret=False)


@pytest.mark.parametrize("rows", [96, 131, 701])
def test_threads_that_take_bands_of_rows_through_all_weights(rows):
    model = with_integer_weights(nn.Linear(300, 1001))
    check(model, small_integers(rows, 300), tolerance=0, interpret=False)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_reductions_too_long_for_the_cache(is_dynamic):
    layers = nn.Conv2d(520, 37, 3, padding=1), nn.Linear(520 * 9, 50)
    conv, linear = map(with_integer_weights, layers)

    def model(x):
        return conv(x).relu(), linear(x.repeat(9, 1, 1, 1).flatten(1))

    x, axes = small_integers(3, 520, 3, 3), ({0: torch.export.Dim("batch")},)
    fast = tensmith.compile(model, (x,), dynamic_shapes=axes if is_dynamic else None)
    for batch in (3, 19):
        x = small_integers(batch, 520, 3, 3)
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0)


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(24))
def test_live_operands_in_any_layout_at_the_edges_of_blocks(seed):
    pick = random.Random(seed).choice
    rows, columns = pick([1, 2, 7, 50, 97, 601]), pick([1, 9, 16, 35, 530])
    depth, turns = pick([1, 8, 19, 641, 770]), (seed & 1, seed & 2)

    def model(a, b):
        return ((a.mT if turns[0] else a) @ (b.mT if turns[1] else b)).relu() + 1

    def operands(rows, depth, columns):
        pairs = zip(((rows, depth), (depth, columns)), turns, strict=True)
        return [small_integers(2, *(shape[::-1] if turn else shape)) for shape, turn in pairs]

    given = operands(rows, depth, columns)
    check(model, *given, tolerance=0, interpret=rows * depth * columns < 300_000)
    fast = tensmith.compile(model, operands(40, 40, 40), dynamic_shapes=[[Dim.AUTO] * 3] * 2)
    for own in (given, operands(3, 200, 17)):
        torch.testing.assert_close(fast(*own), model(*own), rtol=0, atol=0)


def test_products_of_two_inputs():
    def model(a, b, v):
        return (
            a @ b,
            a[0, 0] @ a[1, 2].T,
            v @ b,
            a @ v,
            torch.addmm(v, b[0].T, b[1][:, :1] * v, beta=2),
        )

    check(
        model, small_integers(2, 3, 5, 7), small_integers(3, 7, 18), small_integers(7), tolerance=0
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample(7)
def test_random_convolutions(seed):
    draw = random.Random(seed)
    axes = draw.choice([1, 2, 2, 2, 3])
    groups, inputs, outputs = draw.choice([(1, 3, 20), (1, 9, 5), (2, 2, 3), (19, 1, 1), (4, 1, 2)])

    def each(*choices):
        return [draw.choice(choices) for _ in range(axes)]

    kind = getattr(nn, f"Conv{axes}d")
    model = kind(
        groups * inputs,
        groups * outputs,
        each(1, 2, 3),
        each(1, 2),
        each(0, 1, 2),
        each(1, 2),
        groups,
    )
    x = small_integers(draw.choice([1, 2]), groups * inputs, *each(5, 6, 11 - axes))
    check(with_integer_weights(model), x, tolerance=0, interpret=axes < 3 and inputs < 9)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.sample(1)
def test_a_chain_of_windows_with_a_residual(stride):
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(2, 8, 3, stride, 1)
            self.block = nn.Sequential(
                nn.Conv2d(8, 20, 1),
                nn.ReLU6(),
                nn.Conv2d(20, 20, 3, 1, 1, groups=20),
                nn.MaxPool2d(3, 1, 1),
                nn.Conv2d(20, 8, 1),
            )

        def forward(self, x):
            y = self.stem(x)
            return y + self.block(y)

    x = small_integers(2, 2, 23 * stride, 13 * stride)
    plan = check(with_integer_weights(Chain()), x, tolerance=0, interpret=stride == 1)
    assert any("depthwise_pool" in step.name for step in plan)


class Gated(nn.Module):
    """Squeeze and excite, with a gate of small integers."""

    def __init__(self, channels, reader):
        super().__init__()
        self.stem, self.reader = nn.Conv2d(3, channels, 1), reader
        self.excite = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        y = self.stem(x)
        return self.reader(y * (self.excite(y.sum((2, 3), keepdim=True)) % 3 + 1))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample(2)
def test_a_gate_starts_a_chain(seed):
    draw = random.Random(seed)
    channels, size, stride = draw.choice([8, 20, 33]), draw.choice([1, 3]), draw.choice([1, 2])
    padding, groups = draw.randrange(size), draw.choice([1, channels])
    reader = nn.Conv2d(channels, channels, size, stride, padding, groups=groups)
    x = small_integers(draw.choice([1, 2]), 3, draw.randint(24, 30), draw.randint(25, 28))
    plan = check(with_integer_weights(Gated(channels, reader)), x, tolerance=0, interpret=seed < 3)
    # Padding computes the gate as it copies.
    first = "pad" if padding else ("elementwise_conv", "elementwise_depthwise")
    assert any(step.name.startswith(first) for step in plan)


@pytest.mark.long
def test_a_gate_starts_a_chain_of_dynamic_sizes():
    model = with_integer_weights(Gated(20, nn.Conv2d(20, 8, 3, 2)))
    x, axes = small_integers(2, 3, 40, 36), dict.fromkeys((0, 2, 3), Dim.AUTO)
    fast = tensmith.compile(model, (x,), dynamic_shapes=(axes,), threads=2)
    assert "elementwise_conv" in [step.name for step in fast.plan]
    for batch, height, width in (2, 40, 36), (3, 5, 7), (2, 33, 50):
        x = small_integers(batch, 3, height, width)
        assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize("margins", [(2, 2, 2, 2), (0, 3, 1, 0), (0, 0, 0, 4)], ids=str)
@pytest.mark.sample(1)
def test_threads_share_a_long_border(margins):
    stem, reader = nn.Conv2d(2, 136, 1), nn.Conv2d(136, 136, 3, groups=136)
    model = nn.Sequential(stem, nn.ConstantPad2d(margins, 2.0), reader)
    x = small_integers(2, 2, 3, 5)
    check(with_integer_weights(model), x, tolerance=0)
    machine = oracle.AVX512.machine(2)
    steps = lower(schedule(optimised(graph_of(model, x)), machine), machine).steps
    (border,) = (kernel for step in steps for kernel in step if kernel.name == "pad")
    assert border.count == 2 * (3 + sum(margins[2:]))


def test_pooling_at_borders():
    def model(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), (2, 1), 1, (1, 2), ceil_mode=True),
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True),
            F.avg_pool2d(x[0], 3, divisor_override=2),
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_avg_pool2d(x, 1),
        )

    check(model, torch.randn(2, 9, 6, 9) - 2)


@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(1, 1, 4), (5, 19, 8), (17, 33, 20), (70, 49, 33), (3, 40, 1)]
)
@pytest.mark.sample(2)
def test_attention(queries, keys, width):
    def model(q, k, v, keep):
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v),
            attend(q, k, v, keep, scale=0.3),
            attend(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True),
        )

    keep = torch.rand(queries, keys) < 0.7
    keep[-1] = False
    q, k, v = (torch.randn(1, 2, n, width) for n in (queries, keys, keys))
    check(model, q, k, v, keep, interpret=keys < 30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(1, 37, 32), (1, 1, 16), (3, 21, 20), (45, 3001, 48)]
)
@pytest.mark.sample(3)
def test_attention_reads_keys_as_they_are_stored(queries, keys, width, dtype):
    def model(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k.to(dtype).float(), v.to(dtype).float(), keep)

    keep = torch.rand(2, queries, keys) < 0.7
    keep[0, 0], keep[1, 0, 0] = False, True
    check(
        model,
        *(torch.randn(1, 2, n, width) for n in (queries, keys, keys)),
        keep,
        interpret=keys < 30,
    )


def test_the_logsumexp_of_fused_attention():
    def model(q, k, v, bias):
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return *attend(q, k, v, attn_mask=bias, scale=0.3), *attend(q, k, v, is_causal=True)

    bias = torch.randn(5, 19)
    bias[0, 3:], bias[-1] = -torch.inf, -torch.inf
    check(model, *(torch.randn(2, 3, n, 8) for n in (5, 19, 19)), bias)


@pytest.mark.parametrize(("queries", "keys"), [(531, 531), (70, 200), (700, 131), (1100, 1031)])
@pytest.mark.sample(1)
def test_long_causal_attention(queries, keys):
    operands = (torch.randn(1, 2, n, 20) for n in (queries, keys, keys))
    check(partial(F.scaled_dot_product_attention, is_causal=True), *operands, interpret=False)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-6), ("bf16", 2e-2)])
@pytest.mark.sample(1)
def test_causal_attention_stores_no_mask_at_any_length(precision, tolerance):
    def model(x):
        return F.scaled_dot_product_attention(x[0], x[1], x[2], is_causal=True)

    shapes = ({3: torch.export.Dim("length", min=1, max=4096)},)
    example = (torch.randn(3, 1, 2, 40, 16),)
    fast = tensmith.compile(model, example, dynamic_shapes=shapes, precision=precision)
    assert [step.name.partition("_")[0] for step in fast.plan] == ["attention"]
    for length in (1, 7, 65, 513, 1001):
        x = torch.randn(3, 1, 2, length, 16)
        x[1, 0, 1, length // 2 + 1 :] = torch.nan
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=tolerance, equal_nan=True)


def test_rounded_attention_skips_hidden_keys():
    g, key = GraphBuilder(), np.arange(301)
    g.origins = (Origin("attention"),)
    arrays = [torch.randn(2, n, 16).numpy() for n in (40, 301, 301)]
    arrays.append(np.where(abs(key - 7 * key[:40, None]) < 30, 0, -np.inf).astype(np.float32))
    inputs = [g.input(f"x{n}", x.dtype, x.shape) for n, x in enumerate(arrays)]
    graph = g.finish([g.add(ops.Attention(0.25, rounds=True), *inputs)])
    assert optimised(graph).outputs[0].op.is_bounded
    (result,), (wanted,) = native(graph, oracle.CHECKED[0]).run(arrays), interpret(graph, arrays)
    np.testing.assert_allclose(result, wanted, rtol=0, atol=2e-3)


def test_attention_skips_the_keys_that_a_mask_hides():
    def model(x, keep):
        return F.scaled_dot_product_attention(x[0], x[1], x[2], keep)

    example = torch.randn(3, 1, 2, 300, 16), torch.ones(300, 300, dtype=torch.bool)
    nodes = optimised(graph_of(model, *example)).nodes
    assert [x.op.is_bounded for x in nodes if isinstance(x.op, ops.Attention)] == [True]
    length = Dim("length", min=1, max=2048)
    shapes = {3: length}, {0: length, 1: length}
    fast = tensmith.compile(model, example, dynamic_shapes=shapes)
    for count in (1, 7, 64, 334, 701):
        x, key = torch.randn(3, 1, 2, count, 16), torch.arange(count)
        x[1 + count % 2, 0, 1, -1, 3] = torch.nan  # shows in that head, though hidden
        masks = [(key - key[:, None]).abs() < 20, key // 50 == key[:, None] // 50]
        masks += [key > key[:, None] + 40, (key < count // 3).expand(count, -1).clone()]
        for keep in masks:
            got, wanted = fast(x, keep), model(x, keep)
            torch.testing.assert_close(got[:, 0], wanted[:, 0], rtol=0, atol=2e-6)
            assert torch.equal(got.isnan()[:, :, keep.any(1)], wanted.isnan()[:, :, keep.any(1)])


def test_a_large_result_of_a_convolution_is_transposed_afterwards():
    weights, x = small_integers(21, 9, 1, 1), small_integers(2, 9, 65, 67)
    steps = check(lambda x: F.conv2d(x, weights).relu(), x, tolerance=0, interpret=False)
    assert [step.name for step in steps] == ["conv", "elementwise"]


@pytest.mark.parametrize(
    ("side", "stride", "padding", "extra"), [(2, 2, 0, 0), (4, 2, 1, 1), (3, 1, 2, 0), (3, 2, 1, 1)]
)
def test_transposed_convolutions_by_phase_or_by_scatter(side, stride, padding, extra):
    weights, bias = small_integers(10, 7, side, side), small_integers(7)

    def model(x):
        return F.conv_transpose2d(x, weights, bias, stride, padding, extra)

    steps = check(model, small_integers(2, 10, 5, 6), tolerance=0, interpret=False)
    assert ("scatter" in [step.name for step in steps]) == bool(side % stride)


def test_a_transformer_layer():
    model = nn.TransformerEncoderLayer(24, 3, 40, activation="gelu", batch_first=True).eval()
    check(model, torch.randn(2, 7, 24), interpret=False)


def winograd_model(channels, outputs, fill=small_integers):
    weights, bias = fill(outputs, channels, 3, 3), fill(outputs)
    return lambda x: F.conv2d(x, weights, bias, padding=1).relu()


def uses_winograd(model, x):
    return any(
        isinstance(node.op, ops.WinogradConv) for node in optimised(graph_of(model, x)).nodes
    )


@pytest.mark.parametrize(("shape", "outputs"), [((1, 64, 10, 10), 40), ((2, 70, 9, 13), 150)])
@pytest.mark.sample(1)
def test_winograd_is_exact_on_small_integers(shape, outputs):
    model, x = winograd_model(shape[1], outputs), small_integers(*shape)
    assert uses_winograd(model, x)
    check(model, x, tolerance=0, interpret=shape[0] == 1)


def test_winograd_takes_groups_that_are_wide_enough():
    weights, x = small_integers(192, 40, 3, 3), small_integers(1, 120, 11, 12)
    x[0, 50, 3, 3] = torch.nan

    def model(x):
        return F.conv2d(x, weights, padding=1, groups=3)

    assert uses_winograd(model, x)
    check(model, x, tolerance=0, interpret=False)


def test_winograd_at_any_size_gives_nan_and_infinity_where_eager_does():
    model, x = winograd_model(64, 64, torch.randn), torch.randn(1, 64, 20, 20)
    assert uses_winograd(model, x) and not uses_winograd(model, x[..., :5, :5])
    axes = {axis: torch.export.Dim(f"axis{axis}", max=64) for axis in (0, 2, 3)}
    fast = tensmith.compile(model, (x,), dynamic_shapes=(axes,))
    for shape in ((1, 64, 1, 1), (3, 64, 7, 2), (1, 64, 31, 40)):
        x = torch.randn(shape)
        x[0, 5, -1, -1], x[-1, 9, 0, shape[3] // 2] = torch.nan, torch.inf
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=2e-4, equal_nan=True)


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.sample(1)
def test_a_small_image_gives_many_threads_work_and_the_same_result(threads):
    model, x = winograd_model(64, 256), small_integers(1, 64, 14, 14)
    graph, machine = graph_of(model, x), oracle.CHECKED[0].machine(threads)
    kernels = lower(schedule(optimised(graph), machine), machine).kernels
    assert 0.75 * threads <= kernels[-1].count <= threads
    (result,) = native(graph, oracle.CHECKED[0], threads).run([x.numpy()])
    assert np.array_equal(result, model(x))


def test_a_tall_input_whose_rows_collide_is_copied_within_the_step():
    """It is also tall enough for its rows to stay in cache, and not the weights."""
    weights, x = small_integers(300, 1024), small_integers(2, 650, 1024)
    (step,) = check(lambda x: F.linear(x, weights), x, tolerance=0, interpret=False)
    assert step.bytes > 2 * x.nbytes
