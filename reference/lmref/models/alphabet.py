"""Alphabets, and the two symbols that frame every string."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import TypeAlias

BOS = "<s>"
EOS = "</s>"

String: TypeAlias = tuple[str, ...]
Corpus: TypeAlias = Sequence[Sequence[str]]


class Alphabet:
    """A finite set of symbols Σ. Their ids come first, then eos, then bos, which is input only.

    A word outside Σ reads as `unk` if that is given, and otherwise has probability 0.

    >>> Alphabet("ab").outputs
    ('a', 'b', '</s>')
    """

    def __init__(self, symbols: Iterable[str], *, unk: str | None = None) -> None:
        self.symbols: String = tuple(dict.fromkeys([*symbols, *([] if unk is None else [unk])]))
        if BOS in self.symbols or EOS in self.symbols:
            raise ValueError(f"{BOS} and {EOS} frame every string, so they cannot be words; remove them")
        self.unk = unk
        self.outputs: String = (*self.symbols, EOS)
        self.eos = len(self.symbols)
        self.bos = self.eos + 1
        self._ids = {symbol: index for index, symbol in enumerate((*self.outputs, BOS))}

    @classmethod
    def of(cls, corpus: Corpus, *, unk: str | None = None) -> "Alphabet":
        """The words of a corpus, in sorted order."""
        return cls(sorted(set().union(*corpus)), unk=unk)

    def encode(self, words: Iterable[str]) -> list[int]:
        """The ids of `words`; −1 for an unknown word when there is no unk symbol."""
        lookup, unknown = self._ids.get, -1 if self.unk is None else self._ids[self.unk]
        return [lookup(word, unknown) for word in words]

    def strings(self, max_length: int) -> Iterator[String]:
        """Every string of at most `max_length` symbols, shortest first."""
        for length in range(max_length + 1):
            yield from product(self.symbols, repeat=length)

    def __repr__(self) -> str:
        return f"Alphabet({list(self.symbols)!r}, unk={self.unk!r})"
