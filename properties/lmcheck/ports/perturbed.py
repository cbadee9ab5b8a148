"""Two torch models with their shared weights perturbed, since fresh gains of 1 and biases of 0 hide faults."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from lmcheck.core.comparison import Comparison
from lmcheck.core.errors import Fault, Skip
from lmcheck.core.precision import Array
from lmcheck.core.verdict import SEVERITY
from lmcheck.engine.subject import Subject
from lmcheck.ports.interfaces import PairedWeights
from lmcheck.ports.local import LocalDiff
from lmcheck.ports.pair import COSTLY_CAP, Pair, Side
from lmcheck.ports.rounding import Rounding

#: The length on which weights are paired, which is also the longest that a costly model gets here.
_SHORT = 33


class Perturbed:
    """Raises Skip, with the reason, if the models' weights cannot be paired."""

    def __init__(self, pair: Pair, strings: Sequence[Array], precision: str | None) -> None:
        self._pair, self._precision = pair, precision
        self.costly = any(side.probe.costly for side in pair.local_sides)
        weights = pair.sides.weights_of(pair.a.model, pair.b.model, seed=pair.seed, costly=self.costly)
        if weights is None:
            raise Skip("that needs two torch models, as comparing gradients does")
        if pair.declared["tolerance"] is not None:
            raise Skip("a tolerance is about the scores of these weights only")
        self.weights: PairedWeights = weights
        self.strings = [ids for ids in strings if len(ids) <= (_SHORT if self.costly else COSTLY_CAP)]

    def pair_weights(self) -> None:
        pair, ids = self._pair, max((ids for ids in self.strings if len(ids) <= _SHORT), key=len)

        def agree() -> bool:
            with self.models() as perturbed, suppress(Fault):
                rounding = Rounding(perturbed)
                return rounding.judge(ids, rounding.original.logits(ids), perturbed.b.logits(ids)).is_sound
            return False

        sides = {"A": pair.a, "B": pair.b}
        self.weights.pair(lambda label: sides[label].logits(ids[:9]), agree, self.batch(ids))
        if not self.weights.paired:
            raise Skip("no weight of B is known to be one of A's")

    @contextmanager
    def models(self) -> Iterator[Pair]:
        """A new pair, which remembers no copy of the old weights."""
        pair = self._pair
        sides = pair.sides._replace(a=_as_judged(pair.a), b=_as_judged(pair.b))
        declared = {**pair.subject.declared, **({"precision": self._precision} if self._precision else {})}
        subject = replace(pair.subject, function=lambda: sides, declared=declared)
        with self.weights.perturbed():
            perturbed = Pair(subject, pair.precision, pair.bridge, pair.watch)
            perturbed.seed = pair.seed
            for side in perturbed.local_sides:
                side.may_reload = not type(side.model).__module__.startswith("lmcheck.adapters.")
            yield perturbed

    def batch(self, ids: Array) -> Array:
        """Two rows to differentiate. Whether a pad's embedding learns is a convention, so none is among them."""
        size, pads = self._pair.a.model.vocab_size, self.weights.padding_ids
        rows = np.stack([ids, (ids[::-1] + 1) % size])
        return np.where(np.isin(rows, list(pads)), min(set(range(len(pads) + 1)) - pads) % size, rows)

    def left_out(self) -> str:
        """Clauses that name the weights with no partner, and those that B uses in another layout."""
        names, transposed = self.weights.unpaired, self.weights.transposed
        words = f", but for {listed(names)}, which B does not hold or use in the same form" if names else ""
        return words + (f"; B was taken to store {listed(transposed)} transposed" if transposed else "")


def with_perturbed_weights(pair: Pair, strings: Sequence[Array], given: Comparison) -> Comparison:
    """Return the worse of `given`, the verdict on the weights as they are, and that on perturbed ones."""
    try:
        perturbed = Perturbed(pair, strings, pair.dtype)
        if perturbed.costly and not perturbed.weights.has_constants:
            raise Skip("the model is large, and has no constant weight to hide a fault")
        perturbed.pair_weights()
        with perturbed.models() as models:
            _require_an_answer(models.a, max(perturbed.strings, key=len))
            found = LocalDiff(models, perturbed.strings).comparison()
    except (Skip, Fault) as reason:
        return _noted(given, f"Weights were not perturbed: {reason}.")
    if found.verdict == "passed" and not all(found.resolved.values()):
        return _noted(given, "With perturbed weights, rounding would have hidden a fault.")
    which = "constant weights" if perturbed.costly else "weights"
    if SEVERITY.index(found.verdict) <= SEVERITY.index(given.verdict):
        return _noted(given, f"It also passed with the {which} perturbed{perturbed.left_out()}.")
    lines = [("weights", "perturbed alike in both models; with the weights as given, this does not show")]
    if perturbed.weights.unread and found.failed:
        unread = f"B never reads {listed(perturbed.weights.unread)}"
        lines.append(("unused", f"{unread}; if that is folded into other weights, delete the parameter"))
    return replace(found, lines=(*lines, *found.lines), note=given.note)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _require_an_answer(a: Side, ids: Array) -> None:
    with suppress(Fault):
        if np.isfinite(a.logits(ids).max(-1)).all():
            return
    raise Skip("A has no finite scores with other weights")


def _as_judged(side: Side) -> Subject:
    """The subject of the model that was compared, which may be an upcast copy."""
    return replace(side.probe.subject, function=lambda: side.model)


def _noted(comparison: Comparison, note: str) -> Comparison:
    return replace(comparison, note=f"{comparison.note} {note}")
