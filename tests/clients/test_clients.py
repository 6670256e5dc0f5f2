"""Programs that use ONNX Runtime, with only its import changed. Run `make test-clients`."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hub import skipping_without_hub
from huggingface_hub import snapshot_download

PIPER = """
import piper
voice = piper.PiperVoice.load(f"{folder}/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
quiet = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
chunks = voice.synthesize("The quick brown fox jumps over the lazy dog. Then it goes home.", quiet)
result = np.concatenate([chunk.audio_float_array for chunk in chunks])
"""
FASTEMBED = """
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
source = ModelSource(hf="Xenova/all-MiniLM-L6-v2")
TextEmbedding.add_custom_model("own", PoolingType.MEAN, True, source, 384, "onnx/model.onnx")
embedder = TextEmbedding("own", cache_dir=".", specific_model_path=folder)
result = np.array([*embedder.embed(["One text.", "And another, which is a good deal longer."])])
"""
SILERO = """
import torch
from silero_vad.utils_vad import OnnxWrapper
model = OnnxWrapper(f"{folder}/silero_vad.onnx", force_onnx_cpu=True)
sound = torch.sin(torch.arange(16000.0) ** 1.2 / 40)[None] / 4
result = torch.cat([model.audio_forward(sound, rate) for rate in (16000, 8000)], 1).numpy()
"""


def downloaded(repository, *patterns):
    with skipping_without_hub():
        return snapshot_download(repository, allow_patterns=list(patterns))


CLIENTS = {
    "piper": (PIPER, lambda: downloaded("rhasspy/piper-voices", "*/en_US-ljspeech-medium.onnx*")),
    "fastembed": (
        FASTEMBED,
        lambda: downloaded("Xenova/all-MiniLM-L6-v2", "*.json", "*/model.onnx"),
    ),
    "silero": (SILERO, lambda: Path(find_spec("silero_vad").origin).with_name("data")),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_gives_the_same_results(name, tmp_path):
    code, folder = CLIENTS[name][0], CLIENTS[name][1]()
    results = []
    for importing in ("import", "from tensmith.compat import"):
        head = f"import sys, numpy as np\n{importing} onnxruntime\nfolder = sys.argv[1]\n"
        script = f"{head}sys.modules['onnxruntime'] = onnxruntime{code}np.save('result', result)"
        subprocess.run([sys.executable, "-c", script, folder], cwd=tmp_path, check=True)
        results.append(np.load(tmp_path / "result.npy"))
    assert np.ptp(results[0]) > 1e-2
    np.testing.assert_allclose(results[1], results[0], rtol=0, atol=1e-3 * np.abs(results[0]).max())
