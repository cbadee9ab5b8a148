"""The oracle of a user's kind. docs/budgets.md gives the method and its calibration.

The exact answer is the reference with every operation in float64. The budget is measured: the reference is run
as written, with noise the size of a rounding put into each operation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lmcheck.core.blocks import by_blocks, in_blocks
from lmcheck.core.comparison import Measured, distance, worst_ratio
from lmcheck.core.errors import NotDifferentiable, OutOfDomain, UsageError, located
from lmcheck.core.memory import arrays_in, cast, entries_in, identical
from lmcheck.core.precision import FLOAT64, MARGIN, Array, Precision, is_floating, precision_of
from lmcheck.core.trees import argument_leaves, leaves, with_argument_leaves
from lmcheck.engine.bridge import Bridge, CannotFollow, Leaves, Noise, Trace
from lmcheck.engine.oracle import Arrays, is_gradient
from lmcheck.engine.probe import send
from lmcheck.engine.subject import Subject
from lmcheck.inputs.source import Inputs

#: An error may be this many units, where a unit is the root mean square of the noisy runs' errors.
UNITS = 8
#: In half precision the last rounding dwarfs the differences between algorithms, so right ones need fewer.
HALF_UNITS = 4
#: In float32 and float64, an error of up to this many units is a warning.
WARNED_UNITS = 64
#: More runs are made only while the answer is in doubt.
_RUNS = (2, 5, 16)
_NUDGED_PAIRS, _NUDGE, _APPROXIMATE_RUNS = 12, 4.0, 6
#: An error this many times the first estimate of the budget is beyond doubt.
_HOPELESS = 1000
_REPEATED_UP_TO = 20_000
#: The tally of a larger answer is not kept, but made again if there is doubt.
_TALLY_KEPT_UP_TO = 2**18


class ReferenceFails(OutOfDomain):
    """The reference itself raises or is not finite, so the input is not asked. The message says how."""


class Measuring:
    """`differentiable` gives the paths of a call's differentiable arrays."""

    def __init__(
        self,
        subject: Subject,
        precision: Precision,
        bridge: Bridge,
        differentiable: Callable[[Inputs], list[str]],
    ) -> None:
        self.subject, self.kind, self.precision = subject, subject.kind, precision
        self.bridge, self.differentiable = bridge, differentiable

    def answer(self, arguments: Inputs) -> "Estimate":
        return Estimate(self, arguments, None)

    def gradients(self, arguments: Inputs, cotangents: Arrays) -> "Estimate":
        return Estimate(self, arguments, cotangents)

    def exact(self, arguments: Inputs, cotangents: Arrays | None = None) -> Arrays:
        found = self.traced(arguments, cotangents, None)[0]
        return {path: array for path, array in found.items() if is_gradient(path) == (cotangents is not None)}

    def differentiable_outputs(self, arguments: Inputs) -> Arrays:
        sent = send(self.bridge, arguments)
        try:
            return self._received(self._guarded(lambda: self._pullback(sent, arguments, None)[0]))
        except ReferenceFails as failure:
            if isinstance(failure.__cause__, NotDifferentiable):
                return {}
            raise

    def plain(self, arguments: Inputs, cotangents: Arrays | None = None) -> dict[str, Array]:
        """The reference as it is written."""
        sent = self._sent(arguments, cotangents, self.precision.inner)
        return self._received(self._guarded(lambda: self._whole(sent, arguments)))

    def traced(
        self, arguments: Inputs, cotangents: Arrays | None, noise: Noise | None
    ) -> tuple[dict[str, Array], Trace]:
        """With noise in each operation or, with none, wholly in float64."""
        sent = self._sent(arguments, cotangents, self.precision.inner if noise else FLOAT64.dtype)
        answer, trace = self._guarded(
            lambda: self.bridge.traced(lambda own: self._whole(own, arguments), sent, noise)
        )
        return self._received(answer), trace

    def call(self, sent: Inputs) -> Any:
        if self.kind.by_position:
            keywords = {name: sent[name] for name in self.kind.optional}
            return self.kind.reference(*(sent[name] for name in self.kind.arguments), **keywords)
        return self.kind.reference(**{name: sent[name] for name in self.kind.inputs})

    def _sent(self, arguments: Inputs, cotangents: Arrays | None, dtype: np.dtype[Any] | None) -> Inputs:
        given = arguments if cotangents is None else arguments | {"cotangent": dict(cotangents)}
        if dtype is not None:
            given = cast(given, dtype)
        return send(self.bridge, _contiguous(given))

    def _whole(self, sent: Inputs, arguments: Inputs) -> Leaves:
        """The outputs by their paths, and the gradients too if there is a cotangent."""
        if "cotangent" not in sent:
            return leaves(self.call(sent))
        outputs, gradients = self._pullback(sent, arguments, sent["cotangent"])
        return outputs | gradients

    def _pullback(self, sent: Inputs, arguments: Inputs, cotangents: Leaves | None) -> tuple[Leaves, Leaves]:
        primals = {path: argument_leaves(sent)[path] for path in self.differentiable(arguments)}
        return self.bridge.pullback(
            lambda moved: leaves(self.call(with_argument_leaves(sent, moved))), primals, cotangents
        )

    def _guarded(self, action: Callable[[], Any]) -> Any:
        try:
            with self.subject.home(), self.bridge.running():
                return action()
        except CannotFollow as error:
            raise self.cannot_follow(located(error).removeprefix("CannotFollow: ")) from None
        except Exception as error:
            raise ReferenceFails(f"it raised {located(error)}") from error

    def cannot_follow(self, reason: str) -> UsageError:
        return UsageError(
            f"The reference of {self.subject.name} cannot be followed, so no budget can be measured: {reason}. "
            "Write it with plain torch or NumPy operations on whole arrays."
        )

    def _received(self, answer: Leaves) -> dict[str, Array]:
        arrays = {}
        for path, leaf in answer.items():
            if getattr(leaf, "requires_grad", False) and not self.bridge.differentiates:
                raise UsageError(
                    f'The reference of {self.subject.name} returned a torch tensor. Declare array="torch".'
                )
            arrays[path] = np.asarray(self.bridge.receive(leaf))
            if not (is_floating(arrays[path]) or arrays[path].dtype.kind in "iub"):
                raise UsageError(
                    f"The reference of {self.subject.name} returned a {type(leaf).__name__}. "
                    "It must return arrays of real numbers, or a tuple, list or dict of them."
                )
        return arrays


@dataclass
class _Tally:
    """The reference's own answer, and the root of the sum of the squared errors of so many noisy runs."""

    plain: Arrays
    squares: Arrays
    runs: int = 0


class Estimate:
    """The exact answer to one call, and what the noisy runs so far say of its budget."""

    def __init__(self, oracle: Measuring, arguments: Inputs, cotangents: Arrays | None) -> None:
        self._oracle, self._arguments, self._cotangents = oracle, arguments, cotangents
        plain = oracle.plain(arguments, cotangents)
        if not plain:
            raise ReferenceFails("it returned nothing")
        if any((np.isnan(a) | np.isposinf(a)).any() for a in plain.values()):
            raise ReferenceFails("its answer is not finite")
        try:
            exact, self._trace = oracle.traced(arguments, cotangents, None)
        except ReferenceFails as failure:
            raise oracle.cannot_follow(f"in float64 {failure}") from None
        self.exact = {path: _wide(array) for path, array in exact.items()}
        self._require_comparable(plain)
        self._precisions = {path: precision_of(array) for path, array in plain.items() if is_floating(array)}
        # Errors need few digits, so those of an answer in float32 or less are held in float32.
        self._dtypes = {path: np.float64 if a.itemsize > 4 else np.float32 for path, a in plain.items()}
        if not oracle.subject.memo.get("repeats") or entries_in(arguments) <= _REPEATED_UP_TO:
            self._require_repeatable(plain)
        self._tally: _Tally | None = _Tally(plain, self._zeros())
        self._runs = 0
        self._run_up_to(_RUNS[0])

    def against(self, got: Arrays) -> dict[str, Measured]:
        def errors_beyond(times: float) -> bool:
            return any(worst_ratio(Measured.of(got[path]), m) > times for path, m in self._expected.items())

        for runs in _RUNS:
            self._run_up_to(runs)
            # An estimate from few runs may be too large by chance, so it passes only what is well within it.
            if not errors_beyond(1 if runs == _RUNS[-1] else 0.5):
                return self._expected
            if runs > _RUNS[0] and not self._trace.stepped and errors_beyond(_HOPELESS):
                break
        return self._lenient

    def resolves(self, path: str) -> bool | None:
        if path not in self._precisions:
            return None
        # In half precision, an error of up to 1.5 budgets is only a warning.
        margin = MARGIN * (1.5 if self._units(path) == HALF_UNITS else 1)
        # What is no larger than the rounding of float64 itself is zero.
        zero = min(1, 16 * FLOAT64.u / self._precisions[path].u)
        resolved = None
        for exact, budget in in_blocks(self.exact[path], self._expected[path].budget):
            sizes, allowed = np.where(np.isfinite(exact), np.abs(exact), 0), margin * _wide(budget)
            if (0.1 * sizes > allowed).any():
                return True
            if (sizes > zero * allowed).any():
                resolved = False
        return resolved

    def _require_comparable(self, plain: Arrays) -> None:
        if {path: a.shape for path, a in plain.items()} != {path: a.shape for path, a in self.exact.items()}:
            raise ReferenceFails("the shape of its answer depends on rounding")
        for path, exact in self.exact.items():
            infinite = np.isneginf(plain[path])
            if not np.array_equal(~np.isfinite(exact), infinite) or (infinite.any() and not self._masks):
                raise ReferenceFails("its answer is not finite")

    @property
    def _masks(self) -> bool:
        """Whether a −inf in the answer was put there, and is no overflow."""
        given = (np.isneginf(_wide(array)).any() for array in arrays_in(self._arguments))
        return self._trace.wrote_infinity or any(given)

    def _require_repeatable(self, plain: Arrays) -> None:
        """Atomic additions may change the last places, so only a larger difference counts."""
        for path, again in self._oracle.plain(self._arguments, self._cotangents).items():
            if identical(again, plain[path]):
                continue
            first = _wide(plain[path])
            u = self._precisions[path].u if path in self._precisions else 0
            allowed = 16 * u * np.abs(first[np.isfinite(first)]).max(initial=0)
            if again.shape != first.shape or (distance(_wide(again), first) > allowed).any():
                raise UsageError(
                    f"The reference of {self._oracle.subject.name} does not repeat its own answer. "
                    "Turn off its dropout, as with .eval(), or pass its randomness in as an input."
                )
        self._oracle.subject.memo["repeats"] = True

    def _zeros(self) -> dict[str, Array]:
        return {path: np.zeros(exact.shape, self._dtypes[path]) for path, exact in self.exact.items()}

    def _fold(self, noise: Noise, combine: np.ufunc, totals: Arrays) -> Trace:
        """Combine the errors of one noisy run into `totals`. Where the run breaks down, there is no limit."""
        try:
            noisy, trace = self._oracle.traced(self._arguments, self._cotangents, noise)
        except ReferenceFails as failure:
            if not self._oracle.subject.memo.get("followed"):
                raise self._oracle.cannot_follow(f"with noise put in, {failure}") from None
            raise
        self._oracle.subject.memo["followed"] = True
        if any(path not in noisy or noisy[path].shape != exact.shape for path, exact in self.exact.items()):
            raise ReferenceFails("the shape of its answer depends on rounding")

        def folded(total: Array, noisy: Array, exact: Array) -> Any:
            return combine(total, _error(noisy, exact).astype(total.dtype, copy=False))

        for path, total in totals.items():
            by_blocks(folded, total, noisy[path], self.exact[path], out=total)
        return trace

    def _plain(self) -> Arrays:
        return self._tally.plain if self._tally else self._oracle.plain(self._arguments, self._cotangents)

    def _run_up_to(self, runs: int) -> None:
        if runs <= self._runs:
            return
        tally = self._tally or _Tally(self._plain(), self._zeros())
        while tally.runs < runs:
            self._fold(Noise(tally.runs), np.hypot, tally.squares)
            tally.runs += 1
        self._runs, self._expected = runs, {}
        for path, exact in self.exact.items():
            budget = self._unit(path, tally)
            budget *= self._units(path) / MARGIN
            self._expected[path] = Measured.of(exact, budget)
        self._tally = tally if entries_in(self.exact) <= _TALLY_KEPT_UP_TO else None

    def _units(self, path: str) -> int:
        precision = self._precisions.get(path, FLOAT64)
        return UNITS if precision.u == precision.ua else HALF_UNITS

    def _unit(self, path: str, tally: _Tally, *, by_rows: bool = False) -> Array:
        """An integer has no unit: it is excused if any run changed it, and must be equal otherwise."""
        precision = self._precisions.get(path)

        def of_entries(squares: Array, plain: Array, exact: Array) -> Array:
            spread = np.maximum(squares / tally.runs**0.5, distance(_wide(plain), exact) / 2)
            if precision is None:
                return np.where(spread > 0, np.inf, 0)
            # An underflow on the way may be scaled up later, so the floor lies well above the least number.
            floor = precision.eta if precision.name == "float16" else precision.eta**0.75
            return np.asarray(spread + precision.u * np.where(np.isfinite(exact), np.abs(exact), 0) + floor)

        squares = tally.squares[path]
        unit = by_blocks(of_entries, squares, tally.plain[path], self.exact[path], out=np.empty_like(squares))
        if precision and (is_gradient(path) or by_rows):
            # An entry whose terms cancel in the reference's order need not cancel in another.
            np.hypot(unit, _shared(unit), out=unit)
        return unit

    @cached_property
    def _lenient(self) -> dict[str, Measured]:
        """The last word on an answer in doubt: what a selection or a kink excuses, and what is only a warning."""
        excused = self._excused() if self._trace.stepped else dict.fromkeys(self.exact, 0.0)
        approximate, trace = _Tally(self._plain(), self._zeros(), _APPROXIMATE_RUNS), Trace()
        for seed in range(approximate.runs):
            noise = Noise(seed, approximate=True, keeps_ties=self._trace.stepped, row_sums=trace.row_sums)
            trace = self._fold(noise, np.hypot, approximate.squares)
        found = {}
        for path, expected in self._expected.items():
            offset: Any = 0.0
            if precision := self._precisions.get(path):
                loose = self._unit(path, approximate, by_rows=True)
                band = (WARNED_UNITS / UNITS - 1) * precision.ua / precision.u * expected.budget
                offset = (
                    self._units(path) / MARGIN * loose * (1 if precision.u == precision.ua else 0.5) + band
                )
            found[path] = Measured.of(expected.value, np.maximum(expected.budget, excused[path]), offset)
        return found

    def _excused(self) -> dict[str, Any]:
        """Louder runs come in mirrored pairs, so that one of each moves towards any kink that is near."""
        noises = [
            Noise(seed, sign * _NUDGE, nudged=True) for seed in range(_NUDGED_PAIRS) for sign in (1, -1)
        ]
        largest, flipped = self._zeros(), False
        for noise in noises:
            flipped |= self._fold(noise, np.maximum, largest).flipped
        for path, most in largest.items():
            if path not in self._precisions:
                most = np.where(most > 0, np.inf, 0)
            if flipped and most.size and most.ndim:
                # The runs cannot try every one of many ties, so what one choice moved, another may move.
                most = np.broadcast_to(most.max(None if is_gradient(path) else -1, keepdims=True), most.shape)
            largest[path] = (3 if flipped else 1.25) * most / MARGIN
        return largest


def _wide(array: Array) -> Array:
    """Whole numbers stay as they are, since float64 cannot hold them all."""
    return array.astype(np.float64 if is_floating(array) else np.int64, copy=False)


def _error(noisy: Array, exact: Array) -> Array:
    error = distance(_wide(noisy), exact)
    return np.where(np.isnan(error), np.inf, error)


def _shared(units: Array) -> Array:
    """The root mean square of each row's finite units, joined with a quarter of that of them all."""
    squares = np.where(np.isfinite(units), units, 0)
    top = squares.max(initial=0) or 1.0  # Scaling by it keeps the squares from overflowing.
    squares /= top
    squares *= squares
    return np.asarray(
        top * np.sqrt(squares.mean(-1 if units.ndim else None, keepdims=True) + squares.mean() / 16)
    )


def _contiguous(arguments: Inputs) -> Inputs:
    """The reference is never on trial for its strides."""
    return with_argument_leaves(
        arguments,
        {
            path: leaf.copy(order="C")
            for path, leaf in argument_leaves(arguments).items()
            if isinstance(leaf, np.ndarray) and not leaf.flags.c_contiguous
        },
    )
