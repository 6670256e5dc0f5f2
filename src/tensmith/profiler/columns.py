"""The metrics that `view -m` shows, under the names that `proton-viewer` gives them."""

import math
import re
from collections.abc import Callable
from typing import TypeAlias

from tensmith.errors import TensmithError
from tensmith.profiler import tree
from tensmith.profiler.hatchet import Profile
from tensmith.profiler.stacks import Names
from tensmith.profiler.summary import roofline_for, summarise
from tensmith.profiler.tree import ProfileNode, Value

Column: TypeAlias = dict[Names, Value]  # by path; a node that lacks the metric is left out

_TIME = re.compile(r"(avg_)?(time|cpu_time)/(s|ms|us|ns)")
_RATE = re.compile(r"([gt]?)(byte|flop)(8|16|32|64|)/s")
_PREFIXES = {"": 1, "g": 1e9, "t": 1e12}


class Columns:
    """A metric that the root lists is inclusive: a node's value is the sum of all below it."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self.nodes = profile, dict[Names, ProfileNode]()  # parents come first
        self._collect((), profile.root)
        listed = profile.root.metrics
        names = dict.fromkeys(name for node in self.nodes.values() for name in node.metrics)
        self.inclusive = [
            name for name in names if name == tree.TIME or isinstance(listed.get(name), int | float)
        ]
        self.exclusive = [name for name in names if name not in self.inclusive]

    def column(self, metric: str) -> Column:
        metric = metric.strip().lower()
        if metric == "util":
            return self._utilisation()
        if match := _TIME.fullmatch(metric):
            times = _scaled(self._nanoseconds(match[2]), 1 / tree.NANOSECONDS[match[3]])
            return _combined(times, self._stored(tree.COUNT), _quotient) if match[1] else times
        if match := _RATE.fullmatch(metric):
            amounts = self._stored(f"{match[2]}s{match[3]}")
            rates = _combined(amounts, self._stored(tree.TIME), _quotient)
            return _scaled(rates, 1e9 / _PREFIXES[match[1]])
        if metric.endswith("/%"):
            name = self._find(metric.removesuffix("/%"))
            total = sum(node.number(name) for node in self.nodes.values())
            return _scaled(self._stored(name), 100 / total) if total else {}
        return self._stored(metric)

    def _collect(self, path: Names, node: ProfileNode) -> None:
        self.nodes[path] = node
        for name, child in node.children.items():
            if name.partition(":")[0] != tree.LAUNCH_METADATA:
                self._collect((*path, name), child)

    def _find(self, metric: str) -> str:
        for name in (*self.inclusive, *self.exclusive):
            if metric.lower() in (name.lower(), short_name(name)):
                return name
        raise TensmithError(f"the profile has no metric {metric!r}: --list shows those it has")

    def _stored(self, metric: str) -> Column:
        name = self._find(metric)
        if name in self.exclusive:
            return {path: x.metrics[name] for path, x in self.nodes.items() if name in x.metrics}
        sums = {path: node.number(name) for path, node in self.nodes.items()}
        for path in reversed(sums):
            if path:
                sums[path[:-1]] += sums[path]
        return dict(sums)

    def _nanoseconds(self, metric: str) -> Column:
        name = self._find(metric)
        unit = re.search(r"\((s|ms|us|ns)\)", name)
        if unit is None:
            raise TensmithError(f"the profile does not give the unit of {name!r}")
        return _scaled(self._stored(name), tree.NANOSECONDS[unit[1]])

    def _utilisation(self) -> Column:
        roofline, caption = roofline_for(self._profile)
        if roofline is None:
            raise TensmithError(f"util cannot be shown. {caption}")
        entries = summarise(self._profile.root, roofline).walk()
        return {x.path: x.floor / x.time for x in entries if x.time and not x.children}


def short_name(metric: str) -> str:
    """Without its unit, as in `time` for `time (ns)`."""
    return metric.partition("(")[0].strip().lower()


def difference(new: Column, old: Column) -> Column:
    """A node that one profile lacks counts as 0 there."""
    zeros: Column = dict.fromkeys((*new, *old), 0)
    return _combined(zeros | new, zeros | old, lambda a, b: a - b)


def _quotient(a: float, b: float) -> float:
    return a / b if b else math.nan


def _scaled(column: Column, factor: float) -> Column:
    return {path: x * factor for path, x in column.items() if isinstance(x, int | float)}


def _combined(left: Column, right: Column, function: Callable[[float, float], float]) -> Column:
    result: Column = {}
    for path, a in left.items():
        b = right.get(path)
        if isinstance(a, int | float) and isinstance(b, int | float):
            value = function(a, b)
            if not math.isnan(value):
                result[path] = value
    return result
