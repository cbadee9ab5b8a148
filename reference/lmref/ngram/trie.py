"""All the n-grams of a model in one sorted array."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from lmref._arrays import Array

ROOT = 0


class Trie:
    """Node n stands for the n-gram `parent(n) + word(n)`, and has the key parent · base + word.

    A key holds a node's number rather than its words, so it cannot overflow at any order. Each level
    follows the one before, which keeps the keys sorted and a node's children side by side.
    Id w is the node w + 1, and −1 stands for a missing node or an unknown word.
    """

    def __init__(self, base: int) -> None:
        self.base = base
        self.keys: Array = np.arange(-1, base)
        self.levels = [slice(0, 1), slice(1, base + 1)]

    def __len__(self) -> int:
        return len(self.keys)

    def grow(self, parents: Array, words: Array) -> Array:
        """Add a level that holds these n-grams, and return the node of each."""
        keys, positions = np.unique(parents * self.base + words, return_inverse=True)
        self.levels.append(slice(len(self), len(self) + len(keys)))
        self.keys = np.concatenate([self.keys, keys])
        return np.asarray(positions + self.levels[-1].start)

    def find(self, parents: Array, words: Array) -> Array:
        nodes = np.full(len(parents), -1)
        asked = np.flatnonzero((parents >= 0) & (words >= 0))
        keys = parents[asked] * self.base + words[asked]
        # Searching in order walks the table once instead of missing the cache on every key.
        order = keys.argsort()
        asked, keys = asked[order], keys[order]
        found = np.minimum(self.keys.searchsorted(keys), len(self) - 1)
        nodes[asked] = np.where(self.keys[found] == keys, found, -1)
        return nodes

    def node(self, words: Iterable[int], parent: int = ROOT) -> int:
        """`find` for one n-gram, without the cost of arrays."""
        for word in words:
            key = parent * self.base + word
            parent = word + 1 if parent == ROOT else int(self.keys.searchsorted(key))
            if word < 0 or parent == len(self.keys) or self.keys.item(parent) != key:
                return -1
        return parent

    def children(self, node: int) -> slice:
        return slice(*self.keys.searchsorted([node * self.base, (node + 1) * self.base]))

    def gram(self, node: int) -> list[int]:
        return [] if node == ROOT else [*self.gram(self.parents[node]), int(self.words[node])]

    @cached_property
    def parents(self) -> Array:
        return np.asarray(np.maximum(self.keys, 0) // self.base)

    @cached_property
    def words(self) -> Array:
        return np.asarray(self.keys % self.base)

    @cached_property
    def suffixes(self) -> Array:
        """For each node, the longest proper suffix of its n-gram that is a node too."""
        links = np.full(len(self), ROOT)
        for level in self.levels[2:]:
            nodes = np.arange(level.start, level.stop)
            contexts = links[self.parents[nodes]]
            while len(nodes):
                links[nodes] = found = self.find(contexts, self.words[nodes])
                nodes, contexts = nodes[found < 0], links[contexts[found < 0]]
        return links

    def containing(self, word: int) -> Array:
        """Mark the nodes whose n-gram holds `word`."""
        marks: Array = self.words == word
        marks[ROOT] = False
        for level in self.levels[2:]:
            marks[level] |= marks[self.parents[level]]
        return marks
