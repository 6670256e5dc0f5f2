"""A kernel as text."""

from collections.abc import Iterator
from typing import assert_never

from tensmith.core.symbolic import Atom, Dimension, Opaque, Size, spell
from tensmith.kernel import ir


def format_kernel(kernel: ir.Kernel) -> str:
    printer = _Printer()
    lines = [f"kernel {kernel.name}, {kernel.lanes} lanes"]
    lines += [
        f"  {printer.name(b)}: {b.space.value} {b.dtype}[{printer.size(b.size)}]"
        for b in kernel.buffers
    ]
    lines.append(f"  parallel {printer.atom(kernel.task)} < {printer.size(kernel.count)}:")
    return "\n".join([*lines, *printer.block(kernel.body, "    ")])


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def name(self, thing: ir.Register | ir.Buffer) -> str:
        if isinstance(thing, ir.Immediate):
            return repr(thing.value)
        return f"{'@' if isinstance(thing, ir.Buffer) else '%'}{self._number(thing)}"

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Opaque):
            left, right = self.size(atom.left), self.size(atom.right)
            if atom.function in ("min", "max"):
                return f"{atom.function}({left}, {right})"
            return f"(({left}) {atom.function} ({right}))"
        if isinstance(atom, ir.Lane):
            return f"lanes({self.size(atom.count)})"
        return repr(atom) if isinstance(atom, Dimension) else f"{atom}{self._number(atom)}"

    def size(self, size: Size) -> str:
        return spell(size, self.atom)

    def block(self, block: ir.Block, indent: str) -> Iterator[str]:
        for statement in block:
            yield indent + self._statement(statement)
            if isinstance(statement, ir.For | ir.When):
                yield from self.block(statement.body, indent + "  ")

    def _number(self, thing: object) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))

    def _define(self, register: ir.Register) -> str:
        return f"{self.name(register)}: {register.dtype}{'*' * register.vector} ="

    def _where(self, mask: ir.Register | None) -> str:
        return f" where {self.name(mask)}" if mask else ""

    def _statement(self, statement: ir.Statement) -> str:
        name, size, define = self.name, self.size, self._define
        match statement:
            case ir.Compute(result, function, operands):
                return f"{define(result)} {function}({', '.join(map(name, operands))})"
            case ir.Shuffle(result, (a, b), picks):
                return f"{define(result)} lanes {list(picks)} of {name(a)}, {name(b)}"
            case ir.First(result, operand):
                return f"{define(result)} first lane of {name(operand)}"
            case ir.FromIndex(result, index):
                return f"{define(result)} {size(index)}"
            case ir.ToIndex(symbol, value):
                return f"{self.atom(symbol)} = {name(value)}"
            case ir.Load(result, buffer, offset, _, mask):
                return f"{define(result)} {name(buffer)}[{size(offset)}]{self._where(mask)}"
            case ir.Store(buffer, offset, value, _, mask):
                return f"{name(buffer)}[{size(offset)}] = {name(value)}{self._where(mask)}"
            case ir.Atomic(result, function, buffer, offset, operands):
                arguments = [f"{name(buffer)}[{size(offset)}]", *map(name, operands)]
                return f"{define(result)} atomic {function}({', '.join(arguments)})"
            case ir.Prefetch(buffer, offset):
                return f"prefetch {name(buffer)}[{size(offset)}]"
            case ir.Forget():
                return "forget"
            case ir.Assign(variable, value, declares):
                return f"{define(variable) if declares else name(variable) + ' ='} {name(value)}"
            case ir.Check(fault, message):
                return f"fail if {name(fault)}: {message!r}"
            case ir.Break(flag):
                return f"leave if {name(flag)}"
            case ir.Count(counter, amount):
                return f"counter {counter} += {name(amount)}"
            case ir.For(symbol, start, stop):
                return f"for {size(start)} <= {self.atom(symbol)} < {size(stop)}:"
            case ir.When(amount):
                return f"if {size(amount)} > 0:"
        assert_never(statement)


def format_procedure(program: ir.Procedure) -> str:
    return "\n\n".join(map(format_kernel, program.kernels))
