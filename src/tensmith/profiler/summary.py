"""A profile added up, as the viewers show it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tensmith.errors import TensmithError
from tensmith.profiler import tree
from tensmith.profiler.hatchet import Profile
from tensmith.profiler.roofline import Roofline, measure_roofline
from tensmith.profiler.stacks import Names
from tensmith.profiler.tree import ProfileNode
from tensmith.runtime import host
from tensmith.runtime.threads import MAX_THREADS, default_threads


@dataclass(frozen=True)
class Totals:
    """A node, with the totals of all below it. Times are in seconds."""

    path: Names
    node: ProfileNode
    time: float = 0
    flops: float = 0
    bytes: float = 0
    floor: float = 0  # the least time that this machine could take
    children: list["Totals"] = field(default_factory=list)  # the slowest first

    @property
    def own_time(self) -> float:
        return self.node.number(tree.TIME) / 1e9

    @property
    def host_time(self) -> float:
        return self.node.number(tree.HOST_TIME) / 1e9

    @property
    def count(self) -> int:
        return round(self.node.number(tree.COUNT) or self.node.number(tree.ENTRIES))

    def rate(self, amount: float) -> float | None:
        return amount / self.time if amount > 0 and self.time else None

    def text(self, metric: str) -> str:
        return str(self.node.metrics.get(metric, ""))

    def walk(self) -> Iterator["Totals"]:
        waiting = [self]
        while waiting:
            yield (entry := waiting.pop())
            waiting += reversed(entry.children)


@dataclass(frozen=True)
class Filter:
    include: re.Pattern[str] | None = None
    exclude: re.Pattern[str] | None = None
    threshold: float = 0  # the share of all time that a node must have

    def apply(self, root: Totals) -> Totals:
        """Filters the tree. The remaining entries keep their totals."""
        return self._keep(root, self.threshold * root.time, self.include is None) or replace(
            root, children=[]
        )

    def shows(self, entry: Totals) -> bool:
        """Whether an entry matches the filter itself, and is not just the parent of a match."""
        names = (".".join(entry.path[:n]) for n in range(len(entry.path) + 1))
        return self.include is None or any(map(self.include.search, names))

    def _keep(self, entry: Totals, least: float, is_included: bool) -> Totals | None:
        name = ".".join(entry.path)
        if entry.path and ((self.exclude and self.exclude.search(name)) or entry.time < least):
            return None
        is_included = is_included or bool(self.include and self.include.search(name))
        children = [kept for x in entry.children if (kept := self._keep(x, least, is_included))]
        return replace(entry, children=children) if is_included or children else None


def roofline_for(profile: Profile) -> tuple[Roofline | None, str]:
    """This machine's roofline, if it applies to the profile, and a caption."""
    threads = min(profile.threads or MAX_THREADS, default_threads())
    if profile.device not in ("", host.processor()):
        return (
            None,
            f"No roofline: the profile is from {profile.device}, and this is {host.processor()}.",
        )
    widths = sorted({32, *(bits for node in profile.root.walk() for bits in _flops(node))})
    try:
        roofline = measure_roofline(widths, threads)
    except TensmithError as error:
        return None, f"No roofline: {error}"
    peaks = ", ".join(f"{rate / 1e9:.0f} in {bits} bits" for bits, rate in roofline.flops.items())
    fastest, slowest = (roofline.bandwidth(size) / 1e9 for size in (0, float("inf")))
    return roofline, (
        f"Roofline of this machine, with {threads} of its threads: GFLOP/s {peaks}; "
        f"GB/s from {fastest:.0f} in the first cache to {slowest:.0f} in memory."
    )


def summarise(node: ProfileNode, roofline: Roofline | None = None, path: Names = ()) -> Totals:
    children = [summarise(x, roofline, (*path, name)) for name, x in node.children.items()]
    children.sort(key=lambda child: -child.time)
    return Totals(
        path,
        node,
        node.number(tree.TIME) / 1e9 + sum(x.time for x in children),
        sum(_flops(node).values()) + sum(x.flops for x in children),
        node.number(tree.BYTES) + sum(x.bytes for x in children),
        (_floor(node, roofline) if roofline else 0) + sum(x.floor for x in children),
        children,
    )


def ranked(root: Totals) -> list[Totals]:
    """The steps, operators and scopes that have time of their own, the slowest first."""
    return sorted((x for x in root.walk() if x.own_time), key=lambda entry: -entry.own_time)


def _flops(node: ProfileNode) -> dict[int, float]:
    by_width = {bits: x for bits in tree.WIDTHS if (x := node.number(f"{tree.FLOPS}{bits}"))}
    return by_width or {32: node.number(tree.FLOPS)}


def _floor(node: ProfileNode, roofline: Roofline) -> float:
    """The roofline's least time. Weights load at the bandwidth for the whole model's size."""
    size, weights = node.number(tree.BYTES), node.number(tree.WEIGHT_BYTES)
    at_once = (size - weights) / max(1, node.number(tree.COUNT) or node.number(tree.ENTRIES))
    moving = max(
        weights / roofline.bandwidth(node.number(tree.MODEL_BYTES)),
        (size - weights) / roofline.bandwidth(at_once),
    )
    return max(moving, sum(flops / roofline.flops[bits] for bits, flops in _flops(node).items()))
