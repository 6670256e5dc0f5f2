"""Special functions over their whole range, against mpmath, and at their poles, against eager."""

import math
from functools import partial

import mpmath as mp
import numpy as np
import pytest
import torch
from oracle import check
from torch import special

import tensmith


def _ndtri(p):
    start = float(special.ndtri(torch.tensor(float(p), dtype=torch.float64)))
    return mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), start) if 0 < p < 1 else mp.nan


def _erfcx(x):
    if abs(x) > 1e8:
        return 1 / (x * mp.sqrt(mp.pi)) if x > 0 else mp.inf
    return mp.erfc(x) * mp.exp(x * x)


def _log_ndtr(x):
    return (
        mp.log1p(-mp.ncdf(-min(x, 99))) if x > 0 else mp.log(_erfcx(-x / mp.sqrt(2)) / 2) - x**2 / 2
    )


def _polygamma(n, x):
    """mpmath would take a step for each unit of a negative number."""
    if x > -50:
        return mp.psi(n, x)
    near = x - mp.nint(x)
    return mp.psi(n, near) + (-1) ** n * (mp.psi(n, 1 - x) - mp.psi(n, 1 - near))


def _bessel(order, is_scaled, x):
    return mp.besseli(order, x) * mp.exp(-abs(x) * is_scaled)


def _never(x):
    return False


# Eager's function, the exact one, and where a zero makes the error absolute rather than relative.
FUNCTIONS = {
    "erfc": (torch.erfc, lambda x: mp.erfc(max(-99, min(x, 99))), _never),
    "erfcx": (special.erfcx, _erfcx, _never),
    "log_ndtr": (special.log_ndtr, _log_ndtr, _never),
    "erfinv": (torch.erfinv, lambda x: mp.erfinv(x) if abs(x) < 1 else mp.nan, _never),
    "ndtri": (special.ndtri, _ndtri, _never),
    "lgamma": (torch.lgamma, lambda x: mp.loggamma(x).real, lambda x: x < -2),
    "digamma": (torch.digamma, partial(_polygamma, 0), lambda x: x < 3),
    **{
        f"polygamma {n}": (partial(torch.polygamma, n), partial(_polygamma, n), lambda x: x < 0)
        for n in (1, 2, 7)
    },
    "i0": (torch.i0, partial(_bessel, 0, False), _never),
    "i0e": (special.i0e, partial(_bessel, 0, True), _never),
    "i1": (special.i1, partial(_bessel, 1, False), _never),
    "i1e": (special.i1e, partial(_bessel, 1, True), _never),
}
LIMITS = {np.float32: 2e-6, np.float64: 2e-14}


def arguments(dtype):
    draw, form = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp(draw.uniform(math.log(form.smallest_subnormal), math.log(form.max) - 1, 40))
    near = [
        n + sign * 10 ** draw.uniform(-6, 0, 8) for n in (-3, -1, 0.5, 1, 2) for sign in (-1, 1)
    ]
    spread = [draw.uniform(-limit, limit, 50) for limit in (1, 10, 30, 750)]
    x = np.concatenate([sizes, -sizes, *near, *spread]).astype(dtype)
    return x[(x > 0) | (x != np.round(x))]


@pytest.mark.sample(6)
@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_errors_over_the_whole_range(name, dtype):
    (function, exactly, is_absolute), x = FUNCTIONS[name], arguments(dtype)
    result = tensmith.compile(lambda x: function(x))(torch.from_numpy(x)).numpy()
    with mp.workdps(40), np.errstate(over="ignore"):
        exact = np.array([float(exactly(mp.mpf(float(y)))) for y in x])
        rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    scale = np.maximum(abs(exact), np.where(is_absolute(x), 1, np.finfo(dtype).tiny))
    errors = abs(result[finite] - exact[finite]) / scale[finite]
    assert errors.max() < LIMITS[dtype], x[finite][errors.argmax()]


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.long)]
)
def test_poles_and_infinities_are_eagers(dtype):
    def model(x):
        # Eager's polygamma is finite at the poles of order 1, and NaN at infinity for the others.
        results = [f(x) for name, (f, *_) in FUNCTIONS.items() if "polygamma" not in name]
        return *results, torch.polygamma(1, x.abs()), torch.polygamma(2, x.clamp(max=9))

    x = torch.tensor(
        [0.0, -0.0, 0.5, 1, -1, 2, -2, -1e30, math.inf, -math.inf, math.nan], dtype=dtype
    )
    torch.testing.assert_close(tensmith.compile(model)(x), model(x), equal_nan=True)


def test_zeta():
    s = torch.tensor([0.5, 1, 1.001, 2, 2.5, 3, 17, 60, 300], dtype=torch.float64)[:, None]
    q = torch.tensor([-7.25, -2, -0.4, 0, 0.2, 1, 3.5, 50, 1e6], dtype=torch.float64)
    result = tensmith.compile(lambda s, q: special.zeta(s, q))(s, q)
    torch.testing.assert_close(result, special.zeta(s, q), rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.long)])
def test_incomplete_gamma(dtype):
    def model(a, x):
        return torch.stack([a.igamma(x), a.igammac(x)])

    draw = np.random.default_rng(0)
    a = 10 ** draw.uniform(-2, 4, 200)
    x = np.concatenate(
        [10 ** draw.uniform(-3, 3, 100), a[100:] + draw.normal(0, 4, 100) * a[100:] ** 0.5]
    )
    odd = np.array([-1, 0, 2, 30, 1e30, math.inf, math.nan])
    a, x = (
        torch.from_numpy(np.concatenate([abs(y), z.ravel()]).astype(dtype))
        for y, z in zip((a, x), np.meshgrid(odd, odd), strict=True)
    )
    result = tensmith.compile(model)(a, x)
    with mp.workdps(30):
        pairs = list(zip(a[:200].tolist(), x[:200].tolist(), strict=True))
        lower = [float(mp.gammainc(p, 0, q, regularized=True)) for p, q in pairs]
        upper = [float(mp.gammainc(p, q, regularized=True)) for p, q in pairs]
    limit = 2e-6 if dtype is np.float32 else 2e-11
    np.testing.assert_allclose(result[:, :200], [lower, upper], limit, np.finfo(dtype).tiny)
    torch.testing.assert_close(result[:, 200:], model(a[200:], x[200:]), equal_nan=True)


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_bits(dtype):
    def model(x):
        return x[:, None].nextafter(x), *x.frexp()

    form = torch.finfo(dtype)
    sizes = [
        0,
        form.tiny * form.eps,
        form.tiny / 3,
        form.tiny,
        0.3,
        1,
        form.max,
        math.inf,
        math.nan,
    ]
    x = torch.tensor([*sizes, *(-y for y in sizes)], dtype=dtype)
    torch.testing.assert_close(tensmith.compile(model)(x), model(x), rtol=0, atol=0, equal_nan=True)


def test_logcumsumexp_neither_overflows_nor_underflows():
    x = torch.randn(20, 19) * torch.logspace(-1, 4, 19)
    x[0, :5], x[1, 3:5], x[2, 7] = -math.inf, math.inf, math.nan
    check(lambda x: (x.logcumsumexp(0), x.logcumsumexp(1)), x)


def test_histograms_and_the_mode():
    def model(x, edges):
        return (
            *(x.histc(7), x.histc(4, -1, 1), (x * 0 + 1e10).histc(4), x[:0].histc(2)),
            *(*x.histogram(edges, weight=x * x), *x.histogram(5, density=True)),
            *(x.mode(0).values, *x[:, :9].mode(1)),
        )

    x = torch.randint(-6, 7, (40, 30)) / 2
    check(model, x, torch.tensor([-2, -0.5, 0, 0, 1.25, 2.5]), interpret=False)


def test_a_histogram_needs_a_finite_range():
    fast = tensmith.compile(lambda x: x.histc(3))
    with pytest.raises(tensmith.TensmithError, match="must be finite"):
        fast(torch.tensor([1, math.nan]))
