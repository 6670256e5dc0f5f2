"""`tensmith view`."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tensmith.cli.metric_view import list_metrics, show_metrics
from tensmith.cli.terminal import say, show_table, spell_seconds
from tensmith.errors import TensmithError
from tensmith.profiler import tree
from tensmith.profiler.hatchet import Profile, read_hatchet
from tensmith.profiler.page import write_page
from tensmith.profiler.stacks import shortened_frame
from tensmith.profiler.summary import Filter, Totals, ranked, roofline_for, summarise
from tensmith.profiler.tree import ProfileNode
from tensmith.runtime.files import check_writable

_FIGURES = ("time", "share", "count", "GFLOP/s", "GB/s", "roofline")
_CHANGES = ("before", "after", "change", "ratio", "count")


def main(arguments: argparse.Namespace) -> None:
    path: Path = arguments.profile
    page = path.with_suffix(".html") if arguments.html is True and path.name else arguments.html
    if page and arguments.diff:
        raise TensmithError("--html shows one profile: leave out --diff")
    if page and (arguments.list or arguments.metrics is not None):
        raise TensmithError("--html has its own columns: leave out --list and --metrics")
    profile = read_hatchet(path)
    if arguments.list:
        list_metrics(profile)
        return
    if arguments.metrics is not None:
        show_metrics(profile, arguments)
        return
    profile = _with_short_frames(profile, arguments.format)
    wanted = Filter(arguments.include, arguments.exclude, arguments.threshold / 100)
    if arguments.diff:
        before = _with_short_frames(read_hatchet(arguments.diff), arguments.format)
        _show_changes(before, profile, wanted, arguments.depth, arguments.top)
        return
    if page:
        check_writable(page, ".html", ".htm")
    roofline, caption = roofline_for(profile)
    root = wanted.apply(summarise(profile.root, roofline))
    if page:
        write_page(page, path.name, root, roofline, caption, arguments.depth)
        say(f"Wrote {page}.")
        return
    rows = [
        (label, *_figures(entry, root), spell_seconds(entry.host_time) if entry.host_time else "")
        for label, entry in _outline(root, arguments.depth)
    ]
    show_table(("tree", *_FIGURES, "own host time"), rows, (*_FIGURES, "own host time"))
    say()
    rows = [
        (*_figures(_own_part(entry), root), _title(entry), *_source_and_modules(entry))
        for entry in ranked(root)
        if wanted.shows(entry)
    ]
    show_table((*_FIGURES, "ranked", "source", "fuses"), rows[: arguments.top], _FIGURES)
    say()
    _show_sites(root, arguments.top)
    say(caption)


def _with_short_frames(profile: Profile, form: str) -> Profile:
    """Siblings whose names become the same are joined."""

    def copy(source: ProfileNode, target: ProfileNode) -> ProfileNode:
        target.add(source.metrics)
        for name, child in source.children.items():
            copy(child, target.at([shortened_frame(name, form)]))
        return target

    return replace(profile, root=copy(profile.root, ProfileNode(profile.root.name)))


def _show_sites(root: Totals, top: int) -> None:
    sites = [(x.node.number(tree.MOVED_BYTES), x.path) for x in root.walk()]
    rows = [
        (f"{moved:,.0f}", path[-1], ".".join(path[:-1]))
        for moved, path in sorted(sites, key=lambda site: -site[0])
        if moved and path
    ]
    if rows:
        show_table(("bytes moved", "site", "step"), rows[:top], ("bytes moved",))
        say()


def _outline(entry: Totals, depth: int | None, indent: str = "") -> Iterator[tuple[str, Totals]]:
    """A module with nothing but one child shares that one's line."""
    names = [entry.node.name]
    while entry.path and len(entry.children) == 1 and not entry.node.metrics:
        if entry.children[0].time != entry.time or len(entry.path) == depth:
            break
        (entry,) = entry.children
        names.append(entry.node.name)
    yield indent + ".".join(names), entry
    for child in entry.children if len(entry.path) != depth else ():
        if child.time or tree.MOVED_BYTES not in child.node.metrics:  # Sites have their own table.
            yield from _outline(child, depth, indent + "  ")


def _own_part(entry: Totals) -> Totals:
    return Totals(entry.path, entry.node, entry.own_time) if entry.time != entry.own_time else entry


def _title(entry: Totals) -> str:
    return (".".join(entry.path) or entry.node.name) + " (host)" * bool(entry.host_time)


def _source_and_modules(entry: Totals) -> tuple[str, str]:
    """A step's first source line, and its first and last modules if it has several."""
    modules = entry.text(tree.MODULES).split(", ")
    if len(modules) > 3:
        modules = [modules[0], f"{len(modules) - 2} more", modules[-1]]
    return entry.text(tree.SOURCE).partition(", ")[0], ", ".join(modules) * (len(modules) > 1)


def _figures(entry: Totals, root: Totals) -> Sequence[str]:
    flops, size, floor = map(entry.rate, (entry.flops, entry.bytes, entry.floor))
    return (
        spell_seconds(entry.time),
        f"{entry.time / root.time:.1%}" if root.time else "",
        str(entry.count or ""),
        *(f"{rate / 1e9:.1f}" if rate else "" for rate in (flops, size)),
        f"{floor:.0%}" if floor else "",
    )


def _show_changes(old: Profile, new: Profile, wanted: Filter, depth: int | None, top: int) -> None:
    both = ProfileNode(new.root.name)
    both.merge(old.root)
    both.merge(new.root)
    root = wanted.apply(summarise(both))
    before, after = ({x.path: x for x in summarise(side.root).walk()} for side in (old, new))

    def pair(entry: Totals) -> list[Totals]:
        return [
            side.get(entry.path) or Totals(entry.path, ProfileNode("")) for side in (before, after)
        ]

    rows = [(label, *_changes(*pair(entry))) for label, entry in _outline(root, depth)]
    show_table(("tree", *_CHANGES), rows, _CHANGES)
    say()
    entries = sorted(
        filter(wanted.shows, ranked(root)),
        key=lambda entry: -abs(pair(entry)[1].own_time - pair(entry)[0].own_time),
    )
    rows = [(*_changes(*map(_own_part, pair(entry))), _title(entry)) for entry in entries[:top]]
    show_table((*_CHANGES, "ranked"), rows, _CHANGES)


def _changes(old: Totals, new: Totals) -> Sequence[str]:
    change = new.time - old.time
    return (
        *(spell_seconds(entry.time) if entry.time else "-" for entry in (old, new)),
        ("-" if change < 0 else "+") + spell_seconds(abs(change)),
        f"{new.time / old.time:.2f}" if old.time and new.time else "",
        str(new.count or "") if old.count == new.count else f"{old.count} -> {new.count}",
    )
