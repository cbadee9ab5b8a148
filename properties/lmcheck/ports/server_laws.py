"""The laws of a server on its own, for `lmcheck run openai:URL` and `lmcheck run gguf:FILE`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lmcheck.core.comparison import Comparison, all_of, holds
from lmcheck.core.describe import describe, number
from lmcheck.core.errors import Skip
from lmcheck.core.precision import Array
from lmcheck.core.verdict import GROSS, Allowance, judge, verdict_of
from lmcheck.engine.law import law
from lmcheck.inputs.source import Source
from lmcheck.models.guarded import FLOOR
from lmcheck.models.rounding import NAT
from lmcheck.ports.interfaces import Connection, Step, Top
from lmcheck.ports.kinds import SERVER
from lmcheck.ports.rows import last_positions, typical
from lmcheck.ports.server import Server

#: In nats: a gap that is float32 rounding; and the most that batching or a cache is taken to cause, at the
#: median and for one prompt.
_ROUNDING, _MEDIAN_CEILING, _CEILING = 1e-3, 0.5, 2.0
#: Log-probabilities computed in bfloat16 can total this much over 1.
_EXCESS_MASS = 0.02
_READ = 8
_NO_ECHO = "this server's `echo` gives no scores for the prompt"
_SETTLE = (
    "half precision, batching and caches can cause this much. Run the server idle and in float32, "
    "or --declare tolerance=NATS if a gap this large does no harm"
)


def _seed(server: Server) -> Source:
    return Source(None, [None], lambda _: {"seed": server.seed % 2**31})


def _prefixes(ids: Array) -> list[Array]:
    return [ids[: position + 1] for position in last_positions(ids, _READ)]


@law(SERVER, given=_seed, claim="lm.next_symbol", shows_inputs=False)
def scores_are_valid(server: Server, seed: int) -> Comparison:
    """No log-probability is NaN or positive, and the likeliest tokens' probabilities total at most 1."""

    def question(connection: Connection, strings: list[Array]) -> Comparison:
        for ids in (prefix for string in strings for prefix in _prefixes(string)):
            values = np.array(list(connection.top(ids).values()))
            total = np.exp(values).sum()
            if not (values.max() <= _ROUNDING and 0 < total <= 1 + _EXCESS_MASS):
                words = f"the largest is {number(values.max(), 3)}, and their probabilities total {total:.4g}"
                return holds(False, f"after ids {describe(ids.tolist())}, {words}")
        return Comparison("passed")

    return server.ask(seed, question)


@law(SERVER, given=_seed, claim="lm.next_symbol", shows_inputs=False)
def repeatable(server: Server, seed: int) -> Comparison:
    """The same ids give the same log-probabilities, whatever was asked in between."""

    def question(connection: Connection, strings: list[Array]) -> Comparison:
        prompts = [prefix for ids in strings for prefix in _prefixes(ids)[-4:]]
        first = [connection.top(ids, cached=False) for ids in prompts]
        again = [connection.top(ids, cached=False) for ids in reversed(prompts)][::-1]
        return _alike(server, prompts, list(map(_gap, first, again)), "two requests")

    return server.ask(seed, question)


@law(SERVER, given=_seed, claim="lm.next_symbol", shows_inputs=False)
def prompt_scores(server: Server, seed: int) -> Comparison:
    """The scores that `echo` gives for a prompt are those of asking for each next token in turn."""

    def question(connection: Connection, strings: list[Array]) -> Comparison:
        comparisons, generator, has_ids = list[Comparison](), np.random.default_rng(seed), False
        for string in (ids for ids in strings if len(ids) > 1):
            if not comparisons and connection.echoed(string) is None:
                raise Skip(_NO_ECHO)
            ids, stepwise = _continued(connection, string, generator)
            if (echoed := connection.echoed(ids)) is None:
                raise Skip(_NO_ECHO)
            prompts, read = [ids[:end] for end in range(1, len(ids))], len(stepwise)
            lists = [
                _gap(step.top, top) for step, top in zip(echoed[-read:], stepwise, strict=True) if step.top
            ]
            own = list(map(_own_gap, echoed, [*(step.top for step in echoed[:-read]), *stepwise]))
            comparisons.append(
                _alike(
                    server, prompts, own, "the next token's score in `echo` and in a list of the likeliest"
                )
            )
            if len(lists) == read:
                comparisons.append(_alike(server, prompts[-read:], lists, "`echo` and a single step"))
            has_ids |= isinstance(echoed[-1].token, int)
        only_text = (
            "tokens come as text, so a prompt token's own score was compared only where it was listed."
        )
        return replace(all_of(*comparisons), note=None if has_ids else f"{server.note} The {only_text}")

    return server.ask(seed, question)


def _continued(connection: Connection, ids: Array, generator: np.random.Generator) -> tuple[Array, list[Top]]:
    """Return ids whose last few are drawn from the server's lists, which then hold their scores, and those lists."""
    ids, tops = ids.copy(), []
    for position in last_positions(ids[:-1], _READ):
        tops.append(connection.top(ids[: position + 1]))
        likely = [token for token, value in tops[-1].items() if isinstance(token, int) and value > -FLOOR]
        ids[position + 1] = generator.choice(likely or [ids[position + 1]])
    return ids, tops


def _alike(server: Server, prompts: Sequence[Array], gaps: Sequence[float], what: str) -> Comparison:
    worst, median = int(np.argmax(gaps)), float(np.median(gaps))
    tolerance = server.subject.conventions["tolerance"]
    allowed = max(_ROUNDING, tolerance or 0)
    ceilings = [_MEDIAN_CEILING, _CEILING] if tolerance is None else 0.0
    outcomes = judge([median, gaps[worst]], Allowance(allowed, ceiling=ceilings), max(NAT, allowed / GROSS))
    verdict, ratio = verdict_of(outcomes), gaps[worst] / allowed
    if verdict == "passed":
        return Comparison(verdict, ratio)
    found = f"{what} differ by {number(gaps[worst], 3)} nats here, and typically by {number(median, 3)}"
    lines = [("on", f"ids {describe(prompts[worst].tolist())}"), ("gap", found)]
    return Comparison(
        verdict, ratio, (*lines, ("settle", _SETTLE)) if verdict == "inconclusive" else tuple(lines)
    )


def _own_gap(step: Step, top: Top) -> float:
    """Return how far the score of a prompt's token, which evaluations read, is from what a list says of it."""
    own = np.maximum(step.log_prob, -FLOOR)
    if step.token in top:
        return float(typical(np.array([own - np.maximum(top[step.token], -FLOOR)])))
    least = sorted(top.values())[1] if len(top) > 1 else 0.0  # The last may be the token that was sampled.
    return float(typical(np.maximum([own - max(least, -FLOOR)], 0)))


def _gap(first: Top, second: Top) -> float:
    """A token that only one list has is at most as likely, in the other, as the least that is listed there."""
    differences = []
    for ours, theirs in ((first, second), (second, first)):
        least = max(min(theirs.values()), -FLOOR)
        for token, value in ours.items():
            if token in theirs:
                differences.append(max(value, -FLOOR) - max(theirs[token], -FLOOR))
            elif not value <= least and len(theirs) > 1:
                differences.append(value - least)
    return float(typical(np.array(differences or [0.0])))
