"""Rounds the weights of a sum together, so that their errors cancel on likely inputs.

Each weight's error is made up for by the weights that are not yet rounded, as far as their inputs
go along with its own. This is the rule of GPTQ (Frantar et al., 2022).
"""

import numpy as np

from tensmith.core.dtypes import FLOAT64, INT8, Array

_LIKENESS = 0.9  # the correlation that neighbouring pixels are taken to have
_DAMPING = 0.01  # the share of an input's variance that is taken to be its own, whatever the data


def round_together(weights: Array, inputs: Array, pairs: bool) -> Array:
    """`weights` are `[outputs, inputs, *window]`, in steps. `inputs` has a row for each sample."""
    outputs, channels, *window = weights.shape
    across = np.eye(channels)  # for groups, each of which has other channels
    if channels == inputs.shape[1]:
        centred = (inputs - inputs.mean(0)).astype(FLOAT64)
        across = centred.T @ centred
    along = (_LIKENESS ** np.abs(np.subtract.outer(range(n), range(n))) for n in window[::-1])
    covariance: Array = across
    for likeness in along:
        covariance = np.kron(likeness, covariance)
    variances = np.diag(covariance)
    covariance = covariance + np.diag(_DAMPING * (variances + (variances.mean() or 1)))
    factor = np.linalg.cholesky(np.linalg.inv(covariance)).T
    shares = factor / np.diag(factor)[:, None]

    wanted = np.moveaxis(weights, 1, -1).reshape(outputs, -1).T.astype(FLOAT64, order="C")
    q, errors = np.zeros_like(wanted), np.zeros_like(wanted)
    for n in range(len(wanted)):
        value = wanted[n] - shares[:n, n] @ errors[:n]
        # It and its neighbour may have to add up within 128.
        partner = q[n - 1] if pairs and n % channels % 2 else 0
        q[n] = np.rint(value).clip(-128 - partner, 128 - partner).clip(-127, 127)
        errors[n] = value - q[n]
    return np.moveaxis(q.T.reshape(outputs, *window, channels), -1, 1).astype(INT8, order="C")
