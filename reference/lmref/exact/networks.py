"""Normalisation layers, optimisers and the Elman RNN, one number at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lmref.exact._numbers import Exact, along, mp, real
from lmref.exact.functions import log_softmax

_ACTIVATIONS: dict[str, Callable[[Exact], Exact]] = {
    "tanh": mp.tanh,
    "sigmoid": lambda z: 1 / (1 + mp.exp(-z)),
    "relu": lambda z: max(z, mp.zero),
}


def rms_norm(x: Any, weight: Any, eps: Any, *, weight_offset: Any = 0) -> Exact:
    """(weight_offset + weight) · x / √(mean of x² + eps)."""

    def of_row(row: list[Any]) -> Exact:
        size = mp.sqrt(mp.fsum(real(value) ** 2 for value in row) / len(row) + real(eps))
        gains = [real(weight_offset) + real(w) for w in weight]
        return [gain * real(value) / size for gain, value in zip(gains, row, strict=True)]

    return along(-1, of_row, x)


def layer_norm(x: Any, weight: Any, bias: Any, eps: Any) -> Exact:
    """weight · (x − mean) / √(variance + eps) + bias."""

    def of_row(row: list[Any]) -> Exact:
        mean = mp.fsum(map(real, row)) / len(row)
        scaled = rms_norm([real(value) - mean for value in row], weight, eps)
        return [value + real(b) for value, b in zip(scaled, bias, strict=True)]

    return along(-1, of_row, x)


def batch_norm(x: Any, weight: Any, bias: Any, eps: Any) -> Exact:
    """Layer norm of each column, with that column's weight and bias."""
    columns = zip(zip(*x, strict=True), weight, bias, strict=True)
    done = [layer_norm(column, [w] * len(x), [b] * len(x), eps) for column, w, b in columns]
    return [list(row) for row in zip(*done, strict=True)]


def sgd(w: Any, grads: Sequence[Any], lr: Any, *, momentum: Any = 0, weight_decay: Any = 0) -> Exact:
    """v ← μ·v + g + λ·w, then w ← w − η·v."""

    def of_weight(weight: Exact, *gradients: Exact) -> Exact:
        velocity = mp.zero
        for gradient in gradients:
            velocity = real(momentum) * velocity + gradient + real(weight_decay) * weight
            weight -= real(lr) * velocity
        return weight

    return _each(of_weight, w, grads)


def adam(
    w: Any,
    grads: Sequence[Any],
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    *,
    weight_decay: Any = 0,
    eps_placement: str = "after_correction",
) -> Exact:
    """Adam, with λ·w added to each gradient."""
    return _each(_adam(eps_placement, *map(real, (lr, beta1, beta2, eps, weight_decay, 0))), w, grads)


def adamw(
    w: Any,
    grads: Sequence[Any],
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    weight_decay: Any,
    *,
    eps_placement: str = "after_correction",
    decay_placement: str = "before_step",
) -> Exact:
    """Adam, with η·λ·w taken off before each step, or after it."""
    scalars = map(real, (lr, beta1, beta2, eps, 0, weight_decay))
    return _each(_adam(eps_placement, *scalars, decays_last=decay_placement == "after_step"), w, grads)


def rnn_loss(params: Mapping[str, Any], tokens: Sequence[int], *, activation: str = "tanh") -> Exact:
    """The mean next-token loss of an Elman RNN; `params` is as for `lmref.rnn`."""
    p = {name: np.frompyfunc(real, 1, 1)(np.array(value, dtype=object)) for name, value in params.items()}
    state, total = p["h0"], mp.zero
    for t in range(len(tokens) - 1):
        units = zip(p["w_hidden"], p["w_input"], p["bias"], strict=True)
        inputs = [mp.fdot(w, state) + mp.fdot(u, p["embedding"][tokens[t]]) + b for w, u, b in units]
        state = [_ACTIVATIONS[activation](value) for value in inputs]
        total -= log_softmax([mp.fdot(row, state) for row in p["output"]])[tokens[t + 1]]
    return total / (len(tokens) - 1)


def _adam(
    placement: str,
    lr: Exact,
    beta1: Exact,
    beta2: Exact,
    eps: Exact,
    penalty: Exact,
    decay: Exact,
    *,
    decays_last: bool = False,
) -> Callable[..., Exact]:
    def of_weight(weight: Exact, *gradients: Exact) -> Exact:
        m = v = mp.zero
        for t, gradient in enumerate(gradients, 1):
            g = gradient + penalty * weight
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
            if placement == "before_correction":
                size = (mp.sqrt(v) + eps) / mp.sqrt(1 - beta2**t)
            else:
                size = mp.sqrt(v / (1 - beta2**t)) + eps
            shrink, step = 1 - lr * decay, lr * m / (1 - beta1**t) / size
            weight = shrink * (weight - step) if decays_last else shrink * weight - step
        return weight

    return of_weight


def _each(update: Callable[..., Exact], w: Any, grads: Sequence[Any]) -> Exact:
    history = np.moveaxis(np.array([w, *grads], dtype=object), 0, -1)
    return along(-1, lambda values: update(*map(real, values)), history)
