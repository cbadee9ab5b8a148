"""Exact gradients of ⟨output, c⟩, each with the size of the terms that make it up.

A size is taken over the whole row, since automatic differentiation may leave a row's rounding on any one
entry, such as the largest. It includes the conditioning of the forward pass.
"""

from typing import Any

import numpy as np

import lmref
from lmcheck.core.precision import Array

Gradients = dict[str, tuple[Array, Array]]


def softmax(c: Array, x: Array, axis: int = -1, temperature: float = 1.0) -> Gradients:
    p = lmref.softmax(x, axis=axis, temperature=temperature)
    gradient = p * (c - _total(p * c, axis)) / temperature
    return {"x": (gradient, _total(p * np.abs(c), axis) * _conditioning(x, axis, temperature))}


def log_softmax(c: Array, x: Array, axis: int = -1, temperature: float = 1.0) -> Gradients:
    gradient = (c - lmref.softmax(x, axis=axis, temperature=temperature) * _total(c, axis)) / temperature
    return {"x": (gradient, _total(np.abs(c), axis) * _conditioning(x, axis, temperature))}


def logsumexp(c: Array, x: Array, axis: int = -1) -> Gradients:
    weight = np.expand_dims(c, axis)
    return {"x": (weight * lmref.softmax(x, axis=axis), np.abs(weight) * _conditioning(x, axis, 1.0))}


def sparsemax(c: Array, x: Array, axis: int = -1, temperature: float = 1.0) -> Gradients:
    support = lmref.sparsemax(x, axis=axis, temperature=temperature) > 0
    gradient = support * (c - _total(c * support, axis) / _total(support, axis)) / temperature
    return {"x": (gradient, _total(np.abs(c) * support, axis) / temperature)}


def cosine_similarity(c: Array, a: Array, b: Array) -> Gradients:
    cosine, weight = np.asarray(lmref.cosine_similarity(a, b))[..., None], c[..., None]

    def for_one(own: Array, other: Array) -> tuple[Array, Array]:
        length, other_length = (np.asarray(lmref.norm(v))[..., None] for v in (own, other))
        return weight * (other / other_length - cosine * own / length) / length, np.abs(weight) / length

    return {"a": for_one(a, b), "b": for_one(b, a)}


def entropy(c: Array, p: Array, log_base: float | None = None) -> Gradients:
    weight = c[..., None] / np.log(p.dtype.type(log_base)) if log_base else c[..., None]
    return {"p": (-weight * (np.log(p) + 1), np.abs(weight) * _largest(1 - np.log(p)))}


def kl_divergence(c: Array, p: Array, q: Array, log_base: float | None = None) -> Gradients:
    weight = c[..., None] / np.log(p.dtype.type(log_base)) if log_base else c[..., None]
    return {
        "p": (weight * (np.log(p / q) + 1), np.abs(weight) * _largest(1 - np.log(p) - np.log(q))),
        "q": (-weight * p / q, np.abs(weight) * _largest(1 + p / q)),
    }


def cross_entropy(
    c: Array,
    logits: Array,
    targets: Array,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Gradients:
    counted, classes = targets != ignore_index, logits.shape[-1]
    weight = (c * counted / (counted.sum() if reduction == "mean" else 1))[..., None]
    hot = (targets[..., None] == np.arange(classes)).astype(logits.dtype)
    wanted = hot + label_smoothing * (np.ones_like(hot) / classes - hot)
    return {
        "logits": (weight * (lmref.softmax(logits) - wanted), np.abs(weight) * _conditioning(logits, -1, 1.0))
    }


def perplexity(c: Array, logits: Array, targets: Array, **options: Any) -> Gradients:
    value = lmref.perplexity(logits, targets, **options)
    gradient, size = cross_entropy(c * value, logits, targets, **options)["logits"]
    return {"logits": (gradient, size * (1 + np.log(value)))}


def layer_norm(c: Array, x: Array, weight: Array, bias: Array, eps: float, axis: int = -1) -> Gradients:
    centred = x - x.mean(axis, keepdims=True)
    gradients = _through_rms(c, centred, weight, eps, axis)
    inner, size = gradients["x"]
    condition = 1 + np.abs(x).mean(axis, keepdims=True) / np.sqrt(x.var(axis, keepdims=True) + eps)
    return {
        "x": (inner - inner.mean(axis, keepdims=True), size * condition**2),
        "weight": (gradients["weight"][0], gradients["weight"][1] * condition.max()),
        "bias": (_over_rows(c), _over_rows(np.abs(c))),
    }


def batch_norm(c: Array, **arguments: Any) -> Gradients:
    return layer_norm(c, axis=0, **arguments)


def rms_norm(c: Array, x: Array, weight: Array, eps: float) -> Gradients:
    return _through_rms(c, x, weight, eps, -1)


def _through_rms(c: Array, x: Array, weight: Array, eps: float, axis: int) -> Gradients:
    scale = 1 / np.sqrt((x * x).mean(axis, keepdims=True) + eps)
    unit, pulled = x * scale, c * weight
    gradient = scale * (pulled - unit * (pulled * unit).mean(axis, keepdims=True))
    size = scale * _largest(np.abs(pulled), axis) * (1 + _largest(np.abs(unit), axis))
    return {
        "x": (gradient, size),
        "weight": (_over_rows(c * unit), _over_rows(np.abs(c) * (1 + np.abs(unit)))),
    }


def _conditioning(x: Array, axis: int, temperature: float) -> Array:
    return np.asarray((1 + np.log(x.shape[axis]) + _largest(np.abs(x), axis) / temperature) / temperature)


def _total(values: Array, axis: int) -> Array:
    return np.asarray(values.sum(axis, keepdims=True))


def _largest(values: Array, axis: int = -1) -> Array:
    return np.asarray(values.max(axis, keepdims=True))


def _over_rows(values: Array) -> Array:
    return np.asarray(values.reshape(-1, values.shape[-1]).sum(0))
