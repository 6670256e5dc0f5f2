"""Each operation against NumPy or PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tensmith import builder
from tensmith.builder import ops

T = torch.from_numpy


def agree(compute, cases, *arrays, tolerance=1e-5):
    results = compute(lambda *tensors: [ours(*tensors) for ours, _ in cases], *arrays)
    for number, (result, (_, theirs)) in enumerate(zip(results, cases, strict=True)):
        expected = np.asarray(theirs(*arrays))
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape), number
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=f"case {number}")


def same(function):
    return function, function


def unary(ours, theirs):
    return lambda x, *_: ours(x), lambda x, *_: theirs(x)


def test_arithmetic_and_activations(compute, rng):
    cases = [
        same(lambda x, y: (2 - x) * y / 3 + -abs(x) + 1 / y),
        same(lambda x, y: np.float32([1, 2, 3, 4, 5]) * x**2 + y**x + 2**x + y**0.5),
        same(lambda x, y: ((x < y) & (x >= -1)) | ~(x <= 1) | (y > 1.5)),
        (lambda x, y: x % y, np.fmod),
        (ops.equal, np.equal),
        (ops.not_equal, np.not_equal),
        (lambda x, y: ops.maximum(x, y, 1), lambda x, y: np.maximum(x, y).clip(1)),
        (ops.minimum, np.minimum),
        (lambda x, y: ops.where(x > 0, y, -2), lambda x, y: np.where(x > 0, y, -2)),
        (lambda x, y: ops.scaled_add(x, y, 2, -3), lambda x, y: 2 * x - 3 * y),
        unary(lambda x: ops.clip(x, -0.5, 1), lambda x: x.clip(-0.5, 1)),
        *(unary(getattr(ops, name), getattr(np, name)) for name in ("exp", "sin", "cos", "tanh")),
        *(unary(getattr(ops, name), getattr(np, name)) for name in ("floor", "ceil", "sign")),
        (lambda x, y: ops.log(y) + ops.sqrt(y), lambda x, y: np.log(y) + np.sqrt(y)),
        unary(ops.relu, lambda x: x.clip(0)),
        unary(ops.sigmoid, lambda x: T(x).sigmoid()),
        unary(ops.swish, lambda x: F.silu(T(x))),
        unary(ops.gelu, lambda x: F.gelu(T(x), approximate="tanh")),
        unary(ops.geluerf, lambda x: F.gelu(T(x))),
    ]
    agree(compute, cases, rng.standard_normal((4, 5), np.float32), rng.random(5, np.float32) + 1)


def test_special_values(compute):
    cases = [(getattr(ops, name), getattr(np, name)) for name in ("isnan", "isinf", "isfinite")]
    cases += [(ops.relu, lambda x: T(x).relu()), (ops.max, np.max)]
    cases += [(lambda x: ops.logsumexp(x[1:], 1), lambda x: T(x[1:]).logsumexp(1))]
    agree(compute, cases, np.float32([[np.nan, 1], [np.inf, 0], [-np.inf, -np.inf]]))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
def test_integers_wrap_and_divide_towards_zero(compute, dtype):
    cases = [
        same(lambda x, y: x * x * y + y - x),
        same(lambda x, y: x > y),
        (lambda x, y: x / y, lambda x, y: np.trunc(x / y).astype(dtype)),
        (ops.fmod, np.fmod),
        (lambda x, y: ops.increment_mod(y, 2, 5), lambda x, y: (y + 2) % 5),
        unary(lambda x: ops.cast(x, builder.float32), lambda x: x.astype(np.float32)),
        unary(ops.sum, lambda x: x.sum(dtype=dtype)),
    ]
    agree(
        compute, cases, np.array([-7, 7, 100, -100]).astype(dtype), dtype([2, 3, 7, 9]), tolerance=0
    )


def test_float16_is_rounded_after_each_operation(compute, rng):
    x, y = rng.standard_normal((2, 70)).astype(np.float16)
    agree(compute, [same(lambda x, y: (x * y + 0.1) / y - x)], x, y, tolerance=0)


def test_float64_is_rounded_once(compute):
    ties = np.array([1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 65520, 1 + 2.0**-4, 248])
    x = np.concatenate([ties * factor for factor in (1, 1 + 2.0**-40, -1 + 2.0**-40)])
    kinds = builder.float16, builder.float8_143
    results = compute(lambda x: [ops.cast(x, kind) for kind in kinds], x)
    with np.errstate(over="ignore"):
        assert [y.tobytes() for y in results] == [x.astype(kind).tobytes() for kind in kinds]


def test_reductions(compute, rng):
    def reduction(name, theirs, *settings):
        return lambda x: getattr(ops, name)(x, *settings), theirs

    cases = [
        reduction("sum", np.sum),
        reduction("sum", lambda x: x, []),
        reduction("mean", lambda x: x.mean((0, 2), keepdims=True), (0, -1), True),
        reduction("max", lambda x: x.max(1), 1),
        reduction("min", lambda x: x.min((0, 1)), [1, 0]),
        reduction("prod", lambda x: x.prod(0), 0),
        reduction("sumsquare", lambda x: (x * x).sum(2), 2),
        reduction("l1", lambda x: abs(x).sum(2), 2),
        reduction("l2", lambda x: np.linalg.norm(x, axis=1), 1),
        reduction("logsumexp", lambda x: T(x).logsumexp(2), 2),
        reduction("argmax", lambda x: x.argmax(0).astype(np.int32)),
        reduction("argmin", lambda x: x.argmin(2, keepdims=True).astype(np.int32), -1, True),
        reduction("cumsum", lambda x: x.cumsum(1), 1),
        reduction("softmax", lambda x: T(x).softmax(1), 1),
        (lambda x: ops.topk(x, 2, 1)[0], lambda x: T(x).topk(2, 1).values),
        (lambda x: ops.topk(x, 3, 2, False)[1], lambda x: T(x).topk(3, 2, False).indices.int()),
    ]
    agree(compute, cases, rng.standard_normal((3, 4, 19), np.float32))


def test_shapes_and_gathers(compute, rng):
    def updated(x, i):
        y = x.copy()
        y[1:3, :, 3:5] = x[:2, :, :2]
        return y

    cases = [
        same(lambda x, i: x.reshape((-1, 10)).T),
        same(lambda x, i: x.transpose((1, 2, 0)).flatten()),
        same(lambda x, i: x[-1, None, ..., ::-2]),
        same(lambda x, i: x[1:, 9:]),
        same(lambda x, i: x[[2, -3]]),
        (
            lambda x, i: ops.slice(x, [1, None], [3, 0], [1, -1], [2, 0]),
            lambda x, i: x[:0:-1, :, 1:3],
        ),
        (lambda x, i: ops.squeeze(x[:1, :1], [1]), lambda x, i: x[:1, 0]),
        (lambda x, i: ops.concat([x, x[:, :1]], -2), lambda x, i: np.concat([x, x[:, :1]], 1)),
        (lambda x, i: ops.split(x, 2, 1)[1], lambda x, i: x[:, 2:]),
        (lambda x, i: ops.split(x, [1, 4], 2)[1], lambda x, i: x[..., 1:]),
        (lambda x, i: ops.gather(x, i, 2), lambda x, i: x[:, :, i]),
        (lambda x, i: ops.gather(x, i, zero_OOR=True), lambda x, i: np.stack([0 * x[0], x[1]])),
        (lambda x, i: ops.dynamic_slice(x, i, [2, 0], [2, 1]), lambda x, i: x[1:2, :, 3:5]),
        (lambda x, i: ops.dynamic_update(x, i, x[:2, :, :2], [2, 0], [2, 2]), updated),
        (lambda x, i: ops.init((2, 3), builder.int8), lambda x, i: np.zeros((2, 3), np.int8)),
    ]
    agree(
        compute, cases, rng.standard_normal((3, 4, 5), np.float32), np.uint32([3, 1]), tolerance=0
    )


def test_layers(compute, rng):
    w = rng.standard_normal((6, 2, 3, 2), np.float32)
    a, b, c = rng.random((3, 4), np.float32) + 0.5
    cases = [
        same(lambda x: x @ x[0].transpose((0, 2, 1))),
        same(lambda x: x[0, 0, 0] @ x[0, 0, 1]),
        same(lambda x: a @ x[:, :, 0]),
        (
            lambda x: ops.conv(x, w, (2, 1), (1, 0, 2, 3), (1, 2), 2),
            lambda x: F.conv2d(F.pad(T(x), (0, 3, 1, 2)), T(w), None, (2, 1), 0, (1, 2), 2),
        ),
        (
            lambda x: ops.conv(x, w, groups=2, pad_type="same_upper"),
            lambda x: F.conv2d(F.pad(T(x), (0, 1, 1, 1)), T(w), groups=2),
        ),
        (
            lambda x: ops.conv(x[:, :, 0], w[:, :, 0], (2,), groups=2, pad_type="same_lower"),
            lambda x: F.conv1d(F.pad(T(x[:, :, 0]), (1, 0)), T(w[:, :, 0]), None, 2, groups=2),
        ),
        (lambda x: ops.max_pool(x, (2, 3)), lambda x: F.max_pool2d(T(x), (2, 3), 1)),
        (
            lambda x: ops.max_pool(x, (3, 2), (2, 2), (1, 1, 1, 1), ceil_mode=True),
            lambda x: F.max_pool2d(T(x), (3, 2), 2, 1, ceil_mode=True),
        ),
        (
            lambda x: ops.average_pool(x, (3, 3), (2, 2), (1, 1, 1, 1), ceil_mode=True),
            lambda x: F.avg_pool2d(T(x), 3, 2, 1, True, False),
        ),
        (lambda x: ops.group_norm(x, a, b, 2), lambda x: F.group_norm(T(x), 2, T(a), T(b))),
        (
            lambda x: ops.layer_norm(x[:, :, 0, 0], a, b),
            lambda x: F.layer_norm(T(x[:, :, 0, 0]), (4,), T(a), T(b)),
        ),
        (
            lambda x: ops.batch_norm_inference(x, a, b, b, c),
            lambda x: F.batch_norm(T(x), T(b), T(c), T(a), T(b)),
        ),
    ]
    agree(compute, cases, rng.standard_normal((2, 4, 8, 9), np.float32))


def test_changes_in_place_reach_aliases_and_not_copies(compute):
    def change(x):
        copy, row, same_x = x.reshape((3, 2)), ops.slice_(x.T_, 1, 2), x
        x += 1
        row *= 10
        flat = x.flatten_()
        ops.var_updates.accumulate_(flat, builder.constant(np.ones(6), builder.float16), 2)
        return copy, row, same_x, ops.relu_(ops.sub_(x.detach(), 5))

    copy, row, x, last = compute(change, np.float32([[0, 1, 2], [3, 4, 5]]))
    assert copy.tolist() == [[0, 1], [2, 3], [4, 5]] and row.tolist() == [[22, 52]]
    assert x.tolist() == [[3, 22, 5], [6, 52, 8]] and last.tolist() == [[0, 17, 0], [1, 47, 3]]


def test_a_counter_of_bytes_does_not_wrap_before_its_modulus(compute):
    (result,) = compute(lambda x: [ops.increment_mod(x, 100, 250)], np.array([200, 7], np.uint8))
    assert result.tolist() == [50, 107]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_empty_tensors_are_joined(compute, dtype):
    (result,) = compute(lambda x: [ops.concat([x, x], 0)], np.zeros((3, 0), dtype))
    assert (result.shape, result.dtype) == ((6, 0), dtype)
