"""Optimisers, regularisers and other objectives."""

from fractions import Fraction

from lmproofs.derivation import Derivation
from lmref import exact

_TENTH = Fraction(1, 10)

DERIVATIONS = {
    "sgd.minibatch": Derivation()
    .given(
        "Measure the N examples' gradients g from their mean, and let σ² be their variance.",
        "Sum(g[j], j, 1, N) = 0",
        "Sum(g[j]**2, j, 1, N) = N*sigma**2",
    )
    .take("(Sum(g[j], j, 1, N)**2 - Sum(g[j]**2, j, 1, N))/(N*(N - 1))")
    .equals(
        "-sigma**2/(N - 1)",
        "Each draw is uniform, so a batch's mean is unbiased. "
        "Two draws without replacement have the mean product of distinct pairs as their covariance.",
    )
    .take("(B*sigma**2 - B*(B - 1)*sigma**2/(N - 1))/B**2")
    .equals(
        "sigma**2/B*((N - B)/(N - 1))",
        "The mean of B draws has B variances and B(B − 1) covariances. With replacement, the covariances are 0.",
    ),
    "opt.adam": Derivation(positive="beta g")
    .let(
        "Feed a running mean the same gradient g at every step, starting from 0. Guess that it has reached:",
        "m(t) = (1 - beta**t)*g",
    )
    .take("m(0)")
    .equals("0", "The guess is right at the start.")
    .take("beta*m(t) + (1 - beta)*g")
    .equals(
        "m(t + 1)",
        "One more step keeps it right. So the mean is too small by the factor 1 − βᵗ, and Adam divides that out.",
    )
    .take("eta*g/(sqrt(g**2) + epsilon)")
    .equals(
        "eta/(1 + epsilon/g)",
        "The mean of squares is corrected in the same way. So a step is about η long, whatever the size of g.",
    )
    .matches(
        "-3*eta/(1 + epsilon/g)",
        lambda eta, epsilon, g: exact.adam([0], [[g]] * 3, eta, Fraction(9, 10), Fraction(99, 100), epsilon)[
            0
        ],
        eta=_TENTH,
        epsilon=_TENTH,
        g=2,
    ),
    "reg.weight_decay": Derivation()
    .take("w[i] - eta*(g[i] + diff(lamda/2*Sum(w[j]**2, j), w[i]))")
    .equals(
        "(1 - eta*lamda)*w[i] - eta*g[i]",
        "One step of plain SGD on the penalised loss is a shrink, and then the ordinary step.",
    )
    .take(
        "(w[2] - eta*(g[2] + lamda*w[2] + mu*(g[1] + lamda*w[1]))) - ((1 - eta*lamda)*w[2] - eta*(g[2] + mu*g[1]))"
    )
    .equals(
        "-eta*mu*lamda*w[1]",
        "With momentum μ, the two part at the second step, because the velocity remembers the first penalty.",
    )
    .argue(
        "Adam divides the penalty's gradient by a running size, like any other gradient. Decoupled decay, "
        "as in AdamW, bypasses that."
    )
    .matches(
        "(1 - eta*lamda)*w[1] - eta*g[1]",
        lambda w, g, eta, lamda: exact.sgd(w, [g], eta, weight_decay=lamda)[0],
        w=[3],
        g=[2],
        eta=_TENTH,
        lamda=_TENTH,
    ),
    "opt.init": Derivation(positive="a m")
    .argue(
        "A unit adds up D inputs, each of mean square m, times independent weights of mean 0 and variance "
        "v. The cross terms have mean 0, and the total is symmetric about 0."
    )
    .take("(Max(a, 0)**2 + Max(-a, 0)**2)/2")
    .equals(
        "a**2/2",
        "The totals a and −a are equally likely, and ReLU keeps just one. So it halves the mean square.",
    )
    .take("at(Sum(v*m, j)/2, v, 2/D)")
    .equals("m", "A variance of 2/D makes up for that exactly.")
    .take("at(Sum(v*m, j)/2, v, 2/(D + D))")
    .equals("m/2", "Xavier's variance on a square layer does not, and the signal halves at each layer."),
    "reg.max_entropy": Derivation(positive="p")
    .given("Take any distribution on D outcomes.", "Sum(p[j], j) = 1")
    .take("-Sum(p[j]*log(p[j]), j)")
    .equals(
        "log(D) - Sum(p[j]*log(D*p[j]), j)",
        "Its entropy is log D less its divergence from the uniform distribution.",
    )
    .argue("By Gibbs that divergence is positive unless p is uniform.")
    .matches("log(D)", lambda p: exact.entropy(p), p=[Fraction(1, 3)] * 3),
    "reg.smoothing_and_penalty": Derivation(positive="q")
    .let(
        "Label smoothing moves the share ε of the target from class k to the uniform distribution u.",
        "u[j] = 1/D",
        "KL(a, b) = Sum(a[j]*log(a[j]/b[j]), j)",
    )
    .take("-Sum(((1 - epsilon)*delta(j, k) + epsilon/D)*log(q[j]), j)")
    .equals(
        "-(1 - epsilon)*log(q[k]) + epsilon*(KL(u, q) + log(D))",
        "That adds the divergence from u to the model, which is infinite if any class gets 0.",
    )
    .given("The confidence penalty is minus the entropy of the model's own distribution.", "Sum(q[j], j) = 1")
    .take("Sum(q[j]*log(q[j]), j)")
    .equals(
        "KL(q, u) - log(D)",
        "That is the same divergence the other way round, which stays finite. So the two have different optima.",
    )
    .matches(
        "-(1 - epsilon)*log(q[1]) + epsilon*(KL(u, q) + log(D))",
        lambda epsilon: exact.cross_entropy([[0, 0]], [0], label_smoothing=epsilon),
        q=[Fraction(1, 2)] * 2,
        epsilon=_TENTH,
    ),
    "reg.dropout": Derivation(fractions="r")
    .take("r*0 + (1 - r)*(x/(1 - r))")
    .equals("x", "A unit is dropped with chance r, and otherwise scaled up. So its mean is unchanged.")
    .take("r*(0 - x)**2 + (1 - r)*(x/(1 - r) - x)**2")
    .equals("r/(1 - r)*x**2", "What dropout adds is noise, in proportion to the unit's own size."),
    "reg.dropout_ensemble": Derivation()
    .let(
        "Let mask n have chance c, and give logits z. The masks' mean logit is that of the full network, "
        "if all maps after the dropout are affine.",
        "mu[i] = Sum(c[n]*z[n, i], n, 1, N)",
        "Z[n] = Sum(exp(z[n, j]), j)",
    )
    .take("Sum(c[n]*log(exp(z[n, i])/Z[n]), n, 1, N)")
    .equals(
        "mu[i] - Sum(c[n]*log(Z[n]), n, 1, N)",
        "The logarithm of the geometric mean of their probabilities is that mean logit, less a constant.",
    )
    .argue(
        "Renormalising removes the constant, and leaves the full network's softmax. "
        "A non-linearity after the dropout breaks the first line, since it does not commute with a mean."
    ),
    "norm.layer": Derivation(positive="v epsilon")
    .let(
        "Centre a vector and divide by its spread.",
        "mu = Sum(x[j], j)/D",
        "u[i] = (x[i] - mu)/sqrt(v + epsilon)",
    )
    .take("Sum(u[i], i)")
    .equals("0", "The result has mean 0.")
    .given("Here v is the variance.", "Sum((x[j] - mu)**2, j) = D*v")
    .take("Sum(u[i]**2, i)")
    .equals("D*v/(v + epsilon)", "Its squared length depends only on how the variance compares with ε.")
    .at_most("D", "So it lies inside a ball of radius √D, whatever went in.")
    .matches(
        "u[1]",
        lambda x, epsilon: exact.layer_norm(x, [1] * 3, [0] * 3, epsilon)[0],
        x=[0, 3, 6],
        v=6,
        epsilon=_TENTH,
    ),
    "train.exposure_bias": Derivation(fractions="epsilon")
    .take("Sum(epsilon, t, 1, T)")
    .equals(
        "T*epsilon",
        "A model slips with chance ε after a clean prefix. Given the true prefix at every step, "
        "it makes this many errors.",
    )
    .take("Sum(1 - (1 - epsilon)**t, t, 1, T)")
    .equals(
        "T - (1 - epsilon)*(1 - (1 - epsilon)**T)/epsilon",
        "Running freely, and never recovering, it is wrong from its first slip on. "
        "So nearly all of a long string is wrong.",
        T=(1, 2, 5, 10),
    ),
    "ss.inconsistent": Derivation(positive="q")
    .let(
        "Take strings of two symbols. The model sees y as the first: with chance γ that is its own draw, "
        "which says nothing of the second. So the second is a with chance:",
        "m = (1 - gamma)*P_y + gamma*P",
    )
    .take("diff(-m*log(q) - (1 - m)*log(1 - q), q)")
    .equals(
        "(q - m)/(q*(1 - q))",
        "The loss is least at q = m, provided that the first symbol is fitted and no gradient passes through the draw.",
    )
    .take("m - P_y")
    .equals(
        "gamma*(P - P_y)",
        "So the model is pulled from the true conditional towards the marginal, "
        "unless γ = 0 or the symbols are independent.",
    ),
    "rl.reinforce": Derivation()
    .let("Draw one outcome from a softmax, and earn its reward R.", "p[j] = exp(x[j])/Sum(exp(x[i]), i)")
    .take("diff(Sum(p[j]*R[j], j), x[k])")
    .equals(
        "Sum(p[j]*R[j]*diff(log(p[j]), x[k]), j)",
        "A derivative of p is p times that of log p. This makes the gradient a mean, which samples can estimate.",
    )
    .take("Sum(p[j]*b*diff(log(p[j]), x[k]), j)")
    .equals(
        "0",
        "The probabilities always total 1, so a baseline b that does not depend on the outcome adds "
        "nothing to the mean.",
    ),
    "eval.data_split": Derivation(fractions="epsilon")
    .take("epsilon - epsilon**2")
    .exceeds(
        "0",
        "Two independent models each err with chance ε. "
        "The one picked on a validation point errs there only if both do, so it looks better than it is.",
    )
    .argue(
        "On a point that played no part in the choice, its chance of error is ε again. "
        "That is why a third part is kept for the test."
    ),
}
