"""N-gram models in Fractions, with dictionaries for counts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lmref.exact._numbers import rational

__all__ = ["ExactNGram", "fit"]

Followers = dict[tuple[str, ...], Counter[str]]


@dataclass(frozen=True)
class ExactNGram:
    """The counts of a corpus, and the smoothing formulas over them."""

    order: int
    smoothing: str
    vocabulary: tuple[str, ...]
    followers: Followers
    parameter: Fraction

    def prob(self, word: str, context: Sequence[str] = ()) -> Fraction:
        """p(word ∣ context), for a context of order − 1 symbols or, in a recursion, fewer."""
        u = tuple(context)
        seen = self.followers.get(u, Counter())
        count, total, types = seen[word], seen.total(), len(seen)
        if word not in self.vocabulary:
            return Fraction(0)
        if self.smoothing in ("laplace", "lidstone"):
            return (count + self.parameter) / (total + self.parameter * len(self.vocabulary))
        if self.smoothing == "mle" or not u:
            return Fraction(count, total)
        shorter = self.prob(word, u[1:])
        if self.smoothing == "stupid_backoff":
            return Fraction(count, total) if count else self.parameter * shorter
        if not total:
            return shorter
        if self.smoothing == "witten_bell":
            return (count + types * shorter) / (total + types)
        return (count - min(self.parameter, Fraction(count)) + self.parameter * types * shorter) / total


def fit(
    corpus: Iterable[Sequence[str]],
    order: int,
    smoothing: str = "mle",
    *,
    alpha: Any = 1,
    factor: Any = Fraction(2, 5),
    discount: Any = Fraction(3, 4),
    extra_symbols: Iterable[str] = (),
) -> ExactNGram:
    """Count a corpus, padding each string with order − 1 of "<s>" and one "</s>".

    >>> fit([["a"]], 2, "laplace").prob("a", ["<s>"])
    Fraction(2, 3)
    """
    parameters = {"mle": 0, "laplace": 1, "lidstone": alpha, "witten_bell": 0}
    parameters |= {"stupid_backoff": factor, "kneser_ney": discount}
    followers: Followers = defaultdict(Counter)
    for string in corpus:
        padded = ["<s>"] * (order - 1) + [*string, "</s>"]
        for end in range(order - 1, len(padded)):
            for length in range(order):
                followers[tuple(padded[end - length : end])][padded[end]] += 1
    vocabulary = tuple(sorted({*followers[()], *extra_symbols}))
    if smoothing == "kneser_ney":
        followers = _continuations(followers, order)
    return ExactNGram(order, smoothing, vocabulary, dict(followers), rational(parameters[smoothing]))


def _continuations(followers: Followers, order: int) -> Followers:
    """Below the top order, count the distinct symbols seen just before each n-gram."""
    counts: Followers = defaultdict(Counter)
    for context, seen in followers.items():
        if len(context) == order - 1:
            counts[context] = seen
        if context:
            counts[context[1:]].update(list(seen))
    return counts
