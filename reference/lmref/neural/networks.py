"""Trainable representation-based models: the Elman RNN and the fixed-window network."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lmref._arrays import Array
from lmref.models.alphabet import Alphabet, Corpus
from lmref.models.finite_state import StatefulModel
from lmref.models.representation import RepresentationModel
from lmref.neural import bptt
from lmref.neural.bptt import Params
from lmref.neural.objectives import Batch, teacher_forced, token_loss
from lmref.projections import log_softmax, softmax
from lmref.regularisers import dropout, l2_penalty, xavier_init

Backward: TypeAlias = Callable[[Array], Params]


@dataclass(frozen=True)
class Regularisation:
    """What is added to the cross-entropy. `auxiliary` maps features [T, B, H] to a loss and its gradient."""

    label_smoothing: float = 0.0
    confidence_penalty: float = 0.0
    l2: float = 0.0
    dropout: float = 0.0
    auxiliary: Callable[[Array, Batch], tuple[float, Array]] | None = None


class Network(RepresentationModel):
    """A model whose encoder has weights. `params` is updated in place; params["output"] is the matrix E."""

    #: An interval that holds every feature, where the activation is bounded.
    feature_range: tuple[float, float] | None = None

    def __init__(self, alphabet: Alphabet, params: Params) -> None:
        self.params = params
        super().__init__(alphabet, params["output"], self._encode)

    @abstractmethod
    def features(self, inputs: Array) -> tuple[Array, Backward]:
        """Encode each prefix of ids [T, B] as [T, B, H]; the function takes their gradient to the weights."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's keywords."""

    def loss_and_grads(
        self, batch: Batch, regularisation: Regularisation | None = None, seed: int = 0
    ) -> tuple[float, Params]:
        """The batch's loss and its gradient for every tensor. `seed` draws the dropout mask."""
        extra = regularisation or Regularisation()
        features, backward = self.features(batch.inputs)
        real = batch.weights != 0
        rows, weights = features[real], batch.weights[real].astype(features.dtype)
        mask = dropout(np.ones_like(rows), extra.dropout, seed) if extra.dropout else 1
        rows = rows * mask
        total, d_logits = token_loss(
            rows @ self.embeddings.T,
            batch.targets[real],
            weights,
            extra.label_smoothing,
            extra.confidence_penalty,
        )
        loss, d_features = float(total), np.zeros_like(features)
        d_features[real] = (d_logits @ self.embeddings) * mask
        if extra.auxiliary is not None:
            value, gradient = extra.auxiliary(features, batch)
            loss, d_features = loss + value, d_features + gradient
        grads = backward(d_features) | {"output": d_logits.T @ rows}
        if extra.l2:
            for name, tensor in self.params.items():
                penalty, pull = l2_penalty(tensor, extra.l2)
                loss, grads[name] = loss + float(penalty), grads[name] + pull
        return loss, grads

    def token_log_probs(self, corpus: Corpus) -> Array:
        if any(-1 in self.alphabet.encode(words) for words in corpus):
            return super().token_log_probs(corpus)
        parts = [np.zeros(0)]
        for start in range(0, len(corpus), 64):
            batch = teacher_forced(self.alphabet, corpus[start : start + 64])
            real = batch.weights.T > 0
            rows = self.features(batch.inputs)[0].swapaxes(0, 1)[real]
            parts.append(log_softmax(rows @ self.embeddings.T)[np.arange(len(rows)), batch.targets.T[real]])
        return np.concatenate(parts)

    def scheduled_sampling(self, batch: Batch, rate: float, seed: int) -> Batch:
        """Replace each context symbol, with probability `rate`, by the model's own draw at that place."""
        generator, inputs = np.random.default_rng(seed), batch.inputs.copy()
        state = None
        for t in range(1, len(inputs)):
            features, state = self._step(inputs[:t], state)
            cumulative = softmax(features @ self.embeddings.T).cumsum(-1)
            drawn = (cumulative[:, :-1] <= generator.random((len(features), 1))).sum(-1)
            inputs[t] = np.where(generator.random(len(drawn)) < rate, drawn, inputs[t])
        return batch._replace(inputs=inputs)

    @abstractmethod
    def _step(self, inputs: Array, state: Array | None) -> tuple[Array, Array | None]:
        """The last row of `features`, given the state that the previous call returned."""

    def _encode(self, prefix: Sequence[int]) -> Array:
        return np.asarray(self.features(np.array([self.alphabet.bos, *prefix])[:, None])[0][-1, 0])


class ElmanRNN(Network):
    """h_t = σ(W_h h_{t−1} + W_e e_t + b), starting from h0 and reading bos first.

    >>> model = ElmanRNN.random(Alphabet("ab"), hidden=4)
    >>> round(float(model.next_probs([0, 1]).sum()), 9)
    1.0
    """

    def __init__(
        self,
        alphabet: Alphabet,
        params: Params,
        *,
        activation: str = "tanh",
        truncate: int | None = None,
        detach_every: int | None = None,
    ) -> None:
        super().__init__(alphabet, params)
        self._slope = bptt.activation_named(activation).slope
        self.activation, self.truncate, self.detach_every = activation, truncate, detach_every
        self.feature_range = {"tanh": (-1.0, 1.0), "sigmoid": (0.0, 1.0)}.get(activation)

    @classmethod
    def random(
        cls,
        alphabet: Alphabet,
        *,
        width: int = 16,
        hidden: int = 32,
        seed: int = 0,
        dtype: Any = float,
        **options: Any,
    ) -> Self:
        """A model with Xavier weights; `width` is the size of an input embedding."""
        shapes = {
            "w_input": (hidden, width),
            "w_hidden": (hidden, hidden),
            "bias": (hidden,),
            "h0": (hidden,),
        }
        return cls(alphabet, _drawn(alphabet, width, hidden, shapes, seed, dtype), **options)

    def features(self, inputs: Array) -> tuple[Array, Backward]:
        states = bptt.hidden_states(self.params, inputs, self.activation)

        def backward(direct: Array) -> Params:
            slopes = self._slope(states[1:])
            deltas, h0 = bptt.through_time(
                self.params["w_hidden"], slopes, direct, self.truncate, self.detach_every
            )
            return bptt.recurrent_gradients(self.params, inputs, states, deltas, h0)

        return states[1:], backward

    def settings(self) -> dict[str, Any]:
        return {"activation": self.activation, "truncate": self.truncate, "detach_every": self.detach_every}

    def _step(self, inputs: Array, state: Array | None) -> tuple[Array, Array | None]:
        p = self.params
        drive = p["embedding"][inputs[-1]] @ p["w_input"].T + p["bias"]
        state = bptt.ACTIVATIONS[self.activation].apply(
            (p["h0"] if state is None else state) @ p["w_hidden"].T + drive
        )
        return state, state


class FixedWindow(Network, StatefulModel):
    """h = tanh(W · [the last few embeddings, side by side] + b): an n-gram model with learned conditionals."""

    feature_range = (-1.0, 1.0)

    def __init__(self, alphabet: Alphabet, params: Params) -> None:
        super().__init__(alphabet, params)
        self.window = params["w_input"].shape[1] // params["embedding"].shape[1]
        self.start = ()

    @classmethod
    def random(
        cls,
        alphabet: Alphabet,
        *,
        window: int = 3,
        width: int = 16,
        hidden: int = 32,
        seed: int = 0,
        dtype: Any = float,
    ) -> Self:
        """A model with Xavier weights that sees the last `window` symbols."""
        shapes = {"w_input": (hidden, window * width), "bias": (hidden,)}
        return cls(alphabet, _drawn(alphabet, width, hidden, shapes, seed, dtype))

    def features(self, inputs: Array) -> tuple[Array, Backward]:
        table, w = self.params["embedding"], self.params["w_input"]
        padded = np.pad(inputs, ((self.window - 1, 0), (0, 0)), constant_values=self.alphabet.bos)
        ids = sliding_window_view(padded, self.window, axis=0).ravel()
        joined = table[ids].reshape(inputs.size, -1)
        hidden = np.tanh(joined @ w.T + self.params["bias"])

        def backward(direct: Array) -> Params:
            deltas = direct.reshape(hidden.shape) * (1 - hidden * hidden)
            looked_up = bptt.rows_summed(ids, (deltas @ w).reshape(len(ids), -1), len(table))
            return {"embedding": looked_up, "w_input": deltas.T @ joined, "bias": deltas.sum(0)}

        return hidden.reshape(*inputs.shape, -1), backward

    def settings(self) -> dict[str, Any]:
        return {}

    def emit(self, state: tuple[int, ...]) -> Array:
        return self.next_probs(state)

    def advance(self, state: tuple[int, ...], symbol: int) -> tuple[int, ...]:
        return (*state, symbol)[-self.window :]

    def describe(self, state: tuple[int, ...]) -> str:
        return " ".join(self.alphabet.symbols[symbol] for symbol in state) or "(start)"

    def _step(self, inputs: Array, state: Array | None) -> tuple[Array, Array | None]:
        return self.features(inputs[-self.window :])[0][-1], None


def _drawn(
    alphabet: Alphabet, width: int, hidden: int, shapes: dict[str, Any], seed: int, dtype: Any
) -> Params:
    generator = np.random.default_rng(seed)
    params = {"embedding": generator.normal(size=(alphabet.bos + 1, width))}
    for name, shape in (shapes | {"output": (len(alphabet.outputs), hidden)}).items():
        own_seed = int(generator.integers(2**31))
        params[name] = xavier_init(shape[1], shape[0], own_seed) if len(shape) == 2 else np.zeros(shape)
    return {name: tensor.astype(dtype) for name, tensor in params.items()}
