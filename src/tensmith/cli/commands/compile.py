"""`tensmith compile`."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tensmith.cli.calibration.selection import Selection, read_selection
from tensmith.cli.deployment import Deployment, choose_outputs, npu_request, read_deployment
from tensmith.cli.precision import Narrowing, read_narrowing
from tensmith.cli.terminal import progress, say
from tensmith.core.units import spell_bytes
from tensmith.errors import TensmithError
from tensmith.models.sources import ModelSource, parse_source
from tensmith.runtime.tsm import write_artifact


def main(arguments: argparse.Namespace) -> None:
    deployment = read_deployment(arguments)
    if Path(arguments.model).suffix.lower() == ".pte":
        _finish(arguments, deployment)
    else:
        source = parse_source(arguments.model, arguments.prompt)
        (_for_npu if deployment.delegate else _for_cpu)(arguments, source)


def _for_cpu(arguments: argparse.Namespace, source: ModelSource) -> None:
    output, *headers = choose_outputs(arguments, source.name)
    _check_options(arguments)
    subject, compiled = _build(arguments, source, allows_optional=not headers)
    footprint = None

    from tensmith.frontends.torch.calls import bind

    is_slow = headers or arguments.target != "native"
    with progress(f"Writing {output}") if is_slow else nullcontext():
        if headers:
            vector = bind(compiled._signature, *subject.inputs).tensors
            limits = {"ram": arguments.ram, "flash": arguments.flash}
            footprint = compiled.export(
                output, test_vector=vector if arguments.test_vector else None, **limits
            )
        else:
            artifact = compiled._artifact()
            optional = artifact.with_signatures(lambda _, x: x.with_defaults(subject.defaults))
            write_artifact(optional, output)
    _conclude(footprint, output, *headers)


def _for_npu(arguments: argparse.Namespace, source: ModelSource) -> None:
    request = npu_request(arguments, source.name)
    _check_options(arguments)
    request.check()
    _, compiled = _build(arguments, source, allows_optional=False)
    with progress(f"Writing {request.path}"):
        options = {"ram": request.ram, "flash": request.flash, "deferred": request.deferred}
        report = compiled.export(request.path, **options, **vars(request.settings))
    _conclude(report, request.path)


def _finish(arguments: argparse.Namespace, deployment: Deployment) -> None:
    """Compiles a deferred `.pte` file for its NPU. This needs no PyTorch."""
    from tensmith.targets.npu.files import finish_deferred

    if not deployment.delegate or arguments.output is None:
        raise TensmithError("to finish a deferred .pte file, give --target, --delegate and -o")
    others = (arguments.shapes, arguments.threads, arguments.verify, arguments.dump, deployment.io)
    if (
        any(others)
        or deployment.require_full_delegation
        or read_narrowing(arguments) != Narrowing()
        or read_selection(arguments) != Selection()
        or arguments.prompt is not None
    ):
        raise TensmithError(
            "a deferred .pte file has its shapes, its scales and its regions already"
        )
    request = npu_request(arguments, "")
    with progress(f"Writing {request.path}"):
        report = finish_deferred(Path(arguments.model), request)
    _conclude(report, request.path)


def _check_options(arguments: argparse.Namespace) -> None:
    """Before torch is imported, and so with no data yet."""
    from tensmith.options import read_options

    narrowing = read_narrowing(arguments)
    batches = None if narrowing.calibration is None else ()
    read_options(**narrowing.options(batches), **vars(read_deployment(arguments)))


def _build(
    arguments: argparse.Namespace, source: ModelSource, allows_optional: bool
) -> tuple[Any, Any]:
    narrowing, deployment = read_narrowing(arguments), read_deployment(arguments)
    selection = read_selection(arguments)

    from tensmith.cli.build import build_checked

    return build_checked(
        source,
        arguments.shapes,
        arguments.threads,
        narrowing,
        selection,
        verify=arguments.verify,
        dump=arguments.dump,
        deployment=deployment,
        allows_optional=allows_optional,
    )


def _conclude(report: object, output: Path, *headers: Path) -> None:
    for line in str(report or "").splitlines():
        say(line)
    others = "".join(f", {header}" for header in headers)
    say(f"Wrote {output} ({spell_bytes(output.stat().st_size)}){others}.")
