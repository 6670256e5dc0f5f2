"""Runs an encoder on any number of inputs. Only those of one length share a call.

So no token is padding, and no mask is needed, in any architecture. Each row of a call is computed
by itself, which makes a result the same in every batch.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensmith.runtime.artifact import Artifact, choose_entry
from tensmith.runtime.signature import dtype_of
from tensmith.runtime.traces import Traces
from tensmith.tasks.descriptions import EncoderDescription
from tensmith.tasks.encoding.tokens import Tokens
from tensmith.tasks.task import Task

_TOKENS_PER_CALL = 512  # More would only push the activations out of the cache.
_CALLS_PER_THREAD = 4

Feed = Mapping[str, np.ndarray]
About = TypeVar("About", bound=EncoderDescription)


class Encoder:
    def __init__(self, artifact: Artifact, threads: int | None, has_segments: bool) -> None:
        self._traces = Traces(artifact, threads, choose_entry(artifact.entries))
        self._on_one_thread = Traces(artifact, 1, choose_entry(artifact.entries))
        self._signature = signature = self._traces.first.signature
        self._has_segments, rows = has_segments, signature.inputs[0].shape[0]
        self.most_rows = next((x.high for x in signature.sizes if x.name == rows), 1)
        self.width = int(signature.outputs[0].shape[-1])

    def run(self, items: Sequence[Tokens]) -> list[np.ndarray]:
        """Zeros for a text of no tokens, as only a tokenizer without special ones gives."""
        by_length, results = defaultdict(list), [np.zeros(self.width, np.float32)] * len(items)
        for number, item in enumerate(items):
            by_length[len(item.ids)].append(number)
        by_length.pop(0, None)
        parts: list[np.ndarray] = []
        for length, numbers in sorted(by_length.items(), reverse=True):
            rows = min(max(_TOKENS_PER_CALL // length, 1), self.most_rows)
            parts += np.array_split(numbers, -(-len(numbers) // rows))
        feeds = [feed_of([items[n] for n in part], self._has_segments) for part in parts]
        for part, batch in zip(parts, self._call_all(feeds), strict=True):
            for number, row in zip(part, batch, strict=True):
                results[number] = row
        return results

    def table(self, items: Sequence[Tokens]) -> np.ndarray:
        return np.array(self.run(items), np.float32).reshape(len(items), self.width)

    def call(self, feed: Feed) -> np.ndarray:
        return self._call(self._traces, feed)

    def _call_all(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        """Threads that have a call each never wait for one another. They share the last ones."""
        threads = self._traces.first.threads
        has_plenty = threads > 1 and len(feeds) >= _CALLS_PER_THREAD * threads
        count = len(feeds) - threads if has_plenty else 0
        with ThreadPoolExecutor(threads) as pool:  # which starts none until it has work
            apart = list(pool.map(partial(self._call, self._on_one_thread), feeds[:count]))
        return [*apart, *map(self.call, feeds[count:])]

    def _call(self, traces: Traces, feed: Feed) -> np.ndarray:
        inputs = [np.asarray(feed[x.name], dtype_of(x)) for x in self._signature.inputs]
        return traces.executables[traces.choose(inputs)].run(inputs)[0]


class EncoderTask(Task[About, Encoder]):
    def _load(self, threads: int | None) -> Encoder:
        return Encoder(self._artifact, threads, self._description.has_segments)

    @property
    def _result_shape(self) -> tuple[Any, ...]:
        entries = self._artifact.entries
        return entries[choose_entry(entries)].signature.outputs[0].shape


def feed_of(items: Sequence[Tokens], has_segments: bool) -> dict[str, np.ndarray]:
    """All that an encoder may take, for texts of one length."""
    ids, segments, unpooled = (np.array(x, np.int64) for x in zip(*items, strict=True))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": segments * has_segments,
        "pooling_mask": (np.arange(ids.shape[1]) >= unpooled[:, None]).astype(np.int64),
    }


def scores_of(logits: np.ndarray, function: str) -> np.ndarray:
    """Along the last axis."""
    if function == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(np.float32(0), -logits)))
    if function == "softmax":
        shares = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(shares / shares.sum(-1, keepdims=True))
    return logits
