"""Locally normalised models."""

from lmproofs.derivation import Derivation

DERIVATIONS = {
    "lm.chain_rule": Derivation(positive="pi")
    .take("Prod(pi[t]/pi[t - 1], t, 1, T)")
    .equals(
        "pi[T]/pi[0]",
        "Let π be the probability of each longer prefix. A conditional is the ratio of two of them, "
        "and the ratios telescope.",
        T=(1, 2, 3, 6),
    )
    .argue(
        "The empty prefix has probability 1. What is left is the chance that a string starts this way, "
        "and not that it ends here."
    ),
    "lm.mass_conservation": Derivation()
    .given(
        "After any one prefix, of probability π, the D symbols and eos share all the mass.",
        "Sum(p[j], j) + p_eos = 1",
    )
    .take("pi*p_eos + Sum(pi*p[j], j)")
    .equals(
        "pi",
        "So the prefix hands its mass on whole: some to one finished string, and the rest to longer prefixes.",
    )
    .argue(
        "Add this up over the prefixes of one length, and induct from the empty prefix. "
        "Finished strings and live prefixes always total 1, so the strings alone total at most 1."
    ),
    "lm.bos_in_output": Derivation()
    .take("Sum((1/3)**t*(1/3), t, 0, oo)")
    .equals(
        "1/2",
        "Give a, bos and eos a third each. A string is t a's and then eos; a draw of bos belongs to no string.",
    )
    .take("Sum((1/2)**t*(1/2), t, 0, oo)")
    .equals("1", "With bos as an input only, nothing is lost."),
}
