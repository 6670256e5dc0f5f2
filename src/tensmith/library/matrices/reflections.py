"""Householder reflections, with LAPACK's signs."""

from collections.abc import Callable
from dataclasses import dataclass

from tensmith.core.symbolic import Size, minimum
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.matrices.scratch import Scratch, elements_of, strip_task, total, variable


@dataclass(frozen=True)
class Reflector:
    """`I - tau * outer(v, v)`, where v is 0 before `start`, 1 there, and then as `tail` gives."""

    start: Size
    tail: Callable[[Size], Term]
    tau: Term

    @staticmethod
    def clearing(v: Scratch, line: Callable[[Size], Term], start: Size) -> tuple["Reflector", Term]:
        """The one that clears a line past `start`, and what it leaves there. `v` holds its tail."""
        k, alpha = v.k, line(start)
        peak, tau, beta = (variable(k, x) for x in (v.constant(0), v.constant(0), alpha))
        for i in k.loop(start + 1, v.columns):
            v[0, i] = element = line(i)
            k.assign(peak.value, peak.call("maximum", abs(element)).value)
        for _ in k.provided(peak.differs(0).value):
            # In these units no square overflows, and subnormal numbers keep their ratios.
            scale = peak.call("maximum", abs(alpha))
            for i in k.loop(start + 1, v.columns):
                v[0, i] = v[0, i] / scale
            head = alpha / scale
            squares = total(k, start + 1, v.columns, lambda i: v[0, i] * v[0, i], head * head)
            norm = squares.call("sqrt")
            image = (alpha < 0).pick(norm, -norm)
            k.assign(beta.value, (image * scale).value)
            k.assign(tau.value, ((image - head) / image).value)
            for i in k.loop(start + 1, v.columns):
                v[0, i] = v[0, i] / (head - image)
        return Reflector(start, lambda i: v[0, i], tau), beta

    def apply_to_columns(self, a: Scratch, first: Size = 0) -> None:
        """From the left, to all the columns from `first`, and to any that share its vector."""
        for lanes in a.along_row(first // a.width):
            self._apply(a, lanes)

    def _apply(self, a: Scratch, lanes: Size) -> None:
        head = a[self.start, lanes]
        step = -self.tau * total(
            a.k, self.start + 1, a.rows, lambda i: self.tail(i) * a[i, lanes], head
        )
        a[self.start, lanes] = head + step
        for i in a.k.loop(self.start + 1, a.rows):
            a[i, lanes] = self.tail(i).call("fma", step, a[i, lanes])

    def apply_to_rows(self, a: Scratch, v: Scratch) -> None:
        """From the right, to the rows from its start. `v` holds its tail, and gets the rest."""
        k, first = a.k, self.start // a.width
        for j in k.loop(first * a.width, self.start):
            v[0, j] = v.constant(0)
        v[0, self.start] = v.constant(1)

        def product(i: Size) -> Term:
            def part(vector: Size) -> Term:
                lanes = a.lanes(vector)
                return a[i, lanes] * v[0, lanes]

            sums = total(k, first + 1, a.vectors, part, part(first))
            return sums.like(maths.across(k, "add", sums.value)) if sums.value.vector else sums

        for i in k.loop(self.start, a.rows):
            step = -self.tau * product(i)
            for lanes in a.along_row(first):
                a[i, lanes] = step.call("fma", v[0, lanes], a[i, lanes])


def emit_householder(fused: FusedStage, op: ops.Householder, x: Node) -> None:
    k, (rows, columns) = fused.k, x.shape[-2:]
    batch, steps = k.tasks(*x.shape[:-2]), minimum(rows, columns)
    a, v = Scratch(k, x.dtype, rows, columns), Scratch(k, x.dtype, 1, rows)
    a.fill(elements_of(fused, x, batch))

    def clear_column(j: Size) -> None:
        reflector, beta = Reflector.clearing(v, lambda i: a[i, j], j)
        reflector.apply_to_columns(a, j + 1)
        fused.write((*batch, rows, j), reflector.tau.value)
        fused.write((*batch, j, j), beta.value)
        for i in k.loop(j + 1, rows):
            fused.write((*batch, i, j), v[0, i].value)
        for later in k.loop(j + 1, columns):
            fused.write((*batch, j, later), a[j, later].value)

    for j in k.loop(0, steps):
        clear_column(j)
    for j in k.loop(steps, columns):
        fused.write((*batch, rows, j), a.constant(0).value)


def emit_reflect(fused: FusedStage, op: ops.Reflect, x: Node, packed: Node) -> None:
    batch, span, y = strip_task(fused.k, x)
    elements, count = elements_of(fused, packed, batch), minimum(*packed.shape[-2:])

    def reflector(j: Size) -> Reflector:
        return Reflector(j, lambda i: elements(i, j), elements(j, j))

    y.fill(elements_of(fused, x, batch), span)
    for step in fused.k.loop(0, count):
        reflector(step if op.transposed else count - 1 - step).apply_to_columns(y)
    for i, j in y.places(span):
        fused.write((*batch, i, j), y[i, j - span.start].value)
