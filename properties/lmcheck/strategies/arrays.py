"""Hypothesis strategies for hard arrays."""

import math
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


_features = st.fixed_dictionaries(
    {
        "pattern": st.sampled_from((*PATTERNS, "normal", "normal")),
        "scale": rarely(1.0, 4.0, 30.0, 300.0, 0.1, 1e-3, 1e-6),
        "offset": rarely(0.0, 0.0, 10.0, -300.0, 1e3, -1e4, 1e6, 1e8),
        "spike": rarely(None, *SPIKES),
        "height": rarely(None, 20.0, 110.0),
        "mask": rarely(None, *MASKS),
        "layouts": st.tuples(rarely("contiguous", *LAYOUTS[1:])),
        "seed": seeds,
    }
)


@st.composite
def recipes(
    draw: st.DrawFn, *, max_size: int = 140_000, widths: tuple[int, ...] = WIDTHS + VOCABULARIES
) -> Recipe:
    """Recipes of at most `max_size` entries, with widths around block sizes. Small ones are drawn entry by entry."""
    width = draw(st.sampled_from([width for width in widths if width <= max_size]))
    rows = draw(st.sampled_from([rows for rows in _ROWS if math.prod(rows) * width <= max_size]))
    size = math.prod(rows) * width
    if size <= _ENTRY_BY_ENTRY and draw(st.booleans()):
        return Recipe(rows, width, entries=tuple(draw(st.lists(_entries, min_size=size, max_size=size))))
    return Recipe(rows, width, **draw(_features))


def logits(dtype: Any = "float64", *, max_size: int = 140_000) -> st.SearchStrategy[Array]:
    """Scores that are finite or −inf, with a finite one in each row, in any memory layout."""
    return recipes(max_size=max_size).map(lambda recipe: recipe.array(dtype))


def distributions(dtype: Any = "float64", *, max_size: int = 140_000) -> st.SearchStrategy[Array]:
    """Rows that total 1 within rounding: flat, peaked, one-hot and with zeros."""

    def expand(recipe: Recipe) -> Array:
        p = recipe.probabilities(dtype)
        return p if p.ndim == 1 and recipe.layout(0) == "broadcast" else lay_out(p, recipe.layout(0))

    return recipes(max_size=max_size).map(expand)
