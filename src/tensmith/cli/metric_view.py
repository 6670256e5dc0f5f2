"""`tensmith view -l` and `-m`, which choose and filter as `proton-viewer` does."""

import argparse
import math
import re
from collections.abc import Collection

from tensmith.cli.terminal import say, show_table
from tensmith.errors import TensmithError
from tensmith.profiler.columns import Column, Columns, difference, short_name
from tensmith.profiler.hatchet import Profile, read_hatchet
from tensmith.profiler.stacks import Names, shortened_frame
from tensmith.profiler.tree import Value


def list_metrics(profile: Profile) -> None:
    columns = Columns(profile)
    for kind, names in (("inclusive", columns.inclusive), ("exclusive", columns.exclusive)):
        say(f"Available {kind} metrics:")
        for name in names:
            say(f"- {short_name(name)}")


def show_metrics(profile: Profile, arguments: argparse.Namespace) -> None:
    metrics: list[str] = arguments.metrics.split(",")
    source = Columns(profile)
    columns, paths = [source.column(metric) for metric in metrics], list(source.nodes)
    if arguments.diff:
        before = Columns(read_hatchet(arguments.diff))
        pairs = zip(columns, metrics, strict=True)
        columns = [difference(column, before.column(metric)) for column, metric in pairs]
        paths = _in_tree_order([*paths, *before.nodes])
    paths = _filtered(paths, profile.root.name, columns[0], arguments)

    def row(path: Names, indent: str) -> list[str]:
        name = shortened_frame(path[-1] if path else profile.root.name, arguments.format)
        return [*(_spelled(column.get(path)) for column in columns), indent + name]

    levels = math.inf if arguments.depth is None else max(1, arguments.depth)  # with the root's
    shown = [path for path in paths if len(path) < levels]
    show_table((*metrics, "tree"), [row(path, "  " * len(path)) for path in shown], metrics)
    if arguments.print_sorted:
        values = _numbers(columns[0])
        ranked = sorted(
            (path for path in paths if path and path in values), key=lambda x: -values[x]
        )
        say()
        show_table(
            (*metrics, f"sorted by {metrics[0]}"), [row(path, "") for path in ranked], metrics
        )


def _filtered(
    paths: list[Names], root: str, first: Column, arguments: argparse.Namespace
) -> list[Names]:
    def passes_through(path: Names, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, (root, *path)))

    if arguments.include:
        paths = _with_parents(paths, [x for x in paths if passes_through(x, arguments.include)])
    if arguments.exclude:
        paths = [path for path in paths if not passes_through(path, arguments.exclude)]
    if arguments.threshold:
        values = _numbers(first)
        large = [path for path in paths if abs(values.get(path, 0)) >= arguments.threshold]
        paths = _with_parents(paths, large)
    if not paths:
        raise TensmithError("no node of the profile passes the filters")
    return paths


def _with_parents(paths: list[Names], chosen: Collection[Names]) -> list[Names]:
    kept = {path[:length] for path in chosen for length in range(len(path) + 1)}
    return [path for path in paths if path in kept]


def _in_tree_order(paths: list[Names]) -> list[Names]:
    """Each path once and below its parent, with siblings in the order given."""
    places = {path: place for place, path in enumerate(dict.fromkeys(paths))}
    return sorted(places, key=lambda path: [places[path[: n + 1]] for n in range(len(path))])


def _numbers(column: Column) -> dict[Names, float]:
    return {path: value for path, value in column.items() if isinstance(value, int | float)}


def _spelled(value: Value | None) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if 0 < abs(value) < 0.1 else f"{value:.3f}"
    return "-" if value is None else str(value)
