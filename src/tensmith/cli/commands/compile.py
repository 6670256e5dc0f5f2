"""`tensmith compile`."""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.cli.compile_task import as_task, only_onnx, with_task
from tensmith.cli.deployment import check_deployment, choose_outputs, npu_request
from tensmith.cli.precision import compile_options, sets_precision
from tensmith.cli.terminal import progress, say
from tensmith.core.units import spell_bytes
from tensmith.errors import TensmithError
from tensmith.models.sources import ModelSource, parse_source
from tensmith.runtime.tsm import write_artifact

if TYPE_CHECKING:
    from tensmith.models.subject import Subject


def main(arguments: argparse.Namespace) -> None:
    check_deployment(arguments)
    if Path(arguments.model).suffix.lower() == ".pte":
        _finish(arguments)
    else:
        source = parse_source(arguments.model, arguments.prompt)
        (_for_npu if arguments.delegate else _for_cpu)(arguments, source)


def _for_cpu(arguments: argparse.Namespace, source: ModelSource) -> None:
    output, *headers = choose_outputs(arguments, source.name)
    compile_options(arguments)

    if task := None if headers else as_task(source, arguments):
        task.save(output)
        _conclude(None, output)
        return
    compiled, vector, subject = _build(source, arguments, allows_optional=not headers)
    footprint, is_slow = None, headers or arguments.target != "native"
    with progress(f"Writing {output}") if is_slow else nullcontext():
        if headers:
            limits = {"ram": arguments.ram, "flash": arguments.flash}
            footprint = compiled.export(
                output, test_vector=vector if arguments.test_vector else None, **limits
            )
        else:
            write_artifact(with_task(compiled._artifact(), subject, arguments), output)
    _conclude(footprint, output, *headers)


def _for_npu(arguments: argparse.Namespace, source: ModelSource) -> None:
    from tensmith.targets.npu.files import check_request

    npu, request = npu_request(arguments, source.name)
    compile_options(arguments)
    check_request(npu, request)

    compiled, *_ = _build(source, arguments, allows_optional=False)
    with progress(f"Writing {request.path}"):
        report = compiled._export(request)
    _conclude(report, request.path)


def _build(
    source: ModelSource, arguments: argparse.Namespace, allows_optional: bool
) -> tuple[Any, Sequence[Any], "Subject | None"]:
    """The compiled model, its example's tensors, and what was loaded of a PyTorch model."""
    if source.kind == "transformers" and (path := only_onnx(source)):
        source = replace(source, kind="onnx", location=str(path))
    if source.kind == "onnx":
        from tensmith.cli.build_onnx import build_onnx

        return *build_onnx(source, arguments), None

    from tensmith.cli.build import build_checked
    from tensmith.frontends.torch.calls import bind

    subject, compiled = build_checked(source, arguments, allows_optional)
    return compiled, bind(compiled._signature, *subject.inputs).tensors, subject


def _finish(arguments: argparse.Namespace) -> None:
    """Compiles a deferred `.pte` file for its NPU. This needs no PyTorch."""
    from tensmith.targets.npu.files import finish_deferred

    if not arguments.delegate or arguments.output is None:
        raise TensmithError("to finish a deferred .pte file, give --target, --delegate and -o")
    others = ("shapes", "kept", "threads", "verify", "dump", "io", "require_full_delegation")
    is_set = any(getattr(arguments, name) for name in others) or arguments.prompt is not None
    if is_set or sets_precision(arguments):
        raise TensmithError(
            "a deferred .pte file has its shapes, its scales and its regions already"
        )
    npu, request = npu_request(arguments, "")
    with progress(f"Writing {request.path}"):
        report = finish_deferred(Path(arguments.model), npu, request)
    _conclude(report, request.path)


def _conclude(report: object, output: Path, *headers: Path) -> None:
    for line in str(report or "").splitlines():
        say(line)
    others = "".join(f", {header}" for header in headers)
    say(f"Wrote {output} ({spell_bytes(output.stat().st_size)}){others}.")
