"""Right and wrong top-k and top-p filters."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from zoo.registry import right, wrong

ALL_DTYPES = ["float16", "bfloat16", "float32", "float64"]


def as_if_contiguous(x):
    """What a kernel that ignores strides would read, without leaving the array's own memory."""
    x = np.flip(x, [axis for axis, stride in enumerate(x.strides) if stride < 0])
    span = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)) // x.itemsize
    return np.resize(np.lib.stride_tricks.as_strided(x, (span,), (x.itemsize,)), x.shape)


def weights(logits, temperature=1.0):
    """Unnormalised float64 probabilities, the largest of each row being 1."""
    x = logits.astype(np.float64)
    with np.errstate(over="ignore", under="ignore"):
        return np.exp((x - x.max(-1, keepdims=True)) / temperature)


def _only(logits, keep):
    return np.where(keep, logits, np.array(-np.inf, logits.dtype))


def _kth(x, k):
    return np.partition(x, -k, axis=-1)[..., -k, None]


def _descending(logits):
    return np.argsort(-logits.astype(np.float64), axis=-1, kind="stable")


def _unsort(values, order):
    out = np.empty_like(values)
    np.put_along_axis(out, order, values, axis=-1)
    return out


# top_k


@right("top_k", dtypes=ALL_DTYPES)
def threshold_keeping_ties(logits, k):
    x = logits.astype(np.float64)
    return _only(logits, x >= _kth(x, k))


@right("top_k", dtypes=ALL_DTYPES)
def ranks_keeping_exactly_k(logits, k):
    return _only(logits, np.argsort(_descending(logits), axis=-1) < k)


@right("top_k", array="torch", dtypes=ALL_DTYPES)
def torch_scatter(logits, k):
    values, indices = logits.topk(k)
    return logits.new_full(logits.shape, -torch.inf).scatter(-1, indices, values)


@right("top_k", array="jax", dtypes=["float32"])
def jax_sorted_threshold(logits, k):
    return _jax_top_k(logits, k)


@jax.jit
def _jax_top_k(logits, k):
    # Compare bit patterns, because XLA's float comparisons take subnormals for zero.
    bits = jax.lax.bitcast_convert_type(logits, jnp.int32)
    keys = jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return jnp.where(keys >= jnp.sort(keys)[..., -k][..., None], logits, -jnp.inf)


@wrong("top_k", "formula")
def ranks_by_magnitude(logits, k):
    size = np.where(np.isfinite(logits), np.abs(logits), -1)
    return _only(logits, size >= _kth(size, k))


@wrong("top_k", "off by one")
def strictly_above_the_next_loses_ties(logits, k):
    return logits.copy() if k == logits.shape[-1] else _only(logits, logits > _kth(logits, k + 1))


@wrong("top_k", "size")
def cut_ignores_partial_last_block(logits, k):
    whole = logits.shape[-1] // 1024 * 1024
    return _only(logits, logits >= _kth(logits[..., :whole] if k <= whole else logits, k))


@wrong("top_k", "strides")
def cut_read_without_strides(logits, k):
    return _only(logits, logits >= _kth(as_if_contiguous(logits), k))


@wrong("top_k", "infinity")
def revives_masked_logits(logits, k):
    return ranks_keeping_exactly_k(np.nan_to_num(logits), k)


@wrong("top_k", "cancellation")
def ranks_probabilities_that_underflow(logits, k):
    p = weights(logits).astype(logits.dtype)
    return _only(logits, p >= _kth(p, k))


@wrong("top_k", "half precision", array="torch")
def compares_in_bfloat16(logits, k):
    keys = logits.bfloat16()
    return logits.masked_fill(keys < keys.topk(k).values[..., -1:], -torch.inf)


@wrong("top_k", "axis")
def lowest_cut_shared_by_all_rows(logits, k):
    return _only(logits, logits >= _kth(logits, k).min())


@wrong("top_k", "state")
def masks_its_argument_in_place(logits, k):
    out = np.require(logits, requirements=["C", "W"])
    out[out < _kth(out, k)] = -np.inf
    return out


# top_p


def _mass_before(w):
    return np.concatenate([np.zeros_like(w[..., :1]), np.cumsum(w[..., :-1], axis=-1)], axis=-1)


def _nucleus(logits, p, weigh=weights, below=np.less):
    order = _descending(logits)
    w = weigh(np.take_along_axis(logits, order, axis=-1))
    return _unsort(below(_mass_before(w), p * w.sum(-1, keepdims=True)), order)


@right("top_p", dtypes=ALL_DTYPES)
def mass_before_each_entry(logits, p):
    return _only(logits, _nucleus(logits, p))


@right("top_p", dtypes=ALL_DTYPES)
def counts_then_admits_ties_in_order(logits, p):
    x = logits.astype(np.float64)
    ranked = np.flip(np.sort(x, axis=-1), -1)
    mass = np.cumsum(weights(ranked), axis=-1)
    last = (mass < p * mass[..., -1:]).sum(-1, keepdims=True)
    cut = np.take_along_axis(ranked, last, axis=-1)
    room = last + 1 - (x > cut).sum(-1, keepdims=True)
    return _only(logits, (x > cut) | ((x == cut) & (np.cumsum(x == cut, axis=-1) <= room)))


@right("top_p", array="torch", dtypes=ALL_DTYPES)
def torch_drops_the_ascending_tail(logits, p):
    ranked, order = logits.double().sort()
    tail = (ranked - ranked[..., -1:]).exp().cumsum(-1)
    total = tail[..., -1:]
    drop = total - tail >= p * total
    return logits.masked_fill(drop.scatter(-1, order, drop), -torch.inf)


@wrong("top_p", "formula")
def gathers_where_it_should_scatter(logits, p):
    order = _descending(logits)
    keep = _nucleus(np.take_along_axis(logits, order, axis=-1), p)
    return _only(logits, np.take_along_axis(keep, order, axis=-1))


@wrong("top_p", "off by one")
def drops_the_entry_that_crosses_p(logits, p):
    order = _descending(logits)
    mass = np.cumsum(weights(np.take_along_axis(logits, order, axis=-1)), axis=-1)
    keep = mass <= p * mass[..., -1:]
    keep[..., 0] = True
    return _only(logits, _unsort(keep, order))


@wrong("top_p", "off by one")
def one_too_many_when_mass_equals_p(logits, p):
    return _only(logits, _nucleus(logits, p, below=np.less_equal))


@wrong("top_p", "size")
def nucleus_capped_at_1024(logits, p):
    return ranks_keeping_exactly_k(mass_before_each_entry(logits, p), 1024)


@wrong("top_p", "strides")
def mask_read_without_strides(logits, p):
    return _only(logits, _nucleus(as_if_contiguous(logits), p))


@wrong("top_p", "infinity")
def multiplies_minus_infinity_by_zero(logits, p):
    keep = _nucleus(logits, p).astype(logits.dtype)
    with np.errstate(all="ignore"):
        return logits * keep + np.log(keep)


@wrong("top_p", "cancellation")
def exponentiates_without_a_shift(logits, p):
    with np.errstate(all="ignore"):
        return _only(logits, _nucleus(logits, p, weigh=lambda x: np.exp(x.astype(np.float64))))


@wrong("top_p", "half precision", dtypes=["bfloat16", "float16"])
def running_sum_in_half(logits, p):
    order = _descending(logits)
    w = weights(np.take_along_axis(logits, order, axis=-1))
    before = _mass_before((w / w.sum(-1, keepdims=True)).astype(logits.dtype))
    return _only(logits, _unsort(before.astype(np.float64) < p, order))


@wrong("top_p", "axis")
def normalises_over_the_whole_batch(logits, p):
    order = _descending(logits)
    w = weights(np.take_along_axis(logits, order, axis=-1))
    return _only(logits, _unsort(_mass_before(w) < p * w.sum(), order))
