"""Finds the user's source line for an FX node, and reports what cannot be compiled."""

import os
import re
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import fx

from tensmith.core.origin import Origin, Problem, refusal
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.recurrent import NAMES

# PyTorch records only the frames of `forward` methods, so we note the user's line on each node.
SOURCE_NOTE = "tensmith_source"
COLUMN_NOTE = "tensmith_column"
TRAINING_NOTE = "tensmith_training"  # whether the innermost module around it is in training mode
AFTER_NOTE = "tensmith_after"  # in a node's `meta`: the nodes that it must follow
SOURCE_KEYS = ("custom", "nn_module_stack", "stack_trace")  # of `meta`, that give an origin

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_LAYERS = f"{Path(torch.nn.__file__).parent}{os.sep}"
_OURS = tuple(str(Path(__file__).parents[2] / package) for package in ("frontends", "language"))


class Unsupported(Exception):
    """An operator cannot be compiled with these arguments. The text says why."""


def origin_of(node: fx.Node, root: str) -> Origin:
    """`root` is the path that the user's model has in the module that was exported."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = stack[-1][0] if stack else ""
    module = "" if path == root else path.removeprefix(f"{root}.")
    noted = node.meta.get("custom", {}).get(SOURCE_NOTE)
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line, noted_module = noted or (*user_frame(frames), None)
    module = module if noted_module is None else noted_module
    name = NAMES.get(node.target) or getattr(node.target, "__name__", str(node.target))
    is_operator = isinstance(node.target, internals.Operator) and node.target not in NAMES
    column = node.meta.get("custom", {}).get(COLUMN_NOTE, 0)
    return Origin(str(node.target) if is_operator else name, module, file, line, column)


def user_frame(frames: Sequence[tuple[str, int | str | None]]) -> tuple[str, int]:
    """The innermost frame outside PyTorch or, for a model made of its layers alone, inside it."""
    frames = [frame for frame in frames if not frame[0].startswith((*_OURS, "<"))]
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH)]
    layers = [frame for frame in frames if frame[0].startswith(_LAYERS)]
    file, line = (outside or layers or [("", 0)])[-1]
    return file, int(line or 0)


def raised_at(error: BaseException) -> str:
    """For a message: ` at model.py:41`, or nothing where the user's line is unknown."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    position = Origin("", "", *user_frame(frames)).position
    return f" at {position}" if position else ""


def report(problems: Sequence[Problem]) -> TensmithError:
    return refusal("{count} cannot be compiled", problems)
