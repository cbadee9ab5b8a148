"""The quantities and bounds of the tightness theorems. Floors are logarithms, since they underflow."""

import math
from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lmref.models.representation import RepresentationModel
from lmref.vectors import norm


def spread(embeddings: ArrayLike) -> float:
    """s: the largest distance from a symbol's embedding to that of eos, which is the last row."""
    rows = np.asarray(embeddings, dtype=np.float64)
    return float(norm(rows - rows[-1]).max())


def encoder_norm(model: RepresentationModel, length: int) -> float:
    """z_t: the largest norm of an encoded context of this length. It visits all #Σ^t of them."""
    contexts = product(range(model.alphabet.eos), repeat=length)
    return max((float(norm(model.encoder(context))) for context in contexts), default=0.0)


def log_eos_floor(s: float, z: float, symbols: int, temperature: float = 1.0) -> float:
    """ln of 1 / (1 + #Σ·exp(s·z / τ)), which softmax gives eos whenever the encoder's norm is at most z.

    >>> round(math.exp(log_eos_floor(1.0, 0.0, symbols=3)), 9)
    0.25
    """
    return -float(np.logaddexp(0, math.log(symbols) + s * z / temperature)) if symbols else 0.0


def log_condition_survival(symbols: int, steps: int, *, start: int = 1) -> float:
    """A bound on surviving `steps` steps when s·z_t / τ ≤ log t for every t ≥ `start`.

    Step t stops with probability at least 1 / (1 + #Σ·t), and 1 − r ≤ exp(−r) turns the product
    into a harmonic sum. The bound falls like steps^(−1/#Σ), so such a model is tight.
    """
    return float(((1 + symbols * start) / (1 + symbols * max(steps, start))) ** (1 / symbols))


def euclidean_bound(bound: float, p: float, dimension: int) -> float:
    """The largest Euclidean norm of a vector whose p-norm is at most `bound`: D^max(0, 1/2 − 1/p) times it."""
    return float(dimension ** max(0, 1 / 2 - 1 / p) * bound)


def stop_probability(hazards: Iterable[Any]) -> Any:
    """1 − ∏(1 − r_t), the chance of stopping within these steps. It tends to 1 iff Σ r_t = ∞ or some r_t = 1.

    >>> from fractions import Fraction
    >>> stop_probability(Fraction(1, (t + 2) ** 2) for t in range(10))
    Fraction(5, 11)
    """
    return 1 - math.prod(1 - hazard for hazard in hazards)
