"""Groups a float graph's primitives into the operations that NPUs have.

minimum(maximum(conv(pad(x), w) + b, 0), 6)   ->   CONVOLUTION(x), clamped to 0..6
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensmith.core.dtypes import FLOAT32, Array
from tensmith.core.origin import Origin
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.passes.fold_scales import channel_axis, is_channel_step
from tensmith.passes.quantised_values import known
from tensmith.targets.npu import activations, resizing

NO_CLAMP = (-math.inf, math.inf)
# These change no value, and are not worth a trip to the NPU by themselves.
MOVES = ("RESHAPE", "TRANSPOSE", "SLICE", "PAD", "CONCATENATION")

_BINARY = {"add": "ADD", "subtract": "SUB", "multiply": "MUL"}
_BINARY |= {"maximum": "MAXIMUM", "minimum": "MINIMUM"}
_UNARY = {"abs": "ABS", "exp": "EXP", "log": "LOG"}
_TAKE_A_CLAMP = ("CONVOLUTION", "FULLY_CONNECTED", "ADD", "SUB", "MUL")


@dataclass(frozen=True, eq=False)
class Operation:
    """An NPU operation, in PyTorch's axis order. With no kind, a node that no NPU computes."""

    kind: str | None
    operands: tuple[Node | Array, ...]
    nodes: tuple[Node, ...]  # that it does the work of, with its result last
    settings: activations.Settings = field(default_factory=dict)
    clamp: tuple[float, float] = NO_CLAMP
    obstacle: str = ""  # why it has no kind

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def reads(self) -> list[Node]:
        return [x for x in self.operands if isinstance(x, Node) and known(x) is None]

    @property
    def after(self) -> list[Node]:
        return [x for node in self.nodes for x in node.after if x not in self.nodes]

    @property
    def origins(self) -> tuple[Origin, ...]:
        """Its origins, with the one that it is known by first."""
        ordered = sorted(self.nodes, key=lambda node: isinstance(node.op, ops.Pad))
        return tuple(dict.fromkeys(x for node in ordered for x in node.origins)) or (
            Origin("copy"),
        )


def recognise(graph: Graph) -> list[Operation]:
    """The operations, in the graph's order. Padding that two share is part of both."""
    matcher, needed, found = _Matcher(graph), set(graph.outputs), list[Operation]()
    for node in reversed(graph.nodes):
        if node in needed and not isinstance(node.op, ops.Source) and known(node) is None:
            found.append(matcher.match(node))
            needed.update(found[-1].reads, found[-1].after)
    return found[::-1]


def _is(node: Node, function: str) -> bool:
    return node.op == ops.Elementwise(function)


def _unsupported(node: Node, obstacle: str) -> Operation:
    return Operation(None, node.operands, (node,), obstacle=obstacle)


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._users = graph.users()
        self._positions = {node: number for number, node in enumerate(graph.nodes)}
        self._seen = {*graph.outputs, *(x for node in graph.nodes for x in node.after)}

    def match(self, node: Node) -> Operation:
        if node.dtype != FLOAT32:
            return _unsupported(node, f"it gives {node.dtype}, and only float32 is quantised")
        composites = self._resize, self._softmax, self._average
        for rule in (*composites, self._activation, self._prelu, self._biased):
            for operation in rule(node):
                if self._are_hidden(operation.nodes):
                    return operation
        return _single(node)

    def _are_hidden(self, nodes: Sequence[Node]) -> bool:
        """Whether nothing else needs any but the last."""
        inner = (x for x in nodes[:-1] if not isinstance(x.op, ops.Pad))
        return all(x not in self._seen and set(self._users[x]) <= set(nodes) for x in inner)

    def _activation(self, node: Node) -> Iterator[Operation]:
        for source, nodes in reversed(
            list(activations.functions_of_one(node, self._positions.__getitem__))
        ):
            if not self._are_hidden(nodes) or not (found := activations.identify(source, nodes)):
                continue
            kind, settings = found
            if kind != "CLAMP":
                yield Operation(kind, (source,), tuple(nodes), settings)
                continue
            clamp = settings["low"], settings["high"]
            if self._are_hidden([source, *nodes]) and source.operands:
                maker = self.match(source)
                if maker.kind in _TAKE_A_CLAMP and maker.clamp == NO_CLAMP:
                    yield replace(maker, nodes=(*maker.nodes, *nodes), clamp=clamp)
            yield Operation(
                "RESHAPE" if clamp == NO_CLAMP else kind, (source,), tuple(nodes), clamp=clamp
            )

    def _prelu(self, node: Node) -> Iterator[Operation]:
        """Matches PReLU as PyTorch decomposes it, with a slope for each channel."""
        if not _is(node, "select"):
            return
        test, x, scaled = node.operands
        if _is(test, "less") and _is(scaled, "multiply") and x.type == node.type:
            slopes, is_sign = known(scaled.operands[0]), np.all(known(test.operands[0]) == 0)
            if is_sign and slopes is not None and test.operands[1] is x is scaled.operands[1]:
                yield Operation("PRELU", (x, slopes), (test, scaled, node))

    def _biased(self, node: Node) -> Iterator[Operation]:
        if _is(node, "add") and isinstance((x := node.operands[0]).op, ops.Conv | ops.MatMul):
            product, bias = _single(x), known(node.operands[1])
            takes_bias = product.kind in ("CONVOLUTION", "FULLY_CONNECTED")
            if takes_bias and bias is not None and is_channel_step(node, x, channel_axis(x)):
                settings = product.settings | {"bias": bias.reshape(-1)}
                yield replace(product, nodes=(*product.nodes, node), settings=settings)

    def _average(self, node: Node) -> Iterator[Operation]:
        if not _is(node, "divide") or (count := known(node.operands[1])) is None:
            return
        sums = node.operands[0]
        if sums.shape != node.shape or getattr(sums.op, "function", None) != "add":
            return
        if isinstance(sums.op, ops.Reduce):
            (x,) = sums.operands
            if np.all(count == x.type.size // (sums.type.size or 1)):
                yield Operation("MEAN", (x,), (sums, node), {"axes": sums.op.axes})
        elif isinstance(sums.op, ops.Pool) and np.all(count == sums.op.window.taps):
            pool = _sliding("AVERAGE_POOL_2D", sums, sums.op.window, 0)
            yield from [replace(pool, nodes=(*pool.nodes, node))] * bool(pool.kind)

    def _softmax(self, node: Node) -> Iterator[Operation]:
        """Matches `formulas.softmax`."""
        if not (_is(node, "multiply") and _is(weights := node.operands[0], "exp")):
            return
        (shifted,), inverse = weights.operands, node.operands[1]
        if not (_is(shifted, "subtract") and _is(inverse, "divide")):
            return
        (x, peak), (one, total) = shifted.operands, inverse.operands
        axes = peak.op.axes if isinstance(peak.op, ops.Reduce) else ()
        parts = [(y.op, *y.operands) for y in (peak, total)]
        expected = [(ops.Reduce("maximum", axes), x), (ops.Reduce("add", axes), weights)]
        if parts == expected and len(axes) == 1 and np.all(known(one) == 1):
            nodes = peak, shifted, weights, total, inverse, node
            yield Operation("SOFTMAX", (x,), nodes, {"axis": axes[0]})

    def _resize(self, node: Node) -> Iterator[Operation]:
        if not node.origins or "upsample" not in node.origins[-1].op:
            return
        nodes, sources = [node], set[Node]()
        for inner in nodes:  # which grows meanwhile
            for x in inner.operands:
                if x.origins == node.origins and known(x) is None:
                    nodes += [x] * (x not in nodes)
                elif known(x) is None:
                    sources.add(x)
        nodes.sort(key=self._positions.__getitem__)
        if len(sources) == 1 and (source := sources.pop()).dtype == FLOAT32:
            obstacle = "neither of TFLite's ways to resize gives these pixels"
            kind, settings = resizing.identify(source, nodes) or (None, {})
            yield Operation(kind, (source,), tuple(nodes), settings, obstacle=obstacle)


def _single(node: Node) -> Operation:
    def plain(kind: str, *operands: Node | Array, **settings: object) -> Operation:
        values = (
            x if isinstance(x, np.ndarray) or (value := known(x)) is None else value
            for x in operands
        )
        return Operation(kind, tuple(values), (node,), settings)

    x, second = node.operands[0], known(node.operands[-1])
    match node.op:
        case ops.MatMul() if second is None or node.operands[1].rank > 2:
            left, right, batch = (math.prod(y.shape[:-2]) for y in (*node.operands, node))
            if left != batch or right not in (1, batch):
                return _unsupported(node, "a product may broadcast only a single right matrix")
            return plain("BATCH_MATMUL", *node.operands)
        case ops.Conv() | ops.MatMul():
            if second is None:
                return _unsupported(node, "a convolution's weights must be constant")
            weights = np.broadcast_to(second, list(map(operator.index, node.operands[1].shape)))
            if isinstance(op := node.op, ops.Conv):
                return _sliding(
                    "CONVOLUTION", node, op.window, 0, weights=weights, groups=op.groups
                )
            return plain("FULLY_CONNECTED", x, weights=weights.T)
        case ops.Pool("maximum", window):
            return _sliding("MAX_POOL_2D", node, window, -math.inf)
        case ops.Pool("add", window):
            ones = np.ones((x.shape[1], 1, *window.size), FLOAT32)
            return _sliding("CONVOLUTION", node, window, 0, weights=ones, groups=len(ones))
        case ops.Reduce("maximum", axes) if x.rank in (3, 4) and min(axes) >= 2:
            size = tuple(x.shape[n] if n in axes else 1 for n in range(2, x.rank))
            steps = (1,) * len(size)
            return _sliding("MAX_POOL_2D", node, ops.Window(size, steps, steps), -math.inf)  # type: ignore[arg-type]
        case ops.Elementwise(function) if function in _BINARY:
            return plain(_BINARY[function], *node.operands)
        case ops.Elementwise(function) if function in _UNARY:
            return plain(_UNARY[function], x)
        case ops.Elementwise("divide") if second is not None and second.all():
            return plain("MUL", x, np.asarray(1 / second))
        case ops.Elementwise("negate"):
            return plain("MUL", x, np.array(-1, FLOAT32))
        case ops.Reshape() | ops.Elementwise("copy"):
            return plain("RESHAPE", x)
        case ops.Permute(axes):
            return plain("TRANSPOSE", x, axes=axes)
        case ops.Slice(axis, start, length, step):
            if step != 1 and length != 1:
                return _unsupported(node, "a slice must have a step of 1")
            return plain("SLICE", x, axis=axis, start=start)
        case ops.Pad(margins) if second is not None:
            return plain("PAD", x, margins=margins, fill=second.item())
        case ops.Concat(axis):
            return plain("CONCATENATION", *node.operands, axis=axis)
    return _unsupported(node, "the NPU has no such operator")


def _sliding(
    kind: str, node: Node, window: ops.Window, fill: float, **settings: object
) -> Operation:
    if len(window.size) > 2:
        return _unsupported(node, "a window may slide over one axis or two")
    if kind != "CONVOLUTION" and max(window.dilation) > 1:
        return _unsupported(node, "a pool must not be dilated")
    x, nodes = node.operands[0], [node]
    margins: Sequence[object] = ((0, 0),) * len(window.size)
    if (
        isinstance(pad := x.op, ops.Pad)
        and pad.margins[:2] == ((0, 0),) * 2
        and known(x.operands[1]) == fill
    ):
        x, nodes, margins = x.operands[0], [x, node], pad.margins[2:]
    return Operation(kind, (x,), tuple(nodes), {"window": window, "margins": margins, **settings})
