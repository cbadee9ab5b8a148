"""Hypothesis strategies for hard arrays."""

import math
from functools import cache
from itertools import product
from typing import Any

from hypothesis import strategies as st

from lmcheck.core.memory import LAYOUTS, lay_out
from lmcheck.core.precision import Array
from lmcheck.strategies.recipe import MASKS, PATTERNS, SPIKES, VOCABULARIES, WIDTHS, Recipe

_ROWS = ((), (2,), (3,), (1,), (2, 3), (3, 1), (9,), (257,), (20_000,))
_ENTRY_BY_ENTRY = 12

seeds = st.integers(0, 2**31 - 1)
_entries = st.floats(-1e4, 1e4, allow_subnormal=False).map(lambda v: round(v, 9)) | st.integers(-3, 3).map(
    float
)


def rarely(plain: Any, *nasty: Any) -> st.SearchStrategy[Any]:
    """`plain` about half the time. Shrinking goes back to it."""
    return st.sampled_from([plain] * len(nasty) + list(nasty))


_features = st.tuples(
    st.sampled_from((*PATTERNS, "normal", "normal")),
    rarely(1.0, 4.0, 30.0, 300.0, 0.1, 1e-3, 1e-6),
    rarely(0.0, 0.0, 10.0, -300.0, 1e3, -1e4, 1e6, 1e8),
    rarely((None, None), *product(SPIKES, (None, 20.0, 110.0))),
    rarely(None, *MASKS),
    rarely("contiguous", *LAYOUTS[1:]),
    seeds,
)


@cache
def recipes(
    *, max_size: int = 140_000, widths: tuple[int, ...] = WIDTHS + VOCABULARIES
) -> st.SearchStrategy[Recipe]:
    """Recipes of at most `max_size` entries, with widths around block sizes. Small ones are drawn entry by entry."""
    shapes = [(rows, width) for width in widths for rows in _ROWS if math.prod(rows) * width <= max_size]
    small = [(rows, width) for rows, width in shapes if math.prod(rows) * width <= _ENTRY_BY_ENTRY]
    expanded = st.builds(_from_features, st.sampled_from(shapes), _features)
    entries = st.lists(_entries, min_size=1, max_size=_ENTRY_BY_ENTRY).map(tuple)
    spelled = st.builds(
        lambda shape, values: Recipe(shape[0], shape[1], entries=values),
        st.sampled_from(small or shapes),
        entries,
    )
    return expanded | spelled


def _from_features(shape: tuple[tuple[int, ...], int], features: tuple[Any, ...]) -> Recipe:
    pattern, scale, offset, (spike, height), mask, layout, seed = features
    return Recipe(*shape, pattern, scale, offset, spike, height, mask, layouts=(layout,), seed=seed)


def logits(dtype: Any = "float64", *, max_size: int = 140_000) -> st.SearchStrategy[Array]:
    """Scores that are finite or −inf, with a finite one in each row, in any memory layout."""
    return recipes(max_size=max_size).map(lambda recipe: recipe.array(dtype))


def distributions(dtype: Any = "float64", *, max_size: int = 140_000) -> st.SearchStrategy[Array]:
    """Rows that total 1 within rounding: flat, peaked, one-hot and with zeros."""

    def expand(recipe: Recipe) -> Array:
        p = recipe.probabilities(dtype)
        return p if p.ndim == 1 and recipe.layout(0) == "broadcast" else lay_out(p, recipe.layout(0))

    return recipes(max_size=max_size).map(expand)
