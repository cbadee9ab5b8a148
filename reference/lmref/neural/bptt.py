"""The Elman recurrence, and backpropagation through time written out by hand."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from lmref._arrays import Array, narrow, widen
from lmref.neural.objectives import token_loss

Params: TypeAlias = dict[str, Array]


class Activation(NamedTuple):
    """σ, its derivative as a function of its value, and the largest that derivative can be."""

    apply: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    steepest: float


# Each also takes complex numbers, so that a complex step can differentiate the forward pass.
ACTIVATIONS = {
    "tanh": Activation(np.tanh, lambda h: 1 - h * h, 1.0),
    "sigmoid": Activation(lambda z: (1 + np.tanh(z / 2)) / 2, lambda h: h * (1 - h), 0.25),
    "relu": Activation(lambda z: z * (z.real > 0), lambda h: (h > 0).astype(h.dtype), 1.0),
}


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {tuple(ACTIVATIONS)}, got {name!r}")
    return ACTIVATIONS[name]


def hidden_states(params: Params, inputs: Array, activation: str) -> Array:
    """h0, then h_t = σ(W_h h_{t−1} + W_e e_t + b) for ids [T, B]; the shape is [T + 1, B, H]."""
    sigma = activation_named(activation).apply
    driven = params["embedding"][inputs.ravel()] @ params["w_input"].T + params["bias"]
    dtype = np.result_type(*params.values())
    states = np.empty((len(inputs) + 1, inputs.shape[1], len(params["bias"])), dtype)
    states[0] = params["h0"]
    recurrent = np.ascontiguousarray(params["w_hidden"].T)
    for t, drive in enumerate(driven.reshape(states[1:].shape)):
        states[t + 1] = sigma(states[t] @ recurrent + drive)
    return states


def through_time(
    w_hidden: Array,
    slopes: Array,
    direct: Array,
    truncate: int | None = None,
    detach_every: int | None = None,
) -> tuple[Array, Array]:
    """Carry `direct`, each term's gradient at its own state, back through the recurrence.

    Returns δ_t, the gradient at each step's pre-activation, and the gradient at h0.
    """
    if truncate is not None and detach_every is not None:
        raise ValueError("give truncate or detach_every, not both")
    if min(1 if n is None else n for n in (truncate, detach_every)) < 1:
        raise ValueError("truncate and detach_every must be at least 1")
    steps = len(direct)
    deltas, carried = np.zeros_like(direct), np.zeros_like(direct[0])
    if truncate is None:
        for t in reversed(range(steps)):
            deltas[t] = (direct[t] + carried) * slopes[t]
            detached = detach_every is not None and t > 0 and t % detach_every == 0
            carried = np.zeros_like(carried) if detached else deltas[t] @ w_hidden
        return deltas, carried.sum(0)

    # Every term moves back one step at a time, together, until it has gone `truncate` steps.
    for lag in range(min(truncate, steps)):
        wave = direct * slopes[: steps - lag]
        deltas[: steps - lag] += wave
        earlier = wave @ w_hidden
        carried, direct = carried + earlier[0], earlier[1:]
    return deltas, carried.sum(0)


def recurrent_gradients(params: Params, inputs: Array, states: Array, deltas: Array, h0: Array) -> Params:
    """A weight that is used at every step gets the sum, over the steps, of δ_t times what it multiplied."""
    flat, ids = deltas.reshape(-1, deltas.shape[-1]), inputs.ravel()
    return {
        "embedding": rows_summed(ids, flat @ params["w_input"], len(params["embedding"])),
        "w_input": flat.T @ params["embedding"][ids],
        "w_hidden": flat.T @ states[:-1].reshape(flat.shape),
        "bias": flat.sum(0),
        "h0": h0,
    }


def rows_summed(ids: Array, rows: Array, size: int) -> Array:
    """The gradient of a look-up: rows that share an id add up."""
    width = rows.shape[-1]
    total = np.zeros(size * width, rows.dtype)
    np.add.at(total, (ids[:, None] * width + np.arange(width)).ravel(), rows.ravel())
    return total.reshape(size, width)


def rnn(
    params: Mapping[str, ArrayLike],
    tokens: ArrayLike,
    *,
    activation: str = "tanh",
    truncate: int | None = None,
    detach_every: int | None = None,
) -> tuple[Array, Params]:
    """The mean next-token loss of an Elman RNN on one sequence, and its gradients.

    `params` holds embedding[V,E], w_input[H,E], w_hidden[H,H], bias[H], output[V,H] and h0[H].
    With `truncate=n` each term goes back n steps; with `detach_every=n` nothing crosses steps n, 2n, ….
    """
    loss, grads, _, _ = _one_sequence(params, tokens, activation, truncate, detach_every)
    return narrow(loss, params["output"]), {name: narrow(grads[name], params[name]) for name in params}


def gradient_by_use(params: Mapping[str, ArrayLike], tokens: ArrayLike, *, activation: str = "tanh") -> Array:
    """What each step's use of w_hidden adds to its gradient, δ_t h_{t−1}ᵀ; the shape is [T − 1, H, H]."""
    _, _, states, deltas = _one_sequence(params, tokens, activation, None, None)
    return np.asarray(deltas[:, 0, :, None] * states[:-1, 0, None, :])


def _one_sequence(
    params: Mapping[str, ArrayLike],
    tokens: ArrayLike,
    activation: str,
    truncate: int | None,
    detach: int | None,
) -> tuple[Array, Params, Array, Array]:
    wide, ids = {name: widen(value) for name, value in params.items()}, np.asarray(tokens, dtype=np.int64)
    if ids.ndim != 1 or len(ids) < 2 or not 0 <= ids.min() <= ids.max() < len(wide["output"]):
        raise ValueError(f"tokens must be two or more ids in 0..{len(wide['output']) - 1}")
    inputs = ids[:-1, None]
    states = hidden_states(wide, inputs, activation)
    features = states[1:, 0]
    weights = np.ones(len(inputs), states.dtype) / len(inputs)
    loss, d_logits = token_loss(features @ wide["output"].T, ids[1:], weights)
    slopes, direct = ACTIVATIONS[activation].slope(states[1:]), (d_logits @ wide["output"])[:, None]
    deltas, h0 = through_time(wide["w_hidden"], slopes, direct, truncate, detach)
    grads = recurrent_gradients(wide, inputs, states, deltas, h0) | {"output": d_logits.T @ features}
    return loss, grads, states, deltas
