"""Real inner-product spaces, over the last axis."""

import numpy as np
from numpy.typing import ArrayLike

from lmref._arrays import Array, narrow, widen


def inner(a: ArrayLike, b: ArrayLike) -> Array:
    """The inner product Σ a_d · b_d.

    >>> float(inner([1, 2], [3, 4]))
    11.0
    """
    return narrow((widen(a) * widen(b)).sum(-1), a)


def norm(x: ArrayLike) -> Array:
    """The length √⟨x, x⟩, scaled first so that no square overflows.

    >>> float(norm([3, 4]))
    5.0
    """
    wide = widen(x)
    _, exponent = np.frexp(np.abs(wide).max(-1, keepdims=True))
    scaled = np.ldexp(wide, -exponent)
    return narrow(np.ldexp(np.sqrt(inner(scaled, scaled)), exponent[..., 0]), x)


def cosine_similarity(a: ArrayLike, b: ArrayLike) -> Array:
    """The cosine ⟨a, b⟩ / (‖a‖ ‖b‖) of two vectors that are not zero.

    >>> float(cosine_similarity([1, 0], [3, 4]))
    0.6
    """
    return narrow(np.clip(inner(_direction(widen(a)), _direction(widen(b))), -1, 1), a)


def one_hot(ids: ArrayLike, size: int) -> Array:
    """Rows of the identity matrix.

    >>> one_hot([2, 0], 3)
    array([[0., 0., 1.],
           [1., 0., 0.]])
    """
    wanted = np.asarray(ids)
    if wanted.size and not 0 <= wanted.min() <= wanted.max() < size:
        raise ValueError(f"ids must lie in 0..{size - 1}, got {wanted.min()}..{wanted.max()}")
    return np.asarray(wanted[..., None] == np.arange(size), dtype=np.float64)


def _direction(x: Array) -> Array:
    length = np.asarray(norm(x))
    if not length.all():
        raise ValueError("a zero vector has no direction")
    return np.asarray(x / length[..., None])
