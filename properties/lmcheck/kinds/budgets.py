"""How far a right implementation may be from the exact value. docs/budgets.md derives each formula.

Arguments are float64 copies of the rounded inputs. Where two arrays come back, the second is the offset tier.
"""

from typing import Any, NamedTuple

import numpy as np

import lmref
from lmcheck.core.precision import Array, Precision

Tiers = tuple[Array, Array]


def summation(precision: Precision, terms: Array, axis: int = -1) -> Array:
    """Adding a term loses at most one rounding of the total, and never more than the term itself."""
    sizes = np.abs(terms)
    return np.asarray(
        np.minimum(sizes, precision.ua * sizes.sum(axis, keepdims=True)).sum(axis, keepdims=True)
    )


class _LogErrors(NamedTuple):
    log_p: Array
    shared: Array
    each: Array
    offset: Array


def _log_errors(precision: Precision, x: Array, axis: int, temperature: float) -> _LogErrors:
    """The error of each log-probability, and the part of it that the whole row shares."""
    u = precision.u
    log_p = lmref.log_softmax(x, axis=axis, temperature=temperature)
    p, surprise = np.exp(log_p), np.where(np.isfinite(log_p), -log_p, 0)
    shared = u * (1 + (p * surprise).sum(axis, keepdims=True)) + summation(precision, p, axis)
    each = shared + u * surprise
    if temperature != 1:
        # Dividing before the maximum is subtracted rounds each logit at its full size.
        sizes = np.where(np.isfinite(x), np.abs(x), 0) / temperature
        each = each + u * (sizes + (p * sizes).sum(axis, keepdims=True))
    return _LogErrors(log_p, shared, each, u * np.abs(x.max(axis, keepdims=True)) / temperature)


def softmax(precision: Precision, exact: Array, x: Array, axis: int = -1, temperature: float = 1.0) -> Tiers:
    log_p, _, error, offset = _log_errors(precision, x, axis, temperature)

    def moved_by(nats: Array) -> Array:
        return np.asarray(np.exp(np.minimum(log_p + nats, 50)) * -np.expm1(-nats))

    return moved_by(error) + precision.eta, moved_by(error + offset)


def log_softmax(
    precision: Precision, exact: Array, x: Array, axis: int = -1, temperature: float = 1.0
) -> Tiers:
    _, _, error, offset = _log_errors(precision, x, axis, temperature)
    return error, offset


def logsumexp(precision: Precision, exact: Array, x: Array, axis: int = -1) -> Array:
    empty = np.isneginf(x).all(axis, keepdims=True)
    shared = _log_errors(precision, np.where(empty, 0, x), axis, 1.0).shared
    return np.asarray(shared.squeeze(axis) + precision.u * np.abs(exact))


def sparsemax(
    precision: Precision, exact: Array, x: Array, axis: int = -1, temperature: float = 1.0
) -> Tiers:
    u, ua = precision.u, precision.ua
    top, support = exact.max(axis, keepdims=True), (exact > 0).sum(axis, keepdims=True)
    depth = np.where(exact > 0, top - exact, 0).sum(axis, keepdims=True)
    peak = np.abs(x.max(axis, keepdims=True)) / temperature
    strict = u * top + ua * (1 + depth) + precision.eta + u * (peak + top) * (temperature != 1)
    return strict, (u + ua * support) * peak


def cosine_similarity(precision: Precision, exact: Array, a: Array, b: Array) -> Array:
    first, second = (v / np.linalg.norm(v, axis=-1, keepdims=True) for v in (a, b))
    products = first * second
    lengths = (summation(precision, first**2) + summation(precision, second**2))[..., 0] / 2
    underflow = precision.eta * (1 + np.abs(first) + np.abs(second)).sum(-1)
    inner = 2 * precision.u * np.abs(products).sum(-1) + summation(precision, products)[..., 0]
    return np.asarray(inner + np.abs(exact) * (precision.u + lengths) + underflow)


def entropy(precision: Precision, exact: Array, p: Array, log_base: float | None = None) -> Array:
    return _weighted_logs(precision, p, _log_size(p), _defect(precision, p), log_base)


def kl_divergence(
    precision: Precision, exact: Array, p: Array, q: Array, log_base: float | None = None
) -> Array:
    defect = _defect(precision, p) + _defect(precision, q)
    return _weighted_logs(precision, p, _log_size(p) + _log_size(q), defect, log_base)


def cross_entropy(
    precision: Precision,
    exact: Array,
    logits: Array,
    targets: Array,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tiers:
    u, ua, classes = precision.u, precision.ua, logits.shape[-1]
    log_p, _, error, offset = _log_errors(precision, logits, -1, 1.0)
    counted = targets != ignore_index
    rows = np.take_along_axis(error, np.where(counted, targets, 0)[..., None], -1)[..., 0]
    offset = offset[..., 0]
    if label_smoothing:
        smoothed = error.mean(-1) + (u + ua * classes) * np.abs(log_p).mean(-1)
        rows = rows + label_smoothing * smoothed
        offset = offset * (1 + label_smoothing * classes * ua / u)
    rows, offset = np.where(counted, rows, 0), np.where(counted, offset, 0)
    if reduction == "none":
        return rows + u * np.abs(exact) + precision.eta, offset
    divisor = counted.sum() if reduction == "mean" else 1
    return rows.sum() / divisor + (u + ua * counted.sum()) * np.abs(exact), offset.sum() / divisor


def perplexity(precision: Precision, exact: Array, logits: Array, targets: Array, **options: Any) -> Tiers:
    loss, offset = cross_entropy(precision, np.log(exact), logits, targets, **options)
    return exact * (np.expm1(loss) + precision.u), exact * np.expm1(loss + offset)


def layer_norm(
    precision: Precision, exact: Array, x: Array, weight: Array, bias: Array, eps: float, axis: int = -1
) -> Array:
    u, ua = precision.u, precision.ua
    relative, spread = u + ua * x.shape[axis], np.sqrt(x.var(axis, keepdims=True) + eps)
    condition = np.abs(x).mean(axis, keepdims=True) / spread
    scaled, mean_error = np.abs(exact - bias), relative * condition
    size = scaled + np.abs(bias)
    budget = mean_error * np.abs(weight) + (relative + ua * condition) * size
    # An error δ in the mean also adds δ² to the variance.
    budget += scaled * np.minimum(mean_error**2 / 2, 1) + precision.eta * (1 + np.abs(weight))
    # Where the mean drowns the spread, all that can be asked is a finite answer.
    return np.where(ua * condition > 1 / 16, precision.max / 8, budget)


def batch_norm(precision: Precision, exact: Array, **arguments: Any) -> Array:
    return layer_norm(precision, exact, axis=0, **arguments)


def rms_norm(precision: Precision, exact: Array, x: Array, weight: Array, eps: float) -> Array:
    # eps may be what the running sum starts from.
    terms = np.concatenate([np.full((*x.shape[:-1], 1), eps * x.shape[-1]), x * x], -1)
    squares = summation(precision, terms) / terms.sum(-1, keepdims=True)
    return np.asarray((2 * precision.u + squares) * np.abs(exact) + precision.eta * (1 + np.abs(weight)))


def _log_size(p: Array) -> Array:
    return np.asarray(np.abs(np.log(np.where(p > 0, p, 1))))


def _defect(precision: Precision, p: Array) -> Array:
    """Rounded probabilities do not total 1, so code that renormalises them is right too."""
    return np.asarray(np.abs(p.sum(-1) - 1) + summation(precision, p)[..., 0] + precision.u)


def _weighted_logs(precision: Precision, p: Array, logs: Array, defect: Array, base: float | None) -> Array:
    terms = p * logs
    nats = (precision.u + defect) * (1 + terms.sum(-1)) + summation(precision, terms)[..., 0]
    return np.asarray((nats + precision.eta * p.shape[-1]) / (np.log(base) if base else 1))
