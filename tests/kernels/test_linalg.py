"""Factorisations, solvers and spectra. OpInfo has their options, and these the hard cases."""

import math
import re

import pytest
import torch
from opinfo import harness, spectra
from oracle import RUNNABLE, check, graph_of, optimised
from profiles import read
from shipping.machines import STRICT, run_vector
from torch import linalg, nn
from torch.export import Dim
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError, profiler


def dominant(*shape):
    """Well conditioned, with rows in an order that needs pivoting."""
    x = torch.randn(shape) + 4 * math.sqrt(shape[-1]) * torch.eye(*shape[-2:])
    return x[..., torch.randperm(shape[-2]), :].contiguous()


def positive(*shape):
    x = torch.randn(shape)
    return x @ x.mT / shape[-1] + torch.eye(shape[-1])


def eliminations(x, s):
    factors, pivots = linalg.lu_factor(x)
    solutions = linalg.solve(x, s[..., :2]), linalg.lu_solve(factors, pivots, s, adjoint=True)
    return factors, pivots, linalg.inv(x), *solutions, *linalg.slogdet(x), linalg.cholesky(s)


def reflections(x):
    u, s, vh = linalg.svd(x, full_matrices=False)
    values, vectors = linalg.eigh(x.mT @ x)
    return *linalg.qr(x), s, u @ vh, values, vectors.abs()


@pytest.mark.parametrize("shape", [(2, 3, 3), (19, 19)])
@pytest.mark.sample(1)
def test_elimination_at_every_stage(shape):
    plan = check(eliminations, dominant(*shape), positive(*shape), isas=RUNNABLE)
    assert {"lu", "solve", "cholesky"} <= {step.name for step in plan}


@pytest.mark.parametrize(
    "shape", [(2, 3, 3), (10, 9), pytest.param((19, 17), marks=pytest.mark.long)]
)
@pytest.mark.sample(1)
def test_reflection_at_every_stage(shape):
    check(reflections, torch.randn(shape).double(), tolerance=1e-9, isas=RUNNABLE)


@pytest.mark.long
@pytest.mark.parametrize("shape", [(35, 18), (18, 35), (1, 60), (60, 1)])
def test_rectangles_at_every_stage(shape):
    check(lambda x: (*linalg.lu(x), *torch.geqrf(x)), torch.randn(shape).double(), tolerance=1e-9)


@pytest.mark.long
@pytest.mark.parametrize("example", [3, 40])
def test_one_build_serves_every_size(example):
    def model(x, s):
        return *eliminations(x, s), *reflections(x), linalg.matrix_exp(s)

    def inputs(batch, size):
        return dominant(batch, size, size).double(), positive(batch, size, size).double()

    axes = {0: Dim("batch", min=0), 1: (size := Dim("size", min=3)), 2: size}
    fast = tensmith.compile(model, inputs(2, example), dynamic_shapes=(axes, axes))
    for shape in ((0, 4), (1, 3), (5, 8), (2, 16), (3, 17), (2, 33), (1, 100)):
        given = inputs(*shape)
        assert_close(fast(*given), model(*given), rtol=1e-8, atol=1e-8)


@pytest.mark.long
def test_the_code_does_not_grow_with_the_matrix():
    def length(size):
        x = torch.ones(size, size)
        return len(tensmith.compile(lambda x: linalg.inv(x), (x,)).source.splitlines())

    assert length(1024) < 1.2 * length(64)


def test_no_vectors_are_computed_for_values_alone():
    def flops(model):
        return sum(node.flops for node in optimised(graph_of(model, torch.ones(9, 9))).nodes)

    assert 3 * flops(lambda x: linalg.svd(x).S) < flops(lambda x: linalg.svd(x).U)


def test_singular_and_indefinite_matrices_raise_even_if_unused():
    def model(x, s):
        linalg.cholesky(s)
        return torch.cond(s.sum() > 0, lambda x: linalg.inv(x) @ x, lambda x: x + 1, (x,))

    x, s = dominant(3, 20, 20), positive(3, 20, 20)
    fast, repeating, indefinite = tensmith.compile(model), x.clone(), s.clone()
    repeating[1, 18], indefinite[2, 19, 19] = repeating[1, 2], -1
    with pytest.raises(TensmithError, match=r"test_linalg.py:\d+.*linalg.inv: .* is singular"):
        fast(repeating, s)
    with pytest.raises(TensmithError, match="is not positive-definite"):
        fast(x, indefinite)
    assert_close(fast(x, s), torch.eye(20).expand(3, 20, 20))


def test_info_and_pivots_are_lapacks():
    def model(x):
        solved = linalg.solve_ex(x, x[..., 0]).info
        infos = linalg.inv_ex(x).info, solved, linalg.cholesky_ex(x).info
        return *infos, *linalg.lu_factor_ex(x), linalg.det(x), *linalg.slogdet(x)

    # Ties and zeros abound, and every operation of the elimination is exact.
    x = torch.randint(-1, 2, (500, 3, 3)).float()
    results, references = tensmith.compile(model)(x), model(x)
    assert set(references[0].tolist()) == {0, 1, 2, 3}
    assert_close(results, references)


def test_reflectors_have_lapacks_signs_at_zeros():
    columns = [[0.0, 2], [-0.0, 2], [3, 0], [-3, 0], [0, 0], [-3, 4], [1e-30, 1e-30], [1e30, 1e30]]
    x = torch.tensor(columns)[..., None]
    assert_close(tensmith.compile(lambda x: torch.geqrf(x))(x), torch.geqrf(x), rtol=1e-6, atol=0)


def hard_matrices(size):
    def noise(*shape):
        return torch.randn(shape or (size, size), dtype=torch.float64)

    ones, places = torch.ones(size, size).double(), torch.arange(size).double()
    eye, shift = ones.triu().tril(), ones.triu(1).tril(1)
    yield from (noise(), ones, 0 * ones, eye, shift, noise(size, 2) @ noise(2, size))
    yield from (linalg.qr(noise()).Q, 1 / (places[:, None] + places + 1))
    yield from (noise() * 1e300, noise() * 1e-300, (places - size // 2).abs().diag() + shift)
    for digits in (8, 16, 100, 300):
        falling = torch.logspace(0, -digits, size, dtype=torch.float64)
        for grades in (falling, falling.flip(0), falling[torch.randperm(size)]):
            yield from (noise() * grades, (eye + shift) * grades, eye * grades + shift)
        yield noise() * 10 ** (-digits * torch.rand_like(ones)) * (noise() > 0)
    yield from (noise().round() * (noise() > 1) for _ in range(20))


@pytest.mark.parametrize(("rows", "columns"), [(4, 4), (40, 40), (5, 3), (20, 33)])
@pytest.mark.sample(1)
def test_factors_are_orthonormal_whatever_the_rank_and_the_scale(rows, columns):
    def model(x, s):
        return linalg.svd(x), linalg.eigh(s), linalg.qr(x, "complete")

    square = torch.stack(list(hard_matrices(max(rows, columns))))
    x, s = square[:, :rows, :columns].contiguous(), square + square.mT
    (u, singular, vh), (values, vectors), (q, r) = tensmith.compile(model)(x, s)
    for basis in (u, vh, vectors, q):
        assert (basis.mT @ basis - torch.eye(basis.shape[-1])).abs().max() < 1e-13
    count = min(rows, columns)
    for ours, reference in (
        (u[..., :count] * singular[:, None] @ vh[:, :count], x),
        (vectors * values[:, None] @ vectors.mT, s),
        (q @ r, x),
        (singular, linalg.svdvals(x)),
        (values, linalg.eigvalsh(s)),
    ):
        error, scale = (y.flatten(1).abs().amax(1) for y in (ours - reference, reference))
        assert (error <= 1e-13 * scale).all()


@pytest.mark.long
def test_small_blocks_keep_their_accuracy_and_large_ones_do_not_overflow():
    def model(x):
        return linalg.eigvalsh(x), linalg.svdvals(x), linalg.det(x), linalg.inv(x), linalg.qr(x).R

    block = torch.tensor([[2.0, 1], [1, 2]])
    x = torch.stack([torch.block_diag(block * a, block / a) for a in (1e18, 1e-18)])
    references = [y.float() for y in model(x.double())]
    assert_close(tensmith.compile(model)(x), references, rtol=1e-6, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(bad):
    def model(x, y):
        return *linalg.eigh(x), linalg.matrix_exp(x), *linalg.svd(y), linalg.pinv(y)

    good = positive(2, 3, 3)
    x, fast = good.clone(), tensmith.compile(model)
    x[0, 2, 1] = bad
    if math.isnan(bad):
        with pytest.raises(TensmithError, match="holds a NaN"):
            fast(good, x)
    results, spoilt = (fast(x, good), 3) if math.isnan(bad) else (fast(x, x), None)
    for result, clean in list(zip(results, fast(good, good), strict=True))[:spoilt]:
        assert result[0].isnan().all() and torch.equal(result[1], clean[1])


def test_nan_goes_through_elimination_as_in_eager():
    def model(x):
        return linalg.det(x), linalg.inv_ex(x).inverse.isnan().any(), linalg.cholesky_ex(x).info

    fast = tensmith.compile(model)
    for place in range(9):
        x = positive(3, 3).put(torch.tensor(place), torch.tensor(math.nan))
        assert_close(fast(x), model(x), equal_nan=True)


def test_a_constant_matrix_is_factorised_at_build_time():
    layer = nn.Linear(5, 5).double()

    def model(x):
        u, _, vh = linalg.svd(layer.weight)
        return x @ (linalg.inv(layer.weight) + linalg.qr(layer.weight).Q + u @ vh)

    fast, x = tensmith.compile(model), torch.randn(2, 5).double()
    for _ in range(2):
        assert_close(fast(x), model(x))
        assert not {"lu", "solve", "qr", "diagonalise"} & {step.name for step in fast.plan}
        nn.init.normal_(layer.weight)


def test_bad_pivots_are_refused():
    fast = tensmith.compile(lambda x, pivots: torch.lu_unpack(x, pivots))
    for pivots, message in (([1, 4, 3], "not between 1"), ([0, 2, 3], "not between 1")):
        with pytest.raises(TensmithError, match=message):
            fast(torch.eye(3), torch.tensor(pivots, dtype=torch.int32))


@pytest.mark.long
def test_least_squares_without_full_rank():
    def model(x, y):
        return linalg.lstsq(x, y), linalg.lstsq(x, y, driver="gelsd")

    x, y = torch.randn(2, 9, 2).repeat(1, 1, 2), torch.randn(2, 9)
    default, by_svd = tensmith.compile(model)(x, y)
    reference = linalg.lstsq(x, y, driver="gelsd")
    assert default.rank.tolist() == [2, 2] and by_svd.residuals.isnan().all()
    assert_close([default.solution, by_svd.solution], [reference.solution] * 2)


@pytest.mark.parametrize("name", ["linalg.eigh", "linalg.svd"])
def test_the_harness_takes_other_signs_but_no_other_vectors(name):
    def agree(results, references):
        pairs = zip(*(spectra.invariants(name, y) for y in (results, references)), strict=True)
        return all(torch.allclose(a, b, atol=1e-5) for a, b in pairs)

    results = harness.ENTRIES[name](positive(4, 4))
    assert agree([-y if y.ndim == 2 else y for y in results], results)
    for change in (lambda y: y * 1.001, lambda y: y.flip(-1), lambda y: y.mT):
        assert not agree([*results[:-1], change(results[-1])], results)


class Rectifier(nn.Module):
    """Predicts a homography, and has each of the kernels."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 9), nn.Linear(3, 16)

    def forward(self, x):
        h = self.first(x).view(-1, 3, 3) / 4 + torch.eye(3)
        y = linalg.solve(h, x[:, :3]) + linalg.cholesky(h @ h.mT)[:, 2] + linalg.qr(h).Q[:, 0]
        return self.last(y + linalg.eigh(h + torch.arange(3).diag()).eigenvectors[..., 0])


@pytest.mark.long
def test_calibration_and_the_profiler(tmp_path):
    model, x = Rectifier(), torch.randn(8, 16)
    exact = tensmith.compile(model)(x)
    fast = tensmith.compile(model, (x,), precision="int8", calibration=[x])
    assert 0 < (fast(x) - exact).norm() < 0.05 * exact.norm()
    profiler.start(str(tmp_path / "profile"))
    fast(x)
    profiler.finalize()
    names = " ".join(step.name for step in read(tmp_path / "profile").steps)
    assert {"lu", "cholesky", "qr", "diagonalise"} <= set(re.findall("[a-z]+", names))


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "libraries"), [("native", ()), ("cortex-m33", ("-Wl,--no-as-needed", "-lm"))]
)
def test_the_c_export(target, libraries, tmp_path):
    model, x = Rectifier(), torch.randn(8, 16)
    tensmith.compile(model, (x,), target=target).export(tmp_path / "model.c", test_vector=(x,))
    result, _ = run_vector(tmp_path / "model.c", compiler=("cc", *STRICT, *libraries))
    assert_close(torch.tensor(result).view(8, 16), tensmith.compile(model)(x))
