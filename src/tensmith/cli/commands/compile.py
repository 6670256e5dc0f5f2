"""`tensmith compile`."""

import argparse
from contextlib import nullcontext

from tensmith.cli.deployment import Deployment, choose_outputs
from tensmith.cli.precision import read_lowering
from tensmith.cli.sources import parse_source
from tensmith.cli.terminal import progress, say
from tensmith.core.units import spell_bytes


def main(arguments: argparse.Namespace) -> None:
    source, lowering = parse_source(arguments.model), read_lowering(arguments)
    output, *headers = choose_outputs(arguments, source.name)
    deployment = Deployment(arguments.target, arguments.io)

    from tensmith.cli.models.build import build_checked
    from tensmith.frontend.calls import bind

    subject, compiled = build_checked(
        source,
        arguments.shapes,
        arguments.threads,
        lowering,
        arguments.verify,
        arguments.dump,
        deployment,
    )
    footprint = None
    with (
        progress(f"Writing {output}") if headers or arguments.target != "native" else nullcontext()
    ):
        if headers:
            vector = (
                bind(compiled._signature, *subject.inputs).tensors
                if arguments.test_vector
                else None
            )
            footprint = compiled.export(
                output, ram=arguments.ram, flash=arguments.flash, test_vector=vector
            )
        else:
            compiled.save(output)
    for line in str(footprint or "").splitlines():
        say(line)
    others = "".join(f", {header}" for header in headers)
    say(f"Wrote {output} ({spell_bytes(output.stat().st_size)}){others}.")
