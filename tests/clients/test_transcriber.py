"""Published models on speech, which a Piper voice makes. Run `make test-clients`."""

import difflib
import re

import numpy as np
import pytest
import soundfile
import soxr
import transformers
from hub import skipping_without_hub
from huggingface_hub import snapshot_download
from serving.running import serving

from tensmith.tasks import Transcriber

RATE = 16_000
SENTENCES = [
    "The train left the station early in the morning.",
    "A small dog was sleeping under the kitchen table.",
    "Please remember to close the window before you leave.",
    "We walked along the river until the sun went down.",
]


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


@pytest.fixture(scope="module")
def spoken():
    import piper

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    with skipping_without_hub():
        folder = snapshot_download("rhasspy/piper-voices", allow_patterns=[f"{file}*"])
    steady = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0, length_scale=1.1)
    chunks = piper.PiperVoice.load(f"{folder}/{file}").synthesize(" ".join(SENTENCES), steady)
    return [soxr.resample(x.audio_float_array / 2, x.sample_rate, RATE) for x in chunks]


def test_whisper_writes_the_tokens_of_transformers(spoken):
    name, sound = "openai/whisper-tiny", np.concatenate(spoken)
    with skipping_without_hub():
        theirs = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(
        sound, sampling_rate=RATE, return_tensors="pt"
    )
    for options in ({}, {"language": "german", "task": "translate"}):
        wanted = theirs.generate(
            **features, return_timestamps=True, return_segments=True, **options
        )["segments"][0]
        ours = Transcriber(name).transcribe(sound, temperature=0, **options)
        assert ours.language == ("de" if options else "en")
        assert [list(x.ids) for x in ours.segments] == [
            [n for n in x["tokens"].tolist() if n < 50257] for x in wanted
        ]
        assert [x.start for x in ours.segments] == pytest.approx(
            [float(x["start"]) for x in wanted]
        )


# In transformers too, wav2vec2 misspells a word or two of this voice.
@pytest.mark.parametrize(
    "name, errors", [("openai/whisper-base", 0), ("facebook/wav2vec2-base-960h", 3)]
)
def test_a_long_recording_with_silences(name, errors, spoken):
    model, gaps = Transcriber(name, precision="int8"), [40, 1, 12, 0.5, 20, 1, 1, 65, 1, 0.5, 9, 1]
    parts = [x for gap, sound in zip(gaps, spoken * 3, strict=True) for x in (silence(gap), sound)]
    sound, ends = np.concatenate([*parts, silence(45)]), np.cumsum(list(map(len, parts))) / RATE
    hiss = np.random.default_rng(0).standard_normal(len(sound), np.float32) / 1000
    for recording in (sound, sound + hiss):
        found = model.transcribe(recording)
        changes = [x[0] for x in difflib.ndiff(words(" ".join(SENTENCES * 3)), words(found.text))]
        assert max(map(changes.count, "+-")) <= errors
        assert found.duration == len(sound) / RATE
        assert (
            abs(found.segments[0].start - ends[0]) < 1.5
            and abs(found.segments[-1].end - ends[-1]) < 1.5
        )
    for quiet in (silence(0), silence(0.01), silence(70), hiss * 50):
        assert model.transcribe(quiet).text == ""


def test_the_openai_client_gets_transcripts(spoken, tmp_path):
    model = Transcriber("openai/whisper-base", precision="int8")
    model.save(tmp_path / "whisper.tsm")
    soundfile.write(path := tmp_path / "speech.mp3", np.concatenate(spoken), RATE)
    wanted = model.transcribe(path)
    with serving(tmp_path / "whisper.tsm") as server:

        def ask(**options):
            return server.client.audio.transcriptions.create(model="whisper", file=path, **options)

        assert ask().text == wanted.text and words(wanted.text) == words(" ".join(SENTENCES))
        assert ask(response_format="srt", language="en") == wanted.format("srt")
        assert [x.end for x in ask(response_format="verbose_json").segments] == [
            x.end for x in wanted.segments
        ]
        assert "".join(getattr(x, "delta", "") for x in ask(stream=True)) == wanted.text
        for files, data in (
            ({"file": b"noise"}, {}),
            ({"file": b"noise"}, {"stream": "true"}),
            ({"x": b""}, {"file": str(path)}),
            ({"file": path.read_bytes()}, {"language": "xx"}),
        ):
            assert (
                server.http.post("/v1/audio/transcriptions", files=files, data=data).status_code
                == 400
            )
