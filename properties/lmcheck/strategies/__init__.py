"""Hypothesis strategies for your own tests: hard arrays, corpora and language models.

>>> from hypothesis import given
>>> import numpy as np, lmref
>>> @given(logits("float64", max_size=300))
... def test_total(x):
...     assert np.allclose(lmref.softmax(x).sum(-1), 1)
>>> test_total()
"""

from lmcheck.strategies.arrays import distributions, logits
from lmcheck.strategies.language import alphabets, corpora, embeddings, encoders, language_models, strings

__all__ = [
    "alphabets",
    "corpora",
    "distributions",
    "embeddings",
    "encoders",
    "language_models",
    "logits",
    "strings",
]
