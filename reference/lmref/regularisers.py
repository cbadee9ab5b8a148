"""Initialisers, dropout and penalties. A penalty comes with its gradient."""

import numpy as np
from numpy.typing import ArrayLike

from lmref._arrays import Array, narrow, positive, widen
from lmref.projections import log_softmax


def xavier_init(fan_in: int, fan_out: int, seed: int) -> Array:
    """A [fan_out, fan_in] matrix of independent normals with variance 2 / (fan_in + fan_out)."""
    return _normal(fan_in, fan_out, seed, 2 / positive(fan_in + fan_out, "fan_in + fan_out"))


def he_init(fan_in: int, fan_out: int, seed: int) -> Array:
    """A [fan_out, fan_in] matrix of independent normals with variance 2 / fan_in."""
    return _normal(fan_in, fan_out, seed, 2 / positive(fan_in, "fan_in"))


def dropout(x: ArrayLike, rate: float, seed: int) -> Array:
    """Zero each entry with probability `rate`, and divide the rest by 1 − rate.

    >>> sorted(set(dropout(np.ones(100), 0.5, seed=0).tolist()))
    [0.0, 2.0]
    """
    if not 0 <= rate < 1:
        raise ValueError(f"rate must be at least 0 and below 1, got {rate!r}")
    wide = widen(x)
    kept = np.random.default_rng(seed).random(wide.shape) >= rate
    return narrow(np.where(kept, wide / (1 - rate), 0), x)


def l2_penalty(w: ArrayLike, strength: float) -> tuple[Array, Array]:
    """(λ / 2)·‖w‖², and its gradient λ·w."""
    wide = widen(w)
    return narrow(strength / 2 * (wide * wide).sum(), w), narrow(strength * wide, w)


def confidence_penalty(logits: ArrayLike) -> tuple[Array, Array]:
    """−H(softmax(logits)) for each row, and its gradient p·(log p + H)."""
    log_p = log_softmax(widen(logits))
    p = np.exp(log_p)
    terms = p * np.where(p > 0, log_p, 0)
    penalty = terms.sum(-1, keepdims=True)
    return narrow(penalty[..., 0], logits), narrow(terms - p * penalty, logits)


def _normal(fan_in: int, fan_out: int, seed: int, variance: float) -> Array:
    return np.random.default_rng(seed).normal(0, variance**0.5, (fan_out, fan_in))
