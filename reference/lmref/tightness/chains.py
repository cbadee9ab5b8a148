"""Finite-state models as absorbing Markov chains. The verdict comes from the graph, never from rounding."""

import math
from array import array
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from lmref._arrays import Array
from lmref.decoding import Decoding
from lmref.models.finite_state import StatefulModel
from lmref.tightness.solvers import solve_exactly, solve_with_bounds
from lmref.tightness.verdict import Tightness

MAX_STATES = 200_000
MAX_TRANSITIONS = 30_000_000
MAX_EXACT_STATES = 80


@dataclass
class _Chain:
    """The states reachable from state 0. Those past `len(stops)` were found but not expanded."""

    states: list[Any]
    arrivals: list[tuple[int, int]]
    stops: list[Any]
    steps: Any
    exact_steps: list[dict[int, Fraction]] | None


def decide_finite(model: StatefulModel, decoding: Decoding) -> Tightness:
    """A finite-state model is tight iff every state that it can reach can in turn reach eos."""
    chain = _explore(model, decoding)
    size, expanded = len(chain.states), len(chain.stops)
    stops = np.zeros(size)
    stops[:expanded] = chain.stops
    exits = np.ones(size, bool)
    exits[:expanded] = [stop > 0 for stop in chain.stops]
    live = _can_reach(chain.steps, exits)

    if live.all() and expanded == size:
        certificate = (
            f"Each of the {size:,} states that can be reached has a path to eos. A finite chain with that "
            "property stops with probability 1."
        )
        floor = math.log(stops.min()) * (1 + 1e-12) - 1e-12 if stops.all() else None
        low, high = _solve(chain, live, [1] * size)
        mean = (low + high) / 2 - 1 if high - low <= 1e-6 * low else None
        return Tightness("tight", (1, 1), certificate, floor, mean)

    low, high = _solve(chain, live, [*chain.stops, *[0] * (size - expanded)])
    if expanded < size:
        high = _solve(chain, live, [*chain.stops, *[1] * (size - expanded)])[1]
    bounds = (max(low, 0), min(high, 1))
    if live.all():
        reason = f"Only {expanded:,} states were expanded before the size limit, and none of them is a trap."
        return Tightness("unknown", bounds, reason)
    return Tightness("not_tight", bounds, _trap(model, chain, np.flatnonzero(~live)), mean_length=math.inf)


def _explore(model: StatefulModel, decoding: Decoding) -> _Chain:
    states, arrivals, numbers = [model.start], [(-1, -1)], {model.start: 0}
    stops: list[Any] = []
    exact: list[dict[int, Fraction]] | None = []
    columns, values, ends = array("i"), array("d"), [0]
    while len(stops) < min(len(states), MAX_STATES) and len(values) < MAX_TRANSITIONS:
        here = len(stops)
        row = decoding(model.emit(states[here]))
        symbols = np.flatnonzero(row[:-1])
        successors = model.successors(states[here], symbols)
        for index in [i for i, state in enumerate(successors) if state not in numbers]:
            if numbers.setdefault(successors[index], len(states)) == len(states):
                states.append(successors[index])
                arrivals.append((here, int(symbols[index])))
        targets = [numbers[state] for state in successors]
        stops.append(row.item(-1))
        columns.extend(targets)
        values.frombytes(np.maximum(row[symbols].astype(np.float64), 1e-300).tobytes())
        ends.append(len(values))
        if exact is None or row.dtype != object or len(states) > MAX_EXACT_STATES:
            exact = None
            continue
        exact.append({})
        for target, p in zip(targets, row[symbols], strict=True):
            exact[-1][target] = exact[-1].get(target, 0) + p
    pointers = np.array(ends + ends[-1:] * (len(states) - len(stops)), np.int32)
    steps = sparse.csr_array((np.asarray(values), np.asarray(columns), pointers), shape=(len(states),) * 2)
    return _Chain(states, arrivals, stops, steps, exact)


def _can_reach(steps: Any, goals: Array) -> Array:
    if not goals.any():
        return goals
    distances = csgraph.dijkstra(steps.T, indices=np.flatnonzero(goals), min_only=True)
    return np.asarray(np.isfinite(distances))


def _solve(chain: _Chain, live: Array, gains: list[Any]) -> tuple[Any, Any]:
    """Bounds at state 0 on x = gains + Q·x. Traps are left out first, since they make I − Q singular."""
    if not live[0]:
        return 0, 0
    kept = np.flatnonzero(live)
    if chain.exact_steps is not None:
        rows = [[chain.exact_steps[i].get(j, Fraction(0)) for j in kept.tolist()] for i in kept]
        value = solve_exactly(rows, [Fraction(gains[i]) for i in kept])[0]
        return value, value
    steps = chain.steps if live.all() else chain.steps[kept][:, kept]
    return solve_with_bounds(steps, np.array(gains, np.float64)[kept])


def _trap(model: StatefulModel, chain: _Chain, trapped: Array) -> str:
    words, state = [], int(trapped[0])
    while state:
        state, symbol = chain.arrivals[state]
        words.append(model.alphabet.symbols[symbol])
    names = ", ".join(repr(model.describe(chain.states[index])) for index in trapped[:8])
    route = f"The string {' '.join(reversed(words))!r} has positive probability and leads to one of them."
    return (
        f"{len(trapped):,} of the {len(chain.states):,} states that can be reached cannot reach eos: {names}"
        f"{', …' * (len(trapped) > 8)}. {route if words else 'The start state is one of them.'}"
    )
