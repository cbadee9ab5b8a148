"""Vector spaces and representations."""

from lmproofs.derivation import Derivation
from lmref import exact

DERIVATIONS = {
    "space.coordinates": Derivation()
    .let(
        "Write a vector in a basis b, one entry i at a time, with coordinates c.",
        "v(c) = Sum(c[j]*b[j, i], j)",
    )
    .take("v(c) - v(d)")
    .equals("Sum((c[j] - d[j])*b[j, i], j)", "Two lists of coordinates differ by a combination of the basis.")
    .argue(
        "A basis is independent, so that combination is 0 only if c = d. It also spans, so every vector has some list."
    ),
    "space.inner_product": Derivation()
    .let("Take the real inner product.", "dot(u, v) = Sum(u[j]*v[j], j)")
    .take("Sum((a*u[j] + v[j])*w[j], j)")
    .equals("a*dot(u, w) + dot(v, w)", "It is linear in its first argument, and by symmetry in its second.")
    .take("dot(u, u)")
    .at_least("0", "A sum of real squares is not negative.")
    .argue(
        "Over ℂ a square can be negative, since i² = −1. Conjugating one argument restores positivity, "
        "at the price of linearity in it."
    )
    .matches("dot(u, v)", lambda u, v: exact.inner(u, v), u=[1, -2, 3], v=[4, 5, 6]),
    "space.induced_norm": Derivation()
    .let(
        "Name the two squared lengths and the inner product.",
        "A = Sum(u[j]**2, j)",
        "C = Sum(v[j]**2, j)",
        "P = Sum(u[j]*v[j], j)",
    )
    .take("A*C - P**2")
    .equals(
        "Sum(Sum((u[i]*v[j] - u[j]*v[i])**2, j), i)/2",
        "Pair up the terms of the double sum. This is Lagrange's identity.",
    )
    .at_least("0", "Only squares are left, which proves the Cauchy-Schwarz inequality.")
    .take("Sum((u[j] + v[j])**2, j)")
    .equals("A + 2*P + C", "Expand the squared length of a sum.")
    .argue(
        "Cauchy-Schwarz gives P ≤ √(AC), so this is at most (√A + √C)². Taking roots gives the triangle inequality."
    )
    .matches("sqrt(A)", lambda u: exact.norm(u), u=[1, -2, 3]),
    "space.completion": Derivation()
    .argue(
        "Take all the Cauchy sequences of the space, and call two the same when the distance between their "
        "terms tends to 0."
    )
    .take("Sum(u[j]*v[j], j) - Sum(a[j]*b[j], j)")
    .equals(
        "Sum((u[j] - a[j])*v[j], j) + Sum(a[j]*(v[j] - b[j]), j)",
        "Split the change in an inner product into one change for each argument.",
    )
    .argue(
        "By Cauchy-Schwarz both parts are small when the arguments are close. So the inner products of two "
        "Cauchy sequences converge, and their limit is an inner product on the classes."
    )
    .argue(
        "Constant sequences copy the old space into the new one. Every class is the limit of its own "
        "terms, so the copy is dense, and a diagonal sequence shows that the new space is complete."
    ),
    "space.rationals_incomplete": Derivation(positive="x")
    .let("Take one step of Newton's method for √2. It keeps a rational x rational.", "y = (x + 2/x)/2")
    .take("y**2 - 2")
    .equals("(x**2 - 2)**2/(4*x**2)", "The new error is the square of the old one, scaled down.")
    .argue(
        "So from x = 1 the steps form a Cauchy sequence whose squares tend to 2. "
        "No fraction has that square: in lowest terms, both its parts would be even."
    ),
    "repr.one_hot": Derivation()
    .take("Sum(delta(i, j)*delta(k, j), j)")
    .equals("delta(i, k)", "The codes of symbols i and k overlap only if they are the same symbol.")
    .take("Sum(delta(i, j)*E[j, k], j)")
    .equals("E[i, k]", "Multiplying a code by a matrix picks out one row, so a look-up is a linear map."),
    "repr.cosine": Derivation()
    .let("Scale both vectors to length 1. The cosine is then their inner product.", "c = Sum(u[j]*v[j], j)")
    .given("Unit length means:", "Sum(u[j]**2, j) = 1", "Sum(v[j]**2, j) = 1")
    .take("1 - c")
    .equals("Sum((u[j] - v[j])**2, j)/2", "The gap to 1 is half the squared distance between them.")
    .at_least("0", "So the cosine is at most 1. Replacing v by −v shows that it is at least −1.")
    .matches(
        "c/sqrt(Sum(u[j]**2, j)*Sum(v[j]**2, j))",
        lambda u, v: exact.cosine_similarity(u, v),
        u=[1, -2, 3],
        v=[4, 5, 6],
    ),
    "repr.encoder_sufficient": Derivation()
    .let(
        "Let h encode context t, and score symbol i against it.",
        "x[t, i] = Sum(E[i, j]*h[t, j], j)",
        "Z[t] = Sum(exp(x[t, k]), k, 1, V)",
    )
    .take("log(exp(x[t, i])/Z[t])")
    .equals(
        "Sum(E[i, j]*h[t, j], j) - log(Z[t])",
        "A log-probability is a logit less a number that depends on the context alone.",
    )
    .argue(
        "As a matrix over contexts and symbols, the first part has rank at most D and the second rank 1. "
        "So no encoder, however deep, gets past rank D + 1."
    ),
}
