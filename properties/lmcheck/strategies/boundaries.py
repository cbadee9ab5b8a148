"""The recipes that are tried on every run, so that no boundary is left to luck."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

from lmcheck.core.memory import LAYOUTS
from lmcheck.strategies.recipe import MASKS, PARTNERS, SPIKES, VOCABULARIES, WIDTHS, Recipe

#: The values that each scalar argument takes; the first is the plainest.
Choices = Mapping[str, Sequence[Any]]

ORDINARY = Recipe((3,), 5, ragged=True)
CUBE = Recipe((2, 3), 7, ragged=True)


def light(choices: Choices) -> Iterator[Recipe]:
    """One small input of each sort, for a law that relates several calls."""
    yield from (ORDINARY, CUBE, Recipe((), 1), replace(ORDINARY, pattern="ties"))
    yield from (replace(ORDINARY, mask="random"), replace(ORDINARY, pattern="rows_apart"))
    yield replace(CUBE, settings=tuple((name, values[1 % len(values)]) for name, values in choices.items()))
    yield Recipe((3,), 129, spike="last")


def each_setting(choices: Choices) -> Iterator[Recipe]:
    """Few inputs, in which every scalar takes every value."""
    for turn in range(max(map(len, choices.values()), default=0)):
        settings = tuple((name, values[turn % len(values)]) for name, values in choices.items())
        yield replace(CUBE, settings=settings, seed=turn, mask="first" if turn % 2 else None)


def thorough(choices: Choices, arguments: int, *, sized: bool = True) -> Iterator[Recipe]:
    """Every class of input, for a call with this many arrays. Small ones come first."""
    yield from sorted([*light(choices), *_values()], key=lambda recipe: recipe.width > 7)
    yield from _layouts(choices, arguments)
    yield from _settings(choices)
    yield from _sizes(choices) if sized else (Recipe((2,), width, spike="last") for width in (2, 33, 1025))


def in_a_common_shape(recipe: Recipe) -> Recipe:
    """One of a few shapes, for a subject that compiles anew for each. 129 and 4,097 end in a partial block of
    any size.
    """
    if recipe.size == 1 or recipe.width in VOCABULARIES or recipe.rows in ((1025,), (20_000,), (70_001,)):
        return recipe
    if recipe.width > 513:
        return replace(recipe, rows=(2,), width=4096 if recipe.width == 4096 else 4097)
    like = CUBE if len(recipe.rows) > 1 else ORDINARY if recipe.width < 32 else Recipe((3,), 129)
    return replace(recipe, rows=like.rows, width=like.width)


def _values() -> Iterator[Recipe]:
    for pattern, width in product(("zeros", "ramp", "descending"), (2, 129)):
        yield Recipe((3,), width, pattern)
    for offset in (30, 300, -300, 1e3, 1e4, -2e4, 1e6, 1e8, -1e12, 1e30):
        yield Recipe((3,), 5, "ramp" if offset == 1e4 else "normal", offset=offset)
    yield from (Recipe((3,), 129, pattern, offset=1000.1) for pattern in ("zeros", "normal"))
    yield from (Recipe((3,), 129, scale=scale) for scale in (1e-9, 1e-6, 1e-3, 0.1, 8, 30, 300, 1e4, 1e8))
    yield from (replace(ORDINARY, scale=scale) for scale in (1e-6, 1e-3, 300))
    yield from (replace(ORDINARY, spike="first", height=height) for height in (12, 20, 40, 110, 800))
    for mask in MASKS:
        yield replace(ORDINARY, mask=mask)
        yield Recipe((3,), 129, mask=mask, offset=-2e4 * (mask == "random"))
    yield from (replace(ORDINARY, mask="random", lowest=True), replace(ORDINARY, mask="first", offset=-1e12))
    for partner, mask in product(PARTNERS[1:], (None, "random", "all_but_one")):
        yield replace(ORDINARY, partner=partner, mask=mask)


def _layouts(choices: Choices, arguments: int) -> Iterator[Recipe]:
    for layout in LAYOUTS[1:]:
        for argument in range(arguments):
            layouts = (*["contiguous"] * argument, layout)
            yield from (replace(base, layouts=layouts) for base in (ORDINARY, CUBE))
        yield Recipe((3,), 129, layouts=(layout,) * arguments)
        yield Recipe((), 5, layouts=(layout,) * arguments)
        yield from (
            replace(CUBE, layouts=(layout,), settings=(("axis", 1),)) for _ in choices.get("axis", ())[:1]
        )
    yield from (
        Recipe(rows, width) for rows, width in (((5,), 5), ((1,), 5), ((3,), 1), ((2, 1), 3), ((1, 3), 2))
    )
    yield from (Recipe((3, 3), 3), Recipe((2, 3, 4), 5, ragged=True))
    yield from (
        Recipe((65,), 65, layouts=("transposed",)),
        Recipe((2,), 4097, layouts=("stepped",) * arguments),
    )


def _settings(choices: Choices) -> Iterator[Recipe]:
    singles = [(name, value) for name, values in choices.items() for value in values[1:]]
    hard = (
        CUBE,
        replace(ORDINARY, mask="random", offset=300.0),
        replace(ORDINARY, mask="trailing"),
        Recipe((3,), 129, scale=1e-3),
        Recipe((3,), 129, scale=2.0),
    )
    for setting, base in product(singles, hard):
        yield replace(base, settings=(setting,))
    # Every pair of options meets, each value of the one with a value of the other.
    for (a, these), (b, those) in combinations(choices.items(), 2):
        for turn in range(max(len(these), len(those)) - 1):
            if len(these) > 1 and len(those) > 1:
                pair = (a, these[1 + turn % (len(these) - 1)]), (b, those[1 + turn % (len(those) - 1)])
                yield replace(CUBE, settings=pair, seed=turn)
    yield from (replace(CUBE, settings=_all_set(choices, turn), seed=turn) for turn in range(6))


def _sizes(choices: Choices) -> Iterator[Recipe]:
    for width in WIDTHS:
        yield Recipe((3,) if width < 200 else (2,), width, spike="last", seed=width)
    for spike in SPIKES:
        yield Recipe((2,), 4097, spike=spike, height=110)
    yield from (
        Recipe((2,), 4097, pattern, scale=scale) for pattern, scale in (("ramp", 1.0), ("normal", 1e-4))
    )
    yield from (Recipe((2,), 4097, mask=mask) for mask in ("leading", "trailing"))
    yield from (Recipe((2,), 4097, offset=offset, seed=1) for offset in (-300.0, 1e4))
    yield from (
        Recipe((), 1000, "zeros", spike="first", height=5),
        Recipe((), 4097, "zeros", partner="peaked"),
    )
    yield from (Recipe((2,), 1025, ragged=True, settings=_all_set(choices, turn)) for turn in range(3))
    yield from (Recipe((rows,), 3, ragged=True) for rows in (9, 33, 257, 1025))
    yield from (
        Recipe((65,), 129, ragged=True),
        Recipe((3, 130), 3, ragged=True),
        Recipe((6, 40), 3, ragged=True, seed=2),
    )
    yield from (Recipe((20_000,), 3, scale=8.0), Recipe((70_001,), 2, scale=2.0))
    gpt, half, large = VOCABULARIES
    yield from (
        Recipe((2,), gpt, spike="last"),
        Recipe((), gpt),
        Recipe((), gpt, "ramp", settings=_all_set(choices, 2)),
        Recipe((), gpt, mask="leading", settings=_all_set(choices, 0)),
    )
    yield from (Recipe((), half, "zeros"), Recipe((), large, scale=0.1, spike="last"))


def _all_set(choices: Choices, turn: int) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (name, values[1 + (turn + turn // 2 * place) % (len(values) - 1)])
        for place, (name, values) in enumerate(choices.items())
        if len(values) > 1
    )
