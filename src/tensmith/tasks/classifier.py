"""`Classifier`: labels for texts, pairs, tokens or images. docs/tasks.md is its manual."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensmith.errors import TensmithError
from tensmith.tasks.descriptions import ClassifierDescription
from tensmith.tasks.encoding.encoder import EncoderTask, scores_of
from tensmith.tasks.encoding.entities import AGGREGATIONS, Entity, entities_of, windows
from tensmith.tasks.encoding.inputs import pixels_for, tokens_for
from tensmith.tasks.encoding.tokens import TextSplitter, blocks_of, text_blocks


class Label(NamedTuple):
    label: str
    score: float


class Classifier(EncoderTask[ClassifierDescription]):
    """`source` is a Hugging Face name, a folder or a .tsm file."""

    _KIND = ClassifierDescription

    def __init__(
        self,
        source: Any,
        *,
        precision: str | None = None,
        threads: int | None = None,
        target: str = "native",
        calibration: Iterable[Any] | None = None,
    ) -> None:
        super().__init__(source, precision, threads, target, calibration=calibration)
        about = self._description
        self._splitter = None if about.image else TextSplitter(about)
        self._load_if_native(target)
        self.labels, self.takes_images = list(about.labels), bool(about.image)
        self.labels_tokens = len(self._result_shape) == 3

    def classify(self, inputs: Any, *, top_k: int | None = None) -> Any:
        """For each input its `Label`s, the best first. For one input, just those."""
        if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
            raise TensmithError(f"top_k must be a positive integer or None, got {top_k!r}")
        scores = self.scores(inputs)
        found = [
            [Label(self.labels[n], float(row[n])) for n in np.argsort(-row, stable=True)[:top_k]]
            for row in np.atleast_2d(scores)
        ]
        return found if scores.ndim == 2 else found[0]

    def scores(self, inputs: Any) -> np.ndarray:
        """`[inputs, labels]`, in the order of `labels`. For one input, `[labels]`."""
        if self.labels_tokens:
            raise TensmithError("the model labels tokens, and not whole texts: use entities()")
        if self._is_one(inputs):
            return np.asarray(self.scores([inputs])[0])
        logits = np.concatenate(
            [np.empty((0, len(self.labels)), np.float32), *self._logits(inputs)]
        )
        return scores_of(logits, self._description.function)

    def entities(self, texts: str | Iterable[str], *, aggregation: str = "simple") -> Any:
        """For each text its `Entity`s, in order. For one text, just those."""
        if not self.labels_tokens:
            raise TensmithError("the model does not label tokens: use classify()")
        if aggregation not in AGGREGATIONS:
            raise TensmithError(
                f"aggregation must be one of {', '.join(AGGREGATIONS)}, got {aggregation!r}"
            )
        if isinstance(texts, str):
            return self.entities([texts], aggregation=aggregation)[0]
        blocks = text_blocks(texts, "text", 256)
        return [found for block in blocks for found in self._entities(block, aggregation)]

    def _is_one(self, inputs: Any) -> bool:
        if not self.takes_images:
            return isinstance(inputs, str | Mapping)
        if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
            return inputs.ndim < 4
        return isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable)

    def _logits(self, inputs: Any) -> Iterator[np.ndarray]:
        if self._splitter:
            for block in blocks_of(inputs, "input"):
                yield self._engine.table(tokens_for(self._splitter, block))
        else:
            for block in blocks_of(inputs, "image", self._engine.most_rows):
                pixels = pixels_for(self._description.image or {}, block)
                yield self._engine.call({"pixel_values": pixels})

    def _entities(self, texts: list[str], aggregation: str) -> Iterator[list[Entity]]:
        assert self._splitter
        splitter, template = self._splitter, self._splitter.single
        encodings = list(map(splitter.whole, texts))
        parts = [(x.ids, list(windows(len(x), splitter.room))) for x in encodings]
        items = [template.fill(ids[x.start : x.stop]) for ids, own in parts for x, _ in own]
        results = iter(self._engine.run(items))
        for text, tokens, (ids, own) in zip(texts, encodings, parts, strict=True):
            logits = np.empty((len(ids), len(self.labels)), np.float32)
            for seen, labelled in own:
                logits[labelled] = next(results)[np.add(labelled, template.before - seen.start)]
            yield entities_of(text, tokens, scores_of(logits, "softmax"), self.labels, aggregation)
