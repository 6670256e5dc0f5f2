"""What a task's file holds beside its code and weights. These fields are part of the format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar

from tensmith.errors import TensmithError

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True, kw_only=True)
class Description:
    TASK: ClassVar[str]

    precision: str
    tokenizer: str | None = field(default=None, repr=False)

    def attachments(self) -> dict[str, bytes]:
        settings = asdict(self)
        texts = {
            _TOKENIZER: settings.pop("tokenizer"),
            f"{self.TASK}.json": json.dumps(settings, default=str),
        }
        return {name: text.encode() for name, text in texts.items() if text}


@dataclass(frozen=True, kw_only=True)
class GeneratorDescription(Description):
    TASK = "generator"

    context: int  # the most tokens that the model takes
    page: int  # the tokens in a page of the KV cache
    generation_config: Mapping[str, Any]
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # for the template


@dataclass(frozen=True, kw_only=True)
class EncoderDescription(Description):
    max_length: int = 0  # in tokens, the special ones included
    truncation_side: str = "right"
    has_segments: bool = False  # whether the model is given the tokenizer's token_type_ids
    prompt: str = ""
    prompts: Mapping[str, str] = field(default_factory=dict)  # to choose from, in its place


@dataclass(frozen=True, kw_only=True)
class EmbedderDescription(EncoderDescription):
    TASK = "embedder"


@dataclass(frozen=True, kw_only=True)
class RerankerDescription(EncoderDescription):
    TASK = "reranker"

    function: str = "none"  # as a classifier's, for an activation that the code lacks


@dataclass(frozen=True, kw_only=True)
class ClassifierDescription(EncoderDescription):
    TASK = "classifier"

    labels: Sequence[str]
    function: str  # from logits to scores: "softmax", "sigmoid" or "none"
    image: Mapping[str, Any] | None = None  # the fields of an `ImageRecipe`


@dataclass(frozen=True, kw_only=True)
class TranscriberDescription(Description):
    TASK = "transcriber"

    rate: int  # samples in a second
    whisper: Mapping[str, Any] | None = None  # the fields of a `WhisperSettings`
    ctc: Mapping[str, Any] | None = None  # those of a `CtcSettings`


_KINDS = (
    GeneratorDescription,
    EmbedderDescription,
    RerankerDescription,
    ClassifierDescription,
    TranscriberDescription,
)


def read_description(attachments: Mapping[str, bytes], name: str) -> Description | None:
    """None for a file that holds a model of plain tensors."""
    for kind in _KINDS:
        if (text := attachments.get(f"{kind.TASK}.json")) is not None:
            try:
                known = {x.name for x in fields(kind)}
                settings = {k: v for k, v in json.loads(text).items() if k in known}
                return kind(**settings, tokenizer=attachments.get(_TOKENIZER, b"").decode() or None)
            except (AttributeError, TypeError, ValueError) as error:
                raise TensmithError(f"{name} is damaged: its {kind.TASK}.json: {error}") from None
    return None
