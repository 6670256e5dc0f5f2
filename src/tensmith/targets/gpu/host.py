"""Python expressions for the host's side of a model: sizes, tensors, and calls of PyTorch."""

from collections.abc import Mapping, Sequence

from tensmith.core.symbolic import Atom, Opaque, Size, spell
from tensmith.errors import CompilerBug
from tensmith.graph import ops
from tensmith.graph.ir import Node, TensorType
from tensmith.targets.gpu.calls import FusedAttention, PaddedConv, Product
from tensmith.targets.gpu.spelling import number

_SCANS = {
    "add": "{0}.cumsum({1}, dtype={0}.dtype)",
    "multiply": "{0}.cumprod({1}, dtype={0}.dtype)",
    "logaddexp": "{0}.logcumsumexp({1})",
    "maximum": "{0}.cummax({1}).values",
    "minimum": "{0}.cummin({1}).values",
}
_REDUCTIONS = {"multiply": "prod", "maximum": "amax", "minimum": "amin"}
_FORMATS = {3: "contiguous_format", 4: "channels_last", 5: "channels_last_3d"}


class Host:
    def __init__(self, dimensions: Mapping[Atom, str]) -> None:
        self._dimensions = dimensions

    def size(self, size: Size) -> str:
        return spell(size, self._atom)

    def sizes(self, sizes: Sequence[Size]) -> str:
        return f"({', '.join(map(self.size, sizes))}{',' * (len(sizes) == 1)})"

    def empty(self, kind: TensorType, steps: Sequence[Size] | None = None) -> str:
        rest = f"dtype=torch.{kind.dtype.name}, device=device"
        if steps is None:
            return f"torch.empty({self.sizes(kind.shape)}, {rest})"
        return f"torch.empty_strided({self.sizes(kind.shape)}, {self.sizes(steps)}, {rest})"

    def call(self, node: Node, operands: Sequence[str]) -> str:
        """A PyTorch call. It ends by fixing the result's strides, which kernels count on."""
        x = operands[0]
        match node.op:
            case Product() if operands[2:]:
                return f"torch.addmm({operands[2]}, {x}, {operands[1]})"
            case Product():
                return f"torch.{'mm' if node.rank == 2 else 'bmm'}({x}, {operands[1]})"
            case PaddedConv(ops.Conv(window, groups), padding):
                settings = f"{window.stride}, {padding}, {window.dilation}, {groups}"
                call = f"torch.conv{len(padding)}d({x}, {operands[1]}, None, {settings})"
                return f"{call}.contiguous(memory_format=torch.{_FORMATS[node.rank]})"
            case FusedAttention(ops.Attention(scale), is_causal):
                settings = "is_causal=True, " * is_causal + f"scale={number(float(scale))}"
                call = f"F.scaled_dot_product_attention({', '.join(operands)}, {settings})"
                return f"{call}.transpose(1, 2).contiguous().transpose(1, 2)"
            case ops.Scan(function, axis):
                return _SCANS[function].format(x, axis) + ".contiguous()"
            case ops.Order(descending, count):
                order = f"{x}.argsort(dim=-1, descending={bool(descending)}, stable=True)"
                if len(operands) > 1:
                    return f"{order}.gather(-1, {operands[1]}).contiguous()"
                return f"{order}[..., : {self.size(count)}].contiguous()"
            case ops.Scatter(function):
                return _scatter(function, *operands) + ".contiguous()"
            case ops.Fourier() as op:
                return self._fourier(op, operands) + ".contiguous()"
        raise CompilerBug(f"{node} is not a call of PyTorch")

    def _fourier(self, op: ops.Fourier, parts: Sequence[str]) -> str:
        x = f"torch.complex({', '.join(parts)})" if parts[1:] else parts[0]
        name = f"{'i' * op.is_inverse}{'r' * op.is_real}fft"
        unscaled = "forward" if op.is_inverse else "backward"
        call = f"torch.fft.{name}({x}, {self.size(op.length)}, {op.axis}, {unscaled!r})"
        return call if op.is_inverse and op.is_real else f"torch.view_as_real({call})"

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Opaque):
            return self._dimensions[atom]
        left, right = self.size(atom.left), self.size(atom.right)
        if atom.function in ("min", "max"):
            return f"{atom.function}({left}, {right})"
        left, right = (text if text.isalnum() else f"({text})" for text in (left, right))
        return f"({left} {atom.function} {right})"


def _scatter(function: str | None, table: str, updates: str, rows: str) -> str:
    if function in (None, "add"):
        return f"{table}.index_{function or 'copy'}(0, {rows}, {updates})"
    places = f"{rows}[:, None].expand_as({updates})"
    return f"{table}.scatter_reduce(0, {places}, {updates}, {_REDUCTIONS[function]!r})"
