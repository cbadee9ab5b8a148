"""Counting a corpus, and turning the counts into a model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lmref._arrays import Array, positive, within
from lmref.models.alphabet import BOS, EOS, Alphabet, Corpus
from lmref.ngram.model import NGramModel, RelativeCounts, StupidBackoff, framed
from lmref.ngram.trie import ROOT, Trie

SMOOTHINGS = ("mle", "laplace", "lidstone", "stupid_backoff", "witten_bell", "kneser_ney")

#: From (c(uw), c(u), T(u)) to the probability's own part and the weight of the shorter context.
Blend = Callable[[Array, Array, Array], tuple[Array, Array]]


def fit(
    corpus: Iterable[Sequence[str]],
    order: int,
    smoothing: str = "mle",
    *,
    alpha: float = 1.0,
    factor: float = 0.4,
    discount: float = 0.75,
    unk: str | None = None,
    extra_symbols: Iterable[str] = (),
) -> NGramModel:
    """Fit a model as if each string had order − 1 of "<s>" before it and one "</s>" after it.

    `smoothing` is "mle", "laplace", "lidstone" (with `alpha`), "stupid_backoff" (`factor`), "witten_bell"
    or "kneser_ney" (`discount`). `unk` and `extra_symbols` are further outcomes, counted in the vocabulary.

    >>> fit([["a", "b"], ["a"]], 2).prob("b", ["a"])
    0.5
    """
    strings, extra = list(corpus), set(extra_symbols)
    if smoothing not in SMOOTHINGS:
        raise ValueError(f"smoothing must be one of {SMOOTHINGS}, got {smoothing!r}")
    if order < 1:
        raise ValueError(f"order must be at least 1, got {order!r}")
    if not strings:
        raise ValueError("the corpus is empty; it needs at least one string")
    alphabet = Alphabet.of([*strings, sorted(extra - {BOS, EOS})], unk=unk)
    counts = _count(alphabet, strings, order)

    if smoothing == "witten_bell":
        tables = counts.interpolated(counts.raw, lambda c, total, t: (c / (total + t), t / (total + t)))
    elif smoothing == "kneser_ney":
        d = within(discount, "discount", 0, 1)
        tables = counts.interpolated(counts.continuations(), lambda c, n, t: ((c - d) / n, d * t / n))
    elif smoothing == "stupid_backoff":
        relative, _ = counts.interpolated(counts.raw, lambda c, total, t: (c / total, 0 * t))
        scores = StupidBackoff(alphabet, counts.trie, relative, np.ones_like(relative))
        scores.factor = positive(factor, "factor")
        return scores
    else:
        added = {"mle": 0.0, "laplace": 1.0, "lidstone": positive(alpha, "alpha")}[smoothing]
        tables = counts.additive(added, predicts_bos=BOS in extra)
    return (RelativeCounts if smoothing == "mle" else NGramModel)(alphabet, counts.trie, *tables)


@dataclass(frozen=True)
class _Counts:
    """One bos is stored. An n-gram that starts with it is `anchored`, and stands for its padded forms too."""

    trie: Trie
    raw: Array
    anchored: Array

    def continuations(self) -> Array:
        """How many distinct symbols precede each n-gram; only bos precedes an anchored one."""
        preceding = np.bincount(self.trie.suffixes[self.trie.levels[1].stop :], minlength=len(self.trie))
        return np.where(self.anchored, np.minimum(self.raw, 1), preceding)

    def additive(self, alpha: float, *, predicts_bos: bool) -> tuple[Array, Array]:
        """Adding α to each count is the same as backing off to the uniform distribution."""
        trie = self.trie
        outcomes = trie.base - (not predicts_bos)
        full = self.anchored.copy()
        full[trie.levels[-1]] = True
        totals = np.bincount(trie.parents, self.raw * full, len(trie))
        seen = totals > 0
        divisors = np.where(seen, totals + alpha * outcomes, 1)
        probs = np.where(seen[trie.parents], (self.raw + alpha) / divisors[trie.parents], 1 / outcomes)
        probs[trie.base] *= predicts_bos
        return probs, np.where(seen, alpha * outcomes / divisors, 1.0)

    def interpolated(self, lower_counts: Array, blend: Blend) -> tuple[Array, Array]:
        """Blend each order with the one below. The top order uses raw counts, the rest `lower_counts`."""
        trie, top = self.trie, len(self.trie.levels) - 1
        probs, weights = np.zeros(len(trie)), np.ones(len(trie))
        unigrams = (self.raw if top == 1 else lower_counts)[trie.levels[1]]
        probs[trie.levels[1]] = unigrams / unigrams.sum()
        for level in range(2, top + 1):
            nodes = np.arange(trie.levels[level].start, trie.levels[level].stop)
            probs[nodes] = probs[trie.suffixes[nodes]]
            for order in range(level, top + 1):
                counts, contexts = (self.raw if order == top else lower_counts)[nodes], trie.parents[nodes]
                totals, types = np.bincount(contexts, counts)[contexts], np.bincount(contexts)[contexts]
                own, weight = blend(counts, totals, types)
                probs[nodes] = own + weight * probs[nodes]
                weights[contexts] = weights[contexts] * weight
                nodes = nodes[self.anchored[nodes]]
        return probs, weights


def _count(alphabet: Alphabet, corpus: Corpus, order: int) -> _Counts:
    ids, starts = framed(alphabet, corpus)
    trie = Trie(alphabet.bos + 1)
    nodes, ends = ids + 1, np.arange(len(ids))
    counts = [np.bincount(np.delete(nodes, starts), minlength=len(trie))]
    for _ in range(order - 1):
        continues = ids[ends] != alphabet.eos
        ends = ends[continues] + 1
        nodes = trie.grow(nodes[continues], ids[ends])
        counts.append(np.bincount(nodes - trie.levels[-1].start))
    anchored = trie.containing(alphabet.bos)
    anchored[ROOT] = False
    return _Counts(trie, np.concatenate(counts), anchored)
