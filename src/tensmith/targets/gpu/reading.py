"""Gives any node's element at an index, in a Triton kernel. Fusion happens here.

A stored node is loaded, a view passes a changed index on, and the stage's own nodes are computed.
"""

from tensmith.core import functions
from tensmith.core.dtypes import INT64
from tensmith.core.origin import Origin
from tensmith.core.shapes import Index, broadcast_index, dot, replaced, unflatten
from tensmith.core.symbolic import Expr, Size, at_most, total
from tensmith.errors import CompilerBug
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.schedule.fusion import Stage
from tensmith.targets.gpu import spelling
from tensmith.targets.gpu.body import KernelText, reach_of
from tensmith.targets.gpu.placement import GpuLayouts


class Reader:
    def __init__(self, body: KernelText, stage: Stage, memory: GpuLayouts) -> None:
        self.body, self.memory, self.root = body, memory, stage.root
        self.given: dict[Node, str] = {}  # the reductions of the rows that the kernel is at
        self._own = set(stage.nodes)

    def read(self, node: Node, index: Index, reader: Node) -> str:
        """The variable that holds an element. A load is attributed to the `reader`'s origin."""
        if node in self.given:
            return self.given[node]
        if node in self._own or isinstance(node.op, ops.Literal | ops.Iota):
            return self.body.once((node, index), lambda: self.body.let(self._compute(node, index)))
        body, offset = self.body, self._offset(node, index)
        pointer = body.tensors.setdefault(node, f"in{len(body.tensors)}")
        return body.let(f"tl.load({self._access(pointer, offset)})", origin=origin_of(reader))

    def write(self, index: Index, *lanes: Size) -> None:
        """Computes and stores an element of the root. `lanes` are what the index is made of."""
        value, offset = self.read(self.root, index, self.root), self._offset(self.root, index)
        for lane in lanes:  # One that only takes the value 0 still gives the address its shape.
            offset += 0 if set(self.body.guards(lane)) <= set(self.body.guards(offset)) else lane
        self.body.write(f"tl.store({self._access('out', offset, value)})", origin_of(self.root))

    def _offset(self, node: Node, index: Index) -> Size:
        """An element's offset. For a transpose, `dot` would give huge terms that cancel."""
        steps = self.memory.steps(node)
        by_digits = total(i * step for i, step in zip(index, steps, strict=True))
        return min(dot(index, steps), by_digits, key=reach_of)

    def _access(self, pointer: str, offset: Size, *value: str) -> str:
        text, guards = self.body.spell(offset), self.body.guards(offset)
        address = f"{pointer} + {text if text.isalnum() else f'({text})'}"
        mask = [" & ".join(guards)] if guards else []
        return ", ".join([pointer if offset == 0 else address, *value, *mask])

    def _compute(self, node: Node, index: Index) -> str:
        def operand(position: int) -> str:
            x = node.operands[position]
            return self.read(x, broadcast_index(index, x.shape), node)

        match node.op:
            case ops.Literal(Expr() as size):
                return spelling.cast(self._integer(size), INT64, node.dtype)
            case ops.Literal(number):
                assert not isinstance(number, Expr)
                return spelling.full(number, node.dtype)
            case ops.Iota():
                return self._integer(index[0])
            case ops.View() as view:
                (x,) = node.operands
                return self.read(x, view.locate(index, x.shape), node)
            case ops.Cast(dtype):
                return spelling.cast(operand(0), node.operands[0].dtype, dtype)
            case ops.Bitcast(dtype):
                return f"{operand(0)}.to({spelling.type_name(dtype)}, bitcast=True)"
            case ops.Checked(message):
                self._report(f"~{operand(1)}", index, message)
                return operand(0)
            case ops.Elementwise(function):
                numbers = [_bare(x) for x in node.operands]
                may_inline = not all(numbers) and function != "remainder"
                texts = [x if x and may_inline else operand(n) for n, x in enumerate(numbers)]
                return spelling.apply(function, node.operands[-1].dtype, *texts)
            case ops.Pad():
                return self._pad(node, index)
            case ops.Concat():
                return self._concat(node, index)
            case ops.Gather():
                return self._gather(node, index)
            case ops.Pool():
                return self._pool(node, index)
        raise CompilerBug(f"{node} cannot be computed in a Triton kernel")

    def _integer(self, size: Size) -> str:
        if isinstance(size, int):
            return spelling.full(size, INT64)
        return f"tl.cast({self.body.spell(size)}, tl.int64)"

    def _pad(self, node: Node, index: Index) -> str:
        assert isinstance(node.op, ops.Pad)
        (x, fill), place, masks = node.operands, [], []
        for i, extent, margins in zip(index, x.shape, node.op.margins, strict=True):
            found = (i, []) if margins == (0, 0) else self.body.inside(i - margins[0], extent)
            if found is None:
                return self.read(fill, (), node)
            place.append(found[0])
            masks += found[1]
        value = self.read(x, tuple(place), node)
        if not masks:
            return value
        return f"tl.where({' & '.join(masks)}, {value}, {_bare(fill) or self.read(fill, (), node)})"

    def _concat(self, node: Node, index: Index) -> str:
        assert isinstance(node.op, ops.Concat)
        axis, position, result = node.op.axis, index[node.op.axis], ""
        for part in node.operands:
            if found := self.body.inside(position, part.shape[axis]):
                value = self.read(part, replaced(index, axis, found[0]), node)
                picks = result and found[1]
                result = self.body.let(
                    f"tl.where({found[1][0]}, {value}, {result})" if picks else value
                )
            position -= part.shape[axis]
        return result or spelling.full(0, node.dtype)

    def _gather(self, node: Node, index: Index) -> str:
        table, *choosers = node.operands
        split = node.rank - (table.rank - len(choosers))
        place = [
            self._choose(node, chooser, broadcast_index(index[:split], chooser.shape), extent)
            for chooser, extent in zip(choosers, table.shape, strict=False)
        ]
        return self.read(table, (*place, *index[split:]), node)

    def _choose(self, node: Node, chooser: Node, index: Index, extent: Size) -> Size:
        """What an index tensor holds. A bad value is reported, and 0 takes its place."""
        assert isinstance(node.op, ops.Gather)
        body, source, at = self.body, chooser, index
        while isinstance(source.op, ops.View):
            at, source = source.op.locate(at, source.operands[0].shape), source.operands[0]
        if isinstance(source.op, ops.Iota) and at_most(source.op.length, extent):
            return at[0]
        value, limit = self.read(chooser, index, node), body.spell(extent)
        if node.op.wraps:
            value = body.let(f"tl.where({value} < 0, {value} + ({limit}), {value})")
        is_valid = body.let(f"({value} >= 0) & ({value} < {limit})", "valid")
        if not _is_below(source, extent):
            message = f"{node.origins[0]}: an index is out of range for a size of {extent}"
            self._report(f"~{is_valid}", index, message)
        mask = " & ".join([is_valid, *body.guards(*index)])
        return body.symbol(
            body.let(f"tl.where({mask}, {value}, 0).to({body.index_type})", "i"), extent
        )

    def _report(self, fault: str, index: Index, message: str) -> None:
        flag = self.body.flags.setdefault(message, f"flag{len(self.body.flags)}")
        self.body.write(f"report({flag}, {' & '.join([fault, *self.body.guards(*index)])})")

    def _pool(self, node: Node, index: Index) -> str:
        assert isinstance(node.op, ops.Pool)
        body, window, function = self.body, node.op.window, node.op.function
        result, start = body.fresh("pooled"), functions.identity(function, node.dtype)
        body.write(f"{result} = {spelling.full(start, node.dtype, 'i.shape')}")
        with body.loop(f"tap in range({window.taps})"):
            tap = unflatten(body.symbol("tap", window.taps), window.size)
            value = self.read(node.operands[0], (*index[:2], *window.locate(index[2:], tap)), node)
            body.write(f"{result} = {spelling.apply(function, node.dtype, result, value)}")
        return result


def origin_of(node: Node) -> Origin | None:
    return node.origins[-1] if node.origins else None


def _bare(node: Node) -> str | None:
    op = node.op
    if isinstance(op, ops.Literal) and not isinstance(op.value, Expr):
        return spelling.bare(op.value, op.dtype)
    return None


def _is_below(node: Node, extent: Size) -> bool:
    """Whether its indices are known to be in range. A check makes the host wait for the GPU."""
    if not isinstance(node.op, ops.Constant) or not (array := node.op.data.read()).size:
        return False
    return array.min() >= 0 and at_most(int(array.max()) + 1, extent)
