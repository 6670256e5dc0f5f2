"""Branches and loops, and the sequences and optionals that exist only while a graph is built."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensmith.core.dtypes import BOOL, INT64
from tensmith.core.symbolic import Size, maximum
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.shapes import concat, cut, squeeze, unsqueeze
from tensmith.frontends.onnx.operators.table import (
    Subgraph,
    Value,
    axis_in,
    filled,
    imports,
    tensors_in,
)
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import IllTyped, Node
from tensmith.graph.random import inner_keys

_MOST_UNROLLED = 1024
_ENDLESS = 1 << 62


def _received(inner: Builder, g: Builder, values: Sequence[Value]) -> list[Value]:
    return [
        [inner.receive(g, y) for y in x] if isinstance(x, list) else x and inner.receive(g, x)
        for x in values
    ]


def _only_tensors(values: Sequence[Any]) -> Sequence[Node]:
    if not all(isinstance(x, Node) for x in values):
        raise Unsupported("the data decides the length of a sequence")
    return values


def _known_flag(g: Builder, flag: Node) -> bool | None:
    is_known = flag in g.known and g.is_settled(g.known[flag])
    return bool(g.known[flag].item()) if is_known else None


def _item_or(g: Builder, x: Node, reason: str) -> Any:
    try:
        return g.item(x)
    except Unsupported:
        raise Unsupported(reason) from None


@imports("If", is_exact=True)
def _if(g: Builder, flag: Node, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    """Branches that differ in their shapes can be compiled only one at a time."""
    if _known_flag(g, flag) is None and not g.is_of_sizes(flag):
        try:
            with g.trial():
                return _branch(g, flag, then_branch, else_branch)
        except (Unsupported, IllTyped) as reason:
            taken = _item_or(g, flag, str(reason))
    else:
        taken = g.item(flag)
    branch = then_branch if taken else else_branch
    return tuple(branch.inline(g, (), branch.captured))


def _branch(g: Builder, flag: Node, *branches: Subgraph) -> tuple[Node, ...]:
    captured, inners, results = [x.captured for x in branches], [g.inner(), g.inner()], []
    for number, (inner, branch) in enumerate(zip(inners, branches, strict=True)):
        own = [_received(inner, g, values) for values in captured][number]
        results.append(_only_tensors(branch.inline(inner, (), own)))
    if [x.type for x in results[0]] != [x.type for x in results[1]]:
        raise Unsupported("its branches give different shapes, and the data decides which is taken")
    key = inner_keys(g.random, [inner.random for inner in inners])
    graphs = tuple(inner.finish(outputs) for inner, outputs in zip(inners, results, strict=True))
    passed = g.passed(tensors_in([*captured[0], *captured[1]]))
    return tuple(g.results(ops.Branch(graphs), g.scalar(flag), *passed, *key))


@imports("Loop", is_exact=True)
def _loop(g: Builder, *operands: Any, body: Subgraph) -> tuple[Value, ...]:
    """One whose shapes change from one iteration to the next is unrolled."""
    limit, flag, *carried = filled(operands, body.arity)
    try:
        with g.trial():
            return _rolled(g, body, limit, flag, _only_tensors(carried))
    except (Unsupported, IllTyped) as error:
        reason = str(error)
    count = _ENDLESS if limit is None else _item_or(g, limit, reason)
    rows: list[list[Any]] = []
    goes_on = g.literal(True, BOOL)
    while len(rows) < count and (flag is None or _item_or(g, goes_on if rows else flag, reason)):
        if len(rows) == _MOST_UNROLLED:
            raise Unsupported(f"{reason}, and it is too long to unroll")
        given = [g.literal(len(rows), INT64), g.literal(True, BOOL), *carried]
        results: list[Any] = body.inline(g, given, body.captured)
        goes_on, carried = results[0], results[1 : 1 + len(carried)]
        rows.append(results[1 + len(carried) :])
    stacks = (g.concat([unsqueeze(g, x, [0]) for x in each], 0) for each in zip(*rows, strict=True))
    return (*carried, *stacks)


def _rolled(
    g: Builder, body: Subgraph, limit: Node | None, flag: Node | None, carried: Sequence[Node]
) -> tuple[Node, ...]:
    inner = g.inner()
    inner.random.iteration = step = inner.input("", INT64, ())
    state = [inner.input("", x.dtype, x.shape) for x in carried]
    captured, most = _received(inner, g, body.captured), limit and inner.receive(g, g.scalar(limit))
    goes_on, *results = _only_tensors(
        body.inline(inner, [step, inner.literal(True, BOOL), *state], captured)
    )
    goes_on = inner.scalar(goes_on) if flag else inner.literal(True, BOOL)
    start = g.scalar(flag) if flag else g.literal(True, BOOL)
    count: Size | None = None
    if len(results) > len(state):
        if limit is None or not _known_flag(inner, goes_on):
            raise Unsupported("the data decides how many rows it gives")
        count = maximum(
            g.size(limit if _known_flag(g, start) else g.apply("select", start, limit, 0)), 0
        )
    elif limit and most:
        goes_on = (inner.term(goes_on) & (inner.term(step) + 1 < inner.term(most))).value
        start = (g.term(start) & (g.term(g.scalar(limit)) > 0)).value
    if [x.type for x in results[: len(state)]] != [x.type for x in state]:
        raise Unsupported("its shapes change from one iteration to the next")
    key = inner_keys(g.random, [inner.random])
    loop = ops.Loop((inner.finish([goes_on, *results]),), len(state), count)
    fixed = g.passed(tensors_in([*body.captured, limit and g.scalar(limit)]))
    return tuple(g.results(loop, start, *carried, *fixed, *key))


@imports("Scan", is_exact=True)
def _scan(
    g: Builder, *operands: Any, body: Subgraph, num_scan_inputs: int, **settings: Any
) -> tuple[Node, ...]:
    if g.opset >= 9:
        return _scan_once(g, operands, body, num_scan_inputs, **settings)
    if operands[0] is not None:
        raise Unsupported("sequence_lens, of opset 8, is not supported")
    examples = zip(*(_unstacked(g, x, 0) for x in operands[1:]), strict=True)
    each = (
        _scan_once(g, x, body, num_scan_inputs, settings.get("directions", ())) for x in examples
    )
    return tuple(
        g.concat([unsqueeze(g, x, [0]) for x in rows], 0) for rows in zip(*each, strict=True)
    )


def _scan_once(
    g: Builder,
    operands: Sequence[Node],
    body: Subgraph,
    count: int,
    scan_input_directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
) -> tuple[Node, ...]:
    def settings(
        axes: Sequence[int], directions: Sequence[int], each: Sequence[Node]
    ) -> Iterator[Any]:
        return zip(each, axes or [0] * len(each), directions or [0] * len(each), strict=True)

    def ordered(x: Node, is_reversed: int) -> Node:
        return g.slice(x, 0, x.shape[0] - 1, x.shape[0], -1) if is_reversed else x

    carried = operands[:-count]
    scanned = [
        ordered(g.move_axis(x, axis_in(x.rank, axis), 0), way)
        for x, axis, way in settings(scan_input_axes, scan_input_directions, operands[-count:])
    ]
    length, inner = scanned[0].shape[0], g.inner()
    scanned = [g.fitted(x, (length, *x.shape[1:])) for x in scanned]
    inner.random.iteration = step = inner.input("", INT64, ())
    state = [inner.input("", x.dtype, x.shape) for x in carried]
    rows = [inner.take(inner.receive(g, x), [step]) for x in scanned]
    results = _only_tensors(body.inline(inner, [*state, *rows], _received(inner, g, body.captured)))
    key = inner_keys(g.random, [inner.random])
    loop = ops.Loop((inner.finish([inner.literal(True, BOOL), *results]),), len(state), length)
    fixed = g.passed(tensors_in([*scanned, *body.captured]))
    finals = g.results(loop, g.literal(True, BOOL), *carried, *fixed, *key)
    stacks = settings(scan_output_axes, scan_output_directions, finals[len(state) :])
    return (
        *finals[: len(state)],
        *(g.move_axis(ordered(x, way), 0, axis_in(x.rank, axis)) for x, axis, way in stacks),
    )


def _unstacked(g: Builder, x: Node, axis: int) -> list[Node]:
    return [squeeze(g, y, [axis]) for y in _pieces(g, x, axis, 1)]


def _pieces(g: Builder, x: Node, axis: int, length: int) -> list[Node]:
    extent = g.item(g.literal(x.shape[axis], INT64))
    if length < 1 or extent > length * _MOST_UNROLLED:
        raise Unsupported(f"a sequence has {_MOST_UNROLLED} tensors at the most")
    return cut(g, x, axis, [min(length, extent - start) for start in range(0, extent, length)])


@imports("SplitToSequence", is_exact=True)
def _split(
    g: Builder, x: Node, split: Node | None = None, *, axis: int, keepdims: int
) -> list[Node]:
    axis = axis_in(x.rank, axis)
    if split is None:
        return _pieces(g, x, axis, 1) if keepdims else _unstacked(g, x, axis)
    return cut(g, x, axis, g.sizes(split)) if split.rank else _pieces(g, x, axis, g.item(split))


@imports("ConcatFromSequence", is_exact=True)
def _join(g: Builder, each: list[Node], axis: int, new_axis: int) -> Node:
    return concat(g, *(unsqueeze(g, x, [axis]) if new_axis else x for x in each), axis=axis)


@imports("SequenceInsert", is_exact=True)
def _insert(g: Builder, each: list[Node], x: Node, position: Node | None = None) -> list[Node]:
    place = len(each) if position is None else g.item(position)
    if abs(place) > len(each):
        raise Unsupported("its position is out of range")
    return [*each[:place], x, *each[place:]]


@imports("SequenceErase", is_exact=True)
def _erase(g: Builder, each: list[Node], position: Node | None = None) -> list[Node]:
    rest = list(each)
    del rest[-1 if position is None else g.item(position)]
    return rest


@imports("SequenceMap", is_exact=True)
def _map(g: Builder, *operands: Any, body: Subgraph) -> tuple[Any, ...]:
    calls = (
        [x[n] if isinstance(x, list) else x for x in operands] for n in range(len(operands[0]))
    )
    results = [body.inline(g, given, body.captured) for given in calls]
    return tuple([x[n] for x in results] for n in range(len(g.wanted)))


_PLAIN: dict[str, Callable[..., Value]] = {
    "Identity": lambda g, x=None: x,
    "Optional": lambda g, x=None, type=None: x,
    "OptionalGetElement": lambda g, x: x,
    "OptionalHasElement": lambda g, x=None: g.literal(x is not None, BOOL),
    "SequenceEmpty": lambda g, dtype=None: [],
    "SequenceConstruct": lambda g, *each: list(each),
    "SequenceAt": lambda g, each, position: each[g.item(position)],
    "SequenceLength": lambda g, each: g.literal(len(each), INT64),
}
for _name, _rule in _PLAIN.items():
    imports(_name, is_exact=True)(_rule)
