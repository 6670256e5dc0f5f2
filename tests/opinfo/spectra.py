"""Judges the results of linear algebra that cannot be compared with eager's element by element."""

import torch

# Their error grows with the condition of the matrix, which some samples make large.
_ILL_CONDITIONED = ("linalg.", "cholesky", "lu", "logdet", "matrix_exp", "pinverse", "triangular")


def is_judged_in_float64(name):
    """Whether a float32 result may agree with eager's in float64 instead, as the better of two."""
    return name.startswith(_ILL_CONDITIONED)


def invariants(name, results):
    """Eigenvectors and singular vectors are defined up to signs, and rotations of equal values.

    So they give way to all that does define them: their products with themselves, and the matrix
    that they make with the values. Eager's are then the identity and the argument.
    """
    if name not in ("linalg.eigh", "linalg.svd", "svd", "svd_lowrank", "pca_lowrank"):
        return results
    if name == "linalg.eigh":
        values, left = results
        right = left
    else:
        left, values, right = results
        right = right.mT if name == "linalg.svd" else right
    count = values.shape[-1]
    u, s, v = (x.double() for x in (left, values, right))
    products = u.mT @ u, v.mT @ v, (u[..., :count] * s[..., None, :]) @ v[..., :count].mT
    return values, *map(torch.zeros_like, (left, right)), *(x.to(values.dtype) for x in products)
