"""Gives a decoder a paged KV cache, so that a call may bring any tokens of any sequences.

    attention(q, k, v)   ->   cache[pages, positions] = k, v;  attention(q, cache)

The cache is an argument that is updated in place, so the caller decides its size and who has
which page. All else in the model must treat each token by itself.
"""

from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import INT64, DType
from tensmith.core.origin import Origin
from tensmith.core.symbolic import Dimension, product, typical
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops import PANEL
from tensmith.graph.ops.decoding import PAGE, PageLayout
from tensmith.graph.rewrite import rewrite

MOST_PAGES = 256  # of a sequence. A longer sum would be taken in an order that its length decides.
_LARGEST_CACHE = 1 << 20  # pages


def with_kv_cache(graph: Graph, positions: Node, dtype: DType) -> Graph:
    """With the further inputs `pages` and `cache`, and the new cache as the last output."""
    layouts, stop = dict[Node, tuple[PageLayout, int]](), 0
    for node in (x for x in graph.nodes if isinstance(x.op, ops.CausalAttention)):
        _, keys, values = node.operands
        layout = PageLayout(*map(typical, (*keys.shape[1:], values.shape[2])))
        layouts[node], stop = (layout, stop), stop + layout.size
    own, total = Dimension("pages", 1, MOST_PAGES, 1), Dimension("cache", 1, _LARGEST_CACHE, 16)

    first = GraphBuilder()
    first.origins = (Origin("kv_cache"),)
    first.nodes, first.inputs = list(graph.inputs), list(graph.inputs)
    pages = first.input("pages", INT64, (positions.shape[0], own.expr))
    cache = first.input("cache", dtype, (total.expr, stop))
    roots = (positions, pages, cache, *_places(first, positions, pages, cache))
    first.nodes += (x for x in graph.nodes if x not in graph.inputs)
    first.origins = (Origin("kv_cache"),)
    last = first.apply("copy", cache)
    new: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.op, ops.CausalAttention):
            paged = _Cache(g, *layouts[node], *(new[x] for x in roots))
            new[cache] = paged.written(*operands[1:])
            return paged.attention(node.op, operands[0], new[cache])
        new[node] = new[cache] if node is last else g.add(node.op, *operands)
        return new[node]

    dimensions = (*graph.dimensions, own, total)
    return rewrite(first.finish([*graph.outputs, last], dimensions, graph.conditions), rule)


def _places(g: GraphBuilder, positions: Node, pages: Node, cache: Node) -> tuple[Node, Node]:
    """Where each token's page starts, and its place among the page's tokens."""
    position, count = g.term(positions), cache.shape[0]
    number = (position < 0).pick(-1, position.call("quotient", PAGE))
    page = g.term(g.take(pages, [g.iota(pages.shape[0]), number.value]))
    checked = g.checked(page.value, ((page >= 0) & (page < count)).value, "a page is out of range")
    parts = g.term(checked) * cache.shape[1], position & PAGE - 1
    start, token = (g.reshape(x.value, (positions.shape[0], 1, 1)) for x in parts)
    return start, token


@dataclass(frozen=True)
class _Cache:
    g: GraphBuilder
    layout: PageLayout
    offset: int  # of the layer in a page
    positions: Node
    pages: Node
    cache: Node
    start: Node
    token: Node

    def written(self, keys: Node, values: Node) -> Node:
        """Keys go element by element, and values in rows of a panel's width."""
        g, layout, start, token = self.g, self.layout, *map(self.g.term, (self.start, self.token))
        heads, padding = np.arange(layout.heads)[:, None], layout.value_pitch - layout.value_width
        in_page = (token & -PANEL) * layout.key_width + (token & PANEL - 1)
        pattern = self.offset + layout.key(heads, 0, np.arange(layout.key_width))
        cache = self._scatter(self.cache, start + in_page, pattern, keys)
        pattern = (
            self.offset + layout.value(heads, 0, np.arange(0, layout.value_pitch, PANEL))
        ) // PANEL
        rows = g.reshape(g.pad(values, [(0, padding)]), (values.shape[0], *pattern.shape, PANEL))
        first = (start + token * layout.value_pitch).call("quotient", PANEL)
        return self._scatter(cache, first, pattern, rows)

    def _scatter(self, cache: Node, first: Term, pattern: np.ndarray, updates: Node) -> Node:
        g, row = self.g, updates.shape[3:]
        table = g.reshape(cache, (cache.type.size // product(row), *row))
        places = (first + g.term(g.constant(pattern))).value
        new = g.add(ops.Scatter(None, False), table, g.cast(updates, cache.dtype), places)
        return g.reshape(new, cache.shape)

    def attention(self, op: ops.CausalAttention, queries: Node, cache: Node) -> Node:
        """Joins the pages' partial sums. One that is out of sight adds exact zeros."""
        g, width = self.g, self.layout.value_width
        offset = g.constant(np.array([self.offset], INT64))
        parts = g.add(
            ops.PagedAttention(op, self.layout), queries, cache, offset, self.positions, self.pages
        )
        peaks = g.term(g.slice(parts, 3, width + 1, 1))
        shares = (peaks - g.term(g.reduce("maximum", peaks.value, [2]))).call("exp")
        sums = g.reduce("add", (g.term(g.slice(parts, 3, 0, width + 1)) * shares).value, [2])
        result = g.apply("divide", g.slice(sums, 3, 0, width), g.slice(sums, 3, width, 1))
        return g.reshape(result, (*queries.shape[:2], width))
