"""Chooses the next token from a decoder's logits, by the rules and in the order of transformers."""

import math

from tensmith.core.dtypes import FLOAT32, INT64, UINT8
from tensmith.core.origin import Origin
from tensmith.core.shapes import LARGEST_EXTENT
from tensmith.core.symbolic import Dimension, typical
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node

_SEEN, _BANNED = 1, 2
_USUAL_TOP_K = 50


def with_sampling(graph: Graph) -> Graph:
    """The first output is logits of `[rows, vocabulary]`. Before it come each row's token and its
    log-probability. The further inputs are:

    marks      for each logit: 1 if the penalty applies to it, and 2 or 3 if it is banned
    settings   for each row: the repetition penalty, the temperature, top-p, min-p and top-k
    noise      Gumbel's, for as many candidates as the largest top-k
    biased     places among all the logits, and
    biases     what is added to each, after the penalty
    """
    g, logits = GraphBuilder.continuing(graph), graph.outputs[0]
    g.origins = (Origin("sample"),)
    rows, vocabulary = logits.shape[0], typical(logits.shape[1])
    top_k = Dimension("top_k", 1, vocabulary, min(_USUAL_TOP_K, vocabulary))
    marks = g.term(g.input("marks", UINT8, logits.shape))
    settings = g.input("settings", FLOAT32, (rows, 5))
    noise = g.term(g.input("noise", FLOAT32, (rows, top_k.expr)))
    count = Dimension("biases", 1, LARGEST_EXTENT, 1)
    biased, biases = (
        g.input("biased", INT64, (count.expr,)),
        g.input("biases", FLOAT32, (count.expr,)),
    )
    penalty, temperature, top_p, min_p, own_k = (
        g.term(g.slice(settings, 1, n, 1)) for n in range(5)
    )

    def picked(table: Node, columns: Node) -> Node:
        return g.take(table, [g.iota(rows, 1), columns])

    def along_row(function: str, x: Term) -> Term:
        return g.term(g.reduce(function, x.value, [1]))

    raw = g.term(logits)
    scores = marks.equals(_SEEN).pick((raw < 0).pick(raw * penalty, raw / penalty), raw)
    scores = (marks < _BANNED).pick(scores, -math.inf)
    flat = g.add(ops.Scatter("add", False), g.flat(scores.value), biases, biased)
    scores = g.term(g.reshape(flat, logits.shape))
    candidates = g.add(ops.Order(True, top_k.expr), scores.value)
    best = g.term(picked(scores.value, candidates))
    below = (best - g.term(g.slice(best.value, 1, 0, 1))) / temperature
    rank = g.term(g.iota(top_k.expr))
    is_candidate = rank.to(FLOAT32) < own_k
    shares = is_candidate.pick(below.call("exp"), 0)
    # A running sum ends the same however many zeros the other rows' top-k has added.
    running = g.add(ops.Scan("add", 1), shares.value)
    before, whole = g.term(running) - shares, g.term(g.slice(running, 1, top_k.expr - 1, 1))
    stays = ((before < top_p * whole) | (top_p >= 1)) & (shares >= min_p) & is_candidate
    drawn = (stays | rank.equals(0)).pick(below + noise, -math.inf)
    token = picked(candidates, g.add(ops.Order(True, 1), drawn.value))

    peak = along_row("maximum", raw)
    total = along_row("add", (raw - peak).call("exp")).call("log")
    log_probability = g.term(picked(logits, token)) - peak - total
    results = [g.reshape(x, (rows,)) for x in (token, log_probability.value)]
    return g.finish([*results, *graph.outputs], (*graph.dimensions, top_k, count), graph.conditions)
