"""A baseline: known failures with their inputs, so that CI fails only on new ones."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from lmcheck.core.errors import UsageError
from lmcheck.core.results import Result
from lmcheck.runner import cases
from lmcheck.runner.cases import Case
from lmcheck.runner.tasks import Task
from lmref._files import replacing

Known = dict[tuple[str | None, str, str | None], Case]


def load(path: Path | None, *, updating: bool = False) -> Known:
    if path is None and updating:
        raise UsageError("Updating a baseline needs its file. Name one with the baseline option.")
    if path is None or (updating and not path.exists()):
        return {}
    if not path.exists():
        raise UsageError(
            f"The baseline {path} does not exist. Check the path, or make it with --update-baseline."
        )
    failures = cases.read_json(path, "baseline").get("failures")
    if not isinstance(failures, list):
        raise UsageError(f"{path} has no list of failures, so it is not a baseline. Check the path.")
    return keyed(
        cases.validated(case, f"Entry {n} of the baseline {path}") for n, case in enumerate(failures, 1)
    )


def keyed(failures: Iterable[Case]) -> Known:
    return {_key(case): case for case in failures}


def informed(tasks: Iterable[Task], known: Known) -> list[Task]:
    return [replace(task, known=known.get(task.key)) for task in tasks]


def update(path: Path, results: list[Result], *, strict: bool) -> list[Result]:
    """Record the failures, which become `expected`, and drop what is stale. Entries that did not run stay."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cases.FOLDER.mkdir(exist_ok=True)
    with FileLock(cases.FOLDER / "baseline.lock"):
        known = load(path, updating=True)
        for result in results:
            if result.stale:
                known.pop((result.subject, result.law, result.dtype), None)
                known.pop((result.subject, result.law, None), None)
            if result.evidence is not None and result.fails(strict):
                known[_key(result.evidence)] = result.evidence
        text = json.dumps(
            {"format": cases.FORMAT, "failures": [known[key] for key in sorted(known, key=str)]}, indent=1
        )
        if len(text) > cases.MAX_FILE_BYTES:
            raise UsageError(
                f"The baseline would pass {cases.MAX_FILE_BYTES >> 20} MiB. Keep one for each target."
            )
        with replacing(path) as stream:
            stream.write(f"{text}\n".encode())
    return [
        replace(r, stale=False, status="expected" if r.evidence and r.fails(strict) else r.status)
        for r in results
    ]


def _key(case: Case) -> tuple[str | None, str, str | None]:
    return case["name"], case["law"], case["dtype"]
