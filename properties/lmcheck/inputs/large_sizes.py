"""The few inputs that may cost more than the cap: the largest declared sizes, and those past a chunk."""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lmcheck.inputs.boundaries import all_set, at_size, listed_sizes, swept_sizes
from lmcheck.inputs.drawing import HIDDEN
from lmcheck.inputs.plan import Plan, of_rows
from lmcheck.inputs.space import TOO_LARGE, Space
from lmcheck.inputs.specs import Sizes

#: The most work in a call at a declared size, which then takes tens of seconds.
_MOST_WORK = 2**28
#: The work of a kind of rows counts only its entries, each of which costs about this much.
_WORK_PER_ENTRY = 16
#: Sizes well past a vocabulary chunk of 4,096, a scan chunk of 256 and a tile, with how many caps each may cost.
_PAST_CHUNKS = ((8209, 3), (4500, 12), (300, 30), (140, 30))


def plans(space: Space, *, past_chunks: bool) -> Iterator[Plan]:
    """One dimension at a time, with the others small. A built-in kind goes past chunks in its own plans."""
    for name in space.dimensions:
        for sizes in filter(None, _sizes(space, name, past_chunks)):
            first, second = _plans_at(space, name, sizes)
            yield first
            if space.growth(name).at(sizes[name]) <= 10 * space.cap or space.choices:
                yield second


def unreached(space: Space) -> str | None:
    """Which declared size costs too much to try, and what to declare in its place."""
    for name in space.dimensions:
        allowed = space.domain.sizes.get(name)
        if allowed and _declared(space, name, allowed[-1]) is None:
            count = bisect.bisect(allowed, False, key=lambda size: _declared(space, name, size) is None)
            return (
                f"the declared size {name} = {allowed[-1]:,} costs too much to try, even with the other sizes small. "
                f"In `sizes`, declare none above {allowed[max(count - 1, 0)]:,} for `{name}`"
            )
    return None


def _sizes(space: Space, name: str, past_chunks: bool) -> Iterator[Sizes | None]:
    """Those that the sweep of this dimension leaves out."""
    declared = space.domain.sizes.get(name, ())
    if space.of_rows:
        yield from map(partial(_declared, space, name), declared[-1:])
        return
    reached = max(swept_sizes(space, name), default=0)
    for size in listed_sizes(space, name) or declared[-1:]:
        if size > reached and (sizes := _declared(space, name, size)) is not None:
            reached = size
            yield sizes
    for wanted, caps in _PAST_CHUNKS if past_chunks else ():
        if (size := space.domain.nearest(name, wanted)) <= reached:
            return
        # A wide table is dear only by its entries, which take far less time than the same work in a loop.
        of_a_table = _WORK_PER_ENTRY * space.entries(space.stretched(name, size, 3) or space.ordinary)
        most = caps * space.cap
        if sizes := _within(space, name, size, min(max(most, of_a_table), 3 * most), 3):
            yield sizes
            return


def _declared(space: Space, name: str, size: int) -> Sizes | None:
    """The other sizes shrink only as the cost demands, since a row of one or two entries hides faults."""
    scale = _WORK_PER_ENTRY if space.of_rows else 1
    most = max(_MOST_WORK / scale, 4 * space.work(space.ordinary))
    choices = ((space.cap, None), (most / 4, 3), (most, 2), (most, 1))
    return next(filter(None, (_within(space, name, size, *choice) for choice in choices)), None)


def _within(space: Space, name: str, size: int, work: float, others: int | None) -> Sizes | None:
    if space.growth(name, others).at(size) > work:
        return None
    sizes = space.stretched(name, size, others)
    return sizes if sizes is not None and space.entries(sizes) <= TOO_LARGE else None


def _plans_at(space: Space, name: str, sizes: Sizes) -> tuple[Plan, Plan]:
    """A plain one, and one with other values in which every option is on."""
    if space.of_rows:
        plan = replace(of_rows((sizes["rows"],), sizes["width"], spike="last"), uncapped=True)
        return plan, plan.valued(pattern="peaks", spike=None).set(ignored="some", **all_set(space, 0))
    # A mask may cut a sequence, so that no stretch of it is long.
    plan = replace(at_size(space, name, sizes[name]), sizes=sizes, uncapped=True).set(**{HIDDEN: None})
    other = replace(plan, seed=1).set(**all_set(space, 0))
    # Small values make the maxima of a vocabulary's chunks nearly equal, but keep a recurrence stable.
    return plan, other.valued(scale=1.0) if sizes[name] > 4096 else other
