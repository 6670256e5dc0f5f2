"""Tokenises texts and pairs, and truncates them as transformers does.

The tokenizer itself only splits the texts. Asked to truncate, it would keep all that it cuts off,
and for a pair each piece of one text with each piece of the other.
"""

import itertools
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.tasks.descriptions import EncoderDescription

_CHARACTERS_PER_TOKEN = 8  # as a first guess at how much of a long text is needed
_BLOCK = 4096  # inputs that are read at a time
_MARGIN = 128  # tokens at the end of a text's beginning, which what follows could change


class Tokens(NamedTuple):
    """Of one text or pair, with the special ones."""

    ids: list[int]
    segments: list[int]
    unpooled: int = 0  # how many of the first are those of a prompt


class _Template:
    """Where a tokenizer puts its special tokens, and the segment of each part."""

    def __init__(self, example: Any) -> None:
        self._parts: list[tuple[int | None, list[int], list[int]]] = []
        tokens = zip(example.sequence_ids, example.ids, example.type_ids, strict=True)
        for text, run in itertools.groupby(tokens, lambda token: token[0]):
            _, ids, segments = map(list, zip(*run, strict=True))
            self._parts.append((text, ids, segments))
        self.added = example.sequence_ids.count(None)
        self.before = len(self._parts[0][1]) if self._parts[0][0] is None else 0

    def fill(self, *texts: list[int]) -> Tokens:
        tokens = Tokens([], [])
        for text, ids, segments in self._parts:
            tokens.ids.extend(ids if text is None else texts[text])
            tokens.segments.extend(segments if text is None else segments[:1] * len(texts[text]))
        return tokens


class TextSplitter:
    def __init__(self, about: EncoderDescription) -> None:
        require("tokenizers", "text", "reading text")
        import tokenizers

        self._own = own = tokenizers.Tokenizer.from_str(about.tokenizer or "")
        own.no_truncation()
        own.no_padding()
        self._limit, self._cuts_left = about.max_length, about.truncation_side == "left"
        word = next((x for x in ("a", *own.get_vocab()) if self._split([x])[0]), "")
        self.single, self._pair = _Template(own.encode(word)), _Template(own.encode(word, word))
        self.room = self._limit - self.single.added  # for a single text's own tokens

    def texts(self, texts: Sequence[str], prompt: str = "") -> list[Tokens]:
        whole = self._beginnings([prompt + x for x in texts])
        unpooled = self.single.before + len(self._split([prompt])[0]) if prompt else 0
        kept = (self.single.fill(self._cut(x, self.room)) for x in whole)
        return [x._replace(unpooled=unpooled) for x in kept]

    def pairs(self, pairs: Sequence[Sequence[str]], prompt: str = "") -> list[Tokens]:
        """Where both are long, which is the longer matters, and so they are read whole."""
        distinct = list(dict.fromkeys(a for a, _ in pairs))
        firsts = dict(zip(distinct, self._split([prompt + x for x in distinct]), strict=True))
        is_short = max(map(len, firsts.values()), default=0) < self._limit
        seconds = (self._beginnings if is_short else self._split)([b for _, b in pairs])
        sides = zip((firsts[a] for a, _ in pairs), seconds, strict=True)
        return [self._pair.fill(*self._longest_first(a, b)) for a, b in sides]

    def whole(self, text: str) -> Any:
        """All of a text's own tokens, with their offsets and words."""
        return self._own.encode(text, add_special_tokens=False)

    def _longest_first(self, a: list[int], b: list[int]) -> tuple[list[int], list[int]]:
        room = max(self._limit - self._pair.added, 0)
        shorter = min(len(a), len(b), room // 2)
        first, second = (room - shorter, shorter) if len(a) > len(b) else (shorter, room - shorter)
        return self._cut(a, first), self._cut(b, second)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self._cuts_left else ids[:count]

    def _split(self, texts: list[str]) -> list[list[int]]:
        return [x.ids for x in self._own.encode_batch_fast(texts, add_special_tokens=False)]

    def _beginnings(self, texts: list[str], size: int = 0) -> list[list[int]]:
        """Of each text, all its tokens or more than the limit."""
        if self._cuts_left:
            return self._split(texts)
        enough = self._limit + _MARGIN
        size = size or _CHARACTERS_PER_TOKEN * enough
        found = self._split([x[:size] for x in texts])
        if short := [n for n, x in enumerate(texts) if len(x) > size and len(found[n]) < enough]:
            for n, ids in zip(
                short, self._beginnings([texts[n] for n in short], 4 * size), strict=True
            ):
                found[n] = ids
        return found


def as_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TensmithError(f"{name} must be a string, got {reprlib.repr(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TensmithError(f"{name} is not valid Unicode, at {error.start}") from None
    return str(text)


def blocks_of(items: object, name: str, size: int = _BLOCK) -> Iterator[list[tuple[str, Any]]]:
    """Each item with what errors call it, so many at a time that memory stays flat."""
    # A set has no order for the results to follow, and a table would give the names of its columns.
    is_table = hasattr(items, "columns")
    if not isinstance(items, Iterable) or isinstance(items, bytes | set | Mapping) or is_table:
        raise TensmithError(f"expected a list of {name}s, got {type(items).__name__}")
    named = ((f"{name} {number}", x) for number, x in enumerate(items))
    while block := list(itertools.islice(named, size)):
        yield block


def text_blocks(texts: object, name: str, size: int = _BLOCK) -> Iterator[list[str]]:
    return ([as_text(x, place) for place, x in block] for block in blocks_of(texts, name, size))


def choose_prompt(about: EncoderDescription, prompt: object, name: object) -> str:
    if name is None:
        return about.prompt if prompt is None else as_text(prompt, "prompt")
    if prompt is not None:
        raise TensmithError("give either prompt or prompt_name")
    # sentence-transformers gives every model these two, if only as empty ones.
    known = {"query": "", "document": "", **about.prompts}
    if not isinstance(name, str) or name not in known:
        raise TensmithError(f"the model has no prompt {name!r}. These are: {', '.join(known)}")
    return known[name]
