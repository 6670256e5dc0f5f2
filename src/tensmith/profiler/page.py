"""Writes a profile as a self-contained HTML page."""

import importlib.resources
import json
from pathlib import Path
from typing import Any

from tensmith.profiler import tree
from tensmith.profiler.roofline import Roofline
from tensmith.profiler.summary import Totals
from tensmith.runtime.files import write_together


def write_page(
    path: Path, title: str, root: Totals, roofline: Roofline | None, caption: str, depth: int | None
) -> None:
    roofs = roofline and {"flops": dict(roofline.flops), "bandwidths": dict(roofline.bandwidths)}
    data = {"title": title, "caption": caption, "roofline": roofs, "root": _as_json(root, depth)}
    folder = importlib.resources.files("tensmith.profiler")
    page, script = (folder.joinpath(name).read_text("utf-8") for name in ("page.html", "page.js"))
    # Without a "<", no name can end the element that holds it. The script shows names only as text.
    text = json.dumps(data).replace("<", "\\u003c")
    write_together({path: page.replace("/*script*/", script).replace("/*data*/", text).encode()})


def _as_json(entry: Totals, depth: int | None) -> dict[str, Any]:
    is_cut = len(entry.path) == depth and bool(entry.children)
    return {
        "name": entry.node.name,
        **{key: getattr(entry, key) for key in ("time", "count", "flops", "bytes", "floor")},
        "own": entry.time if is_cut else entry.own_time,
        "host": 0 if is_cut else entry.host_time,
        "isLeaf": is_cut or not (entry.node.children or entry.host_time),
        **{key: entry.text(key) for key in (tree.SOURCE, tree.MODULES, tree.OPERATORS)},
        "children": [] if is_cut else [_as_json(child, depth) for child in entry.children],
    }
