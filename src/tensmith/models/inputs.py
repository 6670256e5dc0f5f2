"""Generates inputs of given shapes, with values that a model accepts and does real work on."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tensmith.errors import TensmithError
from tensmith.models.shapes import InputShape
from tensmith.models.subject import Inputs


def inputs_for(model: Callable[..., Any], shapes: Sequence[InputShape]) -> Inputs:
    """Example inputs. Shapes without a name are passed by position, and the others by name."""
    signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    unnamed, named = split_by_name(shapes)
    try:
        bound = signature.bind(*unnamed, **named).arguments
    except TypeError as error:
        takes = f"the model takes ({', '.join(signature.parameters)})"
        problem = f"--input-shape does not fit: {error}" if shapes else "carries no shapes for them"
        raise TensmithError(
            f"{takes}, and {problem}\n"
            "Give --input-shape once for each input, as in --input-shape 1x3x224x224."
        ) from None
    parameters = {id(shape): name for name, shape in bound.items()}
    values = Values(model)
    return Inputs(
        tuple(values.make(replace(shape, name=parameters.get(id(shape)))) for shape in unnamed),
        {name: values.make(shape) for name, shape in named.items()},
    )


def split_by_name(shapes: Sequence[InputShape]) -> tuple[list[InputShape], dict[str, InputShape]]:
    named: dict[str, InputShape] = {}
    for shape in shapes:
        if shape.name in named:
            raise TensmithError(f"--input-shape names {shape.name!r} twice")
        if shape.name is not None:
            named[shape.name] = shape
    return [shape for shape in shapes if shape.name is None], named


class Values:
    """Seeded tensors for one model. What an input is for is told from its name."""

    def __init__(self, model: object, vocabulary: int | None = None) -> None:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        tables = (each for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        # There is no telling which table an integer indexes, so it must fit them all.
        self.indices = min((table.num_embeddings for table in tables), default=2)
        self.vocabulary = vocabulary or self.indices
        self.generator = torch.Generator().manual_seed(0)

    def make(self, wanted: InputShape) -> Tensor:
        name, shape = wanted.name or "", wanted.shape
        is_integer = name.endswith(("_ids", "_mask"))
        dtype: torch.dtype = getattr(torch, wanted.dtype or ("int64" if is_integer else "float32"))
        if shape and name.endswith("mask"):  # The last quarter is padding.
            values = torch.arange(shape[-1]) < shape[-1] - shape[-1] // 4
        elif shape and name.endswith("position_ids"):
            values = torch.arange(shape[-1])
        elif dtype.is_floating_point:
            values = torch.randn(shape, generator=self.generator)
        else:
            values = torch.randint(self._bound(name, dtype), shape, generator=self.generator)
        return values.to(dtype).expand(shape).contiguous()

    def _bound(self, name: str, dtype: torch.dtype) -> int:
        if dtype == torch.bool:
            return 2
        if dtype == torch.uint8:  # pixels, as PyTorch takes no such index
            return 256
        bound = self.vocabulary if name.endswith("input_ids") else self.indices
        return min(bound, torch.iinfo(dtype).max)
