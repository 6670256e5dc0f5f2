"""Loads a model from any kind of source."""

from collections.abc import Sequence

from tensmith.models.example import example
from tensmith.models.exported import from_pt2
from tensmith.models.factory import from_factory
from tensmith.models.shapes import InputShape
from tensmith.models.sources import ModelSource
from tensmith.models.subject import Subject


def load(source: ModelSource, shapes: Sequence[InputShape], allows_optional: bool) -> Subject:
    match source.kind:
        case "example":
            return example(shapes)
        case "exported":
            return from_pt2(source.location, shapes)
        case "file" | "module":
            return from_factory(source, shapes)
        case _:
            from tensmith.models.huggingface import from_transformers

            return from_transformers(source, shapes, allows_optional)
