"""Plans whose work once grew faster than their job. benchmarks/growth.py times them."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import RUNNABLE, check, small_integers
from torch import nn
from torch.export import Dim

import tensmith


def total(plan, cost):
    return sum(getattr(step, cost) for step in plan)


@pytest.mark.parametrize(
    ("model", "shape", "job"),
    [
        (nn.AvgPool2d(128, ceil_mode=True), (1, 24, 7, 7), 24 * 49),
        (nn.AvgPool2d(101, 3, 50, True, False), (1, 9, 7, 5), 9 * 6 * 35),
        (nn.AvgPool3d((2, 3, 300), 2, (1, 1, 150)), (1, 2, 4, 4, 300), 2 * 6 * 151 * 1800),
        (nn.MaxPool2d(101, 1, 50), (1, 9, 7, 7), 9 * 49 * 49),
        (nn.MaxPool2d(101, 2, 50, return_indices=True), (1, 2, 7, 4), 2 * 8 * 28),
        (nn.MaxPool1d(90, 4, 45, 2, ceil_mode=True), (2, 3, 95), 6 * 3 * 48),
        (nn.Conv2d(8, 4, 3, 1, 36, 36), (1, 8, 14, 14), 2 * 32 * 196 / 3),
        (nn.Conv2d(8, 8, (1, 201), 2, (0, 100), groups=8), (1, 8, 3, 6), 2 * 8 * 6 * 6),
        (nn.Conv1d(4, 4, 51, 7, 77, 3), (1, 4, 5), 2 * 16 * 2 * 2),
    ],
)
def test_a_window_is_walked_only_where_it_meets_the_image(model, shape, job):
    assert total(check(model, torch.randn(shape), interpret=False), "flops") <= 4 * job


def test_an_infinite_weight_over_the_padding_still_counts():
    model = nn.Conv1d(1, 1, 61, padding=30).double()
    model.weight.data[..., 0] = math.inf
    x = torch.randn(1, 1, 4, dtype=torch.float64)
    assert model(x).isnan().all() and tensmith.compile(model)(x).isnan().all()


def test_a_wide_pool_of_dynamic_sizes_is_not_padded():
    def model(x):
        pooled = F.avg_pool2d(x, 1280, ceil_mode=True), F.avg_pool2d(x, 41, 3, 20, False, False)
        return *pooled, F.max_pool2d(x, 601, 2, 300), *F.max_pool2d(x, 99, 5, 49, 1, False, True)

    sides = {2: Dim("H", min=6, max=1000), 3: Dim("W", min=6, max=1000)}
    fast = tensmith.compile(model, (torch.randn(1, 3, 17, 19),), dynamic_shapes=(sides,))
    for shape in [(7, 7), (6, 130), (64, 11)]:
        x = torch.randn(1, 3, *shape)
        torch.testing.assert_close(fast(x), model(x))
    assert "1280" not in "".join(line for line in fast.source.splitlines() if "for (" in line)


def put_row(y, i, h):
    y[i] = h + y[i - 1]


def add_to_part(y, i, h):
    y[i, 1:, 2:20] += h[1:, :18]


def put_by_index(y, i, h):
    y[torch.tensor([i])] = h - y[i // 2]


def put_stepped(y, i, h):
    y[i, ::2] = h[::2] * y[0, 0, 0]


@pytest.mark.parametrize(
    ("write", "axis", "dtype"),
    [
        (put_row, 0, torch.float32),
        (put_row, 1, torch.float16),
        (add_to_part, 0, torch.int64),
        (put_by_index, 1, torch.float32),
        (put_stepped, 0, torch.float32),
    ],
)
def test_assignments_in_an_unrolled_loop_move_bytes_in_proportion_to_the_steps(write, axis, dtype):
    def model(x):
        y = x * 2
        for i in range(x.shape[axis]):
            write(y.transpose(0, axis) if axis else y, i, x.select(axis, i))
        return y

    moved = []
    for steps in (5, 15):
        x = small_integers(steps, 4, 32).transpose(0, axis).contiguous().to(dtype)
        fast = tensmith.compile(model, (x,))
        assert torch.equal(fast(x), model(x))
        moved.append(total(fast.plan, "bytes"))
    assert moved[1] < 4 * moved[0]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 24))]
)
def test_random_assignments_keep_every_old_value_that_is_read(seed):
    def model(x, index):
        rng, seen = random.Random(seed), []
        part = x[:3] + 1
        tensors = [torch.cat([part, x[3:]]), torch.zeros_like(x), x if seed % 2 else x.clone()]
        for _ in range(24):
            y, z = rng.choice(tensors), rng.choice(tensors)
            i, j = rng.randrange(11), rng.randrange(11)
            match rng.randrange(10):
                case 0 | 1:
                    y[i] = z[j] + 1
                case 2:
                    y[:, i] = z[:, j].clone()
                case 3:
                    y[i : i + 2, j] -= z[j : j + 2, i] * 2
                case 4:
                    y[index] = z[i : i + 2].flip(0)
                case 5:
                    y[:, index] += 1
                case 6:
                    y[i, j, ::3] = z.amax((0, 1))[::3]
                case 7:
                    seen.append(rng.choice([y, y[i], y[: i + 1].sum(0)]).clone())
                case 8:
                    tensors.append(y.clone())
                case 9:
                    y.index_add_(0, index, z[j : j + 2] * 1)
        return *tensors, *seen, part * tensors[0][:3]

    dtype = (torch.float32, torch.int32, torch.bfloat16)[seed % 3]
    x, index = small_integers(12, 12, 20).to(dtype), torch.tensor([7, 2])
    shapes = ({2: Dim("W", min=8, max=64)}, None) if seed % 4 == 2 else None
    fast = tensmith.compile(model, (x.clone(), index), dynamic_shapes=shapes)
    torch.testing.assert_close(fast(x.clone(), index), model(x, index), rtol=0, atol=0)


def test_a_part_of_a_concatenation_outlives_a_scatter_into_it():
    def model(x, index):
        part = x.exp()
        whole = torch.cat([part, x]).index_put([index], x[:2])
        return part * whole[:3].sum(0)

    check(model, torch.randn(3, 5), torch.tensor([0, 1]))


def test_copies_that_transpose_wrap_or_mirror():
    def model(x):
        return (
            *((x * 2).permute(2, 0, 1).contiguous(), x.mT.contiguous().view(torch.int32)),
            *(x.roll((1, -40), (1, 2)), x.roll(5), F.pad(x, (36, 2, 0, 3), "reflect")),
            *(F.pad(x, (1, 50, 2, 0), "replicate"), F.pad(x, (-2, 3), "reflect")),
            F.fold(x[:, :18, :20], (7, 9), (2, 3), (2, 1), (1, 1), (2, 2)),
        )

    check(model, small_integers(2, 19, 37), tolerance=0, isas=RUNNABLE)


def test_scatters_share_out_only_the_axes_that_cannot_collide():
    def model(x, index):
        rows = index[:, :1].expand(-1, 37)
        return (
            *(x.scatter_add(axis, index, x) for axis in (0, 1)),
            *(x.scatter(0, rows, x), x.scatter(1, index[:5, :20], x)),
            x.index_add(1, index[0], x),
            x.index_put([torch.arange(19), index[:, 0]], x[:, 1], True),
        )

    check(model, small_integers(19, 37), torch.randint(4, (19, 37)), tolerance=0)


@pytest.mark.parametrize("shape", [(2, 301, 3), (1, 70, 209)])
def test_tall_columns_are_reduced_side_by_side(shape):
    check(
        lambda x: (x.sum(1), x.argmax(1), x - x.mean(1, True), x[:, :, :1].mT @ x),
        torch.randn(shape),
    )


def test_tall_columns_of_dynamic_number():
    def model(x):
        return x.sum(0), x - x.amax(0)

    sizes = {0: Dim("H", max=1000), 1: Dim("W", max=1000)}
    for width in (3, 300):
        fast = tensmith.compile(model, (torch.ones(99, width),), dynamic_shapes=(sizes,))
        for shape in [(2, 2), (67, 131), (301, 256)]:
            x = small_integers(*shape)
            torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3 << 15,), (2, 3, 1 << 14), (300, 301), (40_000, 2)])
def test_a_reduction_of_everything_has_a_step_that_threads_share(shape):
    plan = check(lambda x: (x * 2).sum(), small_integers(*shape), tolerance=0, interpret=False)
    assert [step.name for step in plan].count("reduce") == 2
