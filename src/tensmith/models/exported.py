"""Models from `torch.export`."""

import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.export import ExportedProgram

from tensmith.errors import TensmithError
from tensmith.models.inputs import inputs_for
from tensmith.models.shapes import InputShape
from tensmith.models.subject import Inputs, Subject


def from_pt2(path: str, shapes: Sequence[InputShape]) -> Subject:
    problem = f"cannot read {path!r} as a file of torch.export.save"
    if not zipfile.is_zipfile(path):
        raise TensmithError(f"{problem}: it is of another kind, or cut short")
    # When a file will not load, PyTorch logs the cause with a traceback, and raises without it.
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep_cause)
    try:
        with Path(path).open("rb") as file:  # By its name, it would need the suffix .pt2.
            program = torch.export.load(file)
    except Exception as error:
        reason = str(causes[0] if causes else error).strip().partition("\n")[0]
        raise TensmithError(f"{problem}: {reason}") from None
    finally:
        logger.removeFilter(keep_cause)
    return from_program(program, shapes)


def from_program(
    program: ExportedProgram, shapes: Sequence[InputShape], inputs: Inputs | None = None
) -> Subject:
    eager = program.module()
    if inputs is None:
        carried = None if shapes else program.example_inputs
        inputs = Inputs(*carried) if carried else inputs_for(eager, shapes)
    return Subject(eager, inputs, program)
