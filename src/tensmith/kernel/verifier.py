"""Checks that a kernel is well formed: scopes, types, and scalars against vectors."""

from tensmith.core import functions
from tensmith.core.atomics import word_type
from tensmith.core.dtypes import BOOL, INT32, INT64
from tensmith.core.symbolic import Size, symbols
from tensmith.errors import CompilerBug
from tensmith.kernel import ir


def verify_procedure(procedure: ir.Procedure) -> None:
    read_only = {*procedure.inputs, *procedure.constants} - procedure.updated
    sizes = set(procedure.dimensions)
    for kernel in ir.walk_launches(procedure.launches):
        if isinstance(kernel, ir.Bind):
            sizes.add(kernel.size)
        if not isinstance(kernel, ir.Kernel):
            continue
        if not symbols(kernel.count) <= sizes:
            raise CompilerBug(f"kernel {kernel.name} is launched before its size is known")
        scope = {kernel.task, kernel.follows, *sizes, *kernel.buffers}
        _verify_block(kernel, kernel.body, scope)
        writes = (s for s in ir.walk(kernel.body) if isinstance(s, ir.Store | ir.Atomic))
        if any(s.buffer in read_only for s in writes):
            raise CompilerBug(f"kernel {kernel.name} writes to an input or a constant")


def _verify_block(kernel: ir.Kernel, block: ir.Block, outer: set[object]) -> None:
    scope = set(outer)
    for statement in block:
        uses, sizes, defines, well_typed = _describe(statement)
        needed = {*uses, *(symbol for size in sizes for symbol in symbols(size))}
        if any(not isinstance(x, ir.Immediate | ir.Lane) for x in needed - scope):
            raise CompilerBug(f"kernel {kernel.name}: {statement} uses something out of scope")
        lanes = {x.lane for x in needed if isinstance(x, ir.Varying)}
        if not well_typed or len(lanes) > 1:
            raise CompilerBug(f"kernel {kernel.name}: {statement} is ill-typed")
        if isinstance(statement, ir.For | ir.When):
            _verify_block(kernel, statement.body, scope | set(defines))
        else:
            scope.update(defines)


def _describe(statement: ir.Statement) -> tuple[list[object], list[Size], list[object], bool]:
    """What a statement uses, the sizes in it, what it defines, and whether its types agree."""
    match statement:
        case ir.Compute(result, function, operands):
            dtypes = [operand.dtype for operand in operands]
            if function == "bitcast":
                typed = dtypes[0].itemsize == result.dtype.itemsize
            else:
                typed = (
                    function == "cast" or functions.result_dtype(function, dtypes) == result.dtype
                )
            return (
                [*operands],
                [],
                [result],
                typed and result.vector == any(x.vector for x in operands),
            )
        case ir.Shuffle(result, operands):
            typed = all(x.vector and x.dtype == result.dtype for x in operands)
            return [*operands], [], [result], typed
        case ir.First(result, operand):
            return [operand], [], [result], operand.vector and result.dtype == operand.dtype
        case ir.FromIndex(result, index):
            return [], [index], [result], result.vector == _varies(index)
        case ir.ToIndex(symbol, value):
            return (
                [value],
                [],
                [symbol],
                value.dtype == INT64 and value.vector == _varies(symbol.expr),
            )
        case ir.Load(result, buffer, offset):
            is_word = result.dtype == INT32 and buffer.dtype.itemsize < 4
            typed = (result.dtype == buffer.dtype or is_word) and result.vector == _varies(offset)
            return [buffer, *ir.operands(statement)], [offset], [result], typed
        case ir.Store(buffer, offset, value):
            typed = value.dtype == buffer.dtype and value.vector <= _varies(offset)
            return [buffer, *ir.operands(statement)], [offset], [], typed
        case ir.Atomic(result, _, buffer, offset, operands):
            words = (result, *operands)
            typed = all(x.dtype == word_type(buffer.dtype) and not x.vector for x in words)
            return [buffer, *operands], [offset], [result], typed and not _varies(offset)
        case ir.Prefetch(buffer, offset):
            return [buffer], [offset], [], not _varies(offset)
        case ir.Forget():
            return [], [], [], True
        case ir.Assign(variable, value, declares):
            typed = value.dtype == variable.dtype and value.vector <= variable.vector
            return [value] if declares else [value, variable], [], [variable], typed
        case ir.Check(fault):
            return [fault], [], [], fault.dtype == BOOL
        case ir.Break(flag):
            return [flag], [], [], flag.dtype == BOOL and not flag.vector
        case ir.Count(_, amount):
            return [amount], [], [], amount.dtype == INT64 and not amount.vector
        case ir.For(symbol, start, stop):
            return [], [start, stop], [symbol], not _varies(start, stop)
        case ir.When(amount):
            return [], [amount], [], not _varies(amount)


def _varies(*sizes: Size) -> bool:
    return ir.lane_of(*sizes) is not None
