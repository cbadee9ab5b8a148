"""Smoothed n-gram models, whose rows are too many and too dense to write out."""

import math

import numpy as np
from scipy.sparse.linalg import LinearOperator

from lmref._arrays import Array
from lmref.ngram.model import NGramModel
from lmref.ngram.totals import ContextSums
from lmref.tightness.solvers import solve_with_bounds
from lmref.tightness.verdict import Tightness, from_floor


def decide_smoothed(model: NGramModel, temperature: float) -> Tightness | None:
    """The verdict on untruncated sampling if every context gives eos some mass, and otherwise None."""
    trie, alphabet = model.trie, model.alphabet
    states = np.flatnonzero(~trie.containing(alphabet.eos)[: model.state_count])
    totals = ContextSums(model)((trie.words != alphabet.bos).astype(float))[states]
    stops = model.lookup(states, np.full(len(states), alphabet.eos))[0]
    if not (stops.all() and (totals > 0).all()):
        return None
    worst = int((stops / totals).argmin())
    least = stops[worst] / totals[worst]
    # With a = 1/τ, Σ p^a is at most 1 for a ≥ 1, and at most V^(1 − a) below that.
    floor = math.log(least) / temperature - max(0, 1 - 1 / temperature) * math.log(len(alphabet.outputs))
    reason = (
        f"Each of the {len(states):,} contexts gives eos some probability; the least, before any temperature, "
        f"is {least:.4g} after {model.describe(int(states[worst]))!r}."
    )
    return from_floor(floor * (1 + 1e-9) - 1e-9, reason, _mean_length(model, states, temperature))


def _mean_length(model: NGramModel, states: Array, temperature: float) -> float | None:
    """Solve t = 1 + Q·t, applying Q through the back-off structure."""
    trie, alphabet = model.trie, model.alphabet
    with np.errstate(all="ignore"):
        tempered = NGramModel(
            alphabet, trie, model.probs ** (1 / temperature), model.weights ** (1 / temperature)
        )
        sums = ContextSums(tempered)
        totals = sums((trie.words != alphabet.bos).astype(float))
        # Backing off subtracts nearly equal sums, which a large weight would magnify.
        magnified = (tempered.weights[: len(totals)] * totals[trie.suffixes[: len(totals)]] / totals)[states]
    if not (totals[states].min() > 1e-280 and 0 <= magnified.min() <= magnified.max() < 1e4):
        return None
    nodes = np.arange(len(trie))
    following = np.where(nodes < model.state_count, nodes, trie.suffixes)
    continues = trie.words < alphabet.eos

    def step(values: Array) -> Array:
        everywhere = np.zeros(model.state_count)
        everywhere[states] = values
        return np.asarray(sums(everywhere[following] * continues)[states] / totals[states])

    steps = LinearOperator((len(states),) * 2, step, dtype=np.float64)
    low, high = solve_with_bounds(steps, np.ones(len(states)), int(states.searchsorted(model.start)))
    return (low + high) / 2 - 1 if high - low <= 1e-4 * low else None
