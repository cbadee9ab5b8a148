"""Batches of ragged strings, and the loss on their logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmref._arrays import Array
from lmref.models.alphabet import Alphabet, Corpus
from lmref.projections import log_softmax
from lmref.regularisers import confidence_penalty


class Batch(NamedTuple):
    """Ids as [time, string] arrays. The loss is Σ weights · −log p(target), and padding has weight 0."""

    inputs: Array
    targets: Array
    weights: Array


def teacher_forced(alphabet: Alphabet, strings: Corpus, *, divisor: float | None = None) -> Batch:
    """Score each symbol, eos too, after its true prefix. A token weighs 1 / `divisor`, or 1 / their number."""
    if not len(strings):
        raise ValueError("a batch needs at least one string")
    lengths = np.array([len(words) + 1 for words in strings])
    ids = np.full((lengths.max() + 1, len(strings)), alphabet.eos)
    for column, words in enumerate(strings):
        encoded = alphabet.encode(words)
        if -1 in encoded or alphabet.bos in encoded:
            raise ValueError("a string holds a word outside the alphabet; give the alphabet an unk symbol")
        ids[: len(words) + 1, column] = [alphabet.bos, *encoded]
    real = np.arange(lengths.max())[:, None] < lengths
    return Batch(ids[:-1], ids[1:], real / (divisor or lengths.sum()))


def reinforce(alphabet: Alphabet, samples: Corpus, rewards: Sequence[float], baseline: float = 0.0) -> Batch:
    """A batch whose gradient is minus the mean of (reward − baseline) · ∇log p(sample)."""
    batch = teacher_forced(alphabet, samples, divisor=len(samples))
    return batch._replace(weights=batch.weights * (np.asarray(rewards) - baseline))


def token_loss(
    logits: Array, targets: Array, weights: Array, label_smoothing: float = 0.0, confidence: float = 0.0
) -> tuple[Array, Array]:
    """The weighted cross-entropy of logits [N, V], plus any confidence penalty, and its gradient."""
    log_p = log_softmax(logits)
    chosen = np.arange(len(targets)), targets
    losses, gradient = (label_smoothing - 1) * log_p[chosen], np.exp(log_p)
    gradient[chosen] -= 1 - label_smoothing
    if label_smoothing:
        losses -= label_smoothing * log_p.mean(-1)
        gradient -= label_smoothing / logits.shape[-1]
    if confidence:
        penalties, slopes = confidence_penalty(logits)
        losses += confidence * penalties
        gradient += confidence * slopes
    gradient *= weights[:, None]
    return (weights * losses).sum(), gradient
