"""Whisper's log-mel front end, a vocoder's last step and FFTs of each kind, beside eager PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fft, nn

import tensmith
from benchmarks.kernels import compare

# Rows and lengths: many short ones, one long one, and primes.
SIZES = ((4096, 64), (3000, 400), (64, 4096), (1, 480_000), (1, 1 << 20), (1000, 397), (1, 100_003))


class LogMel(nn.Module):
    """As Whisper takes 16 kHz sound. `filters` has a row for each mel and 201 columns."""

    filters: Tensor
    window: Tensor

    def __init__(self, filters: Tensor) -> None:
        super().__init__()
        self.register_buffer("filters", filters)
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, sound: Tensor) -> Tensor:
        spectrum = torch.stft(sound, 400, 160, window=self.window, return_complex=True)
        levels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (levels.maximum(levels.amax((-2, -1), keepdim=True) - 8) + 4) / 4


def _row(label: str, model: Callable[[Tensor], Tensor], x: Tensor) -> None:
    compare(label, partial(tensmith.compile(model, (x,)), x), partial(model, x))


def main() -> None:
    torch.manual_seed(0)
    print("| Job | Ours, ms | Eager, ms | Eager / ours |\n|---|---|---|---|")
    _row("Log-mel, 30 s", LogMel(torch.rand(80, 201)), torch.randn(1, 480_000))
    window, spectrum = torch.hann_window(1024), torch.randn(1, 513, 940, dtype=torch.complex64)
    _row("istft, 940 frames of 1024", lambda z: torch.istft(z, 1024, window=window), spectrum)
    for rows, length in SIZES:
        # The scale keeps the results near 1, which the comparison's tolerance is for.
        z = torch.randn(rows, length, dtype=torch.complex64) / length**0.5
        _row(f"fft, {rows}x{length}", lambda z: fft.fft(z), z)
        _row(f"rfft, {rows}x{length}", lambda x: fft.rfft(x), z.real.contiguous())
    _row("fft2, 512x512", lambda z: fft.fft2(z), torch.randn(512, 512, dtype=torch.complex64) / 512)


if __name__ == "__main__":
    main()
