"""The reference again, in 60-digit mpmath numbers and Fractions, sharing no code with the NumPy version.

Inputs are read exactly, floats included. Arrays come back as nested lists.
"""

from lmref.exact import ngram
from lmref.exact.functions import (
    cosine_similarity,
    cross_entropy,
    entropy,
    inner,
    kl_divergence,
    log_softmax,
    log_softmax_jacobian,
    logsumexp,
    logsumexp_jacobian,
    norm,
    one_hot,
    perplexity,
    softmax,
    softmax_jacobian,
    sparsemax,
    sparsemax_jacobian,
    top_k,
    top_p,
)
from lmref.exact.networks import adam, adamw, batch_norm, layer_norm, rms_norm, rnn_loss, sgd

__all__ = [
    "adam",
    "adamw",
    "batch_norm",
    "cosine_similarity",
    "cross_entropy",
    "entropy",
    "inner",
    "kl_divergence",
    "layer_norm",
    "log_softmax",
    "log_softmax_jacobian",
    "logsumexp",
    "logsumexp_jacobian",
    "ngram",
    "norm",
    "one_hot",
    "perplexity",
    "rms_norm",
    "rnn_loss",
    "sgd",
    "softmax",
    "softmax_jacobian",
    "sparsemax",
    "sparsemax_jacobian",
    "top_k",
    "top_p",
]
