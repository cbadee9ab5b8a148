"""SGD, Adam and AdamW: one step at a time as classes, and over a list of gradients as functions."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from lmref._arrays import Array, narrow, widen

EPS_PLACEMENTS = ("after_correction", "before_correction")
DECAY_PLACEMENTS = ("before_step", "after_step")


class Optimiser(Protocol):
    """The update rule of one tensor, with its state."""

    def step(self, w: Array, gradient: Array) -> Array: ...


@dataclass
class SGD:
    """v ← μ·v + (g + λ·w), then w ← w − η·v. `decoupled` takes η·λ·w off w instead of adding λ·w to g."""

    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    decoupled: bool = False
    velocity: Any = field(default=0.0, init=False, repr=False)

    def step(self, w: Array, gradient: Array) -> Array:
        w, gradient = _decayed(w, gradient, self)
        self.velocity = self.momentum * self.velocity + gradient
        return np.asarray(w - self.lr * self.velocity)


@dataclass
class Adam:
    """w ← w − η·m̂ / (√v̂ + eps), where m̂ and v̂ are corrected running means of g and g².

    With `decoupled` weight decay this is AdamW. `decay_placement` says when that decay is applied.
    """

    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = False
    eps_placement: str = "after_correction"
    decay_placement: str = "before_step"
    mean: Any = field(default=0.0, init=False, repr=False)
    square: Any = field(default=0.0, init=False, repr=False)
    steps: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise ValueError(f"betas must be at least 0 and below 1, got {self.beta1!r} and {self.beta2!r}")
        if self.eps_placement not in EPS_PLACEMENTS:
            raise ValueError(f"eps_placement must be one of {EPS_PLACEMENTS}, got {self.eps_placement!r}")
        if self.decay_placement not in DECAY_PLACEMENTS:
            raise ValueError(
                f"decay_placement must be one of {DECAY_PLACEMENTS}, got {self.decay_placement!r}"
            )
        if self.decay_placement == "after_step" and not self.decoupled:
            raise ValueError('decay_placement="after_step" needs decoupled=True')

    def step(self, w: Array, gradient: Array) -> Array:
        if self.decay_placement == "after_step":
            return _decayed(self._moved(w, gradient), gradient, self)[0]
        return self._moved(*_decayed(w, gradient, self))

    def _moved(self, w: Array, gradient: Array) -> Array:
        self.steps += 1
        self.mean = self.beta1 * self.mean + _rest(self.beta1, 1, w) * gradient
        self.square = self.beta2 * self.square + _rest(self.beta2, 1, w) * gradient * gradient
        correction = np.sqrt(_rest(self.beta2, self.steps, w))
        eps = self.eps / correction if self.eps_placement == "before_correction" else self.eps
        direction = self.mean / _rest(self.beta1, self.steps, w) / (np.sqrt(self.square) / correction + eps)
        return np.asarray(w - self.lr * direction)


def sgd(
    w: ArrayLike, grads: Iterable[ArrayLike], lr: float, *, momentum: float = 0.0, weight_decay: float = 0.0
) -> Array:
    """The weights after one step of `SGD` for each gradient.

    >>> sgd([1.0], [[1.0], [1.0]], 0.1, momentum=0.5, weight_decay=0.1)
    array([0.7261])
    """
    return _run(SGD(lr, momentum, weight_decay), w, grads)


def adam(
    w: ArrayLike,
    grads: Iterable[ArrayLike],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    *,
    weight_decay: float = 0.0,
    eps_placement: str = "after_correction",
) -> Array:
    """The weights after one step of `Adam` for each gradient. The decay is added to the gradient.

    >>> adam([1.0], [[1.0]], 0.1, 0.9, 0.999, 0.0, weight_decay=0.1)
    array([0.9])
    """
    return _run(Adam(lr, beta1, beta2, eps, weight_decay, False, eps_placement), w, grads)


def adamw(
    w: ArrayLike,
    grads: Iterable[ArrayLike],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    *,
    eps_placement: str = "after_correction",
    decay_placement: str = "before_step",
) -> Array:
    """Like `adam`, but each step takes lr · weight_decay · w off w: first, or last if it is "after_step".

    >>> adamw([1.0], [[1.0]], 0.1, 0.9, 0.999, 0.0, 0.1)
    array([0.89])
    """
    return _run(Adam(lr, beta1, beta2, eps, weight_decay, True, eps_placement, decay_placement), w, grads)


def _run(optimiser: Optimiser, w: ArrayLike, grads: Iterable[ArrayLike]) -> Array:
    current = widen(w).copy()
    for gradient in grads:
        current = optimiser.step(current, widen(gradient))
    return narrow(current, w)


def _decayed(w: Array, gradient: Array, rule: SGD | Adam) -> tuple[Array, Array]:
    if not rule.weight_decay:
        return w, gradient
    pull = rule.weight_decay * w
    return (w - rule.lr * pull, gradient) if rule.decoupled else (w, gradient + pull)


def _rest(beta: float, steps: int, like: Array) -> Any:
    """1 − β^steps. It cancels, so it is taken in the widest type and then rounded."""
    return like.dtype.type(1 - np.longdouble(beta) ** steps)
