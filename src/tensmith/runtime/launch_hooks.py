"""The profiler's hook around the launches of users' kernels outside compiled models."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias

from tensmith.runtime.observing import observers

# It takes the kernel's "name", with all that its `launch_metadata` gives, such as "flops16" and
# "bytes". The launch runs inside the context that it returns.
LaunchHook: TypeAlias = Callable[[Mapping[str, Any]], AbstractContextManager[object]]

launch_hooks: list[LaunchHook] = []


def is_hooked() -> bool:
    """Whether there is a hook, and this thread's launches are being profiled."""
    return bool(launch_hooks) and any(x.detail() for x in observers)


@contextmanager
def around_launch(metadata: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for hook in list(launch_hooks):
            stack.enter_context(hook(metadata))
        yield
