"""Whole models that start or end with a Fourier transform."""

import pytest
import torch
import transformers
from hub import skipping_without_hub
from networks import relative
from torch import nn
from torch.export import Dim

import tensmith
from benchmarks.audio import LogMel


def chirp(samples):
    """A rising tone in noise, which ends in silence."""
    time = torch.arange(samples) / 16000
    sound = 0.3 * (2 * torch.pi * (200 + 100 * time) * time).sin() + 0.01 * torch.randn(samples)
    return (sound * (time < 0.8 * time[-1]))[None]


class Listener(nn.Module):
    def __init__(self, extractor, encoder):
        super().__init__()
        self.log_mel = LogMel(torch.from_numpy(extractor.mel_filters.T).float())
        self.encoder = encoder

    def forward(self, sound):
        return self.encoder(self.log_mel(sound)).last_hidden_state


def check_whisper(extractor, encoder, path):
    sound = chirp(extractor.n_samples)
    tensmith.compile(Listener(extractor, encoder).eval(), (torch.randn_like(sound),)).save(path)
    features = extractor(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        expected, for_silence = (encoder(x).last_hidden_state for x in (features, features * 0))
    assert relative(for_silence, expected) > 1e-2
    assert relative(tensmith.load(path)(sound.numpy()), expected) < 1e-4


def test_a_small_whisper_from_raw_samples(tmp_path):
    settings = {"d_model": 16, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "init_std": 0.2}
    config = transformers.WhisperConfig(encoder_layers=1, max_source_positions=50, **settings)
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    check_whisper(transformers.WhisperFeatureExtractor(chunk_length=1), encoder, tmp_path / "w.tsm")


@pytest.mark.long
def test_whisper_tiny_from_raw_samples(tmp_path):
    with skipping_without_hub():
        extractor = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
        encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    check_whisper(extractor, encoder, tmp_path / "w.tsm")


class Vocoder(nn.Module):
    """It predicts each frame's magnitudes and phases."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(8, 24, 3, padding=1), nn.GELU(), nn.Conv1d(24, 42, 1))
        self.register_buffer("window", torch.hann_window(40))

    def forward(self, mels):
        level, phase = self.body(mels).chunk(2, 1)
        spectrum = level.exp().clamp(max=100) * (phase.cos() + 1j * phase.sin())
        return torch.istft(spectrum, 40, 10, window=self.window)


def test_a_vocoder_is_one_file_for_any_number_of_frames(tmp_path):
    model, axes = Vocoder().eval(), ({0: Dim("batch"), 2: Dim("frames", min=2)},)
    tensmith.compile(model, (torch.randn(2, 8, 30),), dynamic_shapes=axes).save(tmp_path / "v.tsm")
    loaded = tensmith.load(tmp_path / "v.tsm")
    for mels in torch.randn(1, 8, 2), torch.randn(3, 8, 77):
        assert relative(loaded(mels.numpy()), model(mels)) < 1e-5


@pytest.mark.long
def test_int8_between_complex_numbers():
    class Denoiser(Vocoder):
        def forward(self, z):
            return torch.fft.rfft(super().forward(torch.fft.fft(z).abs()))

    model, data = Denoiser().eval(), torch.randn(16, 1, 1, 8, 12, dtype=torch.complex64)
    calls = [tuple(call) for call in data / 4]
    fast = tensmith.compile(model, calls[0], precision="int8", calibration=calls)
    expected = model(*calls[0])
    assert 1e-4 < (fast(*calls[0]) - expected).norm() / expected.norm() < 0.05
    assert {"fft", "conv_int8"} <= {step.name for step in fast.plan}
    assert all(step.flops for step in fast.plan if step.name == "fft")
