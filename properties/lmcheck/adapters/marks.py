"""The `subject` decorator."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from lmcheck.core.errors import UsageError
from lmcheck.kinds.base import Subject, declare
from lmcheck.kinds.registry import kind_named

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
_MARKS = "__lmcheck__"


def subject(kind: str, **declared: Any) -> Callable[[Decorated], Decorated]:
    """Mark a function as an implementation of a kind. It stays callable as it was.

    Any subject may declare `name`, `array` ("numpy", "torch" or "jax"), `dtypes`, `options` (its optional
    keywords, where there is no signature to read) and `accepts` (a predicate on its arguments that narrows
    its domain). `lmcheck laws KIND` lists the kind's own declarations.

    >>> @subject("entropy", log_base=2)
    ... def bits(p):
    ...     return 1.0
    >>> bits([0.5, 0.5])
    1.0
    """
    if callable(kind):
        raise UsageError('The decorator needs a kind, as in @lmcheck.subject("softmax").')
    chosen = kind_named(kind)

    def mark(function: Decorated) -> Decorated:
        marks = (*marks_of(function), (declare(function, chosen, declared), declared))

        # A wrapper, so that marking a library's function twice leaves that function alone.
        @functools.wraps(function, updated=())
        def marked(*arguments: Any, **keywords: Any) -> Any:
            return function(*arguments, **keywords)

        holder = function if isinstance(function, type) else marked
        setattr(holder, _MARKS, marks)
        return cast(Decorated, holder)

    return mark


def marks_of(value: object) -> tuple[tuple[Subject, dict[str, Any]], ...]:
    """The subjects that `value` was marked as, each with its declarations. A subclass inherits none."""
    if not isinstance(value, type | type(marks_of)):
        return ()
    return tuple(vars(value).get(_MARKS, ()))
