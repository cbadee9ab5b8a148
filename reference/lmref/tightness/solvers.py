"""Solving x = b + Q·x for a chain that can be left from every state."""

import math
import warnings
from fractions import Fraction
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from lmref._arrays import Array

_DIRECT_STATES = 3000


def solve_exactly(steps: list[list[Fraction]], gains: list[Fraction]) -> list[Fraction]:
    """Gauss-Jordan elimination. I − Q is a non-singular M-matrix, so no pivot is zero."""
    rows = [[*((i == j) - q for j, q in enumerate(row)), gains[i]] for i, row in enumerate(steps)]
    for i in range(len(rows)):
        pivot = rows[i] = [entry / rows[i][i] for entry in rows[i]]
        for k, row in enumerate(rows):
            if k != i and row[i]:
                rows[k] = [entry - row[i] * above for entry, above in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]


def solve_with_bounds(steps: Any, gains: Array, start: int = 0) -> tuple[float, float]:
    """Bounds on x[start], for a sparse matrix or a linear operator Q.

    (I − Q)⁻¹ has no negative entry, so any t with (I − Q)·t ≥ ½ shows that the error is at most
    2·t times the largest residual.
    """
    ones = np.ones(len(gains))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        times = _solve(steps, ones)
        x = times if np.array_equal(gains, ones) else _solve(steps, gains)
        rounding = (len(gains) + 16) * 2.0**-52
        if not (times - steps @ times - rounding * times.max() >= 0.5).all():
            return 0.0, math.inf
        residual = np.abs(gains + steps @ x - x).max() + rounding * np.abs(x).max()
    error = 2 * times[start] * residual
    return (float(x[start] - error), float(x[start] + error)) if np.isfinite(error) else (0.0, math.inf)


def _solve(steps: Any, gains: Array) -> Array:
    size = len(gains)
    # Factors fill in on a large, well-connected graph, but a long chain defeats an iteration.
    if sparse.issparse(steps) and (size <= _DIRECT_STATES or steps.nnz <= 2 * size):
        return np.atleast_1d(linalg.spsolve((sparse.identity(size) - steps).tocsc(), gains))
    system = linalg.LinearOperator((size, size), lambda x: x - steps @ x, dtype=np.float64)
    return np.asarray(linalg.gmres(system, gains, rtol=1e-11, restart=60, maxiter=10)[0])
