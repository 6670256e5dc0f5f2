"""A model together with inputs to compile it for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.export import ExportedProgram

from tensmith.cli.shapes import InputShape


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Subject:
    eager: Callable[..., Any]
    inputs: Inputs
    exported: ExportedProgram | None = None  # compiled in place of `eager`, which was made from it
    remarks: tuple[str, ...] = ()  # what a user of the result has to know
    shapes: Sequence[InputShape] = ()  # that the first inputs were made from, if any were
    # How the model's own files say that its inputs are prepared.
    load_tokenizer: Callable[[], Any] | None = None
    image_settings: Mapping[str, Any] = field(default_factory=dict)
