"""Puts the measurements in words, tables and JSON."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Table

from benchmarks.compare import Comparison
from benchmarks.engines import ENGINES, OUR_FILE, OURS


def versions(engines: Iterable[str]) -> dict[str, str]:
    found = {}
    for package in ("torch", *(ENGINES[name].package for name in engines)):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    return found


def new_table(title: str, label: str, *figures: str) -> Table:
    table = Table(label, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    table.min_width = len(title)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def engines_table(comparison: Comparison) -> Table:
    floor = comparison.multiply_adds / comparison.peak
    title = (
        f"{comparison.model} in {comparison.precision}: {comparison.multiply_adds / 1e9:.2f} GMAC, "
        f"{floor * 1e3:.1f} ms at its peak of {comparison.peak / 1e9:.1f} GMAC/s"
    )
    table = new_table(title, "engine", "median ms", "turns, ms", "of peak", "error")
    failed = any(measured.failure for measured in comparison.engines.values())
    if failed:
        table.add_column("failure")
    for name, measured in comparison.engines.items():
        turns = [seconds * 1e3 for seconds in measured.turn_seconds]
        table.add_row(
            name,
            figure(measured.seconds and measured.seconds * 1e3, ".2f"),
            f"{min(turns):.1f}-{max(turns):.1f}" if turns else "-",
            figure(comparison.share_of_peak(name), ".0%"),
            figure(measured.error, ".2e"),
            *([measured.failure] if failed else []),
        )
    return table


def summary_table(comparisons: Iterable[Comparison]) -> Table:
    headings = (
        *("precision", "ms", "of peak", "fastest peer", "its time / ours", "/ our file's"),
        *("our error", "its error", "arena / live"),
    )
    table = new_table("Tensmith", "model", *headings)
    for comparison in comparisons:
        peer, ours = comparison.fastest_peer, comparison.engines[OURS]
        table.add_row(
            comparison.model,
            comparison.precision,
            figure(ours.seconds and ours.seconds * 1e3, ".3g"),
            figure(comparison.share_of_peak(OURS), ".0%"),
            peer or "-",
            *(figure(comparison.speed_over_fastest_peer(x), ".2f") for x in (OURS, OUR_FILE)),
            figure(ours.error, ".2g"),
            figure(comparison.engines[peer].error if peer else None, ".2g"),
            figure(comparison.arena_over_live, ".2f"),
        )
    return table


def means(comparisons: Iterable[Comparison]) -> Iterator[str]:
    ratios = defaultdict(list)
    for comparison in comparisons:
        if ratio := comparison.speed_over_fastest_peer(OURS):
            ratios[comparison.precision].append(ratio)
    for precision, each in ratios.items():
        yield f"{precision}: geometric mean {geometric_mean(each):.2f}, least {min(each):.2f}"


def as_json(comparison: Comparison) -> dict[str, Any]:
    return asdict(comparison) | {
        "fastest_peer": comparison.fastest_peer,
        "speed_over_fastest_peer": comparison.speed_over_fastest_peer(OURS),
        "share_of_peak": comparison.share_of_peak(OURS),
    }


def figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
