"""Models whose prefix matters only through one of finitely many states."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from lmref._arrays import Array
from lmref.models.alphabet import BOS, EOS, Alphabet
from lmref.models.base import LanguageModel


class StatefulModel(LanguageModel):
    """A deterministic automaton that emits the next-symbol distribution of its state."""

    start: Any

    @abstractmethod
    def emit(self, state: Any) -> Array:
        """The distribution over the outputs in `state`."""

    @abstractmethod
    def advance(self, state: Any, symbol: int) -> Hashable:
        """The state after reading a symbol's id."""

    def successors(self, state: Any, symbols: Array) -> list[Any]:
        """`advance` for many symbols at once."""
        return [self.advance(state, symbol) for symbol in symbols.tolist()]

    def describe(self, state: Any) -> str:
        return str(state)

    def next_probs(self, prefix: Sequence[int]) -> Array:
        return self.emit(reduce(self.advance, prefix, self.start))


class FiniteStateModel(StatefulModel):
    """A table from each state to its distribution over symbols and "</s>". Fractions stay exact.

    After a symbol the state is `transitions[state, symbol]`, or else the symbol itself, as in a bigram.

    >>> half = Fraction(1, 2)
    >>> model = FiniteStateModel({"<s>": {"a": 1}, "a": {"a": half, "</s>": half}})
    >>> model.string_prob("aa")
    Fraction(1, 4)
    """

    def __init__(
        self,
        emissions: Mapping[Any, Mapping[str, Any]],
        transitions: Mapping[tuple[Any, str], Hashable] | None = None,
        *,
        start: Hashable = BOS,
    ) -> None:
        self.alphabet = Alphabet(symbol for row in emissions.values() for symbol in row if symbol != EOS)
        self.start = start
        self._transitions = dict(transitions or {})
        exact = all(isinstance(p, int | Fraction) for row in emissions.values() for p in row.values())
        number = Fraction if exact else float
        self._rows = {
            state: np.array([number(row.get(symbol, 0)) for symbol in self.alphabet.outputs])
            for state, row in emissions.items()
        }
        self._validate(0 if exact else 1e-9)

    def emit(self, state: Any) -> Array:
        if state not in self._rows:
            raise ValueError(f"the state {state!r} has no distribution")
        return self._rows[state]

    def advance(self, state: Any, symbol: int) -> Hashable:
        word = self.alphabet.symbols[symbol]
        following: Hashable = self._transitions.get((state, word), word)
        return following

    def _validate(self, slack: float) -> None:
        self.emit(self.start)
        for state, row in self._rows.items():
            if not (row.min() >= 0 and abs(row.sum() - 1) <= slack):
                raise ValueError(f"state {state!r} needs non-negative values that total 1, not {row.sum()}")
            for symbol in np.flatnonzero(row[:-1]):
                self.emit(self.advance(state, int(symbol)))
