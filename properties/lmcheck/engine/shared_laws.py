"""The laws that follow from a kind's traits, and a user's own laws."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import numpy as np

from lmcheck.core.comparison import Comparison, Measured, Witness, agree, all_of, holds
from lmcheck.core.encoding import Opaque
from lmcheck.core.errors import Fault, OutOfDomain, UsageError, located
from lmcheck.core.memory import LAYOUTS, entries_in, identical, lay_out, map_arrays
from lmcheck.core.precision import Array, is_floating, precision_like
from lmcheck.core.trees import leaves
from lmcheck.engine.array_probe import ArrayProbe
from lmcheck.engine.derived import Derived
from lmcheck.engine.function import Function
from lmcheck.engine.kind import Kind, Law
from lmcheck.engine.law import Statement, law_of
from lmcheck.engine.sources import calls, every_setting, light, thorough
from lmcheck.inputs import row_boundaries
from lmcheck.inputs.plan import Plan
from lmcheck.inputs.recipe import Recipe
from lmcheck.inputs.source import Given, Inputs, Source
from lmcheck.inputs.specs import Floats

#: mpmath takes about a second on this many entries, and on the differences of the square root of it.
_MOST_FOR_MPMATH = 4000
#: A law rounds the inputs that it makes, such as x + 100. That may move even the reference by this many budgets.
_ROUNDED_INPUT = 1000
_SHARED: list[tuple[Callable[[Kind], object], Callable[..., Comparison], Given, tuple[str, ...]]] = []


def laws_of(kind: Kind) -> list[Law]:
    """Agreement with the reference comes first, since that failure is the easiest to read."""
    laws = {
        f.__name__: law_of(kind, f, given, needs=needs)
        for applies, f, given, needs in _SHARED
        if applies(kind)
    }
    laws |= kind.laws | {name: _own_law(kind, function) for name, function in kind.own_laws.items()}
    return [laws[name] for name in sorted(laws, key=lambda name: name != "matches_reference")]


def _shared(
    applies: Callable[[Kind], object], given: Given, needs: tuple[str, ...] = ()
) -> Callable[[Statement], Statement]:
    def register(function: Statement) -> Statement:
        _SHARED.append((applies, function, given, needs))
        return function

    return register


def _is_function(kind: Kind) -> bool:
    return kind.probe is None


def _is_derived(kind: Kind) -> bool:
    return _is_function(kind) and kind.budget is not None


@_shared(_is_function, calls(thorough, share=1.0))
def matches_reference(f: Function, /, **call: Any) -> Comparison:
    return f.judged(call)


def _small(kind: Kind, plan: Plan, most: int = 5) -> Plan:
    sizes = {name: min(size, kind.small_sizes.get(name, most)) for name, size in plan.sizes.items()}
    return replace(plan, rows=tuple(min(size, 2) for size in plan.rows), sizes=sizes)


def _small_calls(probe: Function) -> Source:
    return calls(every_setting, adjust=lambda plan: _small(probe.kind, plan))(probe)


@_shared(lambda kind: _is_derived(kind) and kind.exact, _small_calls)
def matches_exact(f: Function, /, **call: Any) -> Comparison:
    """On small inputs, the answer is the one that mpmath gives straight from the definition."""
    if entries_in(call) > _MOST_FOR_MPMATH:
        raise OutOfDomain
    return f.judged(call, Derived(f.subject, f.precision, by_mpmath=True))


@_shared(_is_derived, calls())
def arguments_unchanged(f: Any, /, **call: Any) -> Comparison:
    """A call leaves its arguments as they were."""
    f(**call)  # The probe compares the arguments after every call, under every law.
    return Comparison("passed")


def _with_another(probe: ArrayProbe, plan: Plan, call: Inputs) -> Inputs:
    other = replace(plan, seed=plan.seed + 1).valued(offset=plan.recipe.offset + 1)
    return {"call": call, "another": probe.build(other)}


@_shared(lambda kind: _is_function(kind) and not kind.is_fixed, calls(extend=_with_another))
def repeatable(f: Function, call: Inputs, another: Inputs) -> Comparison:
    """A call is not affected by an earlier one, and does not disturb an earlier answer."""

    def copied(answer: object) -> list[Array]:
        return [np.array(f.bridge.receive(leaf)) for leaf in leaves(answer).values()]

    first, kept = f(**call), f.invoke(call)
    before = copied(kept)
    f(**another)
    steps = (
        f"answer = {f.code(call)}",
        "before = flat(answer).copy()",
        *(f"{name} = another[{name!r}]" for name in another),
        f.code(another),
    )
    overwritten = Witness("answer", "before", call | {"another": another}, steps=steps)
    return all_of(
        holds(
            list(map(identical, before, copied(kept))),
            "a later call overwrote an earlier answer",
            overwritten,
        ),
        agree(f(**call), first, "at first"),
    )


def _strided(probe: ArrayProbe, arrays: Sequence[str]) -> Iterable[Plan]:
    for turn, plan in enumerate(light(probe, arrays)):
        yield replace(plan, layouts=dict.fromkeys(arrays, LAYOUTS[1 + turn % 3]))


@_shared(_is_derived, calls(_strided))
def layout_independent(f: Function, /, **call: Any) -> Comparison:
    """A view gives the same answer as a contiguous copy of it."""
    return agree(f(**call), f(**map_arrays(lambda array: array.copy(order="C"), call)), "contiguous")


def last_axis(plan: Plan) -> Plan:
    return plan.unset("axis")


def several_rows(plan: Plan) -> Plan:
    return last_axis(replace(plan, rows=plan.rows or (3,))) if "width" in plan.sizes else plan


@_shared(lambda kind: _is_derived(kind) and kind.batch not in (None, "entries"), calls(adjust=several_rows))
def rows_independent(f: Function, /, **call: Any) -> Comparison:
    """A row gives the same answer alone as in a batch."""
    alone = dict(call)
    for name, tensor in f.space.tensors.items():
        by_rows = tensor.any_rank and np.ndim(call[name]) > 1
        if call.get(name) is not None and (by_rows or tensor.axes[0] == [f.kind.batch]):
            alone[name] = call[name][-1:]
    whole = f(**call)
    if f.space.of_rows and call[f.kind.arguments[0]].ndim < 2:
        raise OutOfDomain
    return agree(whole[-1:], f(**alone), "alone")


def _interior(plan: Plan, far: float = 0.0) -> Plan:
    """For a kind of rows, whose hardest values are not differentiated: masks, huge offsets, a cold temperature.

    An offset is cut to `far`.
    """
    if "width" not in plan.sizes:
        return plan
    recipe = plan.recipe
    scale = recipe.scale if 1e-3 <= recipe.scale <= 2 else 1.0
    pattern, offset = "peaks" if recipe.pattern == "peaks" else "normal", max(-far, min(recipe.offset, far))
    plan = replace(plan, recipe=Recipe(pattern, scale, offset)).unset("partner")
    return plan.unset("temperature") if plan.settings.get("temperature", 1) < 0.5 else plan


def _past_overflow(probe: ArrayProbe) -> float:
    """For a kind of logits, an offset at which exp overflows, in a backward pass that forgets the maximum."""
    of_logits = any(isinstance(tensor, Floats) and tensor.masked for tensor in probe.space.tensors.values())
    return round(1.25 * math.log(probe.precision.max)) if of_logits else 0.0


def _with_cotangent(probe: Function, plan: Plan, call: Inputs) -> Inputs:
    if probe.kind.is_fixed:
        # Given inputs may be large, and their plans differ in layout alone, so one draw serves them all.
        key, memo = (probe.precision, replace(plan, layouts={})), probe.subject.memo
        if memo.get("cotangents", [None])[0] != key:
            memo["cotangents"] = key, _cotangents(probe, plan, call)
        cotangents = memo["cotangents"][1]
    else:
        cotangents = _cotangents(probe, plan, call)
    if (layout := plan.layout("cotangent")) != "contiguous":
        cotangents = {path: lay_out(values, layout) for path, values in cotangents.items()}
    return call | {"cotangent": cotangents.get("", cotangents)}


def _cotangents(probe: Function, plan: Plan, call: Inputs) -> dict[str, Array]:
    """Not constant, since the sum of a softmax is; and with zeros, as a masked loss sends back."""
    generator, cotangents = plan.generator(11), {}
    outputs = probe.differentiable_outputs(call)
    if not outputs:
        raise OutOfDomain
    for path, output in outputs.items():
        used = (generator.random(output.shape) < 0.8) | (math.prod(output.shape) < 3)
        values = generator.standard_normal(output.shape) * used
        if plan.recipe.pattern == "peaks" and output.ndim:
            # One large entry, alone in a lone row, leaves the least room for rounding to hide an error.
            values = values * (len(plan.rows) > 0)
            values[..., -1] = 4
        own = probe.precision if probe.budget == "derived" else precision_like(output, probe.precision)
        cotangents[path] = own.round(np.where(np.isfinite(output), values, 0)).copy(order="C")
    return cotangents


def _rows_for_gradients(probe: ArrayProbe, arrays: Sequence[str]) -> Iterable[Plan]:
    yield from row_boundaries.for_gradients(probe.space, arrays)
    yield from probe.kind.boundaries(probe.space, **probe.subject.conventions)


def _gradient_calls(probe: Function) -> Source:
    shared: dict[str, Any] = {"extend": _with_cotangent, "extra_arrays": ["cotangent"]}
    if probe.subject.backward is not None:
        return calls(every_setting, adjust=lambda plan: _small(probe.kind, _interior(plan), 3), **shared)(
            probe
        )
    if probe.space.of_rows:
        return calls(_rows_for_gradients, adjust=partial(_interior, far=_past_overflow(probe)), **shared)(
            probe
        )
    return calls(thorough, share=0.25, **shared)(probe)


def _has_gradients(kind: Kind) -> bool:
    return _is_function(kind) and (kind.budget is None or kind.gradient is not None)


@_shared(_has_gradients, _gradient_calls, needs=("gradients",))
def gradient(f: Function, /, cotangent: Any, **call: Any) -> Comparison:
    """The gradient of ⟨output, cotangent⟩ is the exact one, for every floating argument."""
    if f.subject.backward is not None and not f.is_mutant:  # These formulas are the oracle's own.
        return f.judged_backward(call, cotangent, Derived(f.subject, f.precision, by_mpmath=True))
    return f.judged_backward(call, cotangent)


def _own_law(kind: Kind, function: Callable[..., Any]) -> Law:
    @wraps(function)
    def checked(probe: Function, /, **call: Any) -> Comparison:
        found = stated(probe, call)
        if not found.failed or probe.is_mutant:
            return found
        try:
            of_reference = stated(probe.mutant(kind.reference), call)
        except Fault:
            return found
        if of_reference.verdict == "passed":
            return found
        if found.ratio < min(4 * of_reference.ratio, _ROUNDED_INPUT):
            raise OutOfDomain
        return replace(
            found, lines=(*found.lines, ("but", "the reference breaks this law too, so check the law"))
        )

    def stated(probe: Function, call: Inputs) -> Comparison:
        def f(*positional: Any, **keywords: Any) -> Any:
            given = inspect.Signature([inspect.Parameter(name, _EITHER) for name in call]).bind(
                *positional, **keywords
            )
            return probe(**{name: _like(call[name], value, probe) for name, value in given.arguments.items()})

        given = {name: value.value if isinstance(value, Opaque) else value for name, value in call.items()}
        try:
            with probe.subject.home():
                found = function(f, **map_arrays(np.copy, given))
        except (Fault, OutOfDomain, UsageError):
            raise
        except Exception as error:
            hint = " An answer of f takes no NumPy function: use its methods, as in .exp(), or its .value."
            words = f"The law {kind.name}/{function.__name__} raised {located(error)}."
            raise UsageError(words + hint * (Measured.__name__ in str(error))) from error
        if not isinstance(found, Comparison):
            raise UsageError(
                f"The law {kind.name}/{function.__name__} returned a {type(found).__name__}. "
                "It must return lmcheck.agree(...)."
            )
        return found

    made = law_of(kind, checked, calls(share=0.15))
    return made if inspect.getdoc(function) else replace(made, statement=function.__name__.replace("_", " "))


_EITHER = inspect.Parameter.POSITIONAL_OR_KEYWORD


def _like(original: object, value: Any, probe: Function) -> Any:
    """What a law passes takes the dtype of what it was given, since NumPy's arithmetic may have widened it."""
    if isinstance(value, Measured):
        value = value.value
    if is_floating(value):
        own = (
            precision_like(original, probe.precision) if isinstance(original, np.ndarray) else probe.precision
        )
        return value if value.dtype == own.dtype else own.round(value)
    if isinstance(original, Opaque):
        return original if value is original.value else Opaque(value)
    return value
