"""Lists where a program loads and stores, and makes it count the bytes that it moves there."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensmith.core.dtypes import INT32, INT64
from tensmith.core.machine import Machine
from tensmith.core.origin import Origin
from tensmith.core.symbolic import Size
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library import maths
from tensmith.runtime.observing import AccessSite

Access: TypeAlias = ir.Load | ir.Store


def find_sites(program: ir.Procedure, origins: Sequence[Sequence[Origin]]) -> list[AccessSite]:
    """`origins` are by step. Within one, sites are in the order of the source."""
    places = {
        _site(number, x, origins[number]): _origin(x, origins[number])
        for number, step in enumerate(program.steps)
        for kernel in ir.kernels_in(step)
        for statement in ir.walk(kernel.body)
        for x in _accesses(statement)
    }
    return sorted(places, key=lambda x: (x.step, places[x].line, places[x].column, x))


def _accesses(statement: ir.Statement | None) -> list[Access]:
    """An atomic update counts as a load and a store."""
    if not isinstance(statement, ir.Atomic):
        return [statement] if isinstance(statement, Access) else []
    load = ir.Load(statement.result, statement.buffer, statement.offset, statement.origin)
    store = ir.Store(statement.buffer, statement.offset, statement.result, statement.origin)
    return [load] if statement.function == "load" else [load, store]


def _origin(access: Access, origins: Sequence[Origin]) -> Origin:
    """A copy that no line asks for belongs to the step's first."""
    return next((x for x in (access.origin, *origins) if x and x.file), Origin(""))


def _site(step: int, access: Access, origins: Sequence[Origin]) -> AccessSite:
    direction = "LOAD" if isinstance(access, ir.Load) else "STORE"
    return AccessSite(
        step, _origin(access, origins).exact_position, access.buffer.space.name, direction
    )


def count_bytes(
    program: ir.Procedure,
    origins: Sequence[Sequence[Origin]],
    sites: Sequence[AccessSite],
    machine: Machine,
) -> ir.Procedure:
    counters = {site: counter for counter, site in enumerate(sites, len(program.steps))}

    def counted(step: int, launches: Sequence[ir.Launch]) -> Iterator[ir.Launch]:
        for x in launches:
            match x:
                case ir.Kernel():
                    yield _counting(x, lambda at: counters[_site(step, at, origins[step])], machine)
                case ir.If(flag, then, otherwise):
                    yield ir.If(flag, *(tuple(counted(step, arm)) for arm in (then, otherwise)))
                case ir.While():
                    yield replace(x, body=tuple(counted(step, x.body)))
                case ir.Bind():
                    yield x

    steps = tuple(tuple(counted(*step)) for step in enumerate(program.steps))
    return replace(program, steps=steps)


def _counting(
    kernel: ir.Kernel, counter_of: Callable[[Access], int], machine: Machine
) -> ir.Kernel:
    """A task counts in variables, and adds those to the call's counters as it ends."""
    totals: defaultdict[int, ir.Variable] = defaultdict(lambda: ir.Variable(INT64, False))

    def adding(counter: int, amount: Size, mask: ir.Register | None = None) -> ir.Block:
        k = KernelBuilder("", machine)
        value = k.from_index(amount)
        if mask:
            lanes = maths.across(k, "add", k.cast(mask, INT32))
            value = k.apply("multiply", k.cast(lanes, INT64), value)
        k.assign(totals[counter], k.apply("add", totals[counter], value))
        return k.finish().body

    def rewrite(block: ir.Block) -> Iterator[ir.Statement]:
        pending: defaultdict[int, Size] = defaultdict(int)  # one addition for a whole stretch
        for x in (*block, None):
            for at in _accesses(x):
                width = (at.result if isinstance(at, ir.Load) else at.value).dtype.itemsize
                if at.mask:
                    yield from adding(counter_of(at), width, at.mask)
                else:
                    lane = ir.lane_of(at.offset)
                    pending[counter_of(at)] += width * (lane.count if lane else 1)
            while pending and (x is None or isinstance(x, ir.Break)):
                yield from adding(*pending.popitem())
            if x:
                yield (
                    replace(x, body=tuple(rewrite(x.body)))
                    if isinstance(x, ir.For | ir.When)
                    else x
                )

    body = tuple(rewrite(kernel.body))
    starts = (ir.Assign(x, ir.Immediate(INT64, False, 0), declares=True) for x in totals.values())
    return replace(kernel, body=(*starts, *body, *(ir.Count(*pair) for pair in totals.items())))
