"""From results to a report."""

import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata

from lmcheck.core.results import Report, Result
from lmcheck.runner.tasks import Settings

_LIBRARIES = (
    "lmcheck",
    "numpy",
    "hypothesis",
    "mpmath",
    "scipy",
    "torch",
    "jax",
    "optax",
    "entmax",
    "nltk",
    "transformers",
    "onnxruntime",
)


def report_of(results: Iterable[Result], settings: Settings, *, interrupted: bool = False) -> Report:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Report(list(results), settings.seed, versions, settings.strict, interrupted)
