"""Complex numbers inside a model and at its edges, and views of bytes as other types."""

import math

import pytest
import torch
import torch.nn.functional as F
from opinfo import harness
from shipping.machines import run_vector
from torch import linalg, nn
from torch.export import Dim

import tensmith
from tensmith import TensmithError


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def check(model, *inputs, **options):
    fast = tensmith.compile(model, inputs, **options)
    torch.testing.assert_close(fast(*inputs), model(*inputs), equal_nan=True)
    return fast


PROGRAMS = {
    "arithmetic": lambda z, x: (z * z.conj() - 2j * x, z / (x + 1j), 1 / z, z.add(x, alpha=1j)),
    "polar": lambda z, x: (torch.polar(z.abs() ** 0.3, z.angle() + x), x.angle(), z.sgn()),
    "powers": lambda z, x: (z.exp(), z.log(), z.sqrt(), z**2, z**1.5j, z.tanh(), z.sin()),
    "parts": lambda z, x: (z.real * z.conj().imag, torch.complex(x, z.real), z.conj(), z.mH),
    "casts": lambda z, x: (z.cdouble(), x.cfloat(), z.bool(), z.cfloat() * x.double()),
    "choices": lambda z, x: (torch.where(x > 0, z, 1j), z == z[0], z != 0, z.isfinite()),
    "sums": lambda z, x: (z.sum(), z.mean(0), z.cumsum(1), z.var(1), z.norm(dim=1)),
    "products": lambda z, x: (z @ z.mH, F.linear(z, z[:2], z[0, :2]), torch.einsum("ab,cb", z, z)),
    "moves": lambda z, x: (torch.cat([z[1:], x]).T, F.pad(z, (1, 2), value=3), z[[2, 0], ::2]),
    "masks": lambda z, x: (z[x > 0], z.masked_fill(x > 0, 2j), z[:, x[0] > 0] * 1j),
    "nothing": lambda z, x: (z[:0] * 2, z[:0].sum(), z[0, 0], torch.zeros_like(z), z.new_ones(2)),
}


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sample(3)
def test_programs(name, dtype):
    check(PROGRAMS[name], numbers(3, 21, dtype=dtype), numbers(3, 21, dtype=dtype.to_real()))


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_with_dynamic_sizes(name):
    axes = ({0: Dim.AUTO, 1: Dim.AUTO},) * 2
    fast = check(PROGRAMS[name], numbers(4, 21), torch.randn(4, 21), dynamic_shapes=axes)
    inputs = numbers(5, 40), torch.randn(5, 40)
    torch.testing.assert_close(fast(*inputs), PROGRAMS[name](*inputs))


def systems(a, b):
    definite = a @ a.mH + torch.eye(a.shape[-1])
    junk = (1 + 2j) * torch.ones_like(a)  # where only the other triangle is read
    return (
        linalg.solve(definite + a, b),
        linalg.solve(definite + a, b[..., 0]),
        linalg.solve(definite + a, b.mT, left=False),
        linalg.inv(definite + a),
        linalg.cholesky(definite + junk.triu(1)),
        linalg.cholesky(definite + junk.tril(-1), upper=True),
        linalg.eigvalsh(definite + junk.tril(-1), "U"),
        linalg.cholesky_ex(definite - 100 * (torch.arange(a.shape[-1]) > 1).diag()).info,
    )


@pytest.mark.long
def test_linear_systems():
    axes = ({0: Dim.AUTO, 1: Dim.AUTO, 2: Dim.AUTO},) * 2
    a, b = (numbers(*shape, dtype=torch.complex128) for shape in ((3, 5, 5), (3, 5, 2)))
    fast = check(systems, a, b, dynamic_shapes=axes)
    a, b = (numbers(*shape, dtype=torch.complex128) for shape in ((2, 9, 9), (2, 9, 4)))
    torch.testing.assert_close(fast(a, b), systems(a, b))


def test_a_singular_matrix_fails_the_call_and_eigenvectors_are_refused():
    fast = check(linalg.inv, numbers(2, 2) + 3 * torch.eye(2))
    with pytest.raises(TensmithError, match="singular"):
        fast(torch.tensor([[1, 1j], [1j, -1]]))
    with pytest.raises(TensmithError, match="eigenvectors are not supported for complex"):
        check(lambda z: linalg.eigh(z)[1], numbers(2, 2))


@pytest.mark.parametrize("name", harness.names_for(torch.complex64))
@pytest.mark.sample(2)
def test_an_entry_of_opinfo_is_right_or_refused(name):
    assert "" not in harness.check_entry(name, torch.complex64, 2)  # A wrong result raises.


def test_zeros_cuts_and_extremes():
    parts = torch.tensor([0.0, -0.0, 1, -2, 1e-30, -1e30])
    z = torch.complex(*torch.cartesian_prod(parts, parts).T)
    z = torch.cat([z, torch.tensor([math.nan, math.inf, complex(1, -math.inf)])])

    def model(z):
        return z.abs(), z.angle(), torch.view_as_real(z.sqrt()), torch.view_as_real(z.log())

    torch.testing.assert_close(
        tensmith.compile(model)(z), model(z), rtol=1e-6, atol=0, equal_nan=True
    )


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(64, 8), torch.randn(64, 8)))

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns[: x.shape[0]]).flatten(1).type_as(x)


def test_a_rotary_table_is_a_weight_and_its_product_one_step():
    model, x = Rotary(), torch.randn(9, 16)
    fast = check(model, x, dynamic_shapes=({0: Dim("length", max=64)},))
    assert [step.name for step in fast.plan].count("concat") == 1 and len(fast.plan) <= 2
    model.turns.mul_(1j)
    torch.testing.assert_close(fast(x), model(x))
    model.turns = model.turns.conj()
    torch.testing.assert_close(fast(x), model(x))


def test_a_lazy_conjugate_as_an_argument():
    fast, z = tensmith.compile(lambda z: z * 1j), numbers(5)
    for given in z, z, z.conj(), z:
        torch.testing.assert_close(fast(given), given * 1j)
    expected = z * -2j
    tensmith.compile(lambda z: z.mul_(2j))(z.conj())
    torch.testing.assert_close(z, expected)


class Oscillators(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("phases", numbers(2, 6))

    def forward(self, z):
        self.phases[0] *= z[0]
        self.phases.imag += 1
        return torch.fft.fft(self.phases[0] + z), z[z.real > 0]


def test_a_file_takes_gives_and_keeps_complex_numbers(tmp_path):
    model, z = Oscillators(), numbers(3, 6)
    tensmith.compile(model, (z,), dynamic_shapes=({0: Dim("rows")},)).save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    for z in numbers(3, 6), numbers(20, 6):
        torch.testing.assert_close([*map(torch.from_numpy, loaded(z.numpy()))], [*model(z)])
    torch.testing.assert_close(
        [*map(torch.from_numpy, loaded(z.real.numpy()))], [*model(z.real + 0j)]
    )
    with pytest.raises(TensmithError, match="expected dtype complex64, got complex128"):
        loaded(z.cdouble().numpy() / 3)


@pytest.mark.parametrize("target", ["native", pytest.param("cortex-m33", marks=pytest.mark.long)])
def test_c_takes_and_gives_the_parts_in_turn(target, tmp_path):
    z = numbers(3, 10)
    fast = check(lambda z: torch.fft.ifft(z), z, target=target)
    fast.export(tmp_path / "model.c", test_vector=(z,))
    result, expected = run_vector(tmp_path / "model.c")
    assert result.tobytes() == expected.tobytes() == fast(z).numpy().tobytes()
    assert "const float *in_z" in (tmp_path / "model.h").read_text()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda z: z.acos(), "aten.acos.*not supported for complex numbers"),
        (lambda z: z.prod(), "aten.prod.*not supported for complex numbers"),
        (lambda z: torch.cond(z.real[0] > 0, torch.neg, torch.exp, (z,)), "cond.*for complex"),
        (lambda z: z.chalf(), "complex32 is not supported"),
    ],
)
@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:.*will run in PyTorch")
@pytest.mark.sample(2)
def test_the_rest_is_refused_by_name_or_left_to_pytorch(model, message):
    def around(z):
        return model(z * 2j).cfloat() * z

    with pytest.raises(TensmithError, match=message):
        tensmith.compile(around, (numbers(4),))
    check(around, numbers(4), fallback=True)


WIDTHS = [torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.float32, torch.int64]
WIDTHS += [torch.float64, torch.complex64, torch.complex128]


@pytest.mark.parametrize("source", WIDTHS, ids=str)
@pytest.mark.sample(2)
def test_a_view_as_another_width_keeps_every_bit(source):
    def model(x):
        return [x.view(target) for target in WIDTHS]

    fast = tensmith.compile(model, dynamic_shapes=({0: Dim("rows")},))
    for rows in 3, 40:
        x = torch.randint(256, (rows, 48), dtype=torch.uint8).view(source)
        for got, expected in zip(fast(x), model(x), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            assert got.view(torch.uint8).equal(expected.view(torch.uint8))
