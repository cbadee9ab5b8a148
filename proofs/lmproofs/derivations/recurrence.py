"""Fixed-window and recurrent networks."""

from fractions import Fraction

from lmproofs.derivation import Derivation
from lmref import exact

_LENGTHS = (1, 2, 3, 4)
_ONE_UNIT = {"embedding": [[1], [2]], "w_input": [[1]], "bias": [0], "output": [[1], [0]], "h0": [0]}


def _unrolled() -> Derivation:
    return Derivation().let(
        "Take one unit, and give each use of the weight w a nudge e of its own, so that the uses can be told apart.",
        "h[t] = tanh((w + e[t])*h[t - 1] + x[t])",
    )


DERIVATIONS = {
    "window.position_weights": Derivation()
    .let(
        "Let e be the embedding at each of the K positions. One hidden unit receives:",
        "a = Sum(Sum(W[t, j]*e[t, j], j), t, 1, K)",
    )
    .take("diff(a, W[1, 2])")
    .equals(
        "e[1, 2]",
        "A weight of the first position is moved only by what stands in that position.",
        K=(2, 3),
        D=(2, 4),
    )
    .argue(
        "So what the layer learns about a word in one place, it has to learn again in each of the others."
    ),
    "bptt.shared_weight": _unrolled()
    .take("diff(h[T], w)")
    .equals(
        "Sum(diff(h[T], e[i]), i, 1, T)",
        "Moving w moves all its uses at once, so by the chain rule their effects add.",
        T=_LENGTHS,
    )
    .argue("The chain rule says the same for any length, and for each entry of a weight matrix."),
    "bptt.formula": _unrolled()
    .take("diff(h[T], e[1])")
    .equals(
        "Prod((1 - h[t]**2)*(w + e[t]), t, 2, T)*(1 - h[1]**2)*h[0]",
        "One use contributes what it multiplied, carried through the slope of every later step.",
        T=_LENGTHS,
    )
    .take("at(diff(w**2, w), w, 2)")
    .equals(
        "2 + 2",
        "With no tanh, two steps from 1 and w = 2, each use contributes 2. "
        "It is these parts that are added, and not copies of their total.",
    )
    .matches(
        "log(1 + exp(tanh(w*tanh(1) + 2)))/2 + log(1 + exp(tanh(1)))/2",
        lambda w: exact.rnn_loss(_ONE_UNIT | {"w_hidden": [[w]]}, [0, 1, 1]),
        w=Fraction(1, 3),
    ),
    "bptt.truncated": Derivation()
    .let("Take two steps, with a separate nudge for each use of w.", "h = (w + e[2])*((w + e[1]) - 3/4)")
    .take("diff(h, e[2])")
    .equals(
        "w + e[1] - 3/4",
        "Going back one step keeps only the last use. With no nudge and w = 1/2, this is −1/4.",
    )
    .take("diff(h, e[1]) + diff(h, e[2])")
    .equals(
        "2*w + e[1] + e[2] - 3/4", "The full gradient there is +1/4, so truncation sends w the wrong way."
    ),
    "rnn.vanishing": Derivation(fractions="rho")
    .let("Take one unit.", "h[t] = tanh(w*h[t - 1] + x[t])")
    .take("diff(h[T], h[0])")
    .equals(
        "Prod(w*(1 - h[t]**2), t, 1, T)",
        "The effect of an early state is a product, with one factor for each step.",
        T=_LENGTHS,
    )
    .take("1 - tanh(a)**2")
    .at_most("1", "The slope of tanh never passes γ = 1.")
    .argue(
        "With many units, each factor is a diagonal matrix of slopes times W. The spectral norm of a "
        "product is at most the product of the norms, so each step scales it by at most ρ = γ‖W‖."
    )
    .take("lim(rho**T, T, oo)")
    .equals("0", "If ρ < 1, the effect dies away geometrically."),
    "rnn.mean_loss": Derivation(positive="theta")
    .let(
        "Let a model stop with chance θ at each step. A document of T tokens, eos counted, has the loss:",
        "L = -log(theta) - (T - 1)*log(1 - theta)",
    )
    .take("diff(L/T, theta)")
    .equals(
        "(theta - 1/T)/(theta*(1 - theta))",
        "Divide it by its own length. Over many documents, the slope is 0 where θ is the mean of 1/T.",
    )
    .take("Sum(1/(T*2**T), T, 1, oo)")
    .equals("log(2)", "If the true θ is 1/2, that mean is 0.693. More data will not bring it back to 1/2."),
    "autodiff.cost": Derivation(positive="m")
    .argue(
        "The backward pass visits each of the N forward operations once. For each operand, "
        "it does one multiplication and one addition."
    )
    .take("Sum(2*m[n], n, 1, N)")
    .equals("4*N - 2*Sum(2 - m[n], n, 1, N)", "Count them, with m operands for each operation.")
    .argue(
        "No operation has more than two operands, so this is at most 4N, "
        "however many parameters there are. Every forward value must be kept until then, so memory does grow."
    ),
}
