"""From a formula to the SymPy expression that it stands for."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy

from lmproofs.formulas import parse

#: Indices and sizes, which are positive integers.
COUNTS = frozenset(["i", "j", "k", "n", "t", "B", "D", "K", "N", "T", "V"])
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "delta": sympy.KroneckerDelta,
    "diff": sympy.diff,
    "at": lambda f, x, a: f.subs(x, a),
    "lim": sympy.limit,
    **{name: getattr(sympy, name) for name in ("exp", "log", "sqrt", "tanh", "Max", "Abs")},
}

#: What a bound name stands for: a value or, for a vector passed to a definition, its name.
Scope = Mapping[str, Any]


@dataclass
class Meaning:
    """Names are real unless they are `positive`, or `fractions` between 0 and 1. `values` fixes some of them."""

    positive: frozenset[str] = frozenset()
    fractions: frozenset[str] = frozenset()
    definitions: dict[str, tuple[list[str], ast.expr]] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)

    def define(self, pattern: str, body: str) -> None:
        """The pattern is a name, `p[i]` or `H(p)`. An entry at index 0 stays free, so a recursion can start."""
        names = [node.id for node in ast.walk(parse(pattern)) if isinstance(node, ast.Name)]
        self.definitions[names[0]] = names[1:], parse(body)

    def of(self, formula: str) -> Any:
        return self._build(parse(formula), {})

    def _build(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(int(value)):
                return sympy.Integer(value)
            case ast.Name(word) if word in scope and not isinstance(scope[word], str):
                return scope[word]
            case ast.Name(word):
                return self._entry(scope.get(word, word), [])
            case ast.Subscript(ast.Name(word), index):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return self._entry(scope.get(word, word), [self._build(each, scope) for each in indices])
            case ast.UnaryOp(ast.USub(), operand):
                return -self._build(operand, scope)
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](self._build(left, scope), self._build(right, scope))
            case ast.Call(ast.Name("Sum" | "Prod" as word), [body, ast.Name(index), *limits]):
                return self._repeated(word, body, index, limits or [ast.Constant(1), ast.Name("D")], scope)
            case ast.Call(ast.Name(word), arguments) if word in self.definitions:
                names, body = self.definitions[word]
                passed = [
                    a.id if isinstance(a, ast.Name) and a.id not in scope else self._passed(a, scope)
                    for a in arguments
                ]
                return self._build(body, dict(zip(names, passed, strict=True)))
            case ast.Call(ast.Name(word), arguments):
                return _FUNCTIONS[word](*(self._build(argument, scope) for argument in arguments))
        raise SyntaxError(f"not part of the notation: {ast.unparse(node)}")

    def _passed(self, argument: ast.expr, scope: Scope) -> Any:
        return scope[argument.id] if isinstance(argument, ast.Name) else self._build(argument, scope)

    def _entry(self, word: str, indices: list[Any]) -> Any:
        if word in self.definitions and indices != [0]:
            names, body = self.definitions[word]
            return self._build(body, dict(zip(names, indices, strict=True)))
        if word in self.values:
            value = self.values[word]
            for index in indices:
                value = value[int(index) - 1]
            return sympy.Rational(value)
        if word == "oo":
            return sympy.oo
        facts = {"integer": True} if word in COUNTS else {"real": True}
        facts |= {"positive": True} if word in COUNTS | self.positive | self.fractions else {}
        symbol = sympy.IndexedBase(word, **facts)[indices] if indices else sympy.Symbol(word, **facts)
        # SymPy has no assumption for an interval, but this covers (0, 1) exactly.
        return symbol / (1 + symbol) if word in self.fractions else symbol

    def _repeated(self, word: str, body: ast.expr, index: str, limits: list[ast.expr], scope: Scope) -> Any:
        low, high = (self._build(limit, scope) for limit in limits)
        if low.is_Integer and high.is_Integer:
            terms = [self._build(body, {**scope, index: sympy.Integer(n)}) for n in range(low, high + 1)]
            return (sympy.Add if word == "Sum" else sympy.Mul)(*terms)
        # A fresh index, since SymPy would silently capture a free one of the same name.
        fresh = sympy.Dummy(index, integer=True, **{"positive" if low.is_positive else "nonnegative": True})
        return (sympy.Sum if word == "Sum" else sympy.Product)(
            self._build(body, {**scope, index: fresh}), (fresh, low, high)
        )
