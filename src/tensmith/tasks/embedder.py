"""`Embedder`: a vector for each text. docs/tasks.md is its manual."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensmith.tasks.descriptions import EmbedderDescription
from tensmith.tasks.encoding.encoder import EncoderTask
from tensmith.tasks.encoding.tokens import TextSplitter, Tokens, choose_prompt, text_blocks


class Embedder(EncoderTask[EmbedderDescription]):
    """`source` is a Hugging Face name, a folder or a .tsm file."""

    _KIND = EmbedderDescription

    def __init__(
        self,
        source: Any,
        *,
        precision: str | None = None,
        threads: int | None = None,
        target: str = "native",
        calibration: Iterable[str] | None = None,
        pooling: str | None = None,
    ) -> None:
        super().__init__(
            source, precision, threads, target, calibration=calibration, pooling=pooling
        )
        about = self._description
        self._splitter = TextSplitter(about)
        self._load_if_native(target)
        self.width, self.max_length = int(self._result_shape[-1]), about.max_length
        self.prompts: Mapping[str, str] = dict(about.prompts)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> np.ndarray:
        """`[texts, width]`, or for one string `[width]`."""
        prompt = choose_prompt(self._description, prompt, prompt_name)
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], prompt=prompt)[0])
        parts = [self.run(self.tokenise(x, prompt=prompt)) for x in text_blocks(texts, "text")]
        return np.concatenate(parts) if parts else self.run([])

    def tokenise(
        self, texts: list[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> list[Tokens]:
        return self._splitter.texts(texts, choose_prompt(self._description, prompt, prompt_name))

    def run(self, items: list[Tokens]) -> np.ndarray:
        return self._engine.table(items)
