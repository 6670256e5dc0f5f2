"""Holds a reply to a JSON schema or a regular expression, through llguidance."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np
import tokenizers

from tensmith.errors import TensmithError
from tensmith.tasks.generation.settings import Settings

# With any white space allowed, a small model may write nothing else.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@lru_cache(2)
def _vocabulary(tokenizer: str, size: int, ends: Sequence[int]) -> Any:
    """A model may have more logits than its tokenizer has tokens, or fewer."""
    size = max(size, tokenizers.Tokenizer.from_str(tokenizer).get_vocab_size())
    return llguidance.LLTokenizer(tokenizer, n_vocab=size, eos_token=list(ends))


class Constraint:
    def __init__(self, settings: Settings, tokenizer: str, vocabulary: int) -> None:
        if not settings.eos_token_id:
            raise TensmithError("constrained output needs an eos_token_id to end with")
        self._size, self._name = (
            vocabulary,
            "regex" if settings.json_schema is None else "json_schema",
        )
        try:
            if (schema := settings.json_schema) is None:
                grammar = llguidance.LLMatcher.grammar_from_regex(settings.regex or "")
            else:
                schema = json.loads(schema) if isinstance(schema, str | bytes) else schema
                grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, _JSON_STYLE)
            tokens = _vocabulary(tokenizer, vocabulary, tuple(settings.eos_token_id))
        except (TypeError, ValueError) as error:
            raise TensmithError(f"{self._name} cannot be used: {error}") from None
        self._matcher = llguidance.LLMatcher(tokens, grammar, log_level=0)
        self._check()

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise TensmithError(f"{self._name} cannot be used: {self._matcher.get_error()[:1000]}")
