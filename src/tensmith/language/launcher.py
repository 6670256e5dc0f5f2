"""The base of all that `kernel[grid](...)` launches: a kernel, and the decorators around one."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tensmith.errors import TensmithError

_HIDDEN = "Dynamo cannot trace a Tensmith kernel, so launch it outside torch.cond and while_loop"


class Launcher(ABC):
    __name__: str
    arg_names: list[str]
    _hidden: Any = None

    @abstractmethod
    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None: ...

    @abstractmethod
    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        """Builds the kernel for these arguments, and does not run it."""

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup:
            return self.warmup(*args, grid=grid, **kwargs)
        return self[grid](*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self.__name__
        raise TensmithError(f"outside a kernel, {name} needs a grid: {name}[grid](...)")

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if "torch._dynamo" not in sys.modules:
            return functools.partial(self._launch, grid)
        # Dynamo must not look inside.
        self._hidden = self._hidden or sys.modules["torch"].compiler.disable(
            self._launch, reason=_HIDDEN
        )
        return functools.partial(self._hidden, grid)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"


class Decorated(Launcher):
    """Chooses some of the arguments of the kernel `fn`."""

    def __init__(self, fn: Launcher, decorator: str) -> None:
        if not isinstance(fn, Launcher):
            raise TensmithError(f"@tensmith.{decorator} goes above @tensmith.jit, but got {fn!r}")
        self.fn, self.arg_names = fn, fn.arg_names
        self.__name__, self.__doc__ = fn.__name__, fn.__doc__

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.arg_names, args, strict=False)), **kwargs}
