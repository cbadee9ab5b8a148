"""Arithmetic on large arrays a block at a time, which makes no temporary copy of the whole and stays in cache."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lmcheck.core.precision import Array

_BLOCK = 2**14


def in_blocks(*arrays: Any) -> Iterable[tuple[Array, ...]]:
    """Matching pieces of two or more arrays that broadcast together, in no promised order."""
    if max(map(np.size, arrays)) <= _BLOCK:
        return [arrays]
    return np.nditer(arrays, ["external_loop", "buffered", "zerosize_ok", "refs_ok"], buffersize=_BLOCK)


def by_blocks(function: Callable[..., Any], *arrays: Any, out: Array | None = None) -> Array:
    """`function(*arrays)`, for a function that works entry by entry. `out` may be one of the arrays."""
    result = np.empty(np.broadcast_shapes(*map(np.shape, arrays))) if out is None else out
    if result.size <= _BLOCK:
        result[...] = function(*arrays)
        return result
    uses: Any = [["writeonly"], *[["readonly"]] * len(arrays)]
    with np.nditer([result, *arrays], ["external_loop", "buffered"], uses, buffersize=_BLOCK) as blocks:
        for part, *pieces in blocks:
            part[...] = function(*pieces)
    return result
