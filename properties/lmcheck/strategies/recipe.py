"""A recipe: a few plain numbers that NumPy expands into an array of any size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lmcheck.core.memory import lay_out
from lmcheck.core.precision import Array, precision_named

PATTERNS = ("zeros", "ramp", "normal", "ties", "descending", "rows_apart")
SPIKES = ("last", "first", "middle")
MASKS = ("first", "last", "leading", "trailing", "random", "all_but_one", "row")
PARTNERS = ("other", "same", "near", "masked", "peaked")
BLOCKS = tuple(2**power for power in range(3, 13))
WIDTHS = (1, 2, 3, 4, 5, *(block + step for block in BLOCKS for step in (-1, 0, 1)))
VOCABULARIES = (50_257, 65_520, 131_072)


@dataclass(frozen=True)
class Recipe:
    """Rows of `width` values: offset + scale · pattern, with a spike and a mask if asked.

    A spike stands `height` above its row's largest value, or just far enough to matter if that is None.
    `lowest` masks with the dtype's lowest finite value in place of −inf. For a call with several arrays,
    `layouts` has an entry for each, `partner` says how the second relates to the first, `ragged` asks for
    ignored targets, and `settings` holds the scalar arguments.

    >>> Recipe(width=3, pattern="zeros", spike="last", height=5, mask="first").array("float32")
    array([-inf,   0.,   5.], dtype=float32)
    """

    rows: tuple[int, ...] = ()
    width: int = 1
    pattern: str = "normal"
    scale: float = 1.0
    offset: float = 0.0
    spike: str | None = None
    height: float | None = None
    mask: str | None = None
    lowest: bool = False
    entries: tuple[float, ...] = ()
    layouts: tuple[str, ...] = ()
    partner: str = "other"
    ragged: bool = False
    settings: tuple[tuple[str, Any], ...] = ()
    seed: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows, self.width)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def generator(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])

    def layout(self, argument: int) -> str:
        return self.layouts[argument] if argument < len(self.layouts) else "contiguous"

    def values(self, stream: int = 0, matters: float | None = None) -> Array:
        """The float64 values, unmasked. `matters` is the default height; another stream gives other draws."""
        values = self.scale * self._pattern(stream) + self.offset
        if self.spike is not None:
            height = self.height or matters or max(1.0, math.log(self.width) - 2)
            values[..., {"first": 0, "middle": self.width // 2, "last": -1}[self.spike]] = (
                values.max(-1) + height
            )
        return values

    def masked(self) -> Array:
        """Which entries the mask removes; it leaves one in every row."""
        places, last = np.arange(self.width), self.width - 1
        if self.mask in ("random", "all_but_one", "row"):
            generator = self.generator(99)
            hidden = generator.random(self.shape) < (0.4 if self.mask != "all_but_one" else 2)
            return np.asarray(hidden & (places != generator.integers(self.width, size=(*self.rows, 1))))
        run = max(last - 3, last * 3 // 4, min(last, 1))
        marks = {
            "first": places < min(1, last),
            "last": places > max(0, last - 1),
            "leading": places < run,
            "trailing": places > last - run,
        }
        return np.broadcast_to(marks.get(self.mask or "", False), self.shape)

    def logits(self, dtype: Any, stream: int = 0, limit: float = 0.25) -> Array:
        """The values in a dtype, within `limit` times its largest number, and masked."""
        precision = precision_named(dtype)
        values = np.clip(self.values(stream), -limit * precision.max, limit * precision.max)
        return precision.round(np.where(self.masked(), -precision.max if self.lowest else -np.inf, values))

    def probabilities(self, dtype: Any, stream: int = 0) -> Array:
        """The softmax of the values, in a dtype, with zeros under the mask."""
        precision = precision_named(dtype)
        scores = np.where(self.masked(), -np.inf, self.values(stream))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        p = weights / weights.sum(-1, keepdims=True)
        # Hardware may read a subnormal as zero, which changes a divergence by an infinite amount.
        return precision.round(np.where(p < precision.eta, 0, p))

    def array(self, dtype: Any) -> Array:
        """The logits, in the recipe's first layout."""
        one_value = not self.rows and self.layout(0) == "broadcast"  # Masking it would leave no finite one.
        return lay_out(replace(self, mask=None if one_value else self.mask).logits(dtype), self.layout(0))

    def _pattern(self, stream: int) -> Array:
        if self.entries:
            return np.resize(np.roll(self.entries, stream), self.shape).astype(np.float64)
        if self.pattern == "zeros":
            return np.zeros(self.shape)
        if self.pattern in ("ramp", "descending"):
            ramp = np.roll(np.arange(self.width) * min(1, 8 / self.width), stream)
            rising = np.arange(math.prod(self.rows)).reshape(*self.rows, 1) % 4 + 1.0
            return np.asarray((ramp if self.pattern == "ramp" else -ramp) * rising)
        draws = self.generator(stream).standard_normal(self.shape)
        if self.pattern == "rows_apart":
            return np.asarray(
                draws + 1000.0 * (np.arange(math.prod(self.rows)).reshape(*self.rows, 1) % 3 - 1)
            )
        return np.round(draws) if self.pattern == "ties" else draws


def simpler(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Recipes that each lack one feature, with words for it: a failure that goes away needs that feature."""
    r = recipe
    for index, (name, value) in enumerate(r.settings):
        yield f"{name}={value}", replace(r, settings=r.settings[:index] + r.settings[index + 1 :])
    for index, layout in enumerate(r.layouts):
        if layout != "contiguous":
            plain = (*r.layouts[:index], "contiguous", *r.layouts[index + 1 :])
            yield f"a {layout} view as argument {index + 1}", replace(r, layouts=plain)
    count = math.prod(r.rows)
    if r.rows:
        yield {1: "a leading axis", 2: "more than one row"}.get(count, ""), replace(r, rows=())
    if len(r.rows) > 1:
        yield f"rank {len(r.shape)}", replace(r, rows=(count,))
        yield "", replace(r, rows=tuple(min(size, 2) for size in r.rows))
    if len(r.rows) == 1 and count > 2:
        yield from (("", replace(r, rows=(fewer,))) for fewer in _smaller(count, (2, 3, 5, 9, 33, 257, 1025)))
        yield f"{count:,} rows; passes with {count - 1:,}", replace(r, rows=(count - 1,))
    yield "an ignored target", replace(r, ragged=False)
    yield "the lowest finite value", replace(r, lowest=False)
    yield "a masked entry (-inf, or an exact 0)", replace(r, mask=None, lowest=False)
    yield f"a common offset, here {r.offset:g}", replace(r, offset=0.0)
    if r.pattern == "rows_apart":
        yield "a common offset, here ±1000", replace(r, pattern="normal")
    yield "", replace(r, partner="other")
    yield f"a dominant entry in the {r.spike} place", replace(r, spike=None, height=None)
    yield "", replace(r, pattern="zeros", scale=1.0, entries=())
    yield f"values of size {r.scale:g}", replace(r, scale=1.0)
    if r.pattern != "zeros":
        yield "", replace(r, pattern="ramp", entries=())
    yield from (("", replace(r, width=width)) for width in _smaller(r.width, WIDTHS + VOCABULARIES))
    if r.width > 1:
        need = f"a width of {r.width:,}; passes at {r.width - 1:,}" if r.width > 3 else ""
        yield need, replace(r, width=r.width - 1)


def _smaller(size: int, landmarks: tuple[int, ...]) -> Iterator[int]:
    """The landmarks below `size`, then steps that halve towards it."""
    yield from (landmark for landmark in landmarks if landmark < size - 1)
    yield from (size - (size >> shift) for shift in range(1, size.bit_length() - 1))
