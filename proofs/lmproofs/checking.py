"""Checking a derivation, line by line."""

import inspect
from dataclasses import replace
from itertools import product
from typing import Any

import sympy

from lmproofs.derivation import ClosedForm, Derivation, Line
from lmproofs.formulas import proving
from lmproofs.formulas.meaning import Meaning
from lmref.exact._numbers import mp, real


class Unproved(AssertionError):
    """A step that SymPy refuted or could not decide, or a closed form that the reference contradicts."""


def check(derivation: Derivation) -> None:
    meaning, hypotheses = Meaning(derivation.positive, derivation.fractions), list[Line]()
    for line in derivation.lines:
        if line.relation == ":=":
            meaning.define(line.left, line.right)
        elif line.sort is None:
            hypotheses.append(line)
        elif not line.why.strip() or (line.sort != "argued" and not _holds(line, meaning, hypotheses)):
            raise Unproved(
                f"{line.left} {line.relation} {line.right}: not {line.mark}, or no reason is given"
            )
    for form in derivation.closed_forms:
        _compare(form, meaning)


def _holds(line: Line, meaning: Meaning, hypotheses: list[Line]) -> bool:
    for sizes in product(*line.sizes.values()):
        sized = replace(meaning, values=dict(zip(line.sizes, sizes, strict=True)))
        difference = sized.of(line.left) - sized.of(line.right)
        if line.right == "oo":
            proved = line.relation == "=" and sized.of(line.left).doit() is sympy.oo
        elif line.relation == "=":
            # A hypothesis is about a sum, and at a fixed size there is none left to eliminate.
            known = [] if sizes else [sized.of(h.left) - sized.of(h.right) for h in hypotheses]
            proved = proving.is_zero(difference, known)
        else:
            proved = proving.is_nonnegative(
                -difference if line.relation == "≤" else difference, strictly=line.relation == ">"
            )
        if not proved:
            return False
    return True


def _compare(form: ClosedForm, meaning: Meaning) -> None:
    wanted: dict[str, Any] = {
        name: form.values[name] for name in inspect.signature(form.reference).parameters
    }
    book, code = (
        sympy.N(replace(meaning, values=form.values).of(form.formula), 50),
        real(form.reference(**wanted)),
    )
    if not abs(mp.mpf(str(book)) - code) < mp.mpf(10) ** -40:
        raise Unproved(f"{form.formula} is {book}, but the exact reference gives {code}")
