"""Detects exported programs that 0/1 specialisation may make wrong for a dynamic size of 1.

torch.export takes such a size for 2 or more, so `if len(x) == 1:` leaves no mark on the program.
Its nodes do name the source that made them. A size of 1 is trusted only if all of that can be read,
and has no branch on a size.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import fx
from torch.export import ExportedProgram

from tensmith.frontends.torch import internals

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n *(.*)')
_IN_PYTORCH = re.compile(r"[/\\]torch[/\\](nn|ao|_\w+|fx|export|utils)[/\\]")
_TRUSTED = frozenset(("torch", "numpy", *sys.stdlib_module_names))
_SIZES = frozenset(("shape", "size", "numel", "nelement", "len"))
_ARITHMETIC = frozenset(("int", "bool", "min", "max", "abs", "any", "all", "tuple", "list", "prod"))


def doubt_about(program: ExportedProgram) -> str | None:
    """Why a size of 1 cannot be trusted, if it cannot."""
    graphs = [x.graph for x in program.graph_module.modules() if isinstance(x, fx.GraphModule)]
    calls = [x for graph in graphs for x in graph.nodes if isinstance(x.target, internals.Operator)]
    if any(map(_squeezes_dynamic_axis, calls)):
        return "it squeezes a dynamic axis"
    frames = {x for node in calls for x in _FRAME.findall(node.meta.get("stack_trace") or "")}
    if calls and not frames:
        return "it does not say what source it came from"
    sources: dict[str, _SourceFile] = {}
    for file, line, text in sorted(x for x in frames if not _IN_PYTORCH.search(x[0])):
        try:
            source = sources[file] = sources.get(file) or _SourceFile(Path(file))
        except (OSError, SyntaxError, ValueError):
            return f"its source, {file}, cannot be read"
        if doubt := next(source.doubts(int(line), text), None):
            return doubt
    return None


def _squeezes_dynamic_axis(node: fx.Node) -> bool:
    if not str(node.target).startswith("aten.squeeze"):
        return False
    operand, *axes = node.args
    assert isinstance(operand, fx.Node)
    shape = operand.meta["val"].shape
    chosen = internals.tree_leaves(axes) if axes else range(len(shape))
    return bool(shape) and any(isinstance(shape[axis], torch.SymInt) for axis in chosen)


class _SourceFile:
    def __init__(self, path: Path) -> None:
        data = path.read_bytes() if path.is_file() else b""
        self._name, self._lines = path.name, data.splitlines()
        nodes = list(ast.walk(ast.parse(data)))
        self._functions = [x for x in nodes if isinstance(x, ast.FunctionDef)]
        self._classes = [x for x in nodes if isinstance(x, ast.ClassDef)]
        self._foreign = {  # names that stand for code in other files
            (alias.asname or alias.name).partition(".")[0]
            for x in nodes
            if isinstance(x, ast.Import | ast.ImportFrom)
            for alias in x.names
            if getattr(x, "level", 0)
            or (getattr(x, "module", None) or alias.name).partition(".")[0] not in _TRUSTED
        }
        self._seen: set[ast.FunctionDef] = set()

    def doubts(self, line: int, text: str) -> Iterator[str]:
        """Size branches in the function around a line, once read as `text`, and its callees."""
        around = [x for x in self._functions if x.lineno <= line <= (x.end_lineno or 0)]
        if not around or self._lines[line - 1].strip() != text.strip().encode():
            yield f"its source, {self._name}, is missing or has changed"
        pending = around[-1:]
        for function in pending:
            if function not in self._seen:
                self._seen.add(function)
                yield from self._branches_in(function)
                for call in (x for x in ast.walk(function) if isinstance(x, ast.Call)):
                    pending += self._callees(call)
                    if self._is_foreign(call.func, function):
                        yield f"{self._name}:{call.lineno} calls code in another file"

    def _callees(self, call: ast.Call) -> list[ast.FunctionDef]:
        """The functions that a call may reach, but `forward`, which the program names itself."""
        name = _last_name(call.func)
        return [x for x in self._functions if x.name == name != "forward"]

    def _is_foreign(self, callee: ast.expr, function: ast.FunctionDef) -> bool:
        """Whether it is imported, or may be inherited from a class that is."""
        owners = [x for x in self._classes if function in x.body and _root(callee) == "self"]
        roots = {_root(callee), *(_root(base) for owner in owners for base in owner.bases)}
        return not roots.isdisjoint(self._foreign)

    def _branches_in(self, function: ast.FunctionDef) -> Iterator[str]:
        sizes = self._size_variables(function)
        parameters = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
        for node in ast.walk(function):
            if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):
                continue  # It only checks.
            is_branch = isinstance(node, ast.If | ast.IfExp | ast.While | ast.Match)
            if is_branch:
                test = node.subject if isinstance(node, ast.Match) else node.test  # type: ignore[attr-defined]
                if self._is_size(test, sizes) or _compares_with_one(test, parameters):
                    yield f"{self._name}:{test.lineno} branches on a size"

    def _size_variables(self, function: ast.FunctionDef) -> set[str]:
        sizes: set[str] = set()
        assignments = [x for x in ast.walk(function) if isinstance(x, ast.Assign | ast.AnnAssign)]
        for node in sorted(assignments, key=lambda x: x.lineno):
            if node.value and self._is_size(node.value, sizes):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                names = {_last_name(x) for target in targets for x in ast.walk(target)}
                sizes |= names - {"self", ""}
        return sizes

    def _is_size(self, node: ast.AST, sizes: set[str]) -> bool:
        """Whether it is a number or a truth that follows from sizes, in a way export would drop."""
        match node:
            case ast.Name() | ast.Attribute():
                return _last_name(node) in sizes or getattr(node, "attr", "") == "shape"
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return False
            case ast.Compare(comparators=[ast.Constant(int(bound))]) if bound > 2:
                return False  # Export records what it assumes of that.
            case ast.Call(func=ast.Name("len"), args=[ast.Attribute(attr="shape")]):
                return False
            case ast.Call() if _last_name(node.func) not in _ARITHMETIC:
                returns = (x for f in self._callees(node) for x in ast.walk(f))
                return _last_name(node.func) in _SIZES or any(
                    _last_name(x) in _SIZES for x in returns
                )
        return any(self._is_size(child, sizes) for child in ast.iter_child_nodes(node))


def _compares_with_one(test: ast.AST, parameters: set[str]) -> bool:
    """Whether a test compares a parameter, which may hold a size, with 1 or 2."""
    for node in ast.walk(test):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        has_parameter = any(isinstance(x, ast.Name) and x.id in parameters for x in sides)
        if has_parameter and any(isinstance(x, ast.Constant) and x.value in (1, 2) for x in sides):
            return True
    return False


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return _last_name(node)
