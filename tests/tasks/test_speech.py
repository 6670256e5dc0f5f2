"""Transcribing. tests/clients has real models on real speech."""

import io
import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tensmith import TensmithError
from tensmith.tasks import Segment, Transcriber, Transcript
from tensmith.tasks.generation.settings import Settings
from tensmith.tasks.speech.activity import Activity
from tensmith.tasks.speech.audio import Recording
from tensmith.tasks.speech.ctc import CtcListener, CtcSettings
from tensmith.tasks.speech.whisper import TimedContinuation, WhisperSettings, spans_of

RATE = 16_000
SPECIAL = WhisperSettings(1000, 10, 60, 21, 20, 22, 23, 25, {}, {}, {}, (), ())


def babble(seconds, rate=RATE):
    """Tones that come and go as syllables do."""
    t = np.arange(int(seconds * rate)) / rate
    tones = sum(np.sin(2 * np.pi * n * 170 * (t + np.sin(t) / 9)) / n for n in (1, 2, 3, 5))
    return (tones * np.sin(2 * np.pi * 1.5 * t).clip(0) ** 2 / 4).astype(np.float32)


def noise(seconds, seed=0):
    return np.random.default_rng(seed).standard_normal(int(seconds * RATE), np.float32) / 10


def saved(samples, rate, kind, subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def heard(audio, rate=None):
    return Recording(audio, rate, RATE).ahead(1 << 30)


@pytest.mark.parametrize(
    "kind, subtype, rate, channels, error",
    [
        ("WAV", "PCM_16", 44_100, 2, 1e-3),
        ("WAV", "FLOAT", 8000, 1, 1e-3),
        ("WAV", "PCM_U8", 22_050, 6, 0.1),
        ("FLAC", "PCM_24", 96_000, 2, 1e-3),
        ("MP3", None, 48_000, 2, 0.1),
        ("OGG", "VORBIS", 16_000, 1, 0.1),
        ("OGG", "OPUS", 48_000, 2, 0.2),
    ],
)
def test_any_format_rate_and_channels(kind, subtype, rate, channels, error):
    got = heard(saved(np.tile(babble(4, rate)[:, None], channels), rate, kind, subtype))
    assert np.linalg.norm(got - babble(4)) < error * np.linalg.norm(got)


def test_a_file_is_read_past_what_its_first_header_says():
    sound = np.append(noise(1) * 3, babble(9))
    mp3, ogg, wav = (saved(sound, RATE, kind) for kind in ("MP3", "OGG", "WAV"))
    for joined in (mp3 + b"TAG".ljust(128) + mp3 + b"APETAGEX".ljust(5000), ogg + ogg):
        assert np.array_equal(heard(joined), np.tile(heard(joined)[: len(sound)], 2))
    without_length = mp3[mp3.index(mp3[:2], mp3.index(b"Xing")) :]
    assert len(heard(without_length)) == pytest.approx(len(sound), abs=RATE / 4)
    with pytest.raises(TensmithError, match="says that it is empty"):
        heard(wav[:40] + bytes(4) + wav[44:])


def test_samples_as_they_are_held():
    sound, fast = babble(2), babble(2, 48_000)
    for own, rate in (
        ((sound * 32768).astype(np.int16), None),
        (torch.tensor(fast)[None], 48_000),
        (np.stack([fast, -fast], 1), 48_000),
        ({"array": fast.tolist(), "sampling_rate": 48_000}, None),
    ):
        np.testing.assert_allclose(heard(own, rate), sound, atol=1e-3)
    for own, rate, message in (
        (sound * 32768, None, "from -1 to 1"),
        (sound * np.nan, None, "from -1 to 1"),
        (np.zeros((2, 2, 2)), None, "a recording is"),
        (sound, 16, "the rate must be"),
        (b"RIFF", 8000, "has its own"),
        (b"not sound", None, "cannot be read as WAV"),
        ("https://example.invalid/a.wav", None, "there is no file"),
    ):
        with pytest.raises(TensmithError, match=message):
            heard(own, rate)


def test_a_long_recording_takes_flat_memory(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(8000 * 1200, np.int16), 8000)
    recording = Recording(tmp_path / "long.wav", None, RATE)
    tracemalloc.start()
    while len(recording.ahead(30 * RATE)):
        recording.advance(25 * RATE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recording.position == 1200 * RATE and peak < 20 << 20


def test_silence_and_steady_noise_are_not_active_at_any_volume():
    hum = np.sin(np.arange(30 * RATE) * 2 * np.pi * 120 / RATE) / 3
    steady = [noise(30, n) for n in range(20)] + [np.cumsum(noise(30)) / 500, hum + noise(30) / 50]
    for sound in (
        *steady,
        np.zeros(RATE),
        noise(0.01),
        noise(1),
        np.append(np.zeros(5 * RATE), noise(9)),
    ):
        assert Activity(sound, RATE).first is None
    for volume in (1, 0.003):
        sound = (np.append(np.zeros(10 * RATE), babble(3)) + noise(13)) * volume
        assert 10 * RATE <= Activity(sound, RATE).first < 10.3 * RATE
    assert Activity(babble(0.4), RATE).first is not None


def test_a_window_is_cut_in_its_last_pause():
    sound = np.concatenate([babble(3), np.zeros(RATE), babble(1)[: RATE // 4]]) + noise(4.25) / 50
    assert 3 * RATE < Activity(sound, RATE).last_pause(0, len(sound)) < 4 * RATE
    assert Activity(sound, RATE).last_pause(4 * RATE, len(sound)) is None


@settings(max_examples=40)
@given(st.integers(0, 1 << 30))
def test_the_rules_for_timestamps_are_those_of_transformers(seed):
    config = SimpleNamespace(
        no_timestamps_token_id=24, eos_token_id=20, max_initial_timestamp_index=50
    )
    theirs, random = (
        transformers.WhisperTimeStampLogitsProcessor(config, 1),
        np.random.default_rng(seed),
    )
    sequence = TimedContinuation([21], None, Settings(eos_token_id=[20]), 25, None, None)
    sequence.special = SPECIAL
    while not sequence.has_ended:
        logits = (
            random.standard_normal(400, np.float32)
            + 5 * (np.arange(400) < 20)
            - np.arange(400) / 30
        )
        logits[21:25], marks = -np.inf, np.zeros(400, np.uint8)
        wanted = theirs(torch.tensor([sequence.ids]), torch.tensor(logits)[None])[0].log_softmax(0)
        sequence.mark(marks, sequence.ids)
        sequence.take(int(np.where(marks, -np.inf, logits).argmax()), 0.0, logits)
        assert sequence.ids[-1] == wanted.argmax()
        assert sequence.reply.logprobs[-1] == pytest.approx(wanted.max().item(), abs=1e-5)


@pytest.mark.parametrize(
    "ids, spans, done",
    [
        ([25, 1, 2, 35], [(0, 100, [1, 2])], 1000),
        ([25, 1, 35, 40, 2, 60], [(0, 100, [1]), (150, 350, [2])], 1000),
        ([25, 1, 35, 40], [(0, 100, [1])], 100),
        ([25, 1, 35, 40, 2], [(0, 100, [1])], 100),
        ([27, 1, 2], [(20, 1000, [1, 2])], 1000),
        ([25, 1, 200, 200, 2, 210], [(0, 1000, [1])], 1000),
        ([25], [], 1000),
    ],
)
def test_a_segment_that_was_cut_short_is_left_to_the_next_window(ids, spans, done):
    assert spans_of(ids, 1000, SPECIAL) == (spans, done)


@settings(max_examples=20)
@given(st.integers(0, 1 << 30), st.floats(0, 100))
def test_chunks_join_with_no_letter_lost_or_doubled(seed, seconds):
    """The model here reads each frame's symbol off its first sample."""
    random, listener = np.random.default_rng(seed), object.__new__(CtcListener)
    symbols = np.repeat(random.integers(0, 4, 5000), random.integers(1, 4, 5000))[
        : int(seconds * 50)
    ]
    listener._settings = CtcSettings(["", " ", "a", "b"], 320)
    listener._symbols = lambda samples, rate: samples[::320].astype(int).tolist()
    recording, transcript = (
        Recording(np.repeat(symbols, 320).astype(np.float32), None, RATE),
        Transcript(),
    )
    list(listener.listen(recording, transcript))
    letters = (
        listener._settings.symbols[x]
        for x, before in zip(symbols, [-1, *symbols], strict=False)
        if x != before
    )
    assert transcript.text.split() == "".join(letters).split()
    times = [t for x in transcript.segments for word in x.words for t in (word.start, word.end)]
    assert times == sorted(times) and recording.position == 320 * len(symbols)


def test_subtitles_keep_text_as_text():
    transcript = Transcript(
        [Segment(0, 59.9996, " <b>a\n\n--> b"), Segment(3600.5, 3661, " c & d")], "en"
    )
    assert transcript.format("srt") == (
        "1\n00:00:00,000 --> 00:01:00,000\n<b>a -> b\n\n2\n01:00:00,500 --> 01:01:01,000\nc & d\n\n"
    )
    assert transcript.format("vtt").startswith(
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\n&lt;b&gt;a --&gt; b\n\n"
    )
    assert json.loads(transcript.format("json"))["segments"][1]["end"] == 3661


@pytest.mark.long
def test_a_ctc_model_gives_the_text_of_the_pipeline(tmp_path, cli):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config = transformers.Wav2Vec2Config(
        vocab_size=8, conv_dim=[16] * 7, initializer_range=0.3, **sizes
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder := tmp_path / "ctc")
    (folder / "vocab.json").write_text(
        json.dumps({x: n for n, x in enumerate(["<pad>", "<unk>", *"|ABCDE"])})
    )
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", None, None).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    sound, theirs = (
        babble(5) + noise(5) / 9,
        transformers.pipeline("automatic-speech-recognition", str(folder)),
    )
    cli.succeeds("compile", folder)
    wanted, model = theirs(sound)["text"].split(), Transcriber("ctc.tsm")
    assert model.transcribe(sound).text.split() == wanted and len("".join(wanted)) > 20
    assert [model.transcribe(x).text for x in (sound[:0], sound[:9], noise(40))] == [""] * 3
    Path("a.wav").write_bytes(saved(sound, RATE, "WAV", "FLOAT"))
    assert cli.succeeds("run", "ctc.tsm", "a.wav").split() == wanted
    cli.succeeds("transcribe", "ctc.tsm", "a.wav", "-o", "a.vtt")
    assert Path("a.vtt").read_text() == model.transcribe(sound).format("vtt")
    assert "must end in" in cli.fails("transcribe", "ctc.tsm", "a.wav", "-o", "a.wav")
