"""Writes and reads `.hatchet` files, which are Proton's. docs/profiler.md describes them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensmith.errors import TensmithError
from tensmith.profiler import tree
from tensmith.profiler.tree import ProfileNode, Value
from tensmith.runtime import host
from tensmith.runtime.encoding import brackets
from tensmith.runtime.files import mapped, replacing

MAX_BYTES = 256 << 20
MAX_DEPTH = 300  # of the tree

_ALWAYS = (tree.TIME, tree.HOST_TIME, tree.COUNT, tree.FLOPS, f"{tree.FLOPS}32", tree.BYTES)


@dataclass(frozen=True)
class Profile:
    root: ProfileNode
    device: str  # a CPU's name, a type of device such as CUDA, or nothing if the file does not say
    threads: int | None


def write_hatchet(path: Path, root: ProfileNode, threads: int, gpu: str = "") -> None:
    # A reader adds up only the metrics that the root has, and fails on a text among them.
    values = [pair for node in root.walk() for pair in node.metrics.items()]
    others = {tree.bare_name(name) for name, value in values if not tree.is_inclusive(name, value)}
    names = dict.fromkeys(tree.bare_name(name) for name, _ in values)
    sums = (*_ALWAYS, *(name for name in names if name not in others))
    root.metrics = dict.fromkeys(sums, 0) | root.metrics
    device = {"arch": host.architecture(), "processor": host.processor(), "num_sms": threads}
    devices = {"CPU": {"0": device}} | ({tree.GPU: {"0": {"processor": gpu}}} if gpu else {})
    text = json.dumps([_as_json(root), devices], separators=(",", ":"))
    with replacing(path) as file:
        file.write(text.encode())


def _as_json(node: ProfileNode) -> dict[str, Any]:
    bare = ProfileNode(node.name)
    for name, value in node.metrics.items():
        bare.add({tree.bare_name(name): value})
    return {
        "frame": {"name": node.name, "type": "function"},
        "metrics": bare.metrics,
        "children": [*map(_as_json, node.children.values())],
    }


def read_hatchet(path: Path) -> Profile:
    name = repr(str(path))
    try:
        data = mapped(path)
    except OSError as error:
        raise TensmithError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise TensmithError(f"cannot read {name}: it is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        return _parse(bytes(data))
    except TensmithError as error:
        raise TensmithError(f"{name} is not a profile: {error}") from None


def _parse(text: bytes) -> Profile:
    if text.startswith(b"PK"):
        raise TensmithError("if it is a compiled model, give it to `tensmith profile` first")
    if brackets(text)[1] > 2 * MAX_DEPTH + 3:
        raise TensmithError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise TensmithError("it is not JSON, or is cut short" if text else "it is empty") from None
    root = ProfileNode(tree.ROOT)
    match document:
        case {"traceEvents": _}:
            raise TensmithError("it is a trace, which Perfetto opens")
        case [{"frame": {"name": str(root.name)}} as first, *others]:
            _fill(root, first)
        case _:
            raise TensmithError("it holds no tree of frames")
    match others:
        case [{tree.GPU: {"0": {"processor": str(name)}}}]:
            return Profile(root, name, None)
        case [{"CPU": {"0": {"processor": str(name), "num_sms": int(threads)}}}] if threads > 0:
            return Profile(root, name, threads)
        case [dict(devices)]:
            return Profile(root, " and ".join(kind for kind in devices if kind != "CPU"), None)
    return Profile(root, "", None)


def _fill(node: ProfileNode, entry: dict[str, Any]) -> None:
    metrics, children = entry.get("metrics", {}), entry.get("children", [])
    if not isinstance(metrics, dict) or not isinstance(children, list):
        raise TensmithError(f"frame {node.name!r} has invalid metrics or children")
    node.add(dict(_metric(node, name, value) for name, value in metrics.items()))
    for child in children:
        match child:
            case {"frame": {"name": str(name)}}:
                _fill(node.at([name]), child)
            case _:
                raise TensmithError(f"a child of frame {node.name!r} has no name")


def _metric(node: ProfileNode, name: str, value: object) -> tuple[str, Value]:
    """A metric's name and value, normalised. Older versions of Proton capitalise names."""
    unit = re.fullmatch(r"time(?: \((ns|us|ms|s)\))?", name.lower())
    name = tree.COUNT if name == "Count" else name
    is_number = isinstance(value, int | float) and abs(value) < 1e100
    if unit:
        if not (isinstance(value, int | float) and is_number and value >= 0):
            raise TensmithError(f"frame {node.name!r} has a time of {str(value)[:40]}")
        return tree.TIME, value * tree.NANOSECONDS[unit[1] or "s"]
    return name, value if isinstance(value, int | float) and is_number else str(value)
