"""Judging two paths through a model against each other. docs/budgets.md gives the rule and its evidence."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lmcheck.core.comparison import Comparison, Witness
from lmcheck.core.describe import number, telling_apart
from lmcheck.core.errors import Fault, OutOfDomain
from lmcheck.core.precision import FLOAT32, FLOAT64, Array, Precision
from lmcheck.core.verdict import Verdict
from lmcheck.engine.mistakes import Mistake
from lmcheck.engine.probe import Call, Probe
from lmcheck.models import paths
from lmcheck.models.guarded import FLOOR, Guarded, abridged
from lmcheck.models.handling import Handler
from lmcheck.models.remembered import Remembered

#: In units of eps · max|logit|: a gap that is always rounding, and one that rounding has never come near.
PLAIN_UNITS, DAMNING_UNITS = 64, 2**15
#: A gap may be this many times the model's own distance from a higher precision.
NOISE_FACTOR = 8
#: Scores are compared this many at a time, since a long input over a large vocabulary takes gigabytes.
_SCORES_AT_ONCE = 2**22


class Path(NamedTuple):
    """A function of paths.py, and what to give it after the model."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self, model: Any) -> Array:
        return np.asarray(self.function(model, *self.arguments))


def path(function: Callable[..., Any], *arguments: Any) -> Path:
    return Path(function, arguments)


class Model(Handler):
    """A subject that makes a model."""

    laws_overlap = False

    def same(
        self,
        ours: Path,
        reference: Path,
        *,
        terms: int = 1,
        places: Any = None,
        lenient: bool = False,
        calibrated: bool = True,
    ) -> Comparison:
        """Two paths give the same log-probabilities, or the same sum of this many `terms`.

        `places` labels the rows. A `lenient` comparison fails only on a gap that no rounding explains. One about
        repeating a call is not `calibrated`, since a model that never repeats itself would look merely noisy.
        """
        shown = self.witness_of(ours, reference)
        remembered = self.remembered if calibrated else None
        first, second = (Guarded(self.lent, self, remembered=remembered) for _ in range(2))
        try:
            b, a = reference(second), ours(first)
        except Fault as fault:
            made = (first.made or second.made)[-1:]
            raise Fault(f"{fault}, in {''.join(made)}", fault.cause, shown) from fault
        precision = max(
            self.precision,
            first.precision,
            second.precision,
            FLOAT32 if lenient else FLOAT64,
            key=lambda p: p.u,
        )
        if not a.ndim and np.isinf(b) and a != b and self.member("output") == "probs":
            raise OutOfDomain  # A probability underflowed, so the chain rule cannot be evaluated.
        unit = (
            2
            * precision.u
            * (terms * max(first.size, second.size) + (0 if a.ndim or np.isinf(b) else abs(float(b))))
        )
        gaps = self.gaps(a, b, precision, PLAIN_UNITS * unit)
        gap = float(gaps.max())
        if lenient:
            allowed = max(min(DAMNING_UNITS * unit, 1.0), PLAIN_UNITS * unit, self.member("tolerance", 0.0))
            verdict, basis = ("passed", "") if gap <= allowed else ("failed", "the most seen from rounding")
        else:
            runs = ((reference, b), (ours, a)) if calibrated else ()
            verdict, allowed, basis = self._rule(gap, unit, precision, terms, runs)
        if verdict == "passed":
            return Comparison("passed", gap / allowed)
        # When the input is tried again, fresh passes show whether the gap came from an earlier call.
        self.forget()
        row = int((gaps > allowed).argmax())
        where = f"position {row}" if places is None else places[row]
        found = "got {}, expected {}".format(*telling_apart(a, b)) if not a.ndim else f"first at {where}"
        lines = (
            ("called", abridged(first.made)),
            ("against", abridged(second.made)),
            ("gap", f"{number(gap, 3)} nats, {found}; rounding explains {number(allowed, 2)} ({basis})"),
        )
        result: Verdict = "failed" if verdict == "failed" else "inconclusive"
        return Comparison(result, gap / allowed, lines, (row,), witness=replace(shown, allowed=allowed))

    def gaps(self, a: Array, b: Array, precision: Precision, negligible: float = 0.0) -> Array:
        """The largest difference of log-probabilities in each row; infinite for NaN."""
        if not a.ndim:
            return np.nan_to_num(np.where(a == b, 0, np.abs(a - b)), nan=np.inf, posinf=np.inf)[None]
        if len(a) > 1 and a.size > _SCORES_AT_ONCE:
            half = len(a) // 2
            parts = (slice(half), slice(half, None))
            return np.concatenate([self.gaps(a[part], b[part], precision, negligible) for part in parts])
        output = self.member("output", "logits")
        if output == "logits" and min(a.itemsize, b.itemsize) >= 4:
            # The spread of the differences bounds the gap, at a fraction of the cost of two softmaxes.
            spread: Array = np.ptp(a - b, axis=-1)
            if spread.max() <= negligible:
                return spread
        floor = np.log(precision.tiny) if output == "probs" else -FLOOR
        left, right = (np.maximum(paths.log_probs(self.model, rows), floor) for rows in (a, b))
        return np.asarray(np.nan_to_num(np.abs(left - right).max(-1), nan=np.inf, posinf=np.inf))

    def suspects(self) -> list[Mistake]:
        called = {call.code for call in self.calls}
        return [mistake for mistake in self.kind.mistakes if mistake.declared["member"] in called]

    def mutant(self, mistake: Callable[..., Any]) -> Probe:
        mutant = Model(
            replace(self.subject, function=lambda: mistake(self.model)),
            self.precision,
            self.bridge,
            self.watch,
        )
        mutant.subject.memo.update(float64=None, float32=None)
        return mutant

    def alike(self, ours: Call, theirs: Call) -> bool:
        a, b = ours.output, theirs.output
        if a.shape != b.shape or not a.size:
            return a.shape == b.shape
        if ours.code == "sample":
            return _drawn_alike(a, b)
        # Within rounding, and no further: a fault may itself be as small as a thousandth of a nat.
        precision = max(self.precision, FLOAT32, key=lambda p: p.u)
        units = PLAIN_UNITS if precision is FLOAT32 else 4
        size = max(1.0, float(np.abs(a[np.abs(a) < FLOOR]).max(initial=0)))
        return bool(self.gaps(a, b, precision).max() <= units * 2 * precision.u * size)

    @property
    def remembered(self) -> Remembered | None:
        """The forward passes of the model whose logic is judged, if it is costly."""
        return self.subject.memo.setdefault("forward passes", Remembered()) if self.costly else None

    def forget(self) -> None:
        self.subject.memo.pop("forward passes", None)

    def _rule(
        self, gap: float, unit: float, precision: Precision, terms: int, runs: tuple[tuple[Path, Array], ...]
    ) -> tuple[str, float, str]:
        half = precision.u > FLOAT32.u
        plain = (4 if half else PLAIN_UNITS) * unit
        if gap <= plain or np.isinf(gap):
            return ("passed" if gap <= plain else "failed"), plain, f"in {precision.name}"
        if runs and precision is FLOAT32 and (noise := self._noise(runs)) is not None:
            allowed = max(plain, NOISE_FACTOR * noise)
            return (
                ("passed" if gap <= allowed else "failed"),
                allowed,
                "measured against float64 on this input",
            )
        if (tolerance := self.member("tolerance")) is not None:
            if "tolerance" not in (self.note or ""):
                self.note = (
                    f"{self.note or ''} the declared tolerance of {tolerance:g} nats was used.".strip()
                )
            allowed = max(plain, terms * tolerance)
            return ("passed" if gap <= allowed else "failed"), allowed, "the declared tolerance"
        if precision is FLOAT64:  # A step inside may still run in float32.
            damning = PLAIN_UNITS * unit * FLOAT32.u / FLOAT64.u
        else:
            damning = max(PLAIN_UNITS * unit, min(DAMNING_UNITS * unit, terms))
        if gap > damning:
            return "failed", damning, f"at most, in {precision.name}"
        return "inconclusive", plain, "at least; with_dtype, dtype or tolerance on the model would settle it"

    def _noise(self, runs: tuple[tuple[Path, Array], ...]) -> float | None:
        """How far each path is from itself in float64. A failed calibration is not a failed law."""
        if self.converted("float64") is None:
            return None
        try:
            exact = [route(Guarded(self.converted("float64"), self, recorded=False)) for route, _ in runs]
        except Fault:
            return None
        reference, ours = (
            float(self.gaps(rows, higher, FLOAT32).max())
            for (_, rows), higher in zip(runs, exact, strict=True)
        )
        # A path may give NaN in float64 alone, where its mask's constant overflows a float32 softmax.
        if np.isinf(reference):
            return ours if np.isfinite(ours) else None
        # The path on trial may be noisier than the plain one, but its own fault must not excuse it.
        return max(reference, min(ours, NOISE_FACTOR * reference))

    def witness_of(self, ours: Path, reference: Path) -> Witness:
        def source(route: Path) -> str:
            call = call_source(route)
            return call if route.function.__annotations__["return"] is float else f"log_probs(model, {call})"

        steps, makers = self.script_steps()
        helpers = (*makers, ours.function, reference.function, paths.log_probs)
        return Witness(source(ours), source(reference), steps=steps, helpers=helpers)


def call_source(route: Path) -> str:
    shown = (
        f"np.array({a.tolist()}, int)" if isinstance(a, np.ndarray) else repr(a) for a in route.arguments
    )
    return f"{route.function.__name__}(model, {', '.join(shown)})"


def _drawn_alike(a: Array, b: Array) -> bool:
    """A chi-squared test of two samples. With few draws of each id, any two would pass it, so none does."""
    ids, places = np.unique(np.concatenate([a, b]), return_inverse=True)
    ours, theirs = (np.bincount(half, minlength=len(ids)) for half in np.split(places, 2))
    statistic = ((ours - theirs) ** 2 / (ours + theirs)).sum()
    return bool(len(a) >= 20 * len(ids) and statistic <= len(ids) + 8 * np.sqrt(2 * len(ids)))
