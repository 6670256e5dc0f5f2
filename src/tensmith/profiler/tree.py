"""A profile's tree, and the names of its metrics."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

Value: TypeAlias = int | float | str | tuple[float, ...]

ROOT = "ROOT"

# Proton's names.
TIME, COUNT, FLOPS, BYTES = "time (ns)", "count", "flops", "bytes"
DEVICE_ID, DEVICE_TYPE = "device_id", "device_type"
GPU = "CUDA"  # as a type of device. PyTorch calls AMD's so too.
WIDTHS = (8, 16, 32, 64)  # There is a metric such as `flops32` for each.
CPU_TIME = "cpu_time (ns)"
LAUNCH_METADATA = "__proton_launch_metadata"  # what Proton's own hook ran, in its files
NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}
# A metric's name may end in its kind: inclusive, exclusive, or a property that is never added up.
_KIND = re.compile(r" *\((inc|exc|pty)\)$")
# Ours.
HOST_TIME = "host_time (ns)"  # the part of a scope's time that no step or operator accounts for
WEIGHT_BYTES = "weight_bytes"
MOVED_BYTES = "moved_bytes"  # as counted at a site, which is a child of its step
ENTRIES = "entries"  # into a scope
MODEL_BYTES = "model_bytes"  # of all the weights of a step's model
SOURCE, MODULES, OPERATORS = "source", "modules", "operators"

# Numbers that mean nothing when added to those of other nodes.
OWN = (ENTRIES, MODEL_BYTES)
# A scope may add to `flops` and `bytes`, as in Proton. `name` and `type` are columns in Hatchet.
RESERVED = re.compile(
    r"(?i)(host_)?time *(\(.*)?|count|device_(id|type)|entries|(model|weight)_bytes|name|type|node|"
)


class Launch(NamedTuple):
    """What a kernel's `launch_metadata` says of one launch."""

    name: str
    metrics: Mapping[str, Value]


@dataclass(eq=False)
class ProfileNode:
    """A node with its own metrics only. Readers add up those of its children."""

    name: str
    metrics: dict[str, Value] = field(default_factory=dict)
    children: dict[str, "ProfileNode"] = field(default_factory=dict)

    def at(self, names: Iterable[str]) -> "ProfileNode":
        """The node at the end of this path, which is made if it is missing."""
        node = self
        for name in names:
            node = node.children.get(name) or node.children.setdefault(name, ProfileNode(name))
        return node

    def add(self, metrics: Mapping[str, Value]) -> None:
        for name, value in metrics.items():
            old = self.metrics.get(name)
            if name == MODEL_BYTES or name.endswith("(pty)"):
                self.metrics[name] = value
            elif isinstance(value, int | float) and isinstance(old, int | float):
                self.metrics[name] = old + value
            elif isinstance(value, tuple) and isinstance(old, tuple):
                self.metrics[name] = tuple(a + b for a, b in zip_longest(old, value, fillvalue=0))
            else:
                self.metrics[name] = value

    def merge(self, other: "ProfileNode") -> None:
        self.add(other.metrics)
        for name, child in other.children.items():
            self.at([name]).merge(child)

    def walk(self) -> Iterator["ProfileNode"]:
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += node.children.values()

    def number(self, name: str) -> float:
        value = self.metrics.get(name, 0)
        return value if isinstance(value, int | float) else 0


def bare_name(metric: str) -> str:
    return _KIND.sub("", metric)


def is_inclusive(metric: str, value: Value) -> bool:
    """Whether a reader may add it up over a node's children."""
    is_own = metric in OWN or metric.endswith(("(exc)", "(pty)"))
    return isinstance(value, int | float) and not is_own


def work(count: int, flops: int, size: int, bits: int, on_gpu: bool = False) -> dict[str, Value]:
    """The metrics of a leaf that ran `count` times, all but its time."""
    return {
        COUNT: count,
        FLOPS: count * flops,
        f"{FLOPS}{bits if bits in WIDTHS else 32}": count * flops,
        BYTES: count * size,
        DEVICE_ID: "0",
        DEVICE_TYPE: GPU if on_gpu else "CPU",
    }
