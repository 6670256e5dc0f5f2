"""A decoder's attention: as a model means it, and as it reads a paged KV cache."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensmith.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, Array
from tensmith.core.symbolic import Size, product
from tensmith.graph.ir import Op, Resolve, TensorType, require
from tensmith.graph.ops.packed import PANEL

PAGE = 512  # tokens
LOWEST = float(np.finfo(FLOAT32).min)

Place: TypeAlias = Any  # a size, or an array of numbers


@dataclass(frozen=True)
class CausalAttention(Op):
    """Of queries, keys and values of `[tokens, heads, width]`. Neighbouring heads share keys.

    It has no kernel: `graph/kv_cache.py` replaces it.
    """

    scale: float
    window: int | None = None  # how many tokens one sees, itself included
    softcap: float | None = None  # which the scores approach by a tanh

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, values = (x.shape for x in operands)
        require(all(x.dtype == FLOAT32 for x in operands), "all operands must be float32")
        require(keys[:2] == values[:2] and queries[::2] == keys[::2], "the extents must agree")
        require(queries[1] % keys[1] == 0, "each head of keys must serve equally many")
        return TensorType(FLOAT32, (*queries[:2], values[2]))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        queries, keys, values = operands
        result = np.empty((*queries.shape[:2], values.shape[2]), FLOAT32)
        for position, query in enumerate(queries):
            seen = slice(self.first_seen(position), position + 1)
            sums = self.partial_sums(query, keys[seen], values[seen])
            result[position] = sums[:, :-2] / sums[:, -2:-1]
        return result

    def first_seen(self, position: int) -> int:
        return max(position + 1 - self.window, 0) if self.window else 0

    def partial_sums(self, query: Array, keys: Array, values: Array) -> Array:
        """For each head: the weighted values, the weights' sum, and the score that weighs 1."""
        grouped = query.reshape(keys.shape[1], -1, query.shape[1]).astype(FLOAT64)
        scores = grouped @ keys.transpose(1, 2, 0) * self.scale
        scores = np.tanh(scores / self.softcap) * self.softcap if self.softcap else scores
        peak = scores.max(-1, keepdims=True, initial=LOWEST)
        weights = np.exp(scores - peak)
        parts = weights @ values.swapaxes(0, 1), weights.sum(-1, keepdims=True), peak
        return np.concatenate(parts, -1).reshape(len(query), -1)


@dataclass(frozen=True)
class PageLayout:
    """How one layer lies in a page of the cache.

    A head has its keys as packed weights, `[PAGE / PANEL, width, PANEL]`, and then its values.
    """

    heads: int
    key_width: int
    value_width: int

    @property
    def value_pitch(self) -> int:
        return self.value_width + -self.value_width % PANEL

    @property
    def size(self) -> int:
        return self.heads * PAGE * (self.key_width + self.value_pitch)

    def head(self, number: Place) -> Place:
        return number * (PAGE * (self.key_width + self.value_pitch))

    def key(self, head: Place, token: Place, column: Place) -> Place:
        return self.head(head) + (token // PANEL * self.key_width + column) * PANEL + token % PANEL

    def value(self, head: Place, token: Place, column: Place) -> Place:
        return self.head(head) + PAGE * self.key_width + token * self.value_pitch + column


@dataclass(frozen=True)
class PagedAttention(Op):
    """The `partial_sums` of each token over each page of its sequence, which threads share out.

    The operands are the queries, the cache of `[pages, elements]`, where the layer starts in a
    page, each token's position, and a row for each token with its sequence's pages. The last three
    must be in range. With the start as an operand, all layers have the same kernel.
    """

    attention: CausalAttention
    layout: PageLayout

    def infer(self, *operands: TensorType) -> TensorType:
        queries, cache, start, positions, pages = operands
        require(start == TensorType(INT64, (1,)), "the layer needs a start")
        tokens, heads, _ = queries.shape
        require(queries.dtype == FLOAT32 and cache.dtype in (FLOAT16, FLOAT32), "floats are needed")
        require(positions == TensorType(INT64, (tokens,)), "each token needs a position")
        require((pages.dtype, pages.shape[0]) == (INT64, tokens), "each token needs its pages")
        return TensorType(FLOAT32, (tokens, heads, pages.shape[1], self.layout.value_width + 2))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        (queries, cache, start, positions, pages), layout = operands, self.layout
        cache = cache[:, start.item() :]
        result = np.empty((*queries.shape[:2], pages.shape[1], layout.value_width + 2), FLOAT32)
        heads = np.arange(layout.heads)[:, None]
        for (row, number), page in np.ndenumerate(pages):
            first, stop = self.attention.first_seen(int(positions[row])), positions[row] + 1
            tokens = np.arange(*np.clip(np.array([first, stop]) - number * PAGE, 0, PAGE))
            keys = cache[
                page, layout.key(heads, tokens[:, None, None], np.arange(layout.key_width))
            ]
            places = layout.value(heads, tokens[:, None, None], np.arange(layout.value_width))
            sums = self.attention.partial_sums(queries[row], keys, cache[page, places])
            result[row, :, number] = sums
        return result

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        """As if the last page were half full."""
        keys = result.shape[2] * PAGE - PAGE // 2
        widths = self.layout.key_width + self.layout.value_width
        return 2 * product(result.shape[:2]) * keys * widths
