"""`tensmith.heuristics`, which computes some of a kernel's arguments from the others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tensmith.errors import TensmithError
from tensmith.language.launcher import Decorated, Launcher

Rules: TypeAlias = Mapping[str, Callable[[dict[str, Any]], Any]]


def heuristics(values: Rules) -> Callable[[Launcher], "Heuristics"]:
    """Each function gets a dict of the arguments, with the results of those before it."""
    return lambda fn: Heuristics(fn, values)


class Heuristics(Decorated):
    def __init__(self, fn: Launcher, values: Rules) -> None:
        super().__init__(fn, "heuristics")
        if not isinstance(values, Mapping) or not all(map(callable, values.values())):
            raise TensmithError(f"the heuristics of {self.__name__} must be a dict of functions")
        self.values = values

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        return self.fn.warmup(*args, grid=grid, **self._completed(args, kwargs))

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        self.fn._launch(grid, *args, **self._completed(args, kwargs))

    def _completed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        result = dict(kwargs)
        for name, rule in self.values.items():
            result[name] = rule(self._named(args, result))
        return result
