"""Bounds for a model of which nothing is known but its next-symbol distributions."""

import heapq
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from lmref._arrays import Array
from lmref.decoding import Decoding
from lmref.tightness.verdict import Tightness


def enumerate_bounds(
    next_probs: Callable[[Sequence[int]], Array],
    decoding: Decoding,
    *,
    prefixes: int = 2000,
    max_length: int = 200,
    roundoff: float = 2.0**-48,
) -> Tightness:
    """Add up the strings that end, likeliest prefix first. eos is the last entry of a row.

    `roundoff` is the relative error of one conditional. What was not visited may stop, so the upper bound is 1.
    """
    frontier: list[tuple[Any, tuple[int, ...]]] = [(-1, ())]
    stopped: Any = 0
    visited, complete = 0, True
    while frontier and visited < prefixes:
        mass, prefix = heapq.heappop(frontier)
        row = decoding(next_probs(prefix))
        visited += 1
        kept = row if row.dtype == object else row.astype(np.float64) * (1 - roundoff - len(row) * 2.0**-52)
        stopped -= mass * kept.item(-1)
        possible = np.flatnonzero(row[:-1])
        room = prefixes - visited if len(prefix) < max_length else 0
        likeliest = possible[np.argsort(-row[possible], kind="stable")[:room]]
        # A float that underflowed to 0 is still a way not to stop, unless truncation removed it.
        certain = row.dtype == object or len(possible) + bool(row[-1]) >= min(
            decoding.most_kept or len(row), len(row)
        )
        complete &= len(likeliest) == len(possible) and (certain or (decoding.top_p or 1) < 1)
        for symbol in likeliest.tolist():
            heapq.heappush(frontier, (mass * kept.item(symbol), (*prefix, symbol)))
    if complete and not frontier:
        return Tightness(
            "tight", (1, 1), f"Only {visited:,} prefixes can occur, and every path through them ends."
        )
    low = stopped if isinstance(stopped, Fraction) else float(stopped) * (1 - visited * 2.0**-52)
    certificate = (
        f"No theorem applies. The strings that end after the {visited:,} likeliest prefixes give the lower bound. "
        "Nothing is known of the others, and no finite sample or prefix can settle that."
    )
    return Tightness("unknown", (low, 1), certificate)
