"""N-gram models."""

from fractions import Fraction

from lmproofs.derivation import Derivation
from lmref import exact

# In this corpus, a is followed by a once, b twice and eos never.
_CORPUS, _COUNTS = ["aab", "ab"], [1, 2, 0]

DERIVATIONS = {
    "ngram.count_ratio": Derivation(positive="c q")
    .let(
        "The log-likelihood has one independent part for each context. In one of them, let c count each follower.",
        "C = Sum(c[j], j)",
        "p[j] = c[j]/C",
        "r[j] = q[j]/p[j]",
    )
    .given("Let q be any rival distribution for that context.", "Sum(q[j], j) = 1")
    .take("Sum(c[j]*log(p[j]), j) - Sum(c[j]*log(q[j]), j)")
    .equals(
        "Sum(c[j]*(r[j] - 1 - log(r[j])), j)",
        "Subtract the rival's part from that of the relative counts, and add Σ c·(r − 1), which is 0.",
    )
    .at_least("0", "No term is negative, so no rival does better.")
    .argue("Mass on a follower that was never seen is simply lost to the rival, which only widens the gap.")
    .matches("p[2]", lambda: exact.ngram.fit(_CORPUS, 2).prob("b", "a"), c=_COUNTS),
    "opt.no_closed_form": Derivation(positive="a b q")
    .take("diff(a*log(q) + b*log(1 - q), q)")
    .equals(
        "(a - (a + b)*q)/(q*(1 - q))",
        "Say one follower was seen a times and the other b times. Differentiate the log-likelihood.",
    )
    .take("at(a - (a + b)*q, q, a/(a + b))")
    .equals("0", "The slope changes sign at the relative count, so no search is needed."),
    "ngram.laplace": Derivation(positive="c")
    .let(
        "Add 1 to the count of each of the V outcomes.", "C = Sum(c[j], j, 1, V)", "p[j] = (c[j] + 1)/(C + V)"
    )
    .take("Sum(p[j], j, 1, V)")
    .equals("1", "The denominator grew by just what the numerators did.")
    .take("p[j]")
    .equals(
        "C/(C + V)*(c[j]/C) + V/(C + V)*(1/V)",
        "It is a mixture of the relative counts and the uniform distribution.",
    )
    .argue(
        "The uniform part keeps every outcome possible. With a large vocabulary and a rare context, "
        "it also takes nearly all the mass."
    )
    .matches("p[3]", lambda: exact.ngram.fit(_CORPUS, 2, "laplace").prob("</s>", "a"), c=_COUNTS, V=3),
    "ngram.stupid_backoff": Derivation(positive="c alpha m")
    .take("Sum(c[j]/Sum(c[i], i), j) + alpha*m")
    .equals(
        "1 + alpha*m",
        "The seen followers already total 1. The unseen ones add α times their mass m under the shorter context.",
    )
    .exceeds("1", "Nothing was set aside for them, so the scores total too much.")
    .matches(
        "1 + alpha*m",
        lambda: sum(exact.ngram.fit(["a"], 2, "stupid_backoff").prob(w, ["<s>"]) for w in ("a", "</s>")),
        alpha=Fraction(2, 5),
        m=Fraction(1, 2),
    ),
}
