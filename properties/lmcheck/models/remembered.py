"""The plain forward passes of a costly model. Most laws hold their own path to the same few of them."""

from lmcheck.core.precision import Array

_MOST_BYTES = 2**28


class Remembered:
    """Scores by their ids. Those used longest ago make room for new ones."""

    def __init__(self) -> None:
        self._scores: dict[bytes, Array] = {}

    def get(self, ids: Array) -> Array | None:
        scores = self._scores.pop(ids.tobytes(), None)
        if scores is not None:
            self._scores[ids.tobytes()] = scores
        return scores

    def forget(self) -> None:
        self._scores.clear()

    def add(self, ids: Array, scores: Array) -> None:
        if scores.nbytes > _MOST_BYTES:
            return
        self._scores[ids.tobytes()] = scores
        while sum(kept.nbytes for kept in self._scores.values()) > _MOST_BYTES:
            del self._scores[next(iter(self._scores))]
