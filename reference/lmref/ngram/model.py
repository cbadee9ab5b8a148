"""N-gram models in back-off form, which every smoothing here and every ARPA file can take."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from lmref._arrays import Array
from lmref.models.alphabet import BOS, EOS, Alphabet, Corpus
from lmref.models.finite_state import StatefulModel
from lmref.ngram.trie import ROOT, Trie


def framed(alphabet: Alphabet, corpus: Corpus) -> tuple[Array, Array]:
    """The ids of all the strings in a row, each between bos and eos; and where each string starts."""
    lengths = np.fromiter(map(len, corpus), np.int64, len(corpus)) + 2
    starts = lengths.cumsum() - lengths
    ids = np.full(lengths.sum(), alphabet.bos)
    ids[starts + lengths - 1] = alphabet.eos
    inside = ids == alphabet.bos
    inside[starts] = False
    ids[inside] = alphabet.encode(chain.from_iterable(corpus))
    return ids, starts


class NGramModel(StatefulModel):
    """p(w ∣ u) is `probs` at uw if that is listed, and otherwise `weights` at u times p(w ∣ u′).

    A state is the longest listed suffix of the prefix, as a node of the trie.
    """

    def __init__(self, alphabet: Alphabet, trie: Trie, probs: Array, weights: Array) -> None:
        self.alphabet, self.trie, self.probs, self.weights = alphabet, trie, probs, weights
        self.order = len(trie.levels) - 1
        self.state_count = trie.levels[-1].start
        self.start = alphabet.bos + 1 if self.order > 1 else ROOT

    def prob(self, word: str, context: Sequence[str] = ()) -> Any:
        """p(word ∣ context). A context shorter than order − 1 is the start of a string."""
        *history, target = self.alphabet.encode([*self._history(context), word])
        return self._score(history, target)[0] if target >= 0 else 0.0

    def token_log_probs(self, corpus: Corpus) -> Array:
        ids, starts = framed(self.alphabet, corpus)
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(np.delete(self._scores(ids, starts)[0], starts)))

    def emit(self, state: int) -> Array:
        row = np.zeros(self.trie.base)
        for context, listed in self._shortest_first(state):
            row *= self.weights[context]
            row[self.trie.words[listed]] = self.probs[listed]
        return row[:-1]

    def advance(self, state: int, symbol: int) -> int:
        return int(self.successors(state, np.array([symbol]))[0]) if symbol >= 0 else ROOT

    def successors(self, state: int, symbols: Array) -> list[Any]:
        nodes = np.full(self.trie.base, ROOT)
        for _, listed in self._shortest_first(state):
            if listed.start < self.state_count:
                nodes[self.trie.words[listed]] = np.arange(listed.start, listed.stop)
        return list(nodes[symbols].tolist())

    def describe(self, state: int) -> str:
        symbols = (*self.alphabet.outputs, BOS)
        return " ".join(symbols[word] for word in self.trie.gram(state)) or "(empty context)"

    def lookup(self, contexts: Array, words: Array) -> tuple[Array, Array]:
        """p(word ∣ context) for pairs of a node and an id, and the node at which each was listed."""
        values, nodes = np.ones(len(words)), np.full(len(words), -1)
        pending = np.arange(len(words))
        while len(pending):
            nodes[pending] = found = self.trie.find(contexts, words[pending])
            values[pending] *= np.where(found >= 0, self.probs[found], self.weights[contexts])
            pending, contexts = pending[found < 0], self.trie.suffixes[contexts[found < 0]]
        return values, nodes

    def _history(self, context: Sequence[str]) -> Sequence[str]:
        padded = [BOS, *(symbol for symbol in context if symbol != BOS)]
        return padded[max(0, len(padded) - self.order + 1) :]

    def _score(self, history: list[int], target: int) -> tuple[float, int]:
        """One probability, and how many symbols of the history were dropped to find it listed."""
        weight = 1.0
        for dropped in range(len(history)):
            if (context := self.trie.node(history[dropped:])) >= 0:
                if (node := self.trie.node([target], context)) >= 0:
                    return weight * self.probs.item(node), dropped
                weight *= self.weights.item(context)
        return weight * self.probs.item(target + 1), len(history)

    def _scores(self, ids: Array, starts: Array) -> tuple[Array, Array]:
        """The probability of each id given those before it in its string, and the order that listed it."""
        nodes = np.where(ids >= 0, ids + 1, -1)
        values, orders = np.where(ids >= 0, self.probs[nodes], 0.0), np.ones(len(ids), int)
        for order in range(2, self.order + 1):
            contexts = np.roll(nodes, 1)
            contexts[starts] = -1
            nodes = self.trie.find(contexts, ids)
            values *= np.where(contexts >= 0, self.weights[contexts], 1.0)
            listed = nodes >= 0
            values[listed], orders[listed] = self.probs[nodes[listed]], order
        return values, orders

    def _shortest_first(self, state: int) -> Iterator[tuple[int, slice]]:
        if state != ROOT:
            yield from self._shortest_first(self.trie.suffixes[state])
        yield state, self.trie.children(state)


class RelativeCounts(NGramModel):
    """The maximum-likelihood model, which says nothing about a context that it has not seen."""

    def prob(self, word: str, context: Sequence[str] = ()) -> Any:
        history = self._history(context)
        if EOS in history or self.trie.node(self.alphabet.encode(history)) < 0:
            raise ValueError(
                f"the context {tuple(context)!r} was never seen, so its counts give 0/0; smooth them"
            )
        return super().prob(word, context)


class StupidBackoff(NGramModel):
    """Relative counts times `factor` for each step back. These are scores: they do not total 1."""

    factor: float

    def cross_entropy(self, corpus: Corpus) -> float:
        raise ValueError("stupid backoff gives scores, not probabilities, so it has no perplexity")

    def _score(self, history: list[int], target: int) -> tuple[float, int]:
        value, dropped = super()._score(history, target)
        padding = self.order - 1 - len(history)
        return value * self.factor ** (dropped + padding if dropped else 0), dropped

    def emit(self, state: int) -> Array:
        raise ValueError("stupid backoff gives scores, not a distribution; use another smoothing")

    def _scores(self, ids: Array, starts: Array) -> tuple[Array, Array]:
        values, orders = super()._scores(ids, starts)
        # An n-gram that reaches bos is the same n-gram, padded, at every higher order.
        reaches_bos = (orders > 1) & (ids[np.arange(len(ids)) - orders + 1] == self.alphabet.bos)
        return values * self.factor ** np.where(reaches_bos, 0, self.order - orders), orders
