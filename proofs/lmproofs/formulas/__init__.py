"""Formulas are written once, in Python's expression syntax, and both printed and checked from that text.

So a reader sees the terms in the author's order, and what is shown is what was proved. Besides arithmetic:

    x[i], A[i, j]                 entries; a free index stands for any of 1…D
    Sum(f, j), Sum(f, j, a, b)    over 1…D, or over a…b; Prod likewise
    diff(f, x), lim(f, x, a)      a derivative and a limit; at(f, x, a) is f with x set to a
    exp log sqrt tanh Max Abs     the usual functions; delta(i, k) is Kronecker's, and oo is infinity

The text is parsed, never executed.
"""

import ast


def parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body
