"""Checking from Python, in the caller's own process."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lmcheck.adapters import compared
from lmcheck.adapters.importing import address_of
from lmcheck.adapters.targets import (
    Found,
    Target,
    for_replay,
    is_model_file,
    is_one_object,
    of_object,
    portable,
    resolve,
)
from lmcheck.core.results import Report
from lmcheck.engine.kind import Kind
from lmcheck.engine.subject import Subject
from lmcheck.runner import cases
from lmcheck.runner.execution import execute
from lmcheck.runner.reporting import report_of, with_note
from lmcheck.runner.tasks import DEFAULT_EXAMPLES, Settings, Task, joined, tasks_for
from lmcheck.views import terminal

_NO_REPLAY = (
    "its failures cannot be replayed, because the function, the reference or a constant among the inputs "
    "cannot be imported. Give each a name at the top level of a file, and pass no named tuple or dataclass."
)


def check(
    target: Any = "lmref",
    kind: str | Kind | None = None,
    *,
    seed: int = 0,
    max_examples: int = DEFAULT_EXAMPLES,
    laws: Sequence[str] | str = (),
    device: str | None = None,
    strict: bool = False,
    **declared: Any,
) -> Report:
    """Run every law that applies to a function, a model or a target string.

    An undecorated function needs its `kind`, and takes the declarations of `subject` as keywords. `laws`
    holds globs of law ids. `max_examples` random inputs go on top of the boundary ones. Failing inputs are
    saved under .lmcheck/, and bad arguments raise `UsageError`.

    >>> import lmref
    >>> check(lmref.logsumexp, "logsumexp", dtypes=["float32"]).ok
    True
    """
    is_collection = isinstance(target, str) and not (is_model_file(target) or is_one_object(target))
    dtypes = declared.pop("dtypes", ()) if is_collection else ()
    settings = Settings(seed, max_examples, dtypes, [laws] if isinstance(laws, str) else laws, device, strict)
    planned = plan([(target, kind, declared)], settings)
    results = []
    with terminal.progress(len(planned)) as advance:
        for task, subject in planned:
            results.append(cases.saved(execute(task, subject, settings)))
            advance(results[-1])
    return report_of(results, settings)


def compare(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: tuple[Any, ...] | Mapping[str, Any],
    *,
    seed: int = 0,
    max_examples: int = DEFAULT_EXAMPLES,
    laws: Sequence[str] | str = (),
    device: str | None = None,
    strict: bool = False,
    **declared: Any,
) -> Report:
    """Check a function against your own reference, in values and gradients, with no tolerance to choose.

    A tuple of `inputs` is passed by position, as it is. A mapping says what to draw for each keyword, as in
    `Kind`, and is searched. The reference is plain torch or NumPy code. The other keywords are those of `check`.

    >>> import numpy as np
    >>> compare(lambda x: x * x.sum() / len(x), lambda x: x * x.mean(), (np.arange(5.0),)).ok
    True
    """
    device = device or compared.device_of(function, inputs)
    settings = Settings(seed, max_examples, (), [laws] if isinstance(laws, str) else laws, device, strict)
    subject = compared.subject_for(function, reference, inputs, declared)
    address, description = address_of(function), compared.described(reference, inputs)
    target = None
    if address and description:
        target = Target(address, None, for_replay(declared, subject), compared=description)
    tasks = joined([tasks_for([Found(subject, None, "")], target, settings)], settings)
    results = [execute(task, subject, settings) for task in tasks]
    subject.memo.clear()  # It holds large arrays in a cycle, which Python would be slow to free.
    if target is None:
        results = [
            with_note(replace(result, evidence=None), _NO_REPLAY)
            if result.evidence and cases.has_input(result.evidence)
            else result
            for result in results
        ]
    return report_of(map(cases.saved, results), settings)


def plan(
    targets: Sequence[tuple[Any, str | Kind | None, dict[str, Any]]], settings: Settings
) -> list[tuple[Task, Subject | None]]:
    """The tasks of some targets or live objects, each with its subject."""
    resolved: list[tuple[list[Found], Target | None]] = []
    for value, kind, declared in targets:
        if isinstance(value, str | os.PathLike):
            named = Target(os.fspath(value), kind, declared)
            resolved.append((resolve(named, settings.device), portable(named)))
        else:
            resolved.append(of_object(value, kind, declared))
    resolved = _numbered(resolved)
    subjects = {
        (target and target.text, each.subject.name): each.subject
        for found, target in resolved
        for each in found
    }
    tasks = joined([tasks_for(found, target, settings) for found, target in resolved], settings)
    return [(task, subjects.get((task.target and task.target.text, task.subject or ""))) for task in tasks]


def _numbered(resolved: list[tuple[list[Found], Target | None]]) -> list[tuple[list[Found], Target | None]]:
    """Objects that no target names may share a name, as all lambdas do. The second becomes `name#2`."""
    taken = {each.subject.name for found, target in resolved if target for each in found}

    def distinct(each: Found) -> Found:
        name, number = each.subject.name, 1
        while name in taken:
            number += 1
            name = f"{each.subject.name}#{number}"
        taken.add(name)
        return each._replace(subject=replace(each.subject, name=name))

    return [(found if target else [*map(distinct, found)], target) for found, target in resolved]
