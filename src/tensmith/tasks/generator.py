"""`Generator`: text from a language model. docs/generation.md is its manual."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.tasks.descriptions import GeneratorDescription
from tensmith.tasks.generation.continuation import Continuation, Reply
from tensmith.tasks.generation.decoding import Batch, decode
from tensmith.tasks.generation.networks import (
    MOST_WANTED,
    Choosing,
    Decoder,
    EncoderDecoder,
    Network,
    Request,
)
from tensmith.tasks.generation.settings import Settings, read_settings
from tensmith.tasks.task import Task

if TYPE_CHECKING:
    from tensmith.tasks.generation.text import Tokenizer

__all__ = ["Generator", "Reply"]

_USUAL_CONTEXT = 8192
_MOST_CHARACTERS = 1000  # for each token of the context. A longer text is refused unread.


class TooLong(TensmithError):
    """A prompt does not fit the context."""


class Generator(Task[GeneratorDescription, Network]):
    """`source` is a Hugging Face name, a folder, a .gguf or .tsm file, or a transformers model."""

    _KIND = GeneratorDescription

    def __init__(
        self,
        source: Any,
        *,
        precision: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        tokenizer: Any = None,
        target: str = "native",
    ) -> None:
        if context is not None and not (_is_integer(context) and context > 0):
            raise TensmithError(f"context must be a positive number of tokens, got {context!r}")
        super().__init__(source, precision, threads, target, tokenizer=tokenizer)
        about, self._opened_with["context"] = self._description, context
        if context and context > about.context:
            raise TensmithError(f"the model takes {about.context} tokens at most, not {context}")
        self.context = int(context or min(about.context, _USUAL_CONTEXT))
        self._load_if_native(target)
        self._tokenizer = None
        if about.tokenizer:
            for package in ("tokenizers", "jinja2"):
                require(package, "text", "generating text")
            from tensmith.tasks.generation.text import Tokenizer

            self._tokenizer = Tokenizer(about)

    def _load(self, threads: int | None) -> Network:
        if "encode" in self._artifact.entries:
            return EncoderDecoder(self._artifact, threads, self.context)
        return Decoder(self._artifact, threads, self.context, self._description.page)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return bool(self._description.chat_template)

    def generate(self, prompt: Any, **options: Any) -> Any:
        """A `Reply` to a text, token ids or chat messages. A list of those gives a list."""
        settings, prompt = self._settings(options), _plain(prompt)
        is_batch = isinstance(prompt, list) and any(isinstance(x, str | list) for x in prompt)
        sequences = [self._start(x, settings) for x in (prompt if is_batch else [prompt])]
        for _ in decode(self._engine, sequences):
            pass
        return [x.reply for x in sequences] if is_batch else sequences[0].reply

    def stream(self, prompt: Any, **options: Any) -> Iterator[str]:
        """The text of one reply, as it comes."""
        self._text("streaming")
        settings = self._settings(options)
        return decode(self._engine, [self._start(_plain(prompt), settings)])

    def logits(self, ids: Any, source: Any = None) -> np.ndarray:
        """`[len(ids), vocabulary]`, for the token after each. `source` is for an encoder."""
        network, settings = self._engine, Settings()
        if network.has_encoder == (source is None):
            raise TensmithError("an encoder-decoder needs source=, and no other model takes it")
        tokens = self._tokens(_plain(ids), settings)
        encoded = np.array(self._tokens(_plain(source), settings)) if network.has_encoder else None
        result, slot = np.empty((len(tokens), network.vocabulary), np.float32), network.lease([])
        try:
            for start in range(0, len(tokens), 4 * MOST_WANTED):
                rows = result[start : start + 4 * MOST_WANTED]
                request = Request(slot, tokens[: start + len(rows)], len(rows), encoded)
                rows[:] = network.step([request], Choosing.greedy(*rows.shape))[2]
        finally:
            network.release(slot)
        return result

    def start(self, prompt: Any, **options: Any) -> Continuation:
        """A sequence for a `batch`, in which each may have other options."""
        return self._start(_plain(prompt), self._settings(options))

    def batch(self) -> Batch:
        return Batch(self._engine)

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._text("text")

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        return read_settings(options, self._description.generation_config, self._engine.vocabulary)

    def _text(self, purpose: str) -> "Tokenizer":
        if self._tokenizer is None:
            raise TensmithError(f"{purpose} needs a tokenizer, and this Generator has none")
        return self._tokenizer

    def _tokens(self, prompt: Any, settings: Settings) -> list[int]:
        if is_chat := _is_chat(prompt):
            prompt = self._text("a chat").render(prompt, settings.chat_template_kwargs)
        if isinstance(prompt, str):
            if len(prompt) > _MOST_CHARACTERS * self.context:
                raise self._too_long(f"{len(prompt)} characters")
            prompt = self._text("a text").encode(prompt, add_special_tokens=not is_chat)
        if not isinstance(prompt, list) or not all(map(_is_integer, prompt)):
            raise TensmithError("a prompt is a text, a list of token ids or a list of messages")
        if not prompt:
            raise TensmithError("the prompt is empty")
        if len(prompt) > self.context:
            raise self._too_long(f"{len(prompt)} tokens")
        if wrong := [x for x in prompt if not 0 <= x < self._engine.vocabulary]:
            raise TensmithError(f"{wrong[0]} is not among the {self._engine.vocabulary} token ids")
        return list(map(int, prompt))

    def _too_long(self, length: str) -> TooLong:
        most = self._description.context
        advice = f": shorten it, or raise context, up to {most}" if self.context < most else ""
        return TooLong(f"the prompt has {length}, past the context of {self.context}{advice}")

    def _start(self, prompt: Any, settings: Settings) -> Continuation:
        ids, source = self._tokens(prompt, settings), None
        if self._engine.has_encoder:
            if settings.decoder_start_token_id is None:
                raise TensmithError("the model has no decoder_start_token_id: pass one")
            ids, source = [settings.decoder_start_token_id], np.array(ids)
        new, text, constraint = settings.max_new_tokens, None, None
        limit = settings.max_length or self.context + 1 if new is None else len(ids) + new
        if self._tokenizer or settings.stop_strings:
            from tensmith.tasks.generation.text import TextStream

            before = [] if self._engine.has_encoder or _is_chat(prompt) else ids
            text = TextStream(self._text("stop_strings"), before, settings.stop_strings)
        if settings.json_schema is not None or settings.regex is not None:
            self._text("constrained output")
            require("llguidance", "text", "constrained output")
            from tensmith.tasks.generation.constraints import Constraint

            words = self._description.tokenizer or ""
            constraint = Constraint(settings, words, self._engine.vocabulary)
        # The last token is never read, and so needs no room.
        return Continuation(ids, source, settings, min(limit, self.context + 1), text, constraint)


def _is_integer(x: object) -> bool:
    return isinstance(x, Integral) and not isinstance(x, bool)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list) and any(isinstance(x, Mapping) for x in prompt)


def _plain(prompt: Any) -> Any:
    """With lists for tuples, arrays and tensors."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    is_list = isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes)
    return [x if type(x) is int else _plain(x) for x in prompt] if is_list else prompt
