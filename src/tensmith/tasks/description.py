"""What a Generator's file holds beside its code and weights."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tensmith.errors import TensmithError

_SETTINGS, _TOKENIZER = "generator.json", "tokenizer.json"


@dataclass(frozen=True)
class Description:
    precision: str
    context: int  # the most tokens that the model takes
    page: int  # the tokens in a page of the KV cache
    generation_config: Mapping[str, Any]
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # for the template
    tokenizer: str | None = field(default=None, repr=False)

    @staticmethod
    def of(attachments: Mapping[str, bytes], name: str) -> "Description":
        if _SETTINGS not in attachments:
            raise TensmithError(f"{name} was not saved by a Generator: open it with tensmith.load")
        settings = json.loads(attachments[_SETTINGS])
        known = {k: v for k, v in settings.items() if k in Description.__annotations__}
        return Description(**known, tokenizer=attachments.get(_TOKENIZER, b"").decode() or None)

    def attachments(self) -> dict[str, bytes]:
        settings = asdict(self)
        texts = {
            _TOKENIZER: settings.pop("tokenizer"),
            _SETTINGS: json.dumps(settings, default=str),
        }
        return {name: text.encode() for name, text in texts.items() if text}
