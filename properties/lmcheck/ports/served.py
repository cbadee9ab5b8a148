"""A diff against a server, which gives only the likeliest tokens, and only one position for each request."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmcheck.core.comparison import Comparison, Findings
from lmcheck.core.describe import number
from lmcheck.core.errors import Fault, Skip
from lmcheck.core.precision import FLOAT32, Array, precision_named
from lmcheck.core.verdict import Verdict
from lmcheck.ports import rows
from lmcheck.ports.explaining import NEEDS_TRANSFORMERS, Explanation, explain
from lmcheck.ports.interfaces import Connection, Guess, ModelFile, OutOfRequests, Replica
from lmcheck.ports.pair import DEFAULT_LENGTH, Pair
from lmcheck.ports.reader import Reader
from lmcheck.ports.rounding import PLAIN_UNITS
from lmcheck.ports.rows import Reading
from lmcheck.ports.served_errors import LIMIT, READ, Errors, ToleratedErrors

#: With no copy of A to measure noise on, only a median error above this many nats is surely a fault.
_UNRELATED = 1.0
#: Another build of llama.cpp may round in other places, so a file fails only at this many times the limit.
_BEYOND_DOUBT = 2.0
#: What q8_0 takes, with the scale of each block.
_Q8_BITS = 8.4
_DTYPES = ("float32", "float16", "bfloat16")


class Judgement(NamedTuple):
    verdict: Verdict
    found: Errors
    basis: str


class ServedDiff:
    def __init__(self, pair: Pair, connection: Connection, strings: Sequence[Array]) -> None:
        self.pair, self.connection, self.notes = pair, connection, list[str]()
        self.tolerance: float | None = pair.declared["tolerance"]
        longest = connection.max_length or pair.declared["length_cap"] or DEFAULT_LENGTH
        if longest < max(map(len, strings)):
            source = "the server takes no more" if connection.max_length else "the server states no limit"
            self.notes.append(f"inputs were cut to {longest:,} ids, as {source}.")
        self.reader = Reader(pair, connection)
        self.readings = [self.reader.read(ids[:longest]) for ids in strings]
        self.longest = max(len(reading.ids) for reading in self.readings)
        self._remembered: dict[tuple[Reading, Guess | None, str], Array] = {}

        self.figures = rows.Figures()
        #: A's own log-probabilities of the tokens in each reading, and float32's step at the size of its logits.
        self.originals: list[Array] = []
        self.unit = 0.0
        for reading in self.readings:
            self._compare_with_a(reading)
        #: The replica that a sound server equals, and the server's arithmetic if that is known.
        self.replica, self.arithmetic = self._expectation()

    def comparison(self) -> Comparison:
        verdict, found, basis = self._judged()
        starts_at, lines, explanation = None, [], Explanation()
        if verdict != "passed":
            explanation = self._explanation(found)
            if explanation.guess is not None and self.arithmetic is None and self.tolerance is None:
                verdict, found, basis = self._judged_knowing(explanation.guess)
            elif explanation.guess is not None:
                verdict = "failed"  # Noise does not imitate a known change on fresh ids.
            if verdict == "inconclusive":
                explanation = Explanation()
            starts_at = self._onset(found)
            worst = found.worst
            gap = f"{number(worst.error, 3)} nats {worst.measure}"
            lines = [
                *self.pair.shown(worst.reading.ids),
                ("gap", f"{gap}; rounding explains {number(worst.allowed, 2)} ({basis})"),
                ("starts", rows.onset(starts_at)),
                *(explanation.lines if verdict == "failed" else [("settle", self._what_would_settle_it())]),
            ]
        return Comparison(
            verdict,
            found.worst.ratio,
            tuple(lines),
            investigate=lambda: Findings(likely=explanation.diagnosis),
            note=" ".join([*self.notes, self.pair.how_far(self.longest)]),
            measures=self._measures(found, starts_at, explanation),
        )

    def _compare_with_a(self, reading: Reading) -> None:
        logits = self.pair.a.logits(reading.ids)
        ours, read = reading.among(logits), logits[reading.positions]
        self.figures.add_tops(ours, reading.values, read.argmax(-1) == reading.tokens[:, 0])
        self.originals.append(ours)
        self.unit = max(self.unit, rows.unit(FLOAT32, read))

    def _expectation(self) -> tuple[Replica | None, str | None]:
        served = self.pair.served
        if isinstance(served, ModelFile) and self.tolerance is None:
            with suppress(Skip):
                return served.dequantised(self.pair.a.model), "engine"
        return self.pair.replica, self.pair.declared["precision"]

    def _judged(self) -> Judgement:
        if self.tolerance is not None:
            tolerated = self._tolerated(self.tolerance)
            return Judgement(
                "passed" if tolerated.are_allowed else "failed", tolerated, "the declared tolerance"
            )
        found = self._errors(self.readings, self.arithmetic or "float32")
        if found.are_allowed:
            return Judgement("passed", found, "")
        if self.arithmetic == "engine":
            verdict: Verdict = "failed" if found.typical.ratio > _BEYOND_DOUBT else "inconclusive"
            return Judgement(verdict, found, "in llama.cpp, on these weights")
        if self.replica is None:
            verdict = (
                "failed" if max(each.error for each in found.by_reading) > _UNRELATED else "inconclusive"
            )
            return Judgement(verdict, found, f"at least, in {self.arithmetic or 'float32'}")
        if self.arithmetic is not None:
            return Judgement("failed", found, f"in {self.arithmetic}, as declared")
        coarse = self._errors(self.readings, self._coarsest())
        if coarse.typical.ratio > 1:
            return Judgement("failed", coarse, f"even with {self._coarsest()} weights")
        return Judgement("inconclusive", found, "in float32; the server's own arithmetic is unknown")

    def _judged_knowing(self, guess: Guess) -> Judgement:
        """A change that reproduces the server shows how fine the server's arithmetic is."""
        arithmetic = next(each for each in _DTYPES if self._errors(self.readings, each, guess).are_allowed)
        found = self._errors(self.readings, arithmetic)
        return self._judged() if found.are_allowed else Judgement("failed", found, f"in {arithmetic}")

    def _coarsest(self) -> str:
        """Weights that, with the margin on every limit, lose more than the server's can."""
        bits = self.connection.bits_per_weight
        if bits is None:
            return "4-bit"
        return "6-bit" if bits >= _Q8_BITS else "3-bit"

    def _tolerated(self, tolerance: float) -> Errors:
        errors = [
            np.nan_to_num(np.abs(ours - reading.values).max(-1), nan=np.inf)
            for ours, reading in zip(self.originals, self.readings, strict=True)
        ]
        allowed = max(tolerance, PLAIN_UNITS * self.unit)
        return ToleratedErrors(self.readings, errors, [np.full(len(each), allowed) for each in errors])

    def _errors(self, readings: Sequence[Reading], arithmetic: str, guess: Guess | None = None) -> Errors:
        plain = PLAIN_UNITS * self.unit
        if self.replica is None:
            if arithmetic != "float32":
                plain = LIMIT * self.unit * precision_named(arithmetic).u / FLOAT32.u
            exact = self.originals
            allowed = [plain + LIMIT * reading.positions * self.unit for reading in readings]
        else:
            other = "float64" if arithmetic == "float32" else arithmetic
            exact = [self._scores(self.replica, reading, guess, "float32") for reading in readings]
            noisy = [self._scores(self.replica, reading, guess, other) for reading in readings]
            # A measurement that overflowed excuses nothing.
            noises = [np.nan_to_num(rows.typical(x - y), posinf=0) for x, y in zip(exact, noisy, strict=True)]
            allowed = [np.maximum(plain, LIMIT * noise) for noise in noises]
        errors = [rows.typical(ours - reading.values) for ours, reading in zip(exact, readings, strict=True)]
        return Errors(readings, errors, allowed)

    def _scores(self, replica: Replica, reading: Reading, guess: Guess | None, arithmetic: str) -> Array:
        key = reading, guess, arithmetic
        if key not in self._remembered:
            try:
                self._remembered[key] = reading.among(replica.variant(guess, arithmetic).logits(reading.ids))
            except Fault:
                self._remembered[key] = np.full(reading.values.shape, np.nan)
        return self._remembered[key]

    def _flattened(self, found: Errors) -> tuple[Array, Array, Array]:
        """Each position read, its error, and the most that is allowed anywhere in its input."""
        allowed = [np.full(len(limits), limits.max()) for limits in found.allowed]
        positions = [reading.positions for reading in self.readings]
        return np.concatenate(positions), np.concatenate(found.errors), np.concatenate(allowed)

    def _onset(self, found: Errors) -> int:
        positions, errors, allowed = self._flattened(found)
        beyond = positions[errors > allowed]
        return int(beyond.min() if len(beyond) else found.worst.reading.positions[0])

    def _measures(self, found: Errors, starts_at: int | None, explanation: Explanation) -> dict[str, Any]:
        return self.figures.measures() | {
            "longest": self.longest,
            "first_divergence": starts_at,
            "first_layer": None,
            "explained_by": explanation.explained_by,
            "by_position": rows.by_position(*self._flattened(found)),
            "by_layer": [],
        }

    def _what_would_settle_it(self) -> str:
        if self.arithmetic == "engine":
            return "this build may round more coarsely than expected: try another, or give --tolerance NATS"
        if self.replica is None:
            return "give A as a transformers model, on which noise can be measured, or give --tolerance NATS"
        for dtype in _DTYPES[1:]:
            if self._errors(self.readings, dtype).are_allowed:
                return f"the gap is within {dtype} rounding; if the server uses that, --declare precision={dtype}"
        if isinstance(self.pair.served, ModelFile):
            return "quantisation could cause this gap; for this architecture, give --tolerance NATS"
        return (
            "quantisation could cause this gap: diff against the file, as gguf:FILE, or give --tolerance NATS. "
            "If the server is not quantised, --declare precision=DTYPE"
        )

    def _explanation(self, found: Errors) -> Explanation:
        if self.replica is None:
            return NEEDS_TRANSFORMERS
        if not np.isfinite(np.concatenate(found.errors)).all():
            return Explanation.none("some scores are NaN")
        ranked = sorted(found.by_reading, key=lambda each: len(each.reading.ids))
        full = [each for each in ranked if len(each.reading.positions) == READ]
        clear = next((each for each in full if each.ratio >= found.typical.ratio / 3), found.typical)
        longest, starts_at = ranked[-1].reading, self._onset(found)
        try:
            guesses = explain(self.replica, clear.reading, longest, starts_at, self._reproduces)
        except OutOfRequests:
            return Explanation.none("no requests were left to confirm one; raise --max-requests")
        return Explanation.of(guesses)

    def _reproduces(self, guess: Guess) -> bool:
        """An unknown engine is taken to be no noisier than half precision."""
        options = [self.arithmetic] if self.arithmetic else _DTYPES

        def on(readings: Sequence[Reading]) -> bool:
            return any(self._errors(readings, arithmetic, guess).are_allowed for arithmetic in options)

        return on(self.readings) and on(self._fresh)

    @cached_property
    def _fresh(self) -> list[Reading]:
        return [self.reader.read(ids) for ids in self.pair.fresh_strings(self.longest)]
