"""C source that can be built in pieces."""

import re
from dataclasses import dataclass

_IN_STRING = [
    chr(n) if 32 <= n < 127 and chr(n) not in '"\\?' else f"\\{n:03o}" for n in range(256)
]


@dataclass(frozen=True)
class CSource:
    """`prelude` followed by any selection of `parts` is a valid translation unit."""

    prelude: str
    parts: tuple[str, ...]

    @property
    def text(self) -> str:
        return "\n".join((self.prelude, *self.parts))


def inert(text: str) -> str:
    """A user's text, with only the characters that can do nothing in a comment."""
    return re.sub(r"[^A-Za-z0-9_.,:()\[\] <>+-]", "_", text)


def c_string(data: bytes) -> str:
    """A literal. Three digits end an escape, and with no `?` there is no trigraph."""
    return f'"{"".join(map(_IN_STRING.__getitem__, data))}"'
