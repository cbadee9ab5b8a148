"""The empirical distribution, likelihood, and divergences between models.

A sum over all strings is cut at `max_length`, so it is exact when p has no longer string.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from fractions import Fraction
from typing import Any

from lmref.models.alphabet import BOS, EOS, Corpus, String
from lmref.models.base import LanguageModel
from lmref.models.finite_state import FiniteStateModel

__all__ = [
    "cross_entropy",
    "empirical",
    "empirical_model",
    "forward_kl",
    "likelihood",
    "local_cross_entropy",
    "log_likelihood",
    "reverse_kl",
]


def empirical(corpus: Corpus) -> dict[String, Fraction]:
    """The relative frequency of each string.

    >>> empirical(["a", "a", ""])
    {('a',): Fraction(2, 3), (): Fraction(1, 3)}
    """
    return {words: Fraction(n, len(corpus)) for words, n in Counter(map(tuple, _filled(corpus))).items()}


def empirical_model(corpus: Corpus) -> FiniteStateModel:
    """The same distribution by symbol: ratios of prefix counts, with eos counted."""
    followers: dict[int, Counter[str]] = defaultdict(Counter)
    trie: dict[tuple[Any, str], Hashable] = {}
    for words in _filled(corpus):
        state: Any = 0
        for word in words:
            followers[state][word] += 1
            state = trie.setdefault((state, word), len(trie) + 1)
        followers[state][EOS] += 1
    emissions = {
        state: {word: Fraction(n, seen.total()) for word, n in seen.items()}
        for state, seen in followers.items()
    }
    return FiniteStateModel(emissions, trie, start=0)


def likelihood(model: LanguageModel, corpus: Corpus) -> Any:
    """The product of the strings' probabilities. In floats it soon underflows."""
    return math.prod(model.string_prob(words) for words in corpus)


def log_likelihood(model: LanguageModel, corpus: Corpus) -> float:
    """The sum of the strings' log-probabilities."""
    return math.fsum(model.token_log_probs(corpus))


def cross_entropy(p: LanguageModel, q: LanguageModel, max_length: int) -> float:
    """H(p, q) = −Σ_y p(y) log q(y), in nats per string."""
    return -math.fsum(mass * q.log_prob(words) for words, mass in p.strings(max_length).items())


def local_cross_entropy(p: LanguageModel, q: LanguageModel, max_length: int) -> float:
    """H(p, q) by prefix: each next-symbol cross-entropy, weighted by the prefix's probability under p."""
    terms = []
    for prefix, mass, row in p.prefixes(max_length):
        for word, weight in zip(p.alphabet.outputs, row, strict=True):
            if weight and not (predicted := q.prob(word, (BOS, *prefix))):
                return math.inf
            if weight:
                terms.append(-mass * weight * math.log(predicted))
    return math.fsum(terms)


def forward_kl(truth: LanguageModel, model: LanguageModel, max_length: int) -> float:
    """KL(truth‖model), which punishes the model for missing a string."""
    strings = truth.strings(max_length).items()
    return math.fsum(mass * (truth.log_prob(words) - model.log_prob(words)) for words, mass in strings)


def reverse_kl(truth: LanguageModel, model: LanguageModel, max_length: int) -> float:
    """KL(model‖truth), which punishes the model for inventing a string."""
    return forward_kl(model, truth, max_length)


def _filled(corpus: Corpus) -> Corpus:
    if not len(corpus):
        raise ValueError("the corpus is empty")
    return corpus
