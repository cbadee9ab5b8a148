"""What the command line and the pytest options share."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lmcheck.core.errors import UsageError
from lmref._files import replacing

_LISTS = ("dtypes", "options", "extra_symbols")


def declarations(pairs: Iterable[str], array: str | None) -> dict[str, Any]:
    """KEY=VALUE pairs. A value is JSON if it parses as JSON, and otherwise a word or a list with commas."""
    declared: dict[str, Any] = {"array": array} if array else {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise UsageError(f"A declaration has the form KEY=VALUE, as in smoothing=laplace; got {pair!r}.")
        try:
            declared[key] = json.loads(text)
        except ValueError:
            declared[key] = [word.strip() for word in text.split(",") if word] if key in _LISTS else text
    return declared


def write(destination: str, text: str) -> None:
    """Replace a file atomically; "-" is standard output."""
    path = Path(destination)
    try:
        if destination == "-":
            print(text, end="", flush=True)
        elif path.exists() and not path.is_file():  # A pipe or a device must not be replaced by a file.
            path.write_text(text, encoding="utf-8")
        else:
            with replacing(path.resolve()) as stream:
                stream.write(text.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {destination}: {error.strerror}. Choose another path.") from None
