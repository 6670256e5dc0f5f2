"""What ordering edges allow.

An edge from `a` to `b` means that `b` starts when `a` is done. The two may still share a kernel if
`b` reads `a` there, for then the edge holds element by element. Any other work may be fused and
moved as long as no cycle arises.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from tensmith.graph.ir import Node

Unit = TypeVar("Unit")


class Precedence(Generic[Unit]):
    """Which units of work must run later than which."""

    def __init__(self) -> None:
        self.later: defaultdict[Unit, set[Unit]] = defaultdict(set)

    def add(self, unit: Unit, later: Iterable[Unit]) -> None:
        self.later[unit].update(other for other in later if other is not unit)

    def leads(self, starts: Iterable[Unit], goal: Unit) -> bool:
        """Whether `goal` must wait for one of `starts`."""
        found = list(starts)
        seen = set(found)
        for unit in found:  # which grows meanwhile
            if unit is goal:
                return True
            found += self.later[unit] - seen
            seen |= self.later[unit]
        return False

    def joined(self, groups: Mapping[Unit, Unit]) -> "Precedence[Unit]":
        """With each unit replaced by the one that stands for its group."""
        result: Precedence[Unit] = Precedence()
        for unit, later in self.later.items():
            result.add(groups.get(unit, unit), (groups.get(other, other) for other in later))
        return result

    def arrange(self, units: Sequence[Unit]) -> list[Unit]:
        """The units in their given order, but each held back until it may run.

        Those on or behind a cycle are left out.
        """
        position = {unit: number for number, unit in enumerate(units)}
        waits = Counter(other for unit in units for other in self.later[unit])
        ready, result = [position[unit] for unit in units if not waits[unit]], []
        while ready:
            result.append(units[heapq.heappop(ready)])
            for other in self.later[result[-1]]:
                waits[other] -= 1
                if not waits[other]:
                    heapq.heappush(ready, position[other])
        return result


def data_keeps_order(earlier: Node, nodes: Sequence[Node]) -> bool:
    """Whether the source operators among `nodes` that must follow `earlier` all read it there."""
    readers = {earlier}
    for node in nodes:
        if not readers.isdisjoint(node.operands):
            readers.add(node)
    sources = {id(node.origins[-1]) for node in readers - {earlier}}
    return all(id(node.origins[-1]) in sources for node in nodes if earlier in node.after)
