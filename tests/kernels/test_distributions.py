"""The generator, and what is drawn from it. Each limit is passed by chance once in 100,000."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from opinfo import distributions, harness
from oracle import graph_of
from torch import distributions as D
from torch.export import Dim

import tensmith
from tensmith import TensmithError
from tensmith.core import functions
from tensmith.graph.interpreter import interpret

N = 200_000
KS, Z = 2.5 / math.sqrt(N), 4.5


def each(function, cases, *inputs):
    """One build for all the cases."""
    results = tensmith.compile(lambda *xs: [function(case, *xs) for case in cases])(*inputs)
    return zip(cases, results, strict=True)


def assert_uniform(u, label=""):
    u = u.flatten().double().sort().values
    assert (u - torch.arange(len(u)) / len(u)).abs().max() < 2.5 / math.sqrt(len(u)), label


def assert_counts(counts, chances, label=""):
    """Pearson's test, with rare outcomes pooled, by Wilson and Hilferty's approximation."""
    counts, expected = counts.double(), chances.double() * counts.sum()
    assert not counts[expected == 0].any(), label
    common = expected >= 20
    excess, rest = (counts - expected)[common], counts.sum() - expected[common].sum()
    square = (excess**2 / expected[common]).sum() + excess.sum() ** 2 / rest.clamp(min=20)
    freedom = max(1, int(common.sum()) - 1)
    assert (square / freedom) ** (1 / 3) < 1 - 2 / (9 * freedom) + Z * (2 / 9 / freedom) ** 0.5, (
        label
    )


def assert_independent(u, v):
    cells = (u.flatten() * 16).long() * 16 + (v.flatten() * 16).long()
    assert_counts(cells.bincount(minlength=256), torch.full((256,), 1 / 256))


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, (0x6B200159, 0x99BA4EFE)),
        (-1, -1, (0x1CB996FC, 0xBB002BE7)),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88 - 2**64, (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_answers(key, counter, expected):
    operands = [np.array(x, np.int64) for x in (key, 0, counter)]
    words = (functions.apply(f"threefry_{n}", operands).view(np.uint32) for n in (0, 1))
    assert tuple(words) == expected


@pytest.mark.long
def test_the_code_draws_what_the_graph_means(tmp_path):
    def model(x):
        picks = torch.multinomial(x, 3, True), torch.multinomial(x, 3), torch.randperm(37)
        return torch.rand_like(x).t(), torch.randint(-5, 1000, (3, 37)), *picks, torch.poisson(x)

    x = torch.rand(5, 37) * 20
    tensmith.compile(model, (x,)).save(tmp_path / "model.tsm")
    meant = interpret(graph_of(model, x), [x.numpy(), np.array(0, np.int64)])
    for got, expected in zip(tensmith.load(tmp_path / "model.tsm", seed=0)(x), meant, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.long)]
)
def test_continuous_distributions(dtype):
    cases = [
        (torch.rand_like, D.Uniform(0.0, 1.0).cdf),
        (lambda x: x.clone().uniform_(-3, 5), D.Uniform(-3.0, 5.0).cdf),
        (torch.randn_like, D.Normal(0.0, 1.0).cdf),
        (lambda x: torch.normal(x * 2, x * 3), D.Normal(2.0, 3.0).cdf),
        (lambda x: torch.normal(2, x * 3), D.Normal(2.0, 3.0).cdf),
        (lambda x: x.clone().log_normal_(1, 0.5), D.LogNormal(1.0, 0.5).cdf),
        (lambda x: x.clone().exponential_(4), D.Exponential(4.0).cdf),
        (lambda x: x.clone().cauchy_(1, 2), D.Cauchy(1.0, 2.0).cdf),
        (lambda x: torch._standard_gamma(x * 0.3), D.Gamma(0.3, 1.0).cdf),
        (lambda x: D.Gamma(x * 7, x * 2, False).sample(), D.Gamma(7.0, 2.0).cdf),
        (lambda x: D.Beta(x * 3, x, False).sample(), lambda x: x**3),
        (lambda x: -F.rrelu(-x, 0.1, 0.4, True), D.Uniform(0.1, 0.4, False).cdf),
    ]
    ones = torch.ones(N, dtype=dtype)
    for number, ((_, cdf), values) in enumerate(each(lambda case, x: case[0](x), cases, ones)):
        assert values.dtype == dtype and len(values.unique()) > 0.9 * N
        assert_uniform(cdf(values.double()), number)


def test_discrete_distributions():
    k, weights = torch.arange(2000.0).double(), torch.tensor([0, 1, 5, 0, 2, 0.01, 3, 0])
    cases = [
        (lambda x: torch.randint(-3, 4, x.shape) + 3, (k < 7) / 7),
        (lambda x: torch.randint(2**40, x.shape) >> 34, (k < 64) / 64),
        (lambda x: torch.randint(2**31 - 1, x.shape) % 64, (k < 64) / 64),
        (lambda x: x.long().random_() >> 57, (k < 64) / 64),
        (lambda x: x.clone().random_(-4, 60) + 4, (k < 64) / 64),
        (lambda x: x.byte().random_(), (k < 256) / 256),
        (lambda x: torch.bernoulli(x * 0.3), (k == 0) * 0.7 + (k == 1) * 0.3),
        (lambda x: F.dropout(x, 0.75), (k == 0) * 0.75 + (k == 4) * 0.25),
        (lambda x: x.clone().geometric_(0.1) - 1, 0.9**k * 0.1),
        (lambda x: torch.multinomial(weights, N, True), F.pad(weights / weights.sum(), (0, 1992))),
        (
            lambda x: F.gumbel_softmax(weights.log().expand(N, 8), hard=True).argmax(1),
            F.pad(weights / weights.sum(), (0, 1992)),
        ),
    ]
    for number, (case, values) in enumerate(each(lambda c, x: c[0](x), cases, torch.ones(N))):
        assert_counts(values.long().bincount(minlength=2000), case[1], number)
    poisson = tensmith.compile(torch.poisson)
    for rate in (0.0, 0.2, 9.9, 10.0, 33.0, 1000.0):
        counts = poisson(torch.full((N,), rate)).long().bincount(minlength=2000)
        assert_counts(counts, D.Poisson(torch.tensor(rate).double()).log_prob(k).exp(), rate)


def test_orders_have_their_chances():
    weights = torch.tensor([1.0, 0, 2, 3, 4])
    pairs = tensmith.compile(lambda x: torch.multinomial(x, 2))(weights.repeat(N // 10, 1))
    chances = weights[:, None] / 10 * weights / (10 - weights[:, None]) * (1 - torch.eye(5))
    assert_counts((pairs[:, 0] * 5 + pairs[:, 1]).bincount(minlength=25), chances.flatten())

    shuffle = tensmith.compile(lambda: torch.randperm(4))
    seen = Counter(tuple(shuffle().tolist()) for _ in range(4800))
    assert seen.keys() == set(itertools.permutations(range(4)))
    assert_counts(torch.tensor(list(seen.values())), torch.full((24,), 1 / 24))


def test_sites_calls_sessions_and_neighbours_are_independent(tmp_path):
    tensmith.compile(lambda: (torch.rand(N), torch.rand(N)), ()).save(tmp_path / "model.tsm")
    zero, one = (tensmith.load(tmp_path / "model.tsm", seed=seed) for seed in (0, 1))
    calls = zero(), zero(), one(), zero.session()(), zero.session()()
    draws = [torch.from_numpy(x) for call in calls for x in call]
    for u, v in itertools.combinations(draws, 2):
        assert_independent(u, v)
    for lag in (1, 2, 16, 4096):
        pairs = draws[0][: N - N % (2 * lag)].view(-1, 2, lag)
        assert_independent(pairs[:, 0], pairs[:, 1])


@pytest.mark.long
def test_each_iteration_and_branch_has_its_own_numbers():
    def model(rows, flag):
        def step(n, rows):
            new = torch.cond(flag, lambda: torch.rand(1, 20_000), lambda: torch.zeros(1, 20_000))
            return n + 1, torch.cat([rows[2:], new, torch.rand(1, 20_000)])

        rows = torch.while_loop(lambda n, _: n < 3, step, (torch.tensor(0), rows))[1]
        return *rows, torch.rand(20_000)

    fast, start = tensmith.compile(model), torch.zeros(6, 20_000)
    for u, v in itertools.combinations(fast(start, torch.tensor(True)), 2):
        assert_independent(u, v)
    assert [bool(x.any()) for x in fast(start, torch.tensor(False))] == [False, True] * 3 + [True]


def test_rounding_never_reaches_the_upper_bound():
    def draw(dtype):
        return torch.rand(N, dtype=dtype), torch.empty(N, dtype=dtype).uniform_(1000, 1008)

    for _, (unit, high) in each(draw, [torch.float16, torch.bfloat16, torch.float32]):
        assert 0.99 < unit.max() < 1 and abs(unit.double().mean() - 0.5) < KS
        assert high.min() >= 1000 and high.max() < 1008


@pytest.mark.long
def test_dynamic_sizes_and_sizes_from_the_data(tmp_path):
    def model(x):
        count = x.shape[1]
        picks = torch.multinomial(x, count), torch.multinomial(x, 50, True), torch.randperm(count)
        return (
            *picks,
            torch.randint(count, (2000,)),
            torch.randn_like(x),
            torch.rand_like(x[x > 0.5]),
        )

    shapes = ({0: Dim("rows", min=1, max=9), 1: Dim("count", min=1, max=100)},)
    tensmith.compile(model, (torch.rand(3, 5),), dynamic_shapes=shapes).save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm", seed=0)
    for shape in ((1, 1), (2, 33), (9, 64)):
        x = torch.rand(shape) + 0.01
        x[:, : shape[1] // 2] = 0
        *orders, repeats, order, integers, noise, some = loaded(x.numpy())
        assert all(sorted(row) == list(range(shape[1])) for row in (*orders[0], order))
        assert repeats.min() >= shape[1] // 2 and set(integers) == set(range(shape[1]))
        assert noise.shape == shape and some.shape == ((x > 0.5).sum(),)


@pytest.mark.long
def test_empty_tensors():
    def model(x):
        draws = torch.rand_like, torch.randn_like, torch.bernoulli, torch.poisson, F.dropout
        return [f(x) for f in draws], torch.randperm(0), torch.multinomial(x, 2, True)

    torch.testing.assert_close(tensmith.compile(model)(torch.ones(0, 3)), model(torch.ones(0, 3)))


@pytest.mark.parametrize(
    ("model", "bad"),
    [
        (lambda x: torch.multinomial(x, 1), [[-1, 2], [math.nan, 1], [math.inf, 1], [0, 0]]),
        (lambda x: torch.multinomial(x, 2), [[-1, 2], [0, 0]]),
        (torch.bernoulli, [[0, 1.5], [-0.1, 0], [math.nan, 0]]),
        (lambda x: torch.normal(0, x), [[1, -1], [math.nan, 1]]),
        (torch.poisson, [[-1, 1], [math.nan, 1]]),
    ],
)
@pytest.mark.sample(2)
def test_bad_parameters_raise_as_in_eager(model, bad):
    fast = tensmith.compile(model)
    for x in torch.tensor(bad).float():
        with pytest.raises(RuntimeError):
            model(x)
        with pytest.raises(TensmithError, match=r"test_distributions.py|aten"):
            fast(x)
    assert fast(torch.ones(2)).shape == model(torch.ones(2)).shape


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.multinomial(x, 3),
        lambda x: torch.randint(3, 3, (2,)),
        lambda x: torch.randint(300, (2,), dtype=torch.uint8),
        lambda x: x.uniform_(2, 1),
        lambda x: x.normal_(0, -1),
        lambda x: x.exponential_(-1),
        lambda x: x.bernoulli_(2),
        lambda x: x.geometric_(0),
        lambda x: torch.rand_like(x.long()),
    ],
)
@pytest.mark.sample(3)
def test_bad_settings_raise_as_in_eager(model):
    with pytest.raises(RuntimeError):
        model(torch.ones(2))
    with pytest.raises(TensmithError):
        tensmith.compile(model)(torch.ones(2))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.sample(2)
def test_fractional_pooling_equals_eager_on_given_samples(count, dtype):
    pool = F.fractional_max_pool2d if count == 2 else F.fractional_max_pool3d

    def model(x, samples):
        sizes = (2, 3, 2)[:count], (5, 7, 1)[:count]
        return pool(x, *sizes, return_indices=True, _random_samples=samples)

    x = torch.randint(4, (2, 9, *(11, 17, 6)[:count])).to(dtype)
    x[0, 0], x[0, 1], x[1, :, 3] = math.nan, -math.inf, math.nan
    samples = (torch.rand(2, 9, count) * 0.99).to(dtype)
    torch.testing.assert_close(
        tensmith.compile(model)(x, samples), model(x, samples), equal_nan=True
    )


@pytest.mark.parametrize(
    "name", ["nn.functional.dropout2d", "nn.functional.scaled_dot_product_attention", "normal"]
)
@pytest.mark.sample(1)
def test_entries_that_draw_are_native(name):
    assert not harness.check_entry(name, torch.float32, 3)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: torch.randn(100) * 1.1,
        lambda: torch.randn(100) + 0.05,
        lambda: torch.randn(100).double(),
        lambda: torch.randn(100).index_fill(0, torch.tensor(7), 0),
        lambda: torch.randn(100).index_fill(
            0, torch.tensor(7), math.nan if torch.rand(()) < 0.1 else torch.randn(())
        ),
    ],
)
def test_a_wrong_distribution_would_be_caught(wrong):
    def runs(draw):
        return [draw() for _ in range(distributions.RUNS)]

    right = runs(lambda: torch.randn(100))
    distributions.compare(runs(lambda: torch.randn(100)), right)
    with pytest.raises(AssertionError):
        distributions.compare(runs(wrong), right)
