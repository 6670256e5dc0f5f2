"""Whisper as an encoder-decoder whose source is sound, and a CTC model as a function of sound."""

from typing import Any

import torch
from torch import Tensor, nn

from tensmith.models.language.encoder_decoder import EncoderDecoder


class Whisper(EncoderDecoder):
    """From one window of samples, with the log-mel spectrum of its feature extractor."""

    filters: Tensor
    window: Tensor

    def __init__(self, network: Any, extractor: Any) -> None:
        super().__init__(network)
        self.size, self.hop = extractor.n_fft, extractor.hop_length
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T.copy()).float())
        self.register_buffer("window", torch.hann_window(self.size))

    def encoder_inputs(self, source: Tensor) -> dict[str, Tensor]:
        spectrum = torch.stft(source, self.size, self.hop, window=self.window, return_complex=True)
        levels = (self.filters @ spectrum[:, :-1].abs() ** 2).clamp(min=1e-10).log10()
        return {"input_features": (levels.maximum(levels.amax() - 8)[None] + 4) / 4}


class Ctc(nn.Module):
    """The likeliest symbol of each frame."""

    def __init__(self, network: Any, normalises: bool) -> None:
        super().__init__()
        self.network, self.normalises = network, normalises

    def forward(self, samples: Tensor) -> Tensor:
        if self.normalises:
            samples = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
        symbols: Tensor = self.network(samples[None]).logits[0].argmax(-1)
        return symbols
