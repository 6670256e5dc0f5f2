"""Text to tokens and back, as transformers does it, but with neither it nor PyTorch."""

import ctypes
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers

from tensmith.errors import TensmithError
from tensmith.tasks.descriptions import GeneratorDescription

_LOOK_BACK = range(4, 8)  # tokens, of which a character takes up to four


class Tokenizer:
    def __init__(self, description: GeneratorDescription) -> None:
        self._description = description
        self._own = tokenizers.Tokenizer.from_str(description.tokenizer or "")
        self._own.no_truncation()
        self._own.no_padding()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc would keep the tens of megabytes that parsing has freed.

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TensmithError(f"the prompt is not valid Unicode, at {error.start}") from None
        # Unlike `encode`, this lets other threads run meanwhile.
        return list(
            self._own.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        )

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._own.decode(list(ids), skip_special_tokens=True))

    def spell(self, token: int) -> str:
        """As it reads within a text, where it keeps any space before it."""
        before = self.encode("a", add_special_tokens=False)
        whole = self._own.decode([*before, token], skip_special_tokens=False)
        return str(whole[len(self.decode(before)) :])

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        if not self._description.chat_template:
            raise TensmithError("the model has no chat template: give it plain text")
        if not all(isinstance(x, Mapping) and "role" in x for x in messages):
            raise TensmithError('each message must be a dict such as {"role": ..., "content": ...}')
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            template = _template(self._description.chat_template)
            given = {**self._description.special_tokens, **defaults, **variables}
            return template.render(given | {"messages": messages})
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            raise TensmithError(f"the chat template refuses the messages: {error}") from None


class _GenerationTag(jinja2.ext.Extension):
    """It marks the assistant's part for training, and here does nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(4)
def _template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    functions = {"raise_exception": _raise, "strftime_now": lambda x: datetime.now().strftime(x)}
    return environment.from_string(source, functions)


class TextStream:
    """Gives text as its tokens come. It holds back part of a character, or of a stop string."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops, self._held = tokenizer, stops, ""
        # The prompt's last characters tell the tokenizer whether the next one follows a space.
        tails = (list(before[-count:]) for count in _LOOK_BACK)
        self._ids = next((x for x in tails if "\ufffd" not in tokenizer.decode(x)), [])
        self._done = len(self._ids)  # how many of those have become text
        self.has_stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        self._ids += [] if token is None else [token]
        old, new = map(self._tokenizer.decode, (self._ids[: self._done], self._ids))
        if is_last or (len(new) > len(old) and not new.endswith("\ufffd")):
            self._held += new[len(old) :]
            self._ids = self._ids[self._done :]
            self._done = len(self._ids)
        text = self._held
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (n for n in range(len(text)) if any(x.startswith(text[n:]) for x in self._stops))
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
