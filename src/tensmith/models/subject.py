"""A model together with inputs to compile it for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.export import ExportedProgram

from tensmith.models.shapes import InputShape

if TYPE_CHECKING:
    from tensmith.models.repository import Repository
    from tensmith.models.sentence import Pipeline


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Text(NamedTuple):
    """How strings become a model's inputs."""

    load_tokenizer: Callable[[], Any]  # which gives None where there is none
    takes_pairs: bool
    decoder_start: int | None  # the token that a decoder's input begins with


class Files(NamedTuple):
    """A transformers model, as it was loaded."""

    repository: "Repository"
    pipeline: "Pipeline | None"
    network: Any


@dataclass(frozen=True)
class Subject:
    eager: Callable[..., Any]
    inputs: Inputs
    exported: ExportedProgram | None = None  # compiled in place of `eager`, which was made from it
    remarks: tuple[str, ...] = ()  # what a user of the result has to know
    shapes: Sequence[InputShape] = ()  # that the first inputs were made from, if any were
    defaults: Mapping[str, int] = field(default_factory=dict)  # that fill the optional inputs
    # How the model's own files say that its inputs are prepared.
    text: Text | None = None
    load_image_settings: Callable[[], Mapping[str, Any]] = dict
    files: Files | None = None
