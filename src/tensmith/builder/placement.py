"""PopXL's blocks that place or name work on IPUs. They have no effect."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def _ignored(*args: object, **kwargs: object) -> Iterator[None]:
    yield


ipu = io_tiles = pipeline_stage = name_scope = _ignored
