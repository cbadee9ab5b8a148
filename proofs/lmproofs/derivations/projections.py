"""Softmax and sparsemax."""

from fractions import Fraction

from lmproofs.derivation import Derivation
from lmref import exact

_AT = {"x": [1, 2, -3], "tau": Fraction(1, 2)}


def _softmax(positive: str = "") -> Derivation:
    return Derivation(positive=f"tau {positive}").let(
        "Write softmax with its normaliser.", "Z = Sum(exp(x[j]/tau), j)", "p[i] = exp(x[i]/tau)/Z"
    )


DERIVATIONS = {
    "softmax.normalised": _softmax()
    .take("Sum(p[i], i)")
    .equals("Sum(exp(x[i]/tau), i)/Z", "Every term has the same denominator.")
    .equals("1", "The numerator is Z itself.")
    .matches("p[2]", lambda x, tau: exact.softmax(x, temperature=tau)[1], **_AT),
    "softmax.positive": _softmax()
    .take("p[i]")
    .exceeds("0", "An exponential of a real number is positive, and so is a sum of them."),
    "softmax.shift_invariance": _softmax()
    .take("exp((x[i] + c)/tau)/Sum(exp((x[j] + c)/tau), j)")
    .equals("exp(c/tau)*exp(x[i]/tau)/(exp(c/tau)*Z)", "Add c to every logit, and split each exponential.")
    .equals("p[i]", "The common factor cancels.")
    .argue("Choosing c = −max x makes every exponent at most 0, which is how code avoids overflow."),
    "softmax.order": _softmax("g")
    .take("p[i]/p[k]")
    .equals(
        "exp((x[i] - x[k])/tau)",
        "In a ratio the normaliser cancels, leaving only the gap between two logits.",
    )
    .take("exp(g/tau)")
    .equals(
        "1 + g/tau + (exp(g/tau) - 1 - g/tau)",
        "For a gap g > 0, compare the exponential with its tangent at 0.",
    )
    .at_least("1 + g/tau", "The exponential never falls below that tangent.")
    .exceeds("1", "So the larger logit has the larger probability."),
    "softmax.jacobian": _softmax()
    .take("diff(log(Z), x[k])")
    .equals("p[k]/tau", "Only one term of Z depends on a given logit.")
    .take("diff(p[i], x[k])")
    .equals(
        "p[i]*diff(x[i]/tau - log(Z), x[k])",
        "A derivative is the value times the derivative of its logarithm.",
    )
    .equals("p[i]*(delta(i, k) - p[k])/tau", "Put in the line above. As a matrix, this is (diag p − ppᵀ)/τ.")
    .matches("p[1]*(1 - p[1])/tau", lambda x, tau: exact.softmax_jacobian(x, temperature=tau)[0][0], **_AT)
    .matches("-p[1]*p[2]/tau", lambda x, tau: exact.softmax_jacobian(x, temperature=tau)[0][1], **_AT),
    "softmax.limit_uniform": Derivation()
    .take("at(exp(beta*x[i])/Sum(exp(beta*x[j]), j), beta, 0)")
    .equals("1/D", "Write β = 1/τ. At β = 0 every exponential is 1.")
    .argue("With finite logits the ratio is continuous in β, so this value is the limit as τ → ∞."),
    "softmax.limit_argmax": Derivation(positive="tau g")
    .argue(
        "Shift the largest logit to 0. Say K entries tie there, and the other N lie at least g below. "
        "Each of the K then has a probability between 1/K and the fraction below."
    )
    .take("lim(1/(K + N*exp(-g/tau)), tau, 0)")
    .equals("1/K", "The gap over τ grows without bound, so the others' share vanishes.")
    .argue(
        "The tied entries therefore take 1/K each, and nothing is left for the rest. Only K = 1 gives a one-hot vector."
    ),
    "softmax.entropy_monotone": _softmax()
    .let(
        "Name the entropy, and the mean logit under p.",
        "H = -Sum(p[i]*log(p[i]), i)",
        "mu = Sum(p[i]*x[i], i)",
    )
    .take("H")
    .equals("log(Z) - mu/tau", "Each log-probability is a scaled logit less log Z.")
    .take("diff(log(Z), tau)")
    .equals("-mu/tau**2", "Differentiate the first part term by term.")
    .take("diff(H, tau)")
    .equals("-diff(mu, tau)/tau", "That cancels against the derivative of 1/τ in the second part.")
    .equals("Sum(p[i]*(x[i] - mu)**2, i)/tau**3", "What is left is the variance of the logits under p.")
    .at_least("0", "A variance is not negative, and it is 0 only if all the logits are equal.")
    .matches("log(Z) - mu/tau", lambda x, tau: exact.entropy(exact.softmax(x, temperature=tau)), **_AT),
    "softmax.variational": _softmax("q")
    .let(
        "Score any q by its mean logit, with a bonus for entropy.",
        "F = Sum(q[j]*x[j], j) - tau*Sum(q[j]*log(q[j]), j)",
    )
    .take("diff(F, q[k])")
    .equals(
        "x[k] - tau*(log(q[k]) + 1)",
        "On the simplex, a stationary point has the same slope in every coordinate.",
    )
    .take("x[k] - tau*(log(p[k]) + 1)")
    .equals("tau*(log(Z) - 1)", "At q = p the slope does not depend on k, so softmax is stationary.")
    .given("For uniqueness, take any q on the simplex.", "Sum(q[j], j) = 1")
    .take("tau*log(Z) - F")
    .equals("tau*Sum(q[j]*log(q[j]/p[j]), j)", "Its shortfall from τ log Z is τ times KL(q‖p).")
    .argue(
        "By Gibbs' inequality that is positive unless q = p. A zero in q adds nothing to either side, as 0 log 0 = 0."
    )
    .matches("log(Z)", lambda x, tau: exact.logsumexp([v / tau for v in x]), **_AT),
    "sparsemax.definition": Derivation()
    .let(
        "Cut the scores at a threshold θ. The part m that the cut adds back is never negative, "
        "and is 0 wherever p is not.",
        "p[i] = x[i] - theta + m[i]",
    )
    .given(
        "Choose θ so that p totals 1, and take any other point q of the simplex.",
        "Sum(p[j], j) = 1",
        "Sum(q[j], j) = 1",
        "Sum(m[j]*p[j], j) = 0",
    )
    .take("Sum((q[j] - x[j])**2, j) - Sum((p[j] - x[j])**2, j)")
    .equals(
        "Sum((q[j] - p[j])**2, j) + 2*Sum((q[j] - p[j])*(m[j] - theta), j)",
        "Expand the distance from q around p.",
    )
    .equals(
        "Sum((q[j] - p[j])**2, j) + 2*Sum(q[j]*m[j], j)",
        "θ drops out because both total 1, and m is 0 on the support of p.",
    )
    .argue(
        "Neither sum is negative, and the first is 0 only at q = p. So max(x − θ, 0) is the one nearest point."
    )
    .take("Sum(x[j] - (Sum(x[i], i, 1, K) - 1)/K, j, 1, K)")
    .equals("1", "If the support is the K largest scores, this threshold makes the total 1.")
    .matches("x[1] - (x[1] + x[2] - 1)/2", lambda x: exact.sparsemax(x)[0], x=[1, Fraction(1, 2), -1]),
    "sparsemax.sparse": Derivation()
    .let("Sort the scores. If only the first survives, the threshold is:", "theta = x[1] - 1")
    .take("x[2] - theta")
    .equals("1 - (x[1] - x[2])", "See where the runner-up then stands.")
    .argue(
        "That is at most 0 exactly when the lead is 1 or more. Then every other score is cut too, "
        "and the output is one-hot."
    ),
    "sparsemax.kinks": Derivation()
    .let("For the scores (x, 0), while both survive:", "theta = (x - 1)/2")
    .take("diff(x - theta, x)")
    .equals("1/2", "The first output rises at half the rate of x.")
    .take("at(x - theta, x, 1)")
    .equals("1", "It reaches 1 at x = 1.")
    .argue("It can rise no further, so the slope drops from 1/2 to 0 there.")
    .matches("1/2", lambda x: exact.sparsemax_jacobian([x, 0])[0][0], x=Fraction(1, 3)),
}
