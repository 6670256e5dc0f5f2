"""Complex arithmetic on pairs of real terms, for a builder of either IR."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.core.terms import Operand, Term


@dataclass(frozen=True, eq=False)
class Complex:
    real: Term
    imag: Term

    @property
    def parts(self) -> tuple[Term, Term]:
        return self.real, self.imag

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def over_i(self) -> Complex:
        return Complex(self.imag, -self.real)

    def scaled(self, factor: Operand) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def rotated(self, root: Complex) -> Complex:
        """The product, by fused multiply-adds. Unlike `*`, it leaves `z * conj(z)` nearly real."""
        a, b, c, d = *self.parts, *root.parts
        return Complex(a.call("fma", c, -(b * d)), a.call("fma", d, b * c))

    def unless(self, condition: Term, other: Complex) -> Complex:
        return Complex(condition.pick(other.real, self.real), condition.pick(other.imag, self.imag))

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = *self.parts, *other.parts
        return Complex(a * c - b * d, a * d + b * c)


def untangled(
    low: Complex, high: Complex, root: Complex, is_inverse: bool
) -> tuple[Complex, Complex]:
    """Bins k and n/2 - k of a real signal, from those of its samples taken as n/2 complex ones.

    `root` is exp(-2 pi i k / n). The inverse gives twice what it undoes.
    """
    even, odd, root = low + high.conjugate(), low - high.conjugate(), root.over_i()
    if is_inverse:
        odd = odd.rotated(root.conjugate())
    else:
        even, odd = even.scaled(0.5), odd.rotated(root.scaled(0.5))
    return even + odd, (even - odd).conjugate()
