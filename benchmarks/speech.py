"""Two minutes of speech, from a WAV file to text, beside faster-whisper. Both are int8 and greedy.

Three Piper voices read the passage below, over noise. faster-whisper is timed window by window, and
in batches behind its voice-activity detector.
"""

import argparse
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import snapshot_download

from benchmarks.retrieval import seconds
from tensmith.tasks import Transcriber

VOICES = ("en_US/ljspeech/medium", "en_US/john/medium", "en_GB/cori/high")
PASSAGE = """
The ferry left the harbour a little after sunrise, while the market was still closed and the streets
were wet. Most of the passengers went straight to the lower deck, where a young man was selling
coffee and warm bread. I stayed outside, because I wanted to see the old lighthouse once more. My
grandfather had worked there for many years, and he used to say that the sea was never the same on
two mornings. He kept a small book in which he wrote down the wind, the clouds, and the name of
every ship that passed. When he died, nobody knew what to do with it, so it came to me.

We reached the island at noon. A narrow road climbed from the beach through fields of barley, and at
the top stood a village with a church, a school, and a single shop. The woman behind the counter
asked where I had come from, and whether I planned to stay for the winter. I told her that I was
only looking for a house with a blue door. She laughed, and said that half of the doors on the
island were blue, since the paint had been left over from the boats. Then she drew a map on the back
of an envelope, and gave me an apple for the walk.

The house was smaller than I had imagined. Part of the roof had fallen in, and a family of swallows
was living above the kitchen window. Inside I found a table, a broken chair, and a calendar that had
stopped in the month of my mother's birth. I sat on the step until the light began to fade, reading
the little book from the first page to the last. On the way back it started to rain, and a farmer
stopped to offer me a ride. We did not talk much. He asked if I had found what I was looking for,
and I said that I thought so, although it would take me some time to be sure. The last ferry was
already waiting when we came down the hill, with all of its lamps burning.
"""


def record(path: Path, noise_decibels: float) -> None:
    import piper

    parts, steady = [], piper.SynthesisConfig(noise_scale=0, noise_w_scale=0, length_scale=1.1)
    for voice, text in zip(VOICES, PASSAGE.strip().split("\n\n"), strict=True):
        file = f"en/{voice}/{voice.replace('/', '-')}.onnx"
        folder = snapshot_download("rhasspy/piper-voices", allow_patterns=[f"{file}*"])
        for chunk in piper.PiperVoice.load(f"{folder}/{file}").synthesize(
            " ".join(text.split()), steady
        ):
            parts += chunk.audio_float_array, np.zeros(chunk.sample_rate // 2)
    sound = np.concatenate(parts) / 2
    noise = np.random.default_rng(0).standard_normal(len(sound)) * sound.std()
    soundfile.write(path, sound + noise * 10 ** (noise_decibels / 20), chunk.sample_rate)


def word_errors(said: str, heard: str) -> int:
    """The fewest words to change, add or drop."""
    a, b = (
        re.findall(r"[a-z0-9']+", x.lower().replace("harbor", "harbour")) for x in (said, heard)
    )
    row = list(range(len(b) + 1))
    for word in a:
        above, row = row, [row[0] + 1]
        for n, other in enumerate(b):
            row.append(min(above[n] + (word != other), above[n + 1] + 1, row[n] + 1))
    return row[-1]


def main() -> None:
    import faster_whisper
    from ctranslate2.converters import TransformersConverter

    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech", description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--noise", type=float, nargs="+", default=[-30, -10], help="in dB")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ours = Transcriber(arguments.model, precision="int8", threads=arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        converter = TransformersConverter(arguments.model, copy_files=["tokenizer.json"])
        converted = converter.convert(f"{folder}/peer", quantization="int8")
        peer = faster_whisper.WhisperModel(
            converted, compute_type="int8", cpu_threads=arguments.threads
        )

        def theirs(engine: faster_whisper.WhisperModel, **options: object) -> str:
            found, _ = engine.transcribe(str(path), "en", beam_size=1, temperature=0, **options)
            return "".join(x.text for x in found)

        path = Path(folder, "speech.wav")
        calls = {
            "Tensmith": lambda: ours.transcribe(path, language="en", temperature=0).text,
            "faster-whisper": partial(theirs, peer, condition_on_previous_text=False),
            "faster-whisper, batched": partial(
                theirs, faster_whisper.BatchedInferencePipeline(peer)
            ),
        }
        print("| Noise, dB | Engine | Seconds | Over ours | Word errors |\n" + "|---" * 5 + "|")
        for noise in arguments.noise:
            record(path, noise)
            errors = [word_errors(PASSAGE, call()) for call in calls.values()]
            times = [list(map(seconds, calls.values())) for _ in range(arguments.rounds)]
            medians = list(map(statistics.median, zip(*times, strict=True)))
            for name, median, count in zip(calls, medians, errors, strict=True):
                print(
                    f"| {noise:g} | {name} | {median:.2f} | {median / medians[0]:.2f} | {count} |",
                    flush=True,
                )
        print(f"{soundfile.info(path).duration:.0f} seconds, {len(PASSAGE.split())} words")


if __name__ == "__main__":
    main()
