"""A wrong step of each sort is rejected, and formulas print as they were written."""

import pytest
from latex2mathml.converter import convert

import lmcheck
from lmproofs.checking import Unproved, check
from lmproofs.derivation import Derivation
from lmproofs.derivations import DERIVATIONS
from lmproofs.formulas import printing
from lmref import exact


def take(formula, positive=""):
    return Derivation(positive=positive).take(formula)


WRONG = {
    "any size": take("Sum(x[j]**2, j)").equals("Sum(x[j], j)**2", "True only for D = 1."),
    "a constant for a size": take("Sum(1, j)").equals("3", "True only for D = 3."),
    "fixed sizes": take("Sum(j, j)").equals("2*D - 1", "True at 1 and 2.", D=(1, 2, 3)),
    "an argument with no words": Derivation().argue(" "),
    "a captured index": take("diff(Sum(exp(x[j]), j), x[j])").equals(
        "Sum(exp(x[j]), j)", "Only one term moves."
    ),
    "a forgotten diagonal": take("diff(x[i], x[k])").equals("0", "It is 1 when i = k."),
    "an index past the end": take("Sum(delta(j, k), j, 1, N)").equals("1", "k may be above N."),
    "a missing hypothesis": take("Sum(p[j], j)").equals("1", "Nothing says so."),
    "a sign that is not known": take("Sum(x[j], j)").at_least("0", "x may be negative."),
    "a reversed inequality": take("r - 1", "r").at_most("log(r)", "The wrong way round."),
    "equality for strictness": take("x**2").exceeds("0", "x may be 0."),
    "true but undecided": take("tanh(x)", "x").at_most("x", "SymPy cannot tell."),
    "a convergent series": take("Sum(1/t**2, t, 1, oo)").equals("oo", "It is finite."),
    "a closed form": Derivation().matches(
        "exp(x[1])/Sum(exp(x[j]), j)", lambda x: exact.softmax(x)[1], x=[1, 2]
    ),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_step_is_rejected(fault):
    with pytest.raises(Unproved):
        check(WRONG[fault])


@pytest.mark.parametrize(
    ("formula", "text", "latex"),
    [
        ("z - (b - a)", "z − (b − a)", "z - (b - a)"),
        ("Sum(x[j], j)*c", "(Σⱼ xⱼ)·c", r"\left(\sum_{j} x_{j}\right)\,c"),
        ("exp(x[i]/tau)/(2*3)", "exp(xᵢ/τ)/(2·3)", r"\frac{e^{x_{i}/\tau}}{2 \cdot 3}"),
        ("(-a)**(T + 1)", "(−a)ᵀ⁺¹", "(-a)^{T + 1}"),
    ],
)
def test_printing_keeps_order_and_meaning(formula, text, latex):
    assert (printing.text(formula), printing.latex(formula)) == (text, latex)


def test_every_formula_typesets():
    formulas = {f for d in DERIVATIONS.values() for line in d.lines for f in (line.left, line.right) if f}
    assert [formula for formula in formulas if "\\" in convert(printing.latex(formula))] == []


def test_a_notebook_gets_formulas_and_the_plot():
    shown = lmcheck.explain("rnn.vanishing")._repr_markdown_()
    assert ("$$" in shown, "```" in shown, "data:image/svg+xml" in shown) == (True, False, True)
