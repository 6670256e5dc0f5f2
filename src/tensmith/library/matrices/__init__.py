"""Kernels for the factorisations and solvers. A task works on a copy, in the thread's scratch."""

from collections.abc import Callable

from tensmith.graph import ops
from tensmith.library.fused_stage import FusedStage
from tensmith.library.matrices import elimination, reflections, spectra

_EMITTERS: dict[type, Callable[..., None]] = {
    ops.LU: elimination.emit_lu,
    ops.Permutation: elimination.emit_permutation,
    ops.Cholesky: elimination.emit_cholesky,
    ops.TriangularSolve: elimination.emit_triangular_solve,
    ops.Householder: reflections.emit_householder,
    ops.Reflect: reflections.emit_reflect,
    ops.Diagonalise: spectra.emit_diagonalise,
}


def emit_matrix_op(fused: FusedStage) -> None:
    root = fused.stage.root
    _EMITTERS[type(root.op)](fused, root.op, *root.operands)
