"""`Reranker`: how well each passage answers a query. docs/tasks.md is its manual."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tensmith.tasks.descriptions import RerankerDescription
from tensmith.tasks.encoding.encoder import EncoderTask, scores_of
from tensmith.tasks.encoding.tokens import TextSplitter, Tokens, as_text, choose_prompt, text_blocks


class Reranker(EncoderTask[RerankerDescription]):
    """`source` is a Hugging Face name, a folder or a .tsm file."""

    _KIND = RerankerDescription

    def __init__(
        self,
        source: Any,
        *,
        precision: str | None = None,
        threads: int | None = None,
        target: str = "native",
        calibration: Iterable[tuple[str, str]] | None = None,
    ) -> None:
        super().__init__(source, precision, threads, target, calibration=calibration)
        about = self._description
        self._splitter = TextSplitter(about)
        self._load_if_native(target)
        self.max_length = about.max_length

    def score(
        self,
        query: str,
        passages: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> np.ndarray:
        """`[passages]`, in their own order."""
        query = as_text(query, "query")
        prompt = choose_prompt(self._description, prompt, prompt_name)
        blocks = text_blocks([passages] if isinstance(passages, str) else passages, "passage")
        parts = [self.run(self.tokenise(query, block, prompt)) for block in blocks]
        return np.concatenate(parts) if parts else self.run([])

    def tokenise(self, query: str, passages: list[str], prompt: str | None = None) -> list[Tokens]:
        prompt = self._description.prompt if prompt is None else prompt
        return self._splitter.pairs([(query, x) for x in passages], prompt)

    def run(self, items: list[Tokens]) -> np.ndarray:
        return scores_of(self._engine.table(items), self._description.function)[:, 0]
