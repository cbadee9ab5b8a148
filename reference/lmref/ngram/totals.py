"""Sums over the whole vocabulary in every context, in time proportional to the listed n-grams."""

import numpy as np

from lmref._arrays import Array
from lmref.ngram.model import NGramModel


class ContextSums:
    """Σ_w p(w ∣ u)·f(n) for each state u, where n is the node that lists p(w ∣ u).

    The unlisted words of u contribute its weight times the sum for u′, less what u′ gives the listed ones.
    """

    def __init__(self, model: NGramModel) -> None:
        self._model, trie = model, model.trie
        self._lower, self._lower_nodes = model.lookup(trie.suffixes[trie.parents], trie.words)

    def __call__(self, values: Array) -> Array:
        model, trie = self._model, self._model.trie
        listed = np.bincount(trie.parents[1:], (model.probs * values)[1:], model.state_count)
        replaced = np.bincount(trie.parents, self._lower * values[self._lower_nodes], model.state_count)
        sums: Array = listed
        for level in trie.levels[1:-1]:
            sums[level] += model.weights[level] * (sums[trie.suffixes[level]] - replaced[level])
        return sums


def totals(model: NGramModel) -> Array:
    """The total probability in each state, with any that goes to bos."""
    return ContextSums(model)(np.ones(len(model.trie)))
