"""C source that can be built in pieces."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """`prelude` followed by any selection of `parts` is a valid translation unit."""

    prelude: str
    parts: tuple[str, ...]

    @property
    def text(self) -> str:
        return "\n".join((self.prelude, *self.parts))
