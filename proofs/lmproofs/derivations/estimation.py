"""Cross-entropy and maximum likelihood."""

from fractions import Fraction

from lmproofs.derivation import Derivation
from lmref import exact

_PAIR = {
    "p": [Fraction(1, 2), Fraction(1, 3), Fraction(1, 6)],
    "q": [Fraction(1, 4), Fraction(1, 4), Fraction(1, 2)],
}


def _losses() -> Derivation:
    return Derivation(positive="p q q_prime").let(
        "Sum over the outcomes that p allows.",
        "H(p, q) = -Sum(p[j]*log(q[j]), j)",
        "KL(p, q) = Sum(p[j]*log(p[j]/q[j]), j)",
    )


DERIVATIONS = {
    "est.empirical_by_symbol": Derivation(positive="c")
    .take("Prod(c[t]/c[t - 1], t, 1, T)")
    .equals(
        "c[T]/c[0]",
        "Let c count the strings that start with each longer prefix, eos being the last symbol. The ratios telescope.",
        T=(1, 2, 3, 6),
    )
    .argue(
        "All N strings start with the empty prefix, and only copies of this string reach its eos. "
        "So the product is its relative frequency."
    ),
    "kl.decomposition": _losses()
    .take("KL(p, q)")
    .equals("Sum(p[j]*log(p[j]), j) - Sum(p[j]*log(q[j]), j)", "Split the logarithm of the ratio.")
    .equals(
        "H(p, q) - H(p, p)", "The second part does not involve q, so both losses have the same minimisers."
    )
    .matches("KL(p, q)", lambda p, q: exact.kl_divergence(p, q), **_PAIR)
    .matches("H(p, p)", lambda p: exact.entropy(p), **_PAIR),
    "ce.gibbs": _losses()
    .let("Compare the two by their ratio.", "r[j] = q[j]/p[j]")
    .given("Let both total 1.", "Sum(p[j], j) = 1", "Sum(q[j], j) = 1")
    .take("H(p, q) - H(p, p)")
    .equals("-Sum(p[j]*log(r[j]), j)", "Join the two logarithms.")
    .equals("Sum(p[j]*(r[j] - 1 - log(r[j])), j)", "Add the mean of r − 1, which is 0.")
    .at_least("0", "The logarithm lies below its tangent at 1, so no term is negative.")
    .argue(
        "It touches that tangent only at r = 1, so equality needs q = p. "
        "If q totals less than 1 on these outcomes, the gap only grows."
    ),
    "ce.asymmetric": Derivation()
    .take("-(log(1/4) + log(3/4))/2")
    .equals("log(4/sqrt(3))", "Score q = (1/4, 3/4) on a fair coin.")
    .exceeds("-(log(1/2) + 3*log(1/2))/4", "Scoring the fair coin on q gives log 2, which is less."),
    "ce.code_length": Derivation(positive="p q")
    .take("Sum(p[j]*(-log(q[j])/log(2)), j)")
    .equals(
        "-Sum(p[j]*log(q[j]), j)/log(2)",
        "A code built for q spends −log₂ q bits on an outcome, "
        "so its mean length under p is the cross-entropy in bits.",
    )
    .argue(
        "Kraft's inequality says that the lengths of any prefix code come from some q that totals at most "
        "1. By Gibbs, none beats the entropy."
    )
    .given("Real lengths are whole numbers. Let p total 1.", "Sum(p[j], j) = 1")
    .take("Sum(p[j]*(1 - log(p[j])/log(2)), j)")
    .equals(
        "1 - Sum(p[j]*log(p[j]), j)/log(2)",
        "Rounding each ideal length up adds less than one bit to it, and so to the mean.",
    )
    .matches("-Sum(p[j]*log(p[j]), j)/log(2)", lambda p: exact.entropy(p, log_base=2), **_PAIR),
    "ce.local_form": Derivation(positive="p q P Q")
    .given(
        "Let p and q be the two distributions of the first symbol i, "
        "and P and Q those of all that follows it. Since p stops, whatever follows has mass 1.",
        "Sum(P[i, j], j) = 1",
    )
    .take("-Sum(p[i]*P[i, j]*log(q[i]*Q[i, j]), j)")
    .equals(
        "-p[i]*log(q[i]) - p[i]*Sum(P[i, j]*log(Q[i, j]), j)",
        "Take the strings that start with i. Their loss is that of the first symbol, "
        "plus p(i) times the loss of the rest.",
    )
    .argue(
        "The rest is again a cross-entropy, so split it in the same way. Each prefix ends up weighted by "
        "the product of the conditionals that lead to it, and eos is one of the symbols scored."
    ),
    "ce.full_support": Derivation()
    .let(
        "Give the string of t a's a heavy-tailed chance under p, and a light one under q.",
        "p[t] = 1/((t + 1)*(t + 2))",
        "q[t] = 1/2**(t + 1)",
    )
    .take("-p[t]*log(q[t])")
    .equals("log(2)/(t + 2)", "q allows every string, but its surprise grows in proportion to the length.")
    .take("Sum(1/(t + 2), t, 0, oo)")
    .equals("oo", "So the loss is a harmonic series."),
    "mle.equals_ce": Derivation(positive="q c")
    .let(
        "Say the j-th distinct string occurs c times among N.", "L = Prod(q[j]**c[j], j)", "p_hat[j] = c[j]/N"
    )
    .take("-log(L)/N")
    .equals("-Sum(c[j]*log(q[j]), j)/N", "The logarithm turns the product into a sum.")
    .equals(
        "-Sum(p_hat[j]*log(q[j]), j)",
        "This is the cross-entropy from the empirical distribution to the model.",
    )
    .argue("The map from L to −log(L)/N is decreasing, so whatever maximises the one minimises the other."),
    "mle.loglik_convex": Derivation()
    .let(
        "Move the logits along any direction v, and watch the log-probability of symbol i.",
        "Z = Sum(exp(x[j] + s*v[j]), j)",
        "p[j] = exp(x[j] + s*v[j])/Z",
        "mu = Sum(p[j]*v[j], j)",
    )
    .take("diff(log(p[i]), s)")
    .equals("v[i] - mu", "Its slope is how far its own logit outruns the mean.")
    .take("diff(v[i] - mu, s)")
    .equals("-Sum(p[j]*(v[j] - mu)**2, j)", "Its curvature is minus a variance.")
    .at_most("0", "So it is concave in the logits.")
    .take("at(at(diff(diff(-log(1 + exp(-a*b)), a), b), a, 0), b, 0)")
    .equals(
        "1/2",
        "Now let one logit be an embedding a times a state b. At the origin only the mixed derivative is not 0.",
    )
    .argue("That is a saddle: the curvature is positive along a = b, and negative along a = −b."),
    "mle.consistency": Derivation(positive="p")
    .take("p*(1 - p)**2 + (1 - p)*p**2")
    .equals("p*(1 - p)", "Whether one draw is a given string has this variance.")
    .take("lim(p*(1 - p)/N, N, oo)")
    .equals("0", "A relative frequency averages N such draws, so its variance vanishes.")
    .argue(
        "In the same way the mean loss tends to H(truth, model), which by Gibbs is least at the truth. "
        "Compactness and an integrable envelope make that convergence uniform, so the minimiser converges too."
    ),
    "mle.misspecified": _losses()
    .take("H(p, q) - H(p, q_prime)")
    .equals(
        "KL(p, q) - KL(p, q_prime)",
        "With endless data the loss is H(p, ·). It ranks any two models just as their divergence from p does.",
    )
    .argue(
        "Nothing here needs p to be in the family. So the fit tends to the member of least divergence, "
        "however large that is."
    ),
    "kl.monte_carlo": _losses()
    .take("Sum(-Sum(p[j]*log(q[j]), j), n, 1, N)/N")
    .equals(
        "KL(p, q) + H(p, p)",
        "Each of N samples from p has the same expected loss. "
        "Their mean is the divergence plus the data's entropy, which is unknown but fixed.",
    ),
    "mlm.not_a_lm": Derivation(positive="P")
    .let(
        "From any joint P on two symbols, take each one's conditional given the other.",
        "a[i, j] = P[i, j]/(P[1, j] + P[2, j])",
        "b[i, j] = P[i, j]/(P[i, 1] + P[i, 2])",
    )
    .take("a[1, 1]*a[2, 2]/(a[1, 2]*a[2, 1])")
    .equals("P[1, 1]*P[2, 2]/(P[1, 2]*P[2, 1])", "In an odds ratio the denominators cancel.")
    .equals("b[1, 1]*b[2, 2]/(b[1, 2]*b[2, 1])", "So both conditionals must have the joint's own odds ratio.")
    .argue(
        "Nothing in a masked model ties them together. If the first symbol copies the second 3 times in 4, "
        "and the second copies the first once in 4, the ratios are 9 and 1/9."
    ),
}
DERIVATIONS["mle.log_stable"] = (
    Derivation(positive="q")
    .take("log(Prod(q[t], t, 1, T))")
    .equals(
        "Sum(log(q[t]), t, 1, T)",
        "A product that shrinks geometrically becomes a sum that grows only in proportion to T.",
    )
    .argue(
        "Float64 holds nothing between 0 and 2⁻¹⁰⁷⁴, so 1,075 fair coins already have likelihood 0. "
        "Their log-likelihood is an ordinary −745."
    )
)
