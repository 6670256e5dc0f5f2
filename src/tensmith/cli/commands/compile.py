"""`tensmith compile`."""

import argparse
from pathlib import Path

from tensmith.cli.destination import check_destination
from tensmith.cli.precision import read_lowering
from tensmith.cli.sources import parse_source
from tensmith.cli.terminal import say, spell_bytes


def main(arguments: argparse.Namespace) -> None:
    source, lowering = parse_source(arguments.model), read_lowering(arguments)
    output: Path = arguments.output or Path(f"{source.name}.tsm")
    check_destination(output, ".tsm")

    from tensmith.cli.models.build import build_checked

    _, compiled = build_checked(
        source, arguments.shapes, arguments.threads, lowering, arguments.verify, arguments.dump
    )
    compiled.save(output)
    say(f"Wrote {output} ({spell_bytes(output.stat().st_size)}).")
