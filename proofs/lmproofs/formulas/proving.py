"""Deciding an identity or a sign with SymPy. Anything short of a definite yes is a no.

For a symbolic size, each sum is split into terms and stripped of constant factors. What is left of the sums
is then treated as so many independent unknowns, so an identity in them holds whatever the size.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sympy


def is_zero(expression: Any, hypotheses: Sequence[Any] = ()) -> bool:
    """Each hypothesis is an expression that equals 0, and is used to eliminate one sum."""
    reduced, pending = _normal(expression), [_normal(hypothesis) for hypothesis in hypotheses]
    while pending:
        hypothesis, unknown = pending.pop(0), sympy.Dummy()
        eliminated = max(hypothesis.atoms(sympy.Sum), key=lambda s: (s.count_ops(), str(s)))
        (value,) = sympy.solve(hypothesis.xreplace({eliminated: unknown}), unknown, simplify=False)
        reduced, *pending = (each.xreplace({eliminated: value}) for each in (reduced, *pending))
    return _in_every_case(reduced) or (
        reduced.has(sympy.Sum, sympy.Product) and _in_every_case(expression.doit())
    )


def is_nonnegative(expression: Any, *, strictly: bool = False) -> bool:
    """By its form: made of squares, positive quantities and instances of r − 1 − log r."""
    if (expression.is_positive if strictly else expression.is_nonnegative) is True:
        return True
    if isinstance(expression, sympy.Sum):
        _, low, high = expression.limits[0]
        return (high - low).is_nonnegative is True and is_nonnegative(expression.function, strictly=strictly)
    if expression.is_Pow and not strictly and expression.exp.is_even:
        return _is_real(expression.base)
    if expression.is_Pow and is_nonnegative(expression.base, strictly=True):
        return _is_real(expression.exp)
    if (expression.is_Mul or expression.is_Add) and all(
        is_nonnegative(a, strictly=strictly) for a in expression.args
    ):
        return True
    if not strictly and _is_logarithm_gap(expression):
        return True
    factored = sympy.factor(expression.doit())
    return (factored.is_positive if strictly else factored.is_nonnegative) is True


def _is_real(expression: Any) -> bool:
    """SymPy does not know that a finite sum of reals is real."""
    stand_ins = {
        s: sympy.Dummy(real=True, positive=s.is_positive)
        for s in expression.atoms(sympy.Sum)
        if _is_real(s.function)
    }
    return expression.xreplace(stand_ins).is_real is True


def _is_logarithm_gap(expression: Any) -> bool:
    candidates = {log.args[0] for log in expression.atoms(sympy.log)} | expression.atoms(sympy.exp)
    return any(
        is_nonnegative(r, strictly=True)
        and is_zero(expression - (r - 1 - sympy.log(r)))
        and _log_lies_below_its_tangent()
        for r in candidates
    )


@cache
def _log_lies_below_its_tangent() -> bool:
    r = sympy.Symbol("r", positive=True)
    return bool(sympy.minimum(r - 1 - sympy.log(r), r, sympy.Interval.open(0, sympy.oo)) == 0)


def _in_every_case(expression: Any) -> bool:
    """Two free indices are either equal or not."""
    for delta in expression.atoms(sympy.KroneckerDelta):
        if all(
            index.is_Symbol and not index.is_Dummy and index in expression.free_symbols
            for index in delta.args
        ):
            return _in_every_case(_normal(expression.subs(*delta.args))) and _in_every_case(
                expression.xreplace({delta: sympy.S.Zero})
            )
    unknowns = {
        s: sympy.Dummy(real=True, positive=s.is_positive) for s in expression.atoms(sympy.Sum, sympy.Product)
    }
    plain = sympy.expand_log(expression.xreplace(unknowns))
    return bool(
        plain == 0 or sympy.expand(sympy.numer(sympy.together(plain))) == 0 or sympy.simplify(plain) == 0
    )


def _normal(expression: Any) -> Any:
    if not expression.has(sympy.Sum, sympy.Product):
        return expression
    if isinstance(expression, sympy.Sum):
        body = _normal(expression.function)
        for limits in expression.limits:
            body = sympy.Add(*(_summed(term, *limits) for term in sympy.Add.make_args(sympy.expand(body))))
        return body
    if (
        isinstance(expression, sympy.Product)
        and len(expression.limits) == 1
        and expression.function.is_positive
    ):
        return sympy.exp(_normal(sympy.Sum(sympy.log(expression.function), *expression.limits)))
    if isinstance(expression, sympy.Product):
        return expression
    return expression.func(*map(_normal, expression.args))


def _summed(term: Any, index: Any, low: Any, high: Any) -> Any:
    constant, varying = sympy.factor_terms(term).as_independent(index, as_Add=False)
    if varying == 1:
        return constant * (high - low + 1)
    for factor in sympy.Mul.make_args(varying):
        if isinstance(factor, sympy.KroneckerDelta) and index in factor.args and (low, str(high)) == (1, "D"):
            (other,) = set(factor.args) - {index}
            if other.is_Symbol:
                return constant * varying.subs(index, other)
    # Naming an index by its depth makes sums that differ only in that name equal.
    canonical = sympy.Symbol(f"index{len(varying.atoms(sympy.Sum))}", **index.assumptions0)
    return constant * sympy.Sum(varying.xreplace({index: canonical}), (canonical, low, high))
