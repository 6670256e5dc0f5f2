"""The decorator for the language's built-in functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from tensmith.errors import TensmithError
from tensmith.language.dtypes import KernelError
from tensmith.language.values import TileBuilder


class Primitive:
    """Wraps a rule that builds nodes. It takes the builder, and then Triton's parameters."""

    __name__: str

    def __init__(self, rule: Callable[..., Any]) -> None:
        functools.update_wrapper(self, rule)
        self._rule, signature = rule, inspect.signature(rule)
        self.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TensmithError(f"{self} works only in a function that has @tensmith.jit")

    def __repr__(self) -> str:
        return f"tl.{self.__name__}"

    def apply(self, b: TileBuilder, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise KernelError(
                f"{self} takes ({', '.join(self.__signature__.parameters)}): {error}"
            ) from None
        return self._rule(b, *args, **kwargs)
