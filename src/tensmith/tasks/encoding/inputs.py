"""Turns what a user hands to a task, be it texts, pairs or images, into an encoder's inputs."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.tasks.encoding.tokens import TextSplitter, Tokens, as_text

Named = Sequence[tuple[str, Any]]  # as `blocks_of` gives them


def tokens_for(splitter: TextSplitter, items: Named, prompt: str = "") -> list[Tokens]:
    """Each item is a text or a pair. To transformers' pipeline, an empty second text is none."""
    sides = [x if x[-1] else x[:1] for x in (_sides(item, name) for name, item in items)]
    singles = iter(splitter.texts([x[0] for x in sides if len(x) == 1], prompt))
    pairs = iter(splitter.pairs([x for x in sides if len(x) == 2], prompt))
    return [next(singles if len(x) == 1 else pairs) for x in sides]


def pixels_for(recipe: Mapping[str, Any], images: Named) -> np.ndarray:
    require("PIL", "images", "reading images")
    from tensmith.tasks.encoding.images import ImageRecipe

    return np.stack([ImageRecipe(**recipe).prepare(x, name) for name, x in images])


def _sides(item: object, name: str) -> list[str]:
    if isinstance(item, Mapping) and item.keys() in ({"text"}, {"text", "text_pair"}):
        return [as_text(item[key], name) for key in sorted(item)]
    if isinstance(item, tuple | list | np.ndarray) and len(item) == 2:
        return [as_text(x, f"each side of {name}") for x in item]
    if not isinstance(item, str):
        raise TensmithError(f"{name} must be a text or a pair of texts, got {reprlib.repr(item)}")
    return [as_text(item, name)]
