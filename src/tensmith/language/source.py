"""The text of a function that has `@tensmith.jit`, and the names that it can see."""

import ast
import builtins
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from tensmith.core.origin import JIT, Origin
from tensmith.errors import TensmithError
from tensmith.language.dtypes import constexpr

MISSING: Any = object()


class KernelSource:
    """A kernel's parsed source. It is read at once, as the file may change later."""

    def __init__(self, function: Callable[..., Any], hints: Mapping[str, Any]) -> None:
        """`hints` are keywords of `triton.jit`, which mean nothing to a CPU."""
        if not isinstance(function, FunctionType):
            raise TensmithError(f"tensmith.jit takes a function, got {type(function).__name__}")
        self.function, self.name = function, function.__name__
        self.hints = hints
        self.file = function.__code__.co_filename
        if function.__code__.co_name == "<lambda>":
            raise TensmithError("a kernel must be a plain `def`, and no lambda")
        try:
            self._lines, self._first = inspect.getsourcelines(function.__code__)
            # Under a header, an indented function keeps its columns.
            header = "if 1:\n" if self._lines[0][0].isspace() else "\n"
            tree = ast.parse(header + "".join(self._lines))
        except (OSError, SyntaxError):
            raise TensmithError(
                f"the source of {self.name} cannot be read: define a kernel in a file"
            ) from None
        statement = tree.body[0].body[0] if isinstance(tree.body[0], ast.If) else tree.body[0]
        if (
            not isinstance(statement, ast.FunctionDef)
            or statement.name != function.__code__.co_name
        ):
            raise TensmithError(f"{self.file}:{self._first}: a kernel must be a plain `def`")
        self.definition = ast.increment_lineno(statement, self._first - 2)
        if rest := statement.args.vararg or statement.args.kwarg:
            raise TensmithError(self.explain(rest, "each parameter of a kernel needs its own name"))
        if unusual := statement.args.kwonlyargs or statement.args.posonlyargs:
            reason = "as in Triton, a parameter must be able to go both by position and by name"
            raise TensmithError(self.explain(unusual[0], reason))
        self.signature = inspect.signature(function, follow_wrapped=False)
        self.parameters = list(self.signature.parameters)
        self.constants = frozenset(
            name
            for name, parameter in self.signature.parameters.items()
            if parameter.annotation is constexpr or "constexpr" in str(parameter.annotation)
        )

    def look_up(self, name: str) -> Any:
        """The value of a closure variable, a global or a builtin."""
        function = self.function
        if name in (free := function.__code__.co_freevars):
            assert function.__closure__ is not None
            try:
                return function.__closure__[free.index(name)].cell_contents
            except ValueError:
                return MISSING
        names = function.__globals__
        return names[name] if name in names else getattr(builtins, name, MISSING)

    def origin(self, node: ast.expr | ast.stmt | ast.arg) -> Origin:
        # Python counts a line's bytes.
        before = self._lines[node.lineno - self._first].encode()[: node.col_offset].decode()
        return Origin(JIT + self.name, "", self.file, node.lineno, len(before) + 1)

    def explain(self, node: ast.expr | ast.stmt | ast.arg, reason: str) -> str:
        origin, line = self.origin(node), self._lines[node.lineno - self._first].rstrip()
        indent = len(line) - len(line.lstrip())
        return (
            f"{self.file}:{origin.line}:{origin.column}: {reason}\n"
            f"    {line[indent:]}\n    {' ' * (origin.column - 1 - indent)}^"
        )


class JitFunction:
    """The part of a `JitKernel` that is needed to call it from another kernel."""

    def __init__(self, function: Callable[..., Any], hints: Mapping[str, Any]) -> None:
        self._source = KernelSource(function, hints)
