"""Reverse-mode differentiation of scalars, which counts its operations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Operand: TypeAlias = "Variable | float"


@dataclass(eq=False)
class Variable:
    """A number that remembers its operands, and its partial derivative with respect to each."""

    value: float
    tape: list["Variable"]
    operands: tuple[tuple["Variable", float], ...] = ()
    depth: int = 0
    gradient: float = 0.0

    def __add__(self, other: Operand) -> "Variable":
        return self._result(self.value + _value(other), (self, 1.0), (other, 1.0))

    def __mul__(self, other: Operand) -> "Variable":
        return self._result(self.value * _value(other), (self, _value(other)), (other, self.value))

    def __sub__(self, other: Operand) -> "Variable":
        return self._result(self.value - _value(other), (self, 1.0), (other, -1.0))

    def __truediv__(self, other: Operand) -> "Variable":
        ratio = self.value / _value(other)
        return self._result(ratio, (self, 1 / _value(other)), (other, -ratio / _value(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def exp(self) -> "Variable":
        return self._result(value := math.exp(self.value), (self, value))

    def log(self) -> "Variable":
        return self._result(math.log(self.value), (self, 1 / self.value))

    def tanh(self) -> "Variable":
        return self._result(value := math.tanh(self.value), (self, 1 - value * value))

    def _result(self, value: float, *partials: tuple[Operand, float]) -> "Variable":
        operands = tuple((operand, slope) for operand, slope in partials if isinstance(operand, Variable))
        self.tape.append(Variable(value, self.tape, operands, 1 + max(v.depth for v, _ in operands)))
        return self.tape[-1]


class Differentiated(NamedTuple):
    """A value and its gradient, the operations of each pass, and the longest chain of dependent ones."""

    value: float
    gradient: list[float]
    forward_operations: int
    backward_operations: int
    depth: int


def differentiate(function: Callable[[list[Variable]], Variable], point: Sequence[float]) -> Differentiated:
    """Run `function` once, then visit its operations once in reverse.

    >>> differentiate(lambda v: v[0] * v[1] + v[0], [2.0, 3.0]).gradient
    [4.0, 2.0]
    """
    tape: list[Variable] = []
    inputs = [Variable(float(value), tape) for value in point]
    output = function(inputs)
    output.gradient, operations = 1.0, 0
    for variable in reversed(tape):
        for operand, slope in variable.operands:
            operand.gradient += slope * variable.gradient
            operations += 2
    return Differentiated(output.value, [v.gradient for v in inputs], len(tape), operations, output.depth)


def _value(operand: Operand) -> float:
    return operand.value if isinstance(operand, Variable) else operand
