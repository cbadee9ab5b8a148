"""A small masked model. It scores each position from both sides, so it is not a language model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from lmref._arrays import Array
from lmref.projections import log_softmax


class MaskedModel:
    """Each position sees itself, its two neighbours and the mean of the string. The last id is the mask."""

    def __init__(self, vocab_size: int, *, width: int = 8, seed: int = 0) -> None:
        generator = np.random.default_rng(seed)
        self.vocab_size, self.mask_id = vocab_size, vocab_size - 1
        self.embedding = generator.normal(size=(vocab_size, width))
        self.mixing = generator.normal(size=(4 * width, width)) / np.sqrt(width)

    def logits(self, ids: ArrayLike) -> Array:
        """Row t scores the symbol at position t."""
        own = self.embedding[np.asarray(ids)]
        padded = np.pad(own, ((1, 1), (0, 0)))
        seen = np.hstack([padded[:-2], own, padded[2:], np.broadcast_to(own.mean(0), own.shape)])
        return np.asarray(np.tanh(seen @ self.mixing) @ self.embedding.T)

    def pseudo_log_likelihood(self, ids: Sequence[int]) -> float:
        """Σ_t log p(ids_t ∣ all the other ids), masking one position at a time."""
        hidden = np.where(np.eye(len(ids), dtype=bool), self.mask_id, ids)
        return float(sum(log_softmax(self.logits(row)[t])[ids[t]] for t, row in enumerate(hidden)))
