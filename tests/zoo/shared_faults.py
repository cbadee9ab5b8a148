"""Faults that any function of rows can have, planted in each kind around the reference."""

import numpy as np

import lmref
from zoo.registry import wrong

ROW_KINDS = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "sparsemax",
    "cosine_similarity",
    "entropy",
    "kl_divergence",
)


def _plant(kind, fault, function):
    function.__name__ = f"{kind}_{function.__name__}"
    wrong(kind, fault)(function)


def _with_a_reused_buffer(reference):
    buffers = {}

    def answers_in_one_buffer(*arguments):
        answer = np.asarray(reference(*arguments))
        buffer = buffers.setdefault((answer.shape, answer.dtype), np.empty_like(answer))
        buffer[...] = answer
        return buffer

    return answers_in_one_buffer


def _with_a_short_loop(reference):
    def last_row_is_the_one_before(*arguments):
        answer = np.array(reference(*arguments))
        if arguments[0].ndim > 1 and len(answer) > 8:
            answer[-1] = answer[-2]
        return answer

    return last_row_is_the_one_before


for _kind in (*ROW_KINDS, "cross_entropy", "perplexity"):
    _plant(_kind, "state", _with_a_reused_buffer(getattr(lmref, _kind)))
for _kind in ROW_KINDS:
    _plant(_kind, "off by one", _with_a_short_loop(getattr(lmref, _kind)))


@wrong("cross_entropy", "off by one")
def class_zero_is_ignored(logits, targets):
    return lmref.cross_entropy(logits, targets, ignore_index=0 if targets.any() else None)


@wrong("cross_entropy", "axis")
def square_logits_are_normalised_down_the_columns(logits, targets):
    log_p = lmref.log_softmax(logits, axis=logits.shape.index(logits.shape[-1]))
    return -log_p[np.arange(len(targets)), targets].mean()


@wrong("perplexity", "off by one")
def aligned_targets_are_shifted_again(logits, targets):
    shift = targets.shape[1] > 1
    return lmref.perplexity(logits[:, : -1 if shift else None], targets[:, int(shift) :])


@wrong("perplexity", "axis")
def targets_are_flattened_by_time(logits, targets):
    return lmref.perplexity(logits.reshape(1, targets.size, -1), targets.T.reshape(1, -1))
