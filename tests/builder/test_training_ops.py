"""Losses, updates, random numbers and the operations around them, against PyTorch or NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import tensmith.builder as popxl
from tensmith import TensmithError
from tensmith.builder import ops
from tensmith.builder.ops import var_updates
from tensmith.builder.transforms import autodiff

T = torch.from_numpy


def agree(results, expected):
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == np.shape(wanted), number
        assert_allclose(result, wanted, 1e-5, 1e-5, err_msg=f"case {number}")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(reduction, compute, rng):
    x, labels = rng.normal(size=(5, 4)).astype(np.float32), np.int32([3, -1, 0, 1, -1])

    def losses(x, labels):
        probs = ops.softmax(x, 1)
        of_logs = ops.nll_loss(ops.log(probs), labels, -1, reduction, log_prob=True)
        return of_logs, *ops.nll_loss_with_softmax_grad(probs, labels, 2, -1, reduction)

    leaf = T(x).requires_grad_()
    loss = F.cross_entropy(leaf, T(labels).long(), ignore_index=-1, reduction=reduction)
    (2 * loss).sum().backward()
    agree(compute(losses, x, labels), [loss.detach(), loss.detach(), leaf.grad])
    with pytest.raises(TensmithError, match="not among the classes"):
        compute(losses, x, labels + 1)


def test_accumulations_and_updaters(compute, rng):
    a, b, w = rng.uniform(1, 2, (3, 4, 2)).astype(np.float32)

    def updates(a, b, w):
        step = ops.init((), popxl.float32)
        change = var_updates.lamb_updater(a, b, w, step, 0.1, 0.5, 0.75, 0.01)
        norms = ops.lamb_square(w), ops.lamb_square(change)
        return (
            var_updates.accumulate_square_(a + 0, b, 2),
            var_updates.accumulate_mean_(a + 0, ops.cast(b, popxl.float64), 3),
            var_updates.sparse_accumulate_(a + 0, b[:3], popxl.constant([1, 3, 1]), f=-1),
            var_updates.adamax_updater(a, b, None, step, None, 0.5, 0.01),
            *(var_updates.adam_var_update(w + 0, change, *norms, 0.3, x) for x in (None, 2, 99)),
            step,
        )

    sparse, change = a.copy(), a / 0.5 / (np.sqrt(b / 0.25) + 0.01) + 0.1 * w
    np.subtract.at(sparse, [1, 3, 1], b[:3])
    trusts = np.array([np.linalg.norm(change), 2, np.linalg.norm(w)]) / np.linalg.norm(change)
    expected = [a + 2 * b * b, (3 * a + b) / 4, sparse, a / 0.75 / (b + 0.01)]
    agree(compute(updates, a, b, w), [*expected, *(w - 0.3 * x * change for x in trusts), 2])


def test_draws_follow_from_their_seeds(compute):
    def draws(seed):
        first, second = ops.split_random_seed(seed)
        ones = popxl.constant(np.ones((50, 400)))
        uniform = (ops.random_uniform(x, [20_000], 2, 4) for x in (first, first, second))
        masks = ops.dropout(ones, first, 0.2), ops.shaped_dropout(ones, second, [400], 0.5)
        return *uniform, ops.random_normal(seed, [20_000], 1, 3, popxl.float64), *masks

    seeds = popxl.create_seeds(7, replicas=2)
    one, same, other, normal, dropped, columns = compute(draws, seeds[0])
    assert (one == same).all() and abs(np.corrcoef(one, other)[0, 1]) < 0.03
    assert 2 <= one.min() < 2.01 and 3.99 < one.max() <= 4 and abs(one.mean() - 3) < 0.02
    assert abs(normal.mean() - 1) < 0.1 and abs(normal.std() - 3) < 0.1
    assert set(dropped.flat) == {0, 1.25} and abs(dropped.mean() - 1) < 0.02
    assert (columns == columns[0]).all() and set(columns[0]) == {0, 2}
    assert (compute(draws, seeds[1])[0] != one).mean() > 0.99


def test_indexing(compute, rng):
    x, index = rng.normal(size=(2, 5)).astype(np.float32), np.int32([[0, 3, 3, 1, 0], [2] * 5])

    def operations(x, index):
        return (
            ops.scatter(x, index[:, 2:4], -x[:, :2], 1),
            *(ops.scatter_reduce(x, index, how, axis=1, axis_size=4) for how in ("sum", "max")),
            ops.groupedgather(x, index, 1, 2),
            ops.onehot(index[0] - 1, popxl.constant(3), popxl.constant([2, 7]), 0),
            ops.histogram(x, [0.1, 0.5], True),
            *(ops.median(x, 1), ops.median(x), ops.logsum(abs(x), 0), ops.subsample(x, [1, 2])),
        )

    t, at, blank = T(x), T(index).long(), torch.zeros(2, 4)
    expected = [t.scatter(1, at[:, 2:4], -t[:, :2]), blank.scatter_add(1, at, t)]
    expected += blank.scatter_reduce(1, at, t, "amax", include_self=False), t.gather(1, at)
    expected += 2 + 5 * F.one_hot((at[0] - 1) % 3).T, np.histogram(abs(x), [0, 0.1, 0.5, 9])[0]
    expected += t.median(1).values, t.median(), t.abs().sum(0).log(), x[:, ::2]
    agree(compute(operations, x, index), expected)


def test_resampling(compute, rng):
    x, w = (rng.normal(size=n).astype(np.float32) for n in ((2, 4, 5, 6), (4, 3, 3, 2)))

    def operations(x, w):
        box, image = popxl.constant([[1.0, 1, 3, 3]]), popxl.constant([1])
        return (
            ops.conv_transpose(x, w, (2, 3), (1, 0, 1, 0), (2, 1), 2, output_padding=(1, 2)),
            ops.conv_transpose(x, w, (2, 2), pad_type="same_upper"),
            ops.interpolate(x, (1, 1, 2, 1.5), "nearest", "floor", "asymmetric"),
            ops.interpolate(x, (1, 1, 2, 0.5), "linear"),
            ops.interpolate(
                x, (1, 1, 2, 3), "cubic", coordinate_transformation_mode="align_corners"
            ),
            ops.roi_align(x, box, image, (2, 2), 1.0, 1),
        )

    expected = [
        F.conv_transpose2d(T(x), T(w), None, (2, 3), (1, 0), (1, 2), 2, (2, 1)),
        F.conv_transpose2d(T(x), T(w), None, 2)[..., :10, :12],
        F.interpolate(T(x), scale_factor=(2, 1.5)),
        F.interpolate(T(x), scale_factor=(2, 0.5), mode="bilinear"),
        F.interpolate(T(x), scale_factor=(2, 3), mode="bicubic", align_corners=True),
        F.avg_pool2d(T(x)[1:, :, 1:4, 1:4], 2, 1),
    ]
    agree(compute(operations, x, w), expected)


def test_a_joined_alias_and_a_call_that_is_told_what_it_changes(compute):
    def operations(a, b):
        joined = ops.concat_([a, b])
        joined *= 2
        b += 1
        site = ops.call_with_info(popxl.gcg().ir.create_graph(lambda x: ops.add_(x, 10), a), a)
        before = a + 0
        site.set_parent_input_modified(a)
        assert site.parent_to_graph(a) is site.called_graph.inputs[0] and site.parent_input(0) is a
        return before, joined

    agree(compute(operations, np.float32([1, 2]), np.float32([3])), [[2, 4], [12, 14, 7]])


def test_printing_from_a_loop_and_from_a_backward_pass(capsys):
    ir = popxl.Ir()
    with ir.main_graph, popxl.ipu(0):
        x = popxl.variable(torch.tensor([1.5], dtype=torch.bfloat16))
        graph = ir.create_graph(lambda x: ops.print_tensor(x, "x", print_gradient=True) * 2, x)
        ops.repeat(graph, 2, x)
        ops.call(autodiff(graph).graph, x)
    assert popxl.Session(ir).run() == {}
    assert capsys.readouterr().err.splitlines() == ["x: [1.5]", "x: [3]", "x_gradient: [3]"]
