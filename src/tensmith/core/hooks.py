"""Process-wide hooks that run before and after each compilation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self, TypeAlias

from tensmith.core.collecting import without_full_collections
from tensmith.core.forking import delaying_forks
from tensmith.errors import TensmithError

Hook: TypeAlias = Callable[[], object]


class HookHandle:
    """Removes its hook at `remove()`, or at the end of a `with` block."""

    def __init__(self, registry: "dict[HookHandle, Hook]") -> None:
        self._registry = registry

    def remove(self) -> None:
        self._registry.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


_pre_hooks: dict[HookHandle, Hook] = {}
_post_hooks: dict[HookHandle, Hook] = {}


def register_pre_compile_hook(fn: Hook) -> HookHandle:
    """Has `fn()` called before each build, after the hooks that were registered earlier."""
    return _register(_pre_hooks, fn, "pre")


def register_post_compile_hook(fn: Hook) -> HookHandle:
    """Has `fn()` called after each build, a failed one too, after those registered earlier."""
    return _register(_post_hooks, fn, "post")


def are_registered() -> bool:
    return bool(_pre_hooks or _post_hooks)


def _register(registry: dict[HookHandle, Hook], fn: Hook, kind: str) -> HookHandle:
    if not callable(fn):
        raise TensmithError(f"a {kind}-compile hook must be callable, got {type(fn).__name__}")
    handle = HookHandle(registry)
    registry[handle] = fn
    return handle


@contextmanager
def around_build() -> Iterator[None]:
    """Runs the hooks around a build. Every post hook runs, whatever else raises."""
    try:
        for hook in list(_pre_hooks.values()):
            hook()
        with delaying_forks(), without_full_collections():
            yield
    finally:
        with ExitStack() as stack:
            for hook in reversed(list(_post_hooks.values())):
                stack.callback(hook)
