"""The inputs of the law of gradients: calls, each with an upstream gradient."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lmcheck.core.errors import OutOfDomain
from lmcheck.core.memory import lay_out
from lmcheck.core.precision import Array, precision_like
from lmcheck.engine.array_probe import ArrayProbe
from lmcheck.engine.function import Function
from lmcheck.engine.kind import Kind
from lmcheck.engine.sources import calls, every_setting, thorough
from lmcheck.inputs import row_boundaries
from lmcheck.inputs.plan import Plan
from lmcheck.inputs.recipe import Recipe
from lmcheck.inputs.source import Inputs, Source
from lmcheck.inputs.specs import Floats


def small(kind: Kind, plan: Plan, most: int = 5) -> Plan:
    sizes = {name: min(size, kind.small_sizes.get(name, most)) for name, size in plan.sizes.items()}
    return replace(plan, rows=tuple(min(size, 2) for size in plan.rows), sizes=sizes)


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


def gradient_calls(probe: Function) -> Source:
    shared: dict[str, Any] = {"extend": _with_cotangent, "extra_arrays": ["cotangent"]}
    if probe.subject.backward is not None:
        return calls(every_setting, adjust=lambda plan: small(probe.kind, _interior(plan), 3), **shared)(
            probe
        )
    if probe.space.of_rows:
        return calls(_rows_for_gradients, adjust=partial(_interior, far=_past_overflow(probe)), **shared)(
            probe
        )
    return calls(thorough, share=0.25, **shared)(probe)
