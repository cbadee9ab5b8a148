"""Floors on p(eos) that hold whatever comes before a model's output layer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lmref._arrays import Array, positive
from lmref.projections import logsumexp

_ROUNDOFF = 2.0**-53
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Head:
    """logits = scale · (E·h + bias), then cap · tanh(logits / cap) if there is a `softcap`.

    Each floor is ln of 1 / Σ_y exp(m_y / τ), where m_y bounds logit_y − logit_eos, rounded down.

    >>> round(Head([[1.0], [0.0]], eos=1).ball_floor(0.0), 6)
    -0.693147
    """

    embeddings: ArrayLike
    eos: int
    bias: ArrayLike | None = None
    scale: float = 1.0
    softcap: float | None = None

    def ball_floor(
        self, radius: float, *, p: float = 2.0, centre: ArrayLike = 0.0, temperature: float = 1.0
    ) -> float:
        """For states with ‖h − centre‖_p ≤ radius. By Hölder, d·h ≤ d·centre + radius·‖d‖_q."""
        if not (p >= 1 and radius >= 0):
            raise ValueError(f"p must be at least 1 and the radius at least 0, got {p!r} and {radius!r}")
        dual = np.inf if p == 1 else 1 / (1 - 1 / p)

        def reach(d: Array) -> tuple[Array, Array]:
            largest = np.maximum(np.abs(d).max(1), 1e-300)
            size = radius * largest * np.linalg.norm(d / largest[:, None], dual, axis=1)
            return size, size

        return self._floor(reach, centre, temperature)

    def norm_floor(
        self, gain: ArrayLike, shift: ArrayLike = 0.0, *, centred: bool, temperature: float = 1.0
    ) -> float:
        """For h = gain ⊙ u + shift with ‖u‖ ≤ √D: after LayerNorm (`centred`: u has mean 0) or RMSNorm."""

        def reach(d: Array) -> tuple[Array, Array]:
            scaled = d * np.asarray(gain, dtype=np.float64)
            projected = scaled - scaled.mean(1, keepdims=True) if centred else scaled
            radius = np.sqrt(d.shape[1])
            return radius * np.linalg.norm(projected, axis=1), radius * np.linalg.norm(scaled, axis=1)

        return self._floor(reach, shift, temperature)

    def _floor(
        self, reach: Callable[[Array], tuple[Array, Array]], centre: ArrayLike, temperature: float
    ) -> float:
        rows = np.asarray(self.embeddings)
        offsets = np.broadcast_to(np.asarray(0.0 if self.bias is None else self.bias, np.float64), len(rows))
        middle = np.broadcast_to(np.asarray(centre, np.float64), rows.shape[1])
        gaps = np.empty(len(rows))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            d = rows[part].astype(np.float64) - rows[self.eos].astype(np.float64)
            offset = offsets[part] - offsets[self.eos]
            extent, size = reach(d)
            # A sum of D terms is off by at most D roundings of their magnitudes; a mean and a norm follow.
            rounding = (
                4 * (len(middle) + 8) * _ROUNDOFF * (np.abs(d) @ np.abs(middle) + np.abs(offset) + size)
            )
            gaps[part] = positive(self.scale, "scale") * (d @ middle + offset + extent + rounding)
        if self.softcap is not None:
            # tanh a − tanh b ≤ 2 tanh((a − b) / 2) for a ≥ b, and it is at most 0 otherwise.
            gaps = 2 * self.softcap * np.tanh(np.maximum(gaps, 0) / (2 * self.softcap))
        if not np.isfinite(gaps).all():
            raise ValueError("the head's weights must be finite")
        total = float(logsumexp(gaps / positive(temperature, "temperature")))
        return -(total + (len(rows) + 16) * _ROUNDOFF * (1 + total))
