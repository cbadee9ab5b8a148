"""Judging two ways to a model's gradient against each other. docs/budgets.md gives the rule."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lmcheck.core.blocks import in_blocks
from lmcheck.core.comparison import Comparison, Witness
from lmcheck.core.describe import number
from lmcheck.core.errors import Fault, OutOfDomain
from lmcheck.core.precision import FLOAT32, Array, Precision
from lmcheck.core.verdict import Verdict
from lmcheck.models import paths
from lmcheck.models.batches import Batch, arrays
from lmcheck.models.capabilities import Trains, can
from lmcheck.models.findings import others
from lmcheck.models.guarded import Guarded, abridged
from lmcheck.models.probe import PLAIN_UNITS, Model, Path, call_source

Gradient = Mapping[str, Array]
#: As shares of a gradient: a gap that is always rounding in float32, and one that mixed precision stays under.
PLAIN, DAMNING = 2.0**-13, 2.0**-6
#: Large logits raise the first of them, up to this.
_MOST_PLAIN = 2.0**-10
#: With large logits, the odd batch rounds by up to this many times the raised limit.
_STRAY = 4
#: PLAIN and DAMNING in a half precision that cannot be upcast, in units of its epsilon.
_HALF_PLAIN, _HALF_DAMNING = 8, 24
#: Some gradients are exactly zero, as that of a key's bias is, so each is measured against at least this share of all.
_LEAST_SHARE = 0.01
_USUAL = Batch((8, 8), 1)


class Gap(NamedTuple):
    """How far the worst parameter's gradient is off, as a share of its `size`."""

    share: float
    name: str = ""
    size: float = 1.0


def same_gradient(model: Model, ours: Path, reference: Path) -> Comparison:
    """Two paths, whose first argument is the ids, give the same gradient."""
    first, second = Guarded(model.lent, model), Guarded(model.lent, model)
    try:
        b, a = _run(reference, second), _run(ours, first)
    except Fault as fault:
        made = "".join((first.made or second.made)[-1:])
        raise Fault(f"{fault}, in {made}", fault.cause, _witness(model, ours, reference)) from fault
    precision = max(model.precision, first.precision, second.precision, FLOAT32, key=lambda p: p.u)
    gap = gap_between(model, a, b, precision)
    del a, b
    verdict, allowed, basis = _rule(model, gap.share, precision, ours, reference)
    if verdict == "passed":
        return Comparison("passed", min(gap.share / allowed, 1.0))
    found = f"{number(100 * gap.share, 3)}% of the gradient of {gap.name}"
    if np.isinf(gap.share):
        found = f"the gradient of {gap.name} is not finite"
    lines = (
        ("called", abridged(first.made)),
        ("against", abridged(second.made)),
        ("gap", f"{found}; rounding explains {number(100 * allowed, 2)}% ({basis})"),
    )
    return Comparison(
        verdict, gap.share / allowed, lines, witness=_witness(model, ours, reference, gap, allowed)
    )


def _run(route: Path, model: Guarded) -> Gradient:
    gradient: Gradient = route.function(model, *route.arguments)
    return gradient


def gap_between(model: Model, a: Gradient, b: Gradient, precision: Precision = FLOAT32) -> Gap:
    """By Euclidean length. A gradient can be small by cancellation, so its usual length counts too."""
    usual = _usual_lengths(model)
    sizes = {name: max(_length(b.get(name, 0.0)), usual.get(name, 0.0)) for name in {*a, *b}}
    whole = _length(np.nan_to_num(np.array(list(sizes.values())), nan=0, posinf=0))
    least = whole if precision.u > FLOAT32.u else _LEAST_SHARE * whole
    gaps = [Gap(0.0)]
    for name in sorted(sizes):
        if name in a and name in b and a[name].shape != b[name].shape:
            raise Fault(
                f"the gradient of {name} has shape {a[name].shape}, and then {b[name].shape}", "shape"
            )
        size = max(sizes[name], least, FLOAT32.tiny)
        share = _distance(a.get(name, 0.0), b.get(name, 0.0)) / size
        gaps.append(Gap(share, name, size) if np.isfinite(share) else Gap(np.inf, name))
    return max(gaps, key=lambda gap: gap.share)


def _rule(
    model: Model, gap: float, precision: Precision, ours: Path, reference: Path
) -> tuple[Verdict, float, str]:
    half = precision.u > FLOAT32.u
    if half:
        plain, damning = _HALF_PLAIN * 2 * precision.u, _HALF_DAMNING * 2 * precision.u
    else:
        plain, damning = _plain_share(model), DAMNING
    if gap <= plain or np.isinf(gap):
        return "passed" if gap <= plain else "failed", plain, f"in {precision.name}"
    higher = _gap_in_float64(model, ours, reference) if model.precision is FLOAT32 else None
    if higher is not None and higher > max(plain, gap / 4):
        return "failed", plain, "the gap stays in float64"
    if higher is None and (tolerance := model.member("tolerance")) is not None:
        plain = damning = max(plain, tolerance)
        if gap <= plain:
            return "passed", plain, "the declared tolerance"
    if gap > damning and _gap_on_other_ids(model, ours, reference, precision) > damning / 4:
        return "failed", damning, f"at most, in {precision.name}"
    if higher is not None:
        return "passed", damning, "the gap goes in float64"
    may_be_a_stray = not half and plain > PLAIN and gap <= _STRAY * plain
    if may_be_a_stray and gap <= damning and _gap_on_other_ids(model, ours, reference, precision) <= plain:
        return "passed", _STRAY * plain, "the gap goes on other ids"
    return "inconclusive", plain, "at least; with_dtype, dtype or tolerance on the model would settle it"


def _plain_share(model: Model) -> float:
    """A gap in the scores moves the probabilities, and so the gradient, by that share. It grows with the logits."""
    if model.precision is not FLOAT32:
        return PLAIN
    memo = model.subject.memo
    if "usual logit" not in memo:
        guarded = Guarded(model.lent, model, recorded=False)
        with suppress(Fault):  # The laws of the scores report it.
            paths.full_pass(guarded, arrays(model, _USUAL)["ids"][0])
        memo["usual logit"] = guarded.size
    return float(np.clip(PLAIN_UNITS * 2 * FLOAT32.u * memo["usual logit"], PLAIN, _MOST_PLAIN))


def _gap_in_float64(model: Model, ours: Path, reference: Path) -> float | None:
    """A failed calibration is not a failed law."""
    if not can(model.converted("float64"), Trains):
        return None
    try:
        a, b = (_run(route, Guarded(model.converted("float64"), model)) for route in (ours, reference))
    except Fault:
        return None
    return gap_between(model, a, b).share


def _gap_on_other_ids(model: Model, ours: Path, reference: Path, precision: Precision) -> float:
    """Rounding can tip a ReLU or a router, which moves a gradient far. That does not happen twice running.

    A row's first id is never a target, and all that follows depends on it.
    """
    ids = ours.arguments[0]
    nudged = np.hstack([others(model, ids[:, :1]), ids[:, 1:]])
    a, b = (
        route.function(Guarded(model.lent, model), nudged, *route.arguments[1:])
        for route in (ours, reference)
    )
    return gap_between(model, a, b, precision).share


def _usual_lengths(model: Model) -> dict[str, float]:
    memo = model.subject.memo
    if "usual gradient" not in memo:
        if model.native.vocab_size == 1:
            raise OutOfDomain
        ids, mask = arrays(model, _USUAL).values()
        gradient = paths.accumulated(Guarded(model.lent, model), ids, mask, 1)
        lengths = {name: _length(value) for name, value in gradient.items()}
        if not any(lengths.values()):  # Zeros obey every invariance.
            raise Fault("gradient is zero for every parameter, as when it is read after zero_grad()", "zero")
        memo["usual gradient"] = {name: size for name, size in lengths.items() if np.isfinite(size)}
    usual: dict[str, float] = memo["usual gradient"]
    return usual


def _wide(values: Array | float) -> Array:
    array = np.asarray(values)
    return array.astype(np.float32) if array.itemsize < 4 else array


def _length(values: Array | float) -> float:
    return float(np.linalg.norm(_wide(values).ravel()))


def _distance(a: Array | float, b: Array | float) -> float:
    """By blocks, since the gradient of an embedding may take hundreds of megabytes."""
    return math.hypot(*(_length(_wide(ours) - _wide(theirs)) for ours, theirs in in_blocks(a, b)))


def _witness(
    model: Model, ours: Path, reference: Path, gap: Gap | None = None, allowed: float = 0
) -> Witness:
    steps, makers = model.script_steps()
    helpers = (*makers, ours.function, reference.function)
    if gap is None:
        return Witness(call_source(ours), call_source(reference), steps=steps, helpers=helpers)
    a, b = (f"{call_source(route)}.get({gap.name!r}, 0)" for route in (ours, reference))
    distance = f"np.linalg.norm(to_numpy({a}) - to_numpy({b}))"
    return Witness(distance, "0", allowed=allowed * gap.size, steps=steps, helpers=helpers)
