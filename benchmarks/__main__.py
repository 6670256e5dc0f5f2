"""Times Tensmith beside its peers. Run it on an otherwise idle machine."""

import argparse
import itertools
import json
import sys
from pathlib import Path

import torch
from rich.console import Console

from benchmarks import report
from benchmarks.compare import compare, tiny_call_seconds
from benchmarks.engines import ENGINES, OURS, Settings
from benchmarks.models import MODELS, UNTUNED
from tensmith.runtime.host import processor
from tensmith.runtime.threads import default_threads

PRECISIONS = ENGINES[OURS].precisions


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    everything = MODELS | UNTUNED
    parser.add_argument("--models", nargs="+", choices=everything, default=list(everything))
    parser.add_argument("--batch", type=int, choices=range(1, 33), default=1, metavar="N")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--turns", type=int, default=10, help="bursts of calls for each engine")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.turns) < 1:
        parser.error("--threads and --turns must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    return arguments


def main() -> int:
    """Fails only if Tensmith does. A peer's failure is a row of the table."""
    arguments = parse_arguments()
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 140)
    settings = Settings(arguments.threads)
    torch.set_num_threads(settings.threads)
    versions = report.versions(arguments.engines)
    console.print(f"{processor()}, {settings.threads} threads, batch {arguments.batch}")
    console.print(", ".join(f"{package} {version}" for package, version in versions.items()), "\n")

    comparisons = []
    for precision, model in itertools.product(arguments.precisions, arguments.models):
        # Plain lines, as a spinner's thread would compete with the engines.
        comparison = compare(
            model,
            arguments.engines,
            Settings(settings.threads, precision, arguments.batch),
            arguments.turns,
            announce=lambda stage: print(stage, file=sys.stderr),
        )
        console.print(report.engines_table(comparison))
        comparisons.append(comparison)

    tiny_call, failed = None, False
    if OURS in arguments.engines:
        console.print(report.summary_table(comparisons))
        console.print(*report.means(comparisons), sep="\n")
        failed = any(comparison.engines[OURS].failure for comparison in comparisons)
        if not failed:
            tiny_call = tiny_call_seconds(settings)
            console.print(f"A call to a tiny loaded model takes {tiny_call * 1e6:.1f} µs.")

    if arguments.json:
        figures = {
            "processor": processor(),
            "threads": settings.threads,
            "batch": arguments.batch,
            "versions": versions,
            "tiny_call_seconds": tiny_call,
            "models": [report.as_json(comparison) for comparison in comparisons],
        }
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
