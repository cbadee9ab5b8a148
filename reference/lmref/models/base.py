"""What follows from a next-symbol distribution, written once for every model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmref._arrays import Array
from lmref.decoding import Decoding
from lmref.models.alphabet import BOS, EOS, Alphabet, Corpus, String


class Sample(NamedTuple):
    """A drawn string. `truncated` says that it reached the length cap without stopping."""

    words: String
    truncated: bool


class LanguageModel(ABC):
    """A locally normalised model: a distribution over Σ ∪ {eos} after every prefix.

    A subclass supplies `next_probs`. If that gives Fractions, probabilities of strings are exact too.
    """

    alphabet: Alphabet

    @abstractmethod
    def next_probs(self, prefix: Sequence[int]) -> Array:
        """The distribution over `alphabet.outputs` after a prefix of ids, which holds no bos."""

    def prob(self, word: str, context: Sequence[str] = ()) -> Any:
        """p(word ∣ context). Any "<s>" that pads the context is passed over."""
        *prefix, target = self.alphabet.encode([*(symbol for symbol in context if symbol != BOS), word])
        if -1 in prefix:
            raise ValueError(
                f"the context {tuple(context)!r} holds an unknown word, and there is no unk symbol"
            )
        return self.next_probs(prefix).item(target) if 0 <= target <= self.alphabet.eos else 0.0

    def prefix_prob(self, words: Sequence[str]) -> Any:
        """The probability that a string starts with `words`: the product of their conditionals."""
        return math.prod(self._conditionals(words))

    def string_prob(self, words: Sequence[str]) -> Any:
        """The probability of exactly `words`: their prefix probability times that of eos."""
        return self.prefix_prob([*words, EOS])

    def log_prob(self, words: Sequence[str]) -> float:
        """The logarithm of `string_prob` in nats, as a sum, so that it does not underflow."""
        return float(self.token_log_probs([words]).sum())

    def token_log_probs(self, corpus: Corpus) -> Array:
        """The log-probability of each symbol of each string, eos included, given its true prefix."""
        conditionals = [float(p) for words in corpus for p in self._conditionals([*words, EOS])]
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(conditionals))

    def cross_entropy(self, corpus: Corpus) -> float:
        """The mean loss per token in nats, eos counted."""
        if not len(corpus):
            raise ValueError("the corpus is empty, so it has no mean loss")
        return -float(self.token_log_probs(corpus).mean())

    def perplexity(self, corpus: Corpus) -> float:
        """The exponential of `cross_entropy`."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.cross_entropy(corpus)))

    def prefixes(self, max_length: int) -> Iterator[tuple[String, Any, Array]]:
        """Each possible prefix up to a length, with its probability and its next-symbol distribution."""
        level: list[tuple[tuple[int, ...], Any]] = [((), 1)]
        for _ in range(max_length + 1):
            longer = []
            for ids, mass in level:
                following = self.next_probs(ids)
                yield tuple(self.alphabet.symbols[i] for i in ids), mass, following
                longer += [((*ids, i), mass * p) for i, p in enumerate(following.tolist()[:-1]) if p]
            level = longer

    def strings(self, max_length: int) -> dict[String, Any]:
        """Each possible string up to a length, with its probability."""
        return {words: mass * row.item(-1) for words, mass, row in self.prefixes(max_length) if row[-1]}

    def sample(
        self, seed: int | np.random.Generator, *, max_length: int = 1000, decoding: Decoding | None = None
    ) -> Sample:
        """Draw one string, symbol by symbol, giving up when it would pass `max_length`."""
        generator = np.random.default_rng(seed)
        ids: list[int] = []
        while True:
            row = self.next_probs(ids)
            cumulative = np.cumsum(row if decoding is None else decoding(row), dtype=np.float64)
            drawn = int(np.searchsorted(cumulative, generator.random() * cumulative[-1], side="right"))
            if drawn == self.alphabet.eos or len(ids) >= max_length:
                return Sample(tuple(self.alphabet.symbols[i] for i in ids), drawn != self.alphabet.eos)
            ids.append(drawn)

    def _conditionals(self, words: Sequence[str]) -> Iterator[Any]:
        """After an impossible symbol the model is not asked again: the rest count as impossible too."""
        ids = self.alphabet.encode(words)
        p: Any = 1
        for t, target in enumerate(ids):
            p = self.next_probs(ids[:t]).item(target) if p and 0 <= target <= self.alphabet.eos else 0
            yield p
