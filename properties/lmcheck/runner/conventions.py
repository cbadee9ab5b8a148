"""Finding the declarations under which a subject that failed is right."""

from collections.abc import Callable, Iterator
from typing import Any

from lmcheck.core.errors import Fault, Skip
from lmcheck.core.precision import FLOAT64
from lmcheck.engine.function import Function
from lmcheck.engine.subject import Subject
from lmcheck.runner.search import Search, Trial

#: Whether a subject passes its whole check.
Passes = Callable[[Subject], bool]


def other_convention(search: Search, failure: Trial, passes: Passes) -> str | None:
    """Another convention under which the failing input is still asked, and it and the whole check pass."""
    probe, law = search.probe, search.law
    for name, value, changes in _conventions(search, failure):
        other = probe.redeclared(**changes)
        try:
            other.prepare()
            for feature in law.needs:
                other.require(feature)
        except (Fault, Skip):
            continue
        again = search.attempt(failure.description, other, law.given(other))
        if again is None or again.comparison.failed:
            continue
        key = ("cures", name, repr(value))
        if key not in probe.subject.memo:
            probe.subject.memo[key] = passes(other.subject)
        if probe.subject.memo[key]:
            stated = f"no {name} declared" if value is None else f"{name}={value!r}"
            return f"it follows another convention: it passes with {stated}, so declare that if it is meant"
    return None


def _conventions(search: Search, failure: Trial) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    probe = search.probe
    subject, kind = probe.subject, probe.kind
    if failure.comparison.cause == "changed" and kind.tensors:
        for name in [*kind.inputs, "cotangent"]:
            changed = [*subject.domain.mutates, name]
            yield "mutates", changed, {"mutates": changed}
    if failure.comparison.cause.startswith("raised") and "layout" in kind.declarations:
        layouts = kind.declarations["layout"].alternatives
        yield from (("layout", value, {"layout": value}) for value in layouts)
    if failure.comparison.cause not in ("", "gradient", "shape"):
        return
    for name, rule in kind.declarations.items():
        for value in () if rule.narrows else rule.alternatives:
            # With no smoothing declared, only laws that every smoothing obeys are run.
            only_loosens = name in search.law.needs and value is None
            if value != subject.conventions[name] and not only_loosens:
                yield name, value, {name: value} | ({rule.excludes: None} if rule.excludes else {})
    for name, default in kind.options.items():
        if name not in subject.keywords and isinstance(default, bool | str):
            yield from ((name, value, {name: value}) for value in kind.inputs[name][1:])
    if (
        isinstance(probe, Function)
        and probe.precision is FLOAT64
        and kind.tensors
        and probe.rounds_to_float32()
    ):
        yield "computes_in", "float32", {"computes_in": "float32"}
