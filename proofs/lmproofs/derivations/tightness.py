"""Whether a model stops."""

from fractions import Fraction

from lmproofs.derivation import Derivation
from lmref import exact

DERIVATIONS = {
    "tight.hazard_criterion": Derivation(positive="r")
    .let("Surviving T steps means passing up eos at each one.", "S(T) = Prod(1 - r[t], t, 1, T)")
    .take("Sum(r[n]*S(n - 1), n, 1, T)")
    .equals("1 - S(T)", "The chances of stopping at each step telescope.", T=(1, 2, 3, 5))
    .take("exp(-r[t])")
    .equals("1 - r[t] + (exp(-r[t]) - 1 + r[t])", "Compare one factor with an exponential.")
    .at_least("1 - r[t]", "The exponential never falls below its tangent.")
    .argue("So survival is at most exp(−Σ r), which tends to 0 if the sum diverges.")
    .take("(1 - r[1])*(1 - r[2])")
    .at_least(
        "1 - r[1] - r[2]", "In the other direction, two steps lose no more than the sum of their hazards."
    )
    .argue(
        "By induction, so do any number. If the sum converges, its tail is below 1/2 from some step on, "
        "so that much survives from there. "
        "The steps before it leave some mass too, unless one hazard is 1."
    ),
    "tight.positive_eos": Derivation()
    .take("Prod(1 - 1/(t + 2)**2, t, 0, T - 1)")
    .equals(
        "(T + 2)/(2*(T + 1))",
        "Let eos have chance 1/(t + 2)² at step t. Each factor is (t + 1)(t + 3)/(t + 2)², and the product telescopes.",
    )
    .take("lim((T + 2)/(2*(T + 1)), T, oo)")
    .equals("1/2", "Half the mass never stops, although eos was possible at every step."),
    "tight.eos_lower_bound": Derivation(positive="tau m s z")
    .take("exp(x_eos/tau)/(exp(x_eos/tau) + Sum(exp(x[j]/tau), j, 1, N))")
    .equals(
        "1/(1 + Sum(exp((x[j] - x_eos)/tau), j, 1, N))",
        "With N symbols, p(eos) depends only on how far each logit stands above that of eos.",
    )
    .argue(
        "Such a gap is the inner product of the state with a difference of embeddings. "
        "By Cauchy-Schwarz it is at most s·z."
    )
    .take("Sum(exp(s*z/tau), j, 1, N)")
    .equals(
        "N*exp(s*z/tau)",
        "Raising every gap to s·z can only enlarge the denominator, and makes its terms equal.",
    )
    .matches(
        "1/(1 + 2*exp(s*z/tau))",
        lambda s, z, tau: exact.softmax([s * z, s * z, 0], temperature=tau)[2],
        s=3,
        z=2,
        tau=Fraction(3, 2),
    ),
    "tight.log_condition": Derivation()
    .let("Where s·z/τ ≤ log t, the floor on p(eos) at step t is at least:", "r[t] = 1/(1 + N*exp(log(t)))")
    .take("r[t]")
    .equals("1/(1 + N*t)", "The logarithm undoes the exponential.")
    .at_least("1/((N + 1)*t)", "Since t ≥ 1, this is at least a fixed multiple of 1/t.")
    .take("Sum(1/t, t, 1, oo)")
    .equals("oo", "The harmonic series diverges.")
    .argue(
        "Dropping finitely many terms does not change that, so the condition is needed only for large t. "
        "The hazard criterion then gives tightness."
    ),
    "tight.sharp": Derivation(positive="delta")
    .let(
        "Take one symbol, whose logit after t steps stands (1 + δ)·log t above that of eos.",
        "r[t] = 1/(1 + exp((1 + delta)*log(t)))",
    )
    .take("r[t]")
    .equals("1/(1 + t**(1 + delta))", "Now the hazard falls a little faster than 1/t.")
    .at_most("1/t**(1 + delta)", "Drop the 1 from the denominator.")
    .argue(
        "The sum of these is at most 1 plus the integral of the same power from 1, which is 1 + 1/δ. "
        "It is finite and no hazard is 1, so the model leaks."
    ),
    "tight.temperature": Derivation()
    .take("at(1/(1 + exp(log(t)/tau)), tau, 1/2)")
    .equals("1/(1 + t**2)", "Take a logit gap of exactly log t, and sample at τ = 1/2.")
    .at_most("1/t**2", "The hazards are now below the inverse squares.")
    .take("Sum(1/t**2, t, 1, oo)")
    .at_most("2", "Their sum is finite, so by the hazard criterion the model leaks."),
    "tight.not_necessary": Derivation()
    .take("1/(1 + exp(1*0 + 0*t))")
    .equals(
        "1/2",
        "Let the symbol's embedding differ from that of eos by (1, 0), and let the state be (0, t). "
        "The gap is their inner product.",
    )
    .argue(
        "So s·z = t, far above log t, while the model stops like a fair coin. "
        "Cauchy-Schwarz is loose when the state grows in a direction that no embedding reads."
    ),
    "tight.bounded_encoder": Derivation(fractions="c")
    .argue(
        "In D dimensions, a bound in any p-norm is a bound z on the Euclidean norm, "
        "up to a factor of √D at most. So one floor c on p(eos) holds at every step."
    )
    .take("(1 - c)**T - (1 - c)**(T + 1)")
    .equals("c*(1 - c)**T", "Survival is then at most (1 − c)ᵀ, which loses the share c at each step.")
    .take("lim((1 - c)**T, T, oo)")
    .equals("0", "That tends to 0, so the model is tight.")
    .take("(1 - c)*(1 + (1 - c)/c)")
    .equals(
        "(1 - c)/c",
        "The mean length is the sum of the survivals, so it is at most the L that solves L = (1 − c)(1 + L).",
    ),
    "tight.bounded_activation": Derivation(positive="y")
    .argue(
        "tanh and sigmoid keep every unit in [−1, 1], so the bounded-encoder theorem applies. "
        "ReLU does not: let a unit double at each step, and write y for exp(−its first logit)."
    )
    .take("Prod(1/(1 + y**(2**t)), t, 0, T - 1)")
    .equals(
        "(1 - y)/(1 - y**(2**T))",
        "Each factor completes a difference of squares, so survival has a closed form.",
        T=(1, 2, 3, 4),
    )
    .take("(1 - y**n)*(1 + y**n)")
    .equals("1 - y**(2*n)", "The same identity carries it from any T to the next.")
    .argue("As y < 1, survival tends to 1 − y. The model stops with probability y and no more."),
    "tight.finite_state": Derivation(fractions="gamma")
    .argue(
        "If some state that can be reached has no path to eos, the mass that gets there stays. Otherwise, "
        "with K states, each has a path of at most K steps; let γ be the least chance of one."
    )
    .take("lim((1 - gamma)**n, n, oo)")
    .equals(
        "0",
        "Every block of K steps then stops with chance γ or more, so surviving n blocks becomes impossible.",
    )
    .let(
        "For the amount, let x be the chance of stopping from each state, and take a chain in which state c is a trap.",
        "x_a = 3/5",
        "x_b = 4/5",
    )
    .take("x_a/4 + x_b/4 + 1/4")
    .equals(
        "x_a",
        "Each x is the chance of eos now plus the mean x of the next state. State a goes to a, b, c and eos alike.",
    )
    .take("x_a/2 + 1/2")
    .equals("x_b", "State b goes to a or eos.")
    .take("x_a/2 + x_b/3 + 1/6")
    .equals("11/15", "The start goes to a, b and eos with chances 1/2, 1/3 and 1/6."),
    "tight.layernorm_certificate": Derivation()
    .let(
        "The last state is g·u + b, entry by entry. Let d be a token's row less that of eos, and m the mean of g·d.",
        "m = Sum(g[j]*d[j], j)/D",
    )
    .given("LayerNorm leaves u with mean 0, whatever came before it.", "Sum(u[j], j) = 0")
    .take("Sum(d[j]*(g[j]*u[j] + b[j]), j)")
    .equals(
        "Sum(d[j]*b[j], j) + Sum(g[j]*d[j]*u[j], j)",
        "Split the gap between the two logits into a fixed part and a moving part.",
    )
    .equals(
        "Sum(d[j]*b[j], j) + Sum((g[j]*d[j] - m)*u[j], j)",
        "A constant is invisible to u, so the mean may be taken out.",
    )
    .argue(
        "LayerNorm also keeps ‖u‖ ≤ √D. By Cauchy-Schwarz the moving part is at most √D times the length "
        "of g·d − m, and u can point that way, so no smaller bound holds for this token."
    )
    .argue(
        "Put each token's bound into the softmax in place of its gap. That gives one floor on p(eos) for "
        "all contexts, and the bounded-encoder theorem does the rest. For RMSNorm, leave m and b out."
    ),
}
