"""`Loop` and `Scan`."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tensmith.core.dtypes import BOOL, INT64
from tensmith.core.symbolic import at_most, maximum
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.branches import known_flag, only_tensors, received
from tensmith.frontends.onnx.operators.sequences import MOST_UNROLLED, unstacked
from tensmith.frontends.onnx.operators.shapes import unsqueeze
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

_ENDLESS = 1 << 62
_MOST_ROWS = 1 << 20  # that a loop which may stop sooner is given room for


def _item_or(g: Builder, x: Node, reason: str) -> Any:
    try:
        return g.item(x)
    except Unsupported:
        raise Unsupported(reason) from None


@imports("Loop", is_exact=True)
def _loop(g: Builder, *operands: Any, body: Subgraph) -> tuple[Value, ...]:
    """One whose shapes change from one iteration to the next is unrolled."""
    limit, flag, *carried = filled(operands, body.arity)
    try:
        with g.trial():
            return _rolled(g, body, limit, flag, only_tensors(carried))
    except (Unsupported, IllTyped) as error:
        reason = str(error)
    count = _ENDLESS if limit is None else _item_or(g, limit, reason)
    rows: list[list[Any]] = []
    goes_on = g.literal(True, BOOL)
    while len(rows) < count and (flag is None or _item_or(g, goes_on if rows else flag, reason)):
        if len(rows) == MOST_UNROLLED:
            raise Unsupported(f"{reason}, and it is too long to unroll")
        given = [g.literal(len(rows), INT64), g.literal(True, BOOL), *carried]
        results: list[Any] = body.inline(g, given, body.captured)
        goes_on, carried = results[0], results[1 : 1 + len(carried)]
        rows.append(results[1 + len(carried) :])
    stacks = (g.concat([unsqueeze(g, x, [0]) for x in each], 0) for each in zip(*rows, strict=True))
    return (*carried, *stacks)


def _rolled(
    g: Builder,
    body: Subgraph,
    limit: Node | None,
    flag: Node | None,
    carried: Sequence[Node],
    kept: Collection[int] = (),
) -> tuple[Node, ...]:
    """The `kept` ones of the carried values never change. TensorFlow passes its weights so."""
    inner, moving = g.inner(), [n for n in range(len(carried)) if n not in kept]
    inner.random.iteration = step = inner.input("", INT64, ())
    state = {n: inner.input("", carried[n].dtype, carried[n].shape) for n in moving}
    state |= {n: inner.receive(g, carried[n]) for n in kept}
    captured, limit = received(inner, g, body.captured), limit and g.scalar(limit)
    most, given = limit and inner.receive(g, limit), [state[n] for n in range(len(carried))]
    goes_on, *results = only_tensors(
        body.inline(inner, [step, inner.literal(True, BOOL), *given], captured)
    )
    if unchanged := [n for n in moving if results[n] is state[n]]:
        return _rolled(g, body, limit, flag, carried, [*kept, *unchanged])
    new, rows = [results[n] for n in moving], results[len(carried) :]
    if [x.type for x in new] != [carried[n].type for n in moving]:
        raise Unsupported("its shapes change from one iteration to the next")
    goes_on = inner.scalar(goes_on) if flag else inner.literal(True, BOOL)
    start = g.scalar(flag) if flag else g.literal(True, BOOL)
    may_stop = not (known_flag(inner, goes_on) and known_flag(g, start))
    count = maximum(g.size(limit), 0) if rows and limit else None
    if rows and (count is None or (may_stop and at_most(_MOST_ROWS, count))):
        raise Unsupported("the data decides how many rows it gives, and nothing limits that")
    if limit and most and (may_stop or not rows):
        goes_on = (inner.term(goes_on) & (inner.term(step) + 1 < inner.term(most))).value
        start = (g.term(start) & (g.term(limit) > 0)).value
    first = [carried[n] for n in moving]
    if count is not None and may_stop:  # It carries its stacks, and the number of their rows.
        first += [g.literal(0, INT64), *(g.full((count, *x.shape), 0, x.dtype) for x in rows)]
        _, *stacks = (inner.input("", x.dtype, x.shape) for x in first[len(moving) :])
        for _ in range(1 + len(rows)):
            inner.inputs.insert(1 + len(moving), inner.inputs.pop())
        inner.nodes = list(dict.fromkeys([*inner.inputs, *inner.nodes]))
        new.append(inner.apply("add", step, 1))
        new += [
            inner.add(ops.Scatter(None, False), *x, step) for x in zip(stacks, rows, strict=True)
        ]
    key = inner_keys(g.random, [inner.random])
    graph = inner.finish([goes_on, *new, *([] if may_stop else rows)])
    fixed = g.passed(tensors_in([*(carried[n] for n in kept), *body.captured, limit]))
    finals = g.results(
        ops.Loop((graph,), len(first), None if may_stop else count), start, *first, *fixed, *key
    )
    last, stacks = (
        dict(enumerate(carried)) | dict(zip(moving, finals, strict=False)),
        finals[len(moving) :],
    )
    if count is not None and may_stop:
        stacks = [g.slice(x, 0, 0, g.count(stacks[0], count)) for x in stacks[1:]]
    return *last.values(), *stacks


@imports("Scan", is_exact=True)
def _scan(
    g: Builder, *operands: Any, body: Subgraph, num_scan_inputs: int, **settings: Any
) -> tuple[Node, ...]:
    if g.opset >= 9:
        return _scan_once(g, operands, body, num_scan_inputs, **settings)
    if operands[0] is not None:
        raise Unsupported("sequence_lens, of opset 8, is not supported")
    examples = zip(*(unstacked(g, x, 0) for x in operands[1:]), strict=True)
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
    results = only_tensors(body.inline(inner, [*state, *rows], received(inner, g, body.captured)))
    key = inner_keys(g.random, [inner.random])
    loop = ops.Loop((inner.finish([inner.literal(True, BOOL), *results]),), len(state), length)
    fixed = g.passed(tensors_in([*scanned, *body.captured]))
    finals = g.results(loop, g.literal(True, BOOL), *carried, *fixed, *key)
    stacks = settings(scan_output_axes, scan_output_directions, finals[len(state) :])
    return (
        *finals[: len(state)],
        *(g.move_axis(ordered(x, way), 0, axis_in(x.rank, axis)) for x, axis, way in stacks),
    )
