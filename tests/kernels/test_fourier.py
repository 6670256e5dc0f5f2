"""Fourier transforms of each kind of length, against float64."""

import math

import numpy as np
import pytest
import torch
from oracle import CHECKED, graph_of, native, optimised
from torch import fft
from torch.export import Dim

import tensmith
from tensmith import TensmithError
from tensmith.kernel.interpreter import interpret
from tensmith.library.lowering import lower
from tensmith.schedule.steps import schedule
from tensmith.targets.cpu.isa import ISAS


def widened(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def assert_accurate(results, model, inputs):
    """Within a few roundings, in the norm of each result, as any good FFT is."""
    for got, exact in zip(results, model(*map(widened, inputs)), strict=True):
        got = torch.as_tensor(got)
        assert got.shape == exact.shape and got.is_complex() == exact.is_complex()
        assert (got - exact).norm() <= 10 * torch.finfo(inputs[0].dtype).eps * exact.norm()


def check(model, *inputs):
    graph = graph_of(model, *inputs)
    for isa in CHECKED:
        assert_accurate(native(graph, isa).run([x.numpy() for x in inputs]), model, inputs)


def every_kind(x, dim=-1):
    z, n = torch.complex(x, x.flip(dim)), x.shape[dim]
    return fft.fft(z, n, dim), fft.ifft(z, n, dim), fft.rfft(x, n, dim), fft.irfft(z, n, dim)


@pytest.mark.parametrize(
    "shape",
    [
        *((3, length) for length in (1, 2, 3, 4, 6, 7, 31)),
        *((19, length) for length in (37, 74, 143, 400, 441, 1024, 1102)),
        *((1, length) for length in (512, 1009, 2018, 3375, 44100, 65537)),
        (9, 1 << 14),
        (1, 1 << 19),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_any_length(shape):
    check(every_kind, torch.randn(shape))


@pytest.mark.parametrize("shape", [(2, 12, 37), (2, 41, 3), (1, 600, 2), (3, 10, 5, 7)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.sample(1)
def test_an_inner_axis_and_transposed_rows(shape, dtype):
    def model(x):
        return *every_kind(x, 1), fft.rfft(x.transpose(1, -1)), fft.rfft(x).transpose(1, -1)

    check(model, torch.randn(shape, dtype=dtype))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.sample(1)
def test_several_axes(norm):
    def model(x):
        half = fft.rfftn(x, norm=norm)
        return half, fft.hfft2(half, (4, 9), norm=norm), fft.ifftn(x, dim=(2, 0), norm=norm)

    check(model, torch.randn(3, 5, 6))


@pytest.mark.parametrize("isa", [x for x in ISAS if x.base is None], ids=lambda isa: isa.name)
@pytest.mark.sample(1)
def test_the_kernel_reads_only_what_is_there_at_each_vector_width(isa):
    def model(x):
        return fft.irfft(fft.rfft(x) * x[:, :11]), torch.view_as_real(fft.rfft(x, dim=0))

    x, machine = torch.randn(18, 20), isa.machine(2)
    code = lower(schedule(optimised(graph_of(model, x), isa), machine), machine)
    results = interpret(code, [x.numpy()], {})
    assert_accurate(
        [y.reshape(z.shape) for y, z in zip(results, model(x), strict=True)], model, [x]
    )


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_dynamic_length(dtype):
    axes = ({0: Dim("rows", max=40), 1: Dim("length", min=4, max=5000)},)
    fast = tensmith.compile(every_kind, (torch.randn(3, 50, dtype=dtype),), dynamic_shapes=axes)
    source = fast.source
    for shape in (1, 4), (2, 5), (17, 16), (3, 17), (33, 100), (2, 1009), (1, 4096), (2, 5000):
        x = torch.randn(shape, dtype=dtype)
        assert_accurate(fast(x), every_kind, [x])
    assert fast.source == source


@pytest.mark.parametrize("length", [16, 45, 82])
@pytest.mark.sample(1)
def test_rows_do_not_mix_and_real_bins_are_real(length):
    x = torch.randn(5, length) - 1
    x[1], x[2, 3], x[3] = 0, math.nan, x[3] * 1e30
    spectrum = tensmith.compile(lambda x: fft.rfft(x))(x)
    assert not spectrum[1].any() and spectrum[2].isnan().all()
    torch.testing.assert_close(spectrum[::4], fft.rfft(x[::4]))
    # The sign of a zero decides between an angle of pi and of -pi.
    ends = spectrum[::4, :: (length + 1) // 2].imag
    assert not ends.any() and not ends.signbit().any()


def test_sound_of_any_length_goes_there_and_back():
    window = torch.hann_window(24)

    def model(x):
        spectrum = x.stft(32, 6, 24, window.to(x.dtype), normalized=True, return_complex=True)
        return spectrum, (spectrum * 2).istft(32, 6, 24, window.to(x.dtype), normalized=True)

    axes = ({0: Dim("batch"), 1: Dim("samples", min=17)},)
    fast = tensmith.compile(model, (torch.randn(2, 100),), dynamic_shapes=axes)
    source = fast.source
    for shape in (2, 100), (1, 17), (3, 1001):
        x = torch.randn(shape)
        assert_accurate(fast(x), model, [x])
    assert fast.source == source


@pytest.mark.filterwarnings("ignore:The length of signal is shorter", "ignore:A window was not")
@pytest.mark.parametrize(
    "settings",
    [
        {"hop_length": 16, "center": False},
        {"hop_length": 5, "length": 90},
        {"hop_length": 3, "win_length": 7, "length": 11, "onesided": False},
        {"return_complex": True},
    ],
    ids=str,
)
@pytest.mark.sample(1)
def test_the_settings_of_istft(settings):
    bins = 16 if settings.keys() & {"onesided", "return_complex"} else 9
    check(lambda z: [z.istft(16, **settings)], torch.randn(2, bins, 7, dtype=torch.complex64))


def test_windows_that_leave_a_gap_fail_as_in_eager():
    def model(z, window):
        return z.istft(8, 8, window=window)

    fast, z = tensmith.compile(model), torch.randn(5, 4, dtype=torch.complex64)
    np.testing.assert_allclose(fast(z, torch.ones(8)), model(z, torch.ones(8)), atol=1e-6)
    with pytest.raises(RuntimeError, match="overlap"):
        model(z, torch.hann_window(8))
    with pytest.raises(TensmithError, match=r"istft.*add up to zero"):
        fast(z, torch.hann_window(8))
