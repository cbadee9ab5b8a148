"""A small decoder with a key-value cache, and the wrapper that lets lmcheck check it.

lmcheck run examples/decoder.py
"""

import copy

import numpy as np
import torch
from torch import nn

import lmcheck


class Decoder(nn.Module):
    """One pre-norm attention block. A cache is the keys, values and mask so far."""

    def __init__(self, vocabulary=50, width=16, positions=96):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.head = nn.Linear(width, 3 * width), nn.Linear(width, vocabulary)

    def forward(self, ids, mask, cache=None):
        count = ids.shape[1]
        mask = torch.cat([cache[2], mask], 1) if cache else mask
        x = self.tokens(ids) + self.places((mask.cumsum(1) - 1).clamp(min=0)[:, -count:])
        query, key, value = self.project(self.before(x)).chunk(3, -1)
        if cache:
            key, value = torch.cat([cache[0], key], 1), torch.cat([cache[1], value], 1)
        lag = torch.arange(key.shape[1])[-count:, None] - torch.arange(key.shape[1])
        # A pad sees itself, so that no row of the attention is empty.
        visible = ((lag >= 0) & (mask[:, None] == 1)) | (lag == 0)
        x = x + nn.functional.scaled_dot_product_attention(query, key, value, visible)
        return self.head(self.after(x)), (key, value, mask)


class Wrapped:
    vocab_size, max_length = 50, 96

    def __init__(self, network):
        self.network = network.eval().requires_grad_(False)

    def batch_extend(self, state, ids, mask):
        logits, state = self.network(torch.from_numpy(ids), torch.from_numpy(mask), state)
        return logits.numpy(), state

    def batch_logits(self, ids, mask):
        return self.batch_extend(None, ids, mask)[0]

    def extend(self, state, ids):
        logits, state = self.batch_extend(state, ids[None], np.ones_like(ids)[None])
        return logits[0], state

    def logits(self, ids):
        return self.extend(None, ids)[0]

    def with_dtype(self, name):
        return Wrapped(copy.deepcopy(self.network).to(getattr(torch, name)))


@lmcheck.subject("lm")
def decoder():
    torch.manual_seed(0)
    return Wrapped(Decoder())
