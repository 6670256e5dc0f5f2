"""Runs a 1x1 convolution before the upsampling that feeds it, where there are fewer pixels.

    conv(concat(upsample(a), b), w)   ->   upsample(conv(a, w[:, :n])) + conv(b, w[:, n:])

Upsampling mixes pixels and the convolution mixes channels, so the two commute. Feature pyramids
and the heads of segmenters are made of this.
"""

from functools import cache, partial, reduce
from itertools import accumulate
from typing import NamedTuple

from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import folded
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

_LEAST_SAVING = 24  # multiply-adds for each element of the result, which repay upsampling it
_ADD, _MULTIPLY = ops.Elementwise("add"), ops.Elementwise("multiply")


class _Image(NamedTuple):
    node: Node
    axis: int  # of its channels


def defer_upsampling(graph: Graph) -> Graph:
    users, ordered, new = graph.users(), graph.ordered_nodes(), dict[Node, Node]()

    @cache
    def inputs_of(x: _Image) -> list[_Image]:
        """What a step of resampling mixes. It is empty for any other node."""
        inputs = [] if x.node in ordered else _resampled(x)
        return inputs if len(set(map(source_of, inputs))) == 1 else []

    @cache
    def source_of(x: _Image) -> _Image:
        return source_of(inputs_of(x)[0]) if inputs_of(x) else x

    def pays(part: Node) -> bool:
        source = source_of(_Image(part, 1)).node
        kept = typical(source.type.size) / max(1, typical(part.type.size))
        return typical(part.shape[1]) * (1 - kept) >= _LEAST_SAVING

    def parts_of(x: Node) -> tuple[Node, ...]:
        is_joined = x.op == ops.Concat(1) and all(isinstance(y.shape[1], int) for y in x.operands)
        is_needed = x in graph.outputs or x in ordered or not all(map(_mixes_channels, users[x]))
        return x.operands if is_joined and not is_needed else (x,)

    def split(g: GraphBuilder, conv: Node, parts: tuple[Node, ...]) -> Node:
        weights = conv.operands[1].op
        assert isinstance(weights, ops.Constant)
        starts = list(accumulate((part.shape[1] for part in parts), initial=0))

        def convolve(x: Node, numbers: list[int]) -> Node:
            cuts = (ops.Slice(1, starts[n], parts[n].shape[1], 1) for n in numbers)
            own = folded(ops.Concat(1), *(folded(cut, weights.data) for cut in cuts))
            return g.add(conv.op, x, g.constant(own))

        @cache
        def hoisted(x: _Image, number: int) -> Node:
            if not (inputs := inputs_of(x)):
                result = convolve(g.move_axis(new[x.node], x.axis, 1), [number])
                return g.move_axis(result, 1, x.axis)
            others = (new[y] for y in x.node.operands[len(inputs) :])
            return g.add(x.node.op, *(hoisted(y, number) for y in inputs), *others)

        terms = [hoisted(_Image(part, 1), n) for n, part in enumerate(parts) if pays(part)]
        if rest := [n for n, part in enumerate(parts) if not pays(part)]:
            terms.append(convolve(g.concat([new[parts[n]] for n in rest], 1), rest))
        return reduce(partial(g.apply, "add"), reversed(terms))

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        parts = parts_of(node.operands[0]) if _mixes_channels(node) and node not in ordered else ()
        new[node] = split(g, node, parts) if any(map(pays, parts)) else g.add(node.op, *operands)
        return new[node]

    return rewrite(graph, rule)


def _mixes_channels(node: Node) -> bool:
    """Whether it is a convolution, with constant weights, of each pixel by itself."""
    return (
        isinstance(node.op, ops.Conv)
        and (node.op.groups, node.op.sums) == (1, None)
        and {*node.op.window.size, *node.op.window.stride} == {1}
        and isinstance(node.operands[1].op, ops.Constant)
    )


def _resampled(x: _Image) -> list[_Image]:
    """The first operands, if the node is linear in them and treats all channels alike."""
    node, axis = x
    if isinstance(node.op, ops.Permute):
        return [_Image(node.operands[0], node.op.axes[axis])]
    if isinstance(node.op, ops.Gather):
        takes_pixels = axis > 0 and [index.rank for index in node.operands[1:]] == [1]
        return [_Image(node.operands[0], axis)] if takes_pixels else []
    if node.op == _MULTIPLY and _is_tap(node):
        weight = node.operands[1]
        own = axis - node.rank + weight.rank
        return [_Image(node.operands[0], axis)] if own < 0 or weight.shape[own] == 1 else []
    if node.op == _ADD and all(y.type == node.type for y in node.operands):
        return [_Image(y, axis) for y in node.operands] if _is_tap(node.operands[1]) else []
    return []


def _is_tap(node: Node) -> bool:
    """Whether it is gathered pixels times their weights. Another factor could hide an overflow."""
    if node.op != _MULTIPLY or (x := node.operands[0]).type != node.type:
        return False
    return isinstance((x.operands[0] if isinstance(x.op, ops.Permute) else x).op, ops.Gather)
