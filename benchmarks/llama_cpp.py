"""llama.cpp as a peer: its converter and its own benchmarks, each at its best setting."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PROMPT, NEW_TOKENS, DEPTH = 512, 64, 2048
SEQUENCES, SHORT_PROMPT = 8, 128
CHUNKS = 8  # of `PROMPT` tokens, whose second halves the divergence is measured on


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path  # with `source` and `build`
    threads: int

    def convert(self, model: Path, path: Path) -> None:
        script = self.folder / "source" / "convert_hf_to_gguf.py"
        _output(sys.executable, script, model, "--outtype", "f32", "--outfile", path)

    def quantise(self, floats: Path, kind: str, path: Path) -> None:
        self._run("quantize", floats, path, kind)

    def rate(self, path: Path, prompt: int, new: int, depth: int = 0) -> float:
        """Tokens a second, with flash attention or without."""
        sizes = "-p", prompt, "-n", new, "-d", depth, "-r", 1 if prompt else 2
        options = "-m", path, "-t", self.threads, "-fa", "on,off", "-o", "json"
        return max(max(x["samples_ts"]) for x in json.loads(self._run("bench", *options, *sizes)))

    def batched_rate(self, path: Path, figure: str = "speed_tg") -> float:
        """Of the new tokens. The figure `speed` has the prompts' tokens and time too."""
        sizes = "-c", 4096, "-npp", SHORT_PROMPT, "-ntg", NEW_TOKENS, "-npl", SEQUENCES
        options = "-m", path, "-t", self.threads, "--output-format", "jsonl"
        texts = (self._run("batched-bench", *options, *sizes, "-fa", x) for x in ("on", "off"))
        return max(float(re.findall(rf'"{figure}": ([\d.]+)', text)[0]) for text in texts)

    def record_logits(self, floats: Path, text: Path, logits: Path) -> None:
        self._perplexity(floats, logits, "-f", text, "--chunks", CHUNKS)

    def divergence(self, path: Path, logits: Path) -> float:
        text = self._perplexity(path, logits, "--kl-divergence")
        return float(re.findall(r"Mean +KLD: +([\d.]+)", text)[0])

    def _perplexity(self, path: Path, logits: Path, *options: object) -> str:
        common = "-m", path, "-t", self.threads, "-c", PROMPT, "--kl-divergence-base", logits
        return self._run("perplexity", *common, *options)

    def _run(self, program: str, *options: object) -> str:
        return _output(self.folder / "build" / "bin" / f"llama-{program}", *options)


def _output(*command: object) -> str:
    spinning = os.environ | {"OMP_WAIT_POLICY": "active"}  # Sleeping at barriers costs it 4 times.
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=spinning)
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout or result.stderr
