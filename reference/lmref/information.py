"""Entropy and the losses built on it, in nats unless a base is given."""

import numpy as np
from numpy.typing import ArrayLike

from lmref._arrays import Array, narrow, widen, within
from lmref.projections import log_softmax


def entropy(p: ArrayLike, *, log_base: float | None = None) -> Array:
    """H(p) = −Σ p_d log p_d over the last axis, with 0 log 0 = 0.

    >>> float(entropy([0.5, 0.5, 0.0], log_base=2))
    1.0
    """
    wide = widen(p)
    return narrow(_in_base(0 - (wide * _log_on_support(wide, wide)).sum(-1), log_base), p)


def kl_divergence(p: ArrayLike, q: ArrayLike, *, log_base: float | None = None) -> Array:
    """KL(p‖q) = Σ p_d log(p_d / q_d) over the last axis; +inf where q misses p.

    >>> kl_divergence([[1, 0], [1, 0]], [[0.25, 0.75], [0, 1]], log_base=2)
    array([ 2., inf])
    """
    wide = widen(p)
    log_ratio = _log_on_support(wide, wide) - _log_on_support(widen(q), wide)
    return narrow(_in_base((wide * log_ratio).sum(-1), log_base), p)


def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """−Σ_v t_v log softmax(logits)_v, where t = (1 − ε)·one-hot + ε / V.

    `reduction` is "mean" (over the targets not ignored), "sum" or "none" (0 where ignored).

    >>> cross_entropy([[0, -np.inf], [1, 1]], [0, -100], ignore_index=-100, reduction="none")
    array([0., 0.])
    """
    smoothing = within(label_smoothing, "label_smoothing", 0, 1)
    surprise = 0 - log_softmax(widen(logits))
    ids = np.asarray(targets)
    if ids.shape != surprise.shape[:-1]:
        raise ValueError(f"targets of shape {ids.shape} do not fit logits of shape {surprise.shape}")
    counted = np.ones(ids.shape, bool) if ignore_index is None else ids != ignore_index
    ids = np.where(counted, ids, 0)
    if ((ids < 0) | (ids >= surprise.shape[-1])).any():
        raise ValueError(f"targets must lie in 0..{surprise.shape[-1] - 1}, or equal ignore_index")

    # A part of weight 0 is left out, since it may be infinite.
    losses = np.zeros(ids.shape, surprise.dtype)
    if smoothing < 1:
        losses += np.take_along_axis(surprise, ids[..., None], -1)[..., 0] * _complement(smoothing, losses)
    if smoothing > 0:
        losses += surprise.mean(-1) * smoothing
    losses = np.where(counted, losses, 0)

    if reduction == "none":
        return narrow(losses, logits)
    if reduction == "sum":
        return narrow(losses.sum(), logits)
    if reduction != "mean":
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not counted.any():
        raise ValueError("the mean needs at least one target that is not ignored")
    return narrow(losses.sum() / int(counted.sum()), logits)


def perplexity(logits: ArrayLike, targets: ArrayLike, *, ignore_index: int | None = None) -> Array:
    """The exponential of the mean loss per token. Logits and targets are aligned, not shifted.

    >>> float(perplexity(np.zeros((2, 3, 4)), np.zeros((2, 3), int)))
    4.0
    """
    return narrow(np.exp(cross_entropy(widen(logits), targets, ignore_index=ignore_index)), logits)


def _log_on_support(values: Array, p: Array) -> Array:
    """log(values) where p is positive, and 0 elsewhere."""
    if not (values >= 0).all():
        raise ValueError("probabilities must not be negative or NaN")
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.where(p > 0, values, 1)))


def _in_base(nats: Array, log_base: float | None) -> Array:
    if log_base is None:
        return nats
    if not log_base > 1:
        raise ValueError(f"log_base must exceed 1, got {log_base!r}")
    return np.asarray(nats / np.log(nats.dtype.type(log_base)))


def _complement(value: float, like: Array) -> Array:
    """1 − value, at the precision of a long double input too."""
    return narrow(1 - np.longdouble(value), like)
