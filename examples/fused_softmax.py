"""A blocked softmax with a fault that normal draws at a round width do not show.

lmcheck run examples/fused_softmax.py
"""

import numpy as np

import lmcheck

BLOCK = 128


@lmcheck.subject("softmax", dtypes=["float32"])
def fused_softmax(x):
    width = x.shape[-1]
    covered = width if width <= BLOCK else width // BLOCK * BLOCK
    weights = np.zeros_like(x)
    weights[..., :covered] = np.exp(x[..., :covered] - x[..., :covered].max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
