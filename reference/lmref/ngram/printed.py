"""A model read from printed digits, and how far from normalised those digits let it be."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmref._arrays import Array
from lmref.models.alphabet import Alphabet
from lmref.ngram.model import NGramModel
from lmref.ngram.totals import totals
from lmref.ngram.trie import Trie

_FLOAT32 = 2.0**-24


class Normalisation(NamedTuple):
    """For each context that does not hold "</s>": its state, its total, and the gap that rounding explains."""

    states: Array
    totals: Array
    allowed: Array


class ArpaModel(NGramModel):
    """An ARPA file's model. Its contexts are read as given, so a short one asks a lower order."""

    def __init__(
        self, alphabet: Alphabet, trie: Trie, probs: Array, weights: Array, digits: Counter[tuple[int, int]]
    ) -> None:
        super().__init__(alphabet, trie, probs, weights)
        self._digits = digits
        self._unlisted = np.isnan(probs)
        self._fill_unlisted(self)

    def normalisation(self) -> Normalisation:
        """Total every context, and again with each logarithm at either end of its rounding interval."""
        states = np.flatnonzero(~self.trie.containing(self.alphabet.eos)[: self.state_count])
        with np.errstate(over="ignore", invalid="ignore"):
            low, printed, high = (totals(self._shifted(sign))[states] for sign in (-1, 0, 1))
        # Toolkits find a weight as a ratio of two float32 sums, each with a term for every listed word.
        listed = np.bincount(self.trie.parents, minlength=self.state_count)[states]
        arithmetic = _FLOAT32 * (8 + listed) * (1 + np.minimum(self.weights[states], 2**10))
        return Normalisation(
            states, printed, np.where(printed > 1, printed - low, high - printed) + arithmetic
        )

    def _history(self, context: Sequence[str]) -> Sequence[str]:
        return context[max(0, len(context) - self.order + 1) :]

    def _shifted(self, sign: int) -> NGramModel:
        probs, weights = (
            values * 10.0 ** (sign * self._rounding(values)) for values in (self.probs, self.weights)
        )
        shifted = NGramModel(self.alphabet, self.trie, probs, weights)
        self._fill_unlisted(shifted)
        return shifted

    def _rounding(self, values: Array) -> Array:
        """Half a unit in the last place. Trailing zeros go unprinted, so the file's usual length counts."""
        formats, counts = list(self._digits) or [(17, 17)], list(self._digits.values()) or [1]
        significant, decimals = (
            np.quantile(lengths, 0.9, weights=counts, method="inverted_cdf")
            for lengths in zip(*formats, strict=True)
        )
        size = np.abs(np.log10(np.where(values > 0, values, 1)))
        places = np.minimum(significant - np.floor(np.log10(size + 1e-300)) - 1, decimals)
        return np.where(size > 0, 0.5 * 10.0**-places + _FLOAT32 * size, 0)

    def _fill_unlisted(self, model: NGramModel) -> None:
        """An n-gram that occurs only as the prefix of a longer one gets the value that backing off gives."""
        trie = self.trie
        for level in trie.levels[2:]:
            nodes = level.start + np.flatnonzero(self._unlisted[level])
            contexts = trie.parents[nodes]
            model.probs[nodes] = (
                model.weights[contexts] * model.lookup(trie.suffixes[contexts], trie.words[nodes])[0]
            )
