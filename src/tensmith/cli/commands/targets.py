"""`tensmith targets`."""

import argparse

from tensmith.cli.terminal import say, show_table
from tensmith.errors import TensmithError
from tensmith.runtime.threads import resolve_threads


def main(arguments: argparse.Namespace) -> None:
    from tensmith.targets.choice import CPUS
    from tensmith.targets.cpu.compilers import find_compiler
    from tensmith.targets.cpu.isa import ISAS, native_isa
    from tensmith.targets.gpu.pipeline import GPU
    from tensmith.targets.npu.devices import NPUS

    chosen, threads = native_isa(), resolve_threads(None)
    try:
        compiler = str(find_compiler())
    except TensmithError as error:  # Without one, compiled models still run.
        compiler = str(error)
    show_table(
        ("instructions", "architecture", "float32 lanes", "runs here", ""),
        (
            (
                isa.name,
                isa.architecture or "any",
                str(isa.lanes),
                "yes" if isa.runs_here() else "no",
                "chosen" if isa == chosen else "",
            )
            for isa in ISAS
        ),
        figures=("float32 lanes",),
    )
    say()
    say(f"Targets: {', '.join(CPUS)}")
    say(f"With --delegate: {', '.join(NPUS)}")
    say(f"From Python only: {GPU}")
    say(f"C compiler: {compiler}")
    say(f"Default threads: {threads}")
