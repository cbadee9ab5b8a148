"""How far rounding alone can move a port from its original, position by position."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmcheck.core.errors import Fault
from lmcheck.core.precision import FLOAT32, Array, Precision, precision_named
from lmcheck.core.verdict import Verdict
from lmcheck.models import paths
from lmcheck.ports.interfaces import Guess, Replica
from lmcheck.ports.pair import Pair, Side, half_precision_of
from lmcheck.ports.rows import gaps, unit

#: In units of eps · max|logit|: a gap that is always rounding, in float32 and in half precision, and one
#: that rounding has never come near.
PLAIN_UNITS, _HALF_UNITS, DAMNING_UNITS = 64, 2, 2**15
#: A gap may be this many times A's own distance from itself in another precision.
NOISE_FACTOR, _HALF_FACTOR = 8, 4
#: Rounding A's weights in any way but B's takes it further from B, so even this much nearer is evidence.
_NEARER = 1.25


class Judged(NamedTuple):
    """The gap at each position of some ids, beside what is allowed there, and why."""

    verdict: Verdict
    ids: Array
    gaps: Array
    allowed: Array
    basis: str

    @property
    def ratio(self) -> float:
        return float((self.gaps / self.allowed).max())

    @property
    def starts_at(self) -> int:
        return int((self.gaps > self.allowed).argmax())


class Rounding:
    """Judges B's scores against A's. `notes` says what was allowed for."""

    def __init__(self, pair: Pair) -> None:
        self.pair, self.notes = pair, list[str]()
        self._noise_of_b: dict[bytes, Array | None] = {}
        a, b = pair.a, pair.b
        self.replica = pair.replica
        #: What B is held to: A itself, or a replica of A that is stored as B is.
        self.original: Any = a
        casts = self.replica.round_like(b.model) if self.replica else None
        # A tolerance bounds the whole distance from A, with what a cast loses.
        if self.replica and casts and pair.declared["tolerance"] is None:
            self.original = self.replica.variant()
            self.notes.append(f"tensors that differ only by a cast to {min(casts)} were taken as equal.")
        precisions = [FLOAT32, a.precision, b.precision]
        if casts is None and b.stored.u > FLOAT32.u and b.stored is not a.stored:
            precisions.append(b.stored)  # Upcasting does not bring back what its weights lost.
        if (declared := pair.declared["precision"]) is not None:
            precisions.append(precision_named(declared))
        elif (seen := self._precision_seen()) is not None:
            precisions.append(seen)
        self.precision = max(precisions, key=lambda precision: precision.u)
        self.half = self.precision is not FLOAT32
        self.plain_units = _HALF_UNITS if self.half else PLAIN_UNITS
        self.factor = _HALF_FACTOR if self.half else NOISE_FACTOR
        if self.half:
            self.notes.append(f"the rounding of {self.precision.name} was allowed for.")

    def adopt_recast(self, ids: Array) -> bool:
        """Hold B to A as stored in another precision, if that reproduces it on these ids.

        The allowance stays as it was, so this cannot hide a fault.
        """
        b = self.pair.b.logits(ids)
        for words, replica in self.nearer_recasts(ids, b):
            if self.judge(ids, replica.variant().logits(ids), b).verdict == "passed":
                self.replica, self.original = replica, replica.variant()
                self.notes.append(f"{words}, which was allowed for.")
                return True
        return False

    def nearer_recasts(
        self, ids: Array, b: Array, guess: Guess | None = None
    ) -> Iterator[tuple[str, Replica]]:
        """The ways of storing A that bring it nearer to the logits `b`."""
        if self.replica is None or self.half:
            return

        def distance(replica: Replica) -> float:
            return float(gaps(replica.variant(guess).logits(ids), b).mean())

        with suppress(Fault):
            limit = distance(self.replica) / _NEARER
            yield from ((words, each) for words, each in self.replica.recasts() if distance(each) < limit)

    def judge(self, ids: Array, a: Array, b: Array, guess: Guess | None = None) -> Judged:
        """`a` holds the logits of A, changed by `guess` if there is one. A guess gets no tolerance."""
        found, one_unit = gaps(a, b), unit(self.precision, a, b)

        def within(allowed: Any, basis: str, otherwise: Verdict = "failed") -> Judged:
            limits = np.broadcast_to(allowed, found.shape)
            return Judged("passed" if (found <= limits).all() else otherwise, ids, found, limits, basis)

        if guess is None and (tolerance := self.pair.declared["tolerance"]) is not None:
            return within(max(tolerance, PLAIN_UNITS * unit(FLOAT32, a, b)), "the declared tolerance")
        plain: Any = self.plain_units * one_unit
        if not (self.replica and self.replica.rounds_angles):
            # A rotary angle in float32 is off by about its position times eps, even in a "float64" model.
            plain = plain + np.arange(len(ids)) * unit(FLOAT32, a, b)
        judged = within(plain, f"in {self.precision.name}")
        if judged.verdict == "passed" or np.isinf(found).any():
            return judged

        noise = self._noise(ids, a, guess)
        if noise is not None:
            basis = f"measured on A in {self.precision.name}"
            judged = within(np.maximum(plain, self.factor * noise), basis)
            if judged.verdict == "passed" or (found > self.factor**2 * noise + plain).any():
                return judged
        if (own := self._own_noise(ids)) is not None:
            # B may be noisier than A, but its own fault must not excuse it.
            noise = own if noise is None else np.maximum(noise, np.minimum(own, self.factor * noise))
            return within(np.maximum(plain, self.factor * noise), "measured against float64")
        if noise is not None:
            return judged

        damning = max(PLAIN_UNITS * one_unit, min(DAMNING_UNITS * one_unit, 1.0))
        if found.max() > damning:
            return within(np.maximum(plain, damning), f"at most, in {self.precision.name}")
        return within(
            plain, "at least; with_dtype on a model, or --tolerance, would settle it", "inconclusive"
        )

    def noisy_original(self, guess: Guess | None = None, precision: Precision | None = None) -> Any:
        """A in the precision whose distance from it measures the noise, or None if it has no such copy."""
        precision, a = precision or self.precision, self.pair.a
        name = "float64" if precision is FLOAT32 else precision.name
        if a.precision.u > FLOAT32.u:
            return None
        if self.replica is not None:
            return self.replica.variant(guess, name)
        copy = a.probe.converted("float32" if a.precision.name == name else name)
        return None if copy is None else _Copy(a, copy)

    def _noise(self, ids: Array, a: Array, guess: Guess | None) -> Array | None:
        """A failed measurement is not a failed law."""
        if (noisy := self.noisy_original(guess)) is not None:
            with suppress(Fault):
                return _envelope(gaps(a, noisy.logits(ids)))
        return None

    def _own_noise(self, ids: Array) -> Array | None:
        key, b = ids.tobytes(), self.pair.b
        if key not in self._noise_of_b:
            self._noise_of_b[key] = None
            if not self.half and b.precision is FLOAT32 and self._b_in_float64 is not None:
                with suppress(Fault):
                    self._noise_of_b[key] = _envelope(gaps(b.logits(ids), self._b_in_float64.logits(ids)))
        return self._noise_of_b[key]

    @cached_property
    def _b_in_float64(self) -> "_Copy | None":
        copy = self.pair.b.probe.converted("float64")
        return None if copy is None else _Copy(self.pair.b, copy)

    def _precision_seen(self) -> Precision | None:
        """Scores that were cast up at the very end still hold only half-precision numbers."""
        ids = self.pair.fresh_strings(min(9, self.pair.max_length))[0]
        if self.pair.b.member("output", "logits") != "logits" or half_precision_of(self.pair.a.logits(ids)):
            return None
        rows = self.pair.b.logits(ids)
        return half_precision_of(rows) if len(np.unique(rows)) > 16 else None


class _Copy(NamedTuple):
    side: Side
    model: Any

    def logits(self, ids: Array) -> Array:
        return self.side.run(paths.full_pass, ids, model=self.model)

    def hidden_states(self, ids: Array) -> Any:
        return self.side.probe.guarded(lambda: self.model.hidden_states(ids))


def _envelope(noise: Array) -> Array | None:
    """At position t, the largest noise up to 2t + 32: one position is too small a sample, and noise grows."""
    if not np.isfinite(noise).all():
        return None
    reach = np.minimum(2 * np.arange(len(noise)) + 32, len(noise) - 1)
    return np.asarray(np.maximum.accumulate(noise)[reach])
