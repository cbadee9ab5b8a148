"""Right and wrong softmax, log_softmax, logsumexp and sparsemax."""

import jax.numpy as jnp
import numpy as np
import torch

from zoo.arrays import (
    FLOATS,
    HALVES,
    HandWritten,
    in_memory_order,
    log_probs,
    online,
    running_total,
    shifted,
    total,
    whole_blocks,
    widen,
    widened,
    with_unit_stride,
)
from zoo.registry import right, wrong


def _softmax(x, axis=-1, temperature=1.0, add=total):
    e = np.exp(shifted(x, axis, temperature))
    return e / add(e, axis)


@right("softmax", dtypes=FLOATS)
@widened
def softmax_sequential(x, axis=-1, temperature=1.0):
    return _softmax(x, axis, temperature, running_total)


@right("softmax", dtypes=FLOATS)
@widened
def softmax_online(x):
    top, mass = online(x)
    return np.exp(x - top) * (1 / mass)


@right("softmax", array="torch", dtypes=FLOATS)
@widened
def softmax_torch(x, dim=-1):
    return torch.softmax(x, dim)


@right("softmax", array="jax", dtypes=["bfloat16", "float32"])
@widened
def softmax_jax(x, axis=-1):
    e = jnp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


@wrong("softmax", "formula")
def softmax_eps_in_denominator(x):
    return _softmax(x, add=lambda e, axis: total(e) + 1e-6)


@wrong("softmax", "size")
def softmax_sum_drops_last_block(x):
    return _softmax(x, add=lambda e, axis: total(whole_blocks(e, 1024)))


@wrong("softmax", "strides")
def softmax_assumes_row_major(x):
    return _softmax(in_memory_order(x))


@wrong("softmax", "infinity")
def softmax_nan_after_masked_tile(x):
    top, mass = online(x, 128, guard=False)
    return np.exp(x - top) / mass


@wrong("softmax", "cancellation")
def softmax_maximum_starts_at_zero(x):
    e = np.exp(x - x.max(-1, keepdims=True, initial=0))
    return e / total(e)


@wrong("softmax", "half precision", dtypes=HALVES)
def softmax_accumulates_in_half(x):
    return _softmax(widen(x), add=lambda e, axis: running_total(e.astype(x.dtype))).astype(x.dtype)


@wrong("softmax", "option")
def softmax_temperature_lost_off_last_axis(x, axis=-1, temperature=1.0):
    return _softmax(x, axis, temperature if axis in (-1, x.ndim - 1) else 1.0)


@wrong("softmax", "axis")
def softmax_maximum_over_last_axis(x, axis=-1):
    e = np.exp(shifted(x))
    return e / total(e, axis)


@wrong("softmax", "backward", array="torch")
def softmax_backward_diagonal_only(x):
    return HandWritten.apply(lambda x: x.softmax(-1), lambda g, p, x: [g * p * (1 - p)], x)


@wrong("softmax", "backward", array="torch")
def softmax_backward_divides_by_the_probability(x):
    """The slope goes through log p, so a masked entry gets 0 / 0."""

    def backward(g, p, x):
        of_log = g * p
        return [p * (of_log / p - of_log.sum(-1, keepdim=True))]

    return HandWritten.apply(lambda x: x.softmax(-1), backward, x)


@right("log_softmax", dtypes=FLOATS)
@widened
def log_softmax_sequential(x, axis=-1, temperature=1.0):
    return log_probs(x, axis, temperature, running_total)


@right("log_softmax", dtypes=FLOATS)
@widened
def log_softmax_online(x):
    top, mass = online(x, 512)
    return (x - top) - np.log(mass)


@right("log_softmax", array="torch", dtypes=FLOATS)
@widened
def log_softmax_torch(x, dim=-1):
    return torch.log_softmax(x, dim)


@wrong("log_softmax", "size")
def log_softmax_padded_with_zeros(x):
    padding = np.zeros((*x.shape[:-1], -x.shape[-1] % 8 if x.shape[-1] > 256 else 0), x.dtype)
    return log_probs(np.concatenate([x, padding], -1))[..., : x.shape[-1]]


@wrong("log_softmax", "strides")
def log_softmax_assumes_unit_stride(x):
    return log_probs(with_unit_stride(x))


@wrong("log_softmax", "infinity")
def log_softmax_makes_masked_logits_finite(x):
    return log_probs(np.nan_to_num(x))


@wrong("log_softmax", "cancellation")
def log_softmax_log_of_softmax(x):
    return np.log(_softmax(x))


@wrong("log_softmax", "half precision", dtypes=["float16"])
def log_softmax_sum_stored_in_half(x):
    return log_probs(widen(x), add=lambda e, axis: widen(total(e).astype(x.dtype))).astype(x.dtype)


@wrong("log_softmax", "formula")
def log_softmax_skips_small_terms(x):
    return log_probs(x, add=lambda e, axis: total(np.where(e > 1e-4, e, 0)))


@wrong("log_softmax", "option")
def log_softmax_temperature_applied_last(x, temperature=1.0):
    return log_probs(x) / temperature


@wrong("log_softmax", "axis")
def log_softmax_axes_not_moved_back(x, axis=-1):
    return log_probs(np.moveaxis(x, axis, -1)).reshape(x.shape)


@wrong("log_softmax", "backward", array="torch")
def log_softmax_backward_assumes_unit_cotangent_sum(x):
    return HandWritten.apply(lambda x: x.log_softmax(-1), lambda g, y, x: [g - y.exp()], x)


@np.errstate(all="ignore")
def _logsumexp(x, axis=-1, add=total):
    top = x.max(axis, keepdims=True)
    origin = np.where(np.isneginf(top), 0, top)
    return (origin + np.log(add(np.exp(x - origin), axis))).squeeze(axis)


@right("logsumexp", dtypes=FLOATS)
@widened
def logsumexp_sequential(x, axis=-1):
    return _logsumexp(x, axis, running_total)


@right("logsumexp", dtypes=FLOATS)
@widened
def logsumexp_online(x, axis=-1):
    top, mass = online(np.moveaxis(x, axis, -1))
    return (top + np.log(mass))[..., 0]


@right("logsumexp", array="torch", dtypes=FLOATS)
@widened
def logsumexp_torch(x, dim=-1):
    top = x.detach().amax(dim, keepdim=True).nan_to_num(neginf=0)  # so the gradient survives large offsets
    return torch.logsumexp(x - top, dim) + top.squeeze(dim)


@wrong("logsumexp", "formula")
def logsumexp_eps_inside_log(x):
    return _logsumexp(x, add=lambda e, axis: total(e) + 1e-7 * e.max(-1, keepdims=True))


@wrong("logsumexp", "size")
def logsumexp_drops_last_block(x):
    return _logsumexp(whole_blocks(x, 4096))


@wrong("logsumexp", "strides")
def logsumexp_assumes_row_major(x):
    return _logsumexp(in_memory_order(x))


@wrong("logsumexp", "infinity")
def logsumexp_nan_on_masked_row(x):
    return x.max(-1) + np.log(total(np.exp(shifted(x))))[..., 0]


@wrong("logsumexp", "cancellation")
def logsumexp_one_maximum_for_all_rows(x):
    top = np.nan_to_num(x.max())
    return top + np.log(total(np.exp(x - top)))[..., 0]


@wrong("logsumexp", "half precision", dtypes=HALVES)
def logsumexp_accumulates_in_half(x):
    return _logsumexp(widen(x), add=lambda e, axis: widen(running_total(e.astype(x.dtype)))).astype(x.dtype)


@wrong("logsumexp", "axis")
def logsumexp_swaps_remaining_axes(x, axis=-1):
    return _logsumexp(x.swapaxes(axis, -1))


@wrong("logsumexp", "state")
def logsumexp_running_sum_not_rescaled(x):
    top, mass = online(x, 256, rescale=False)
    return (top + np.log(mass))[..., 0]


@wrong("logsumexp", "backward", array="torch")
def logsumexp_backward_ignores_cotangent(x):
    return HandWritten.apply(lambda x: x.logsumexp(-1), lambda g, y, x: [x.softmax(-1)], x)


def _scores(x, temperature=1.0):
    """The threshold is at most 1 below the maximum, so anything lower, -inf too, can be clipped."""
    return np.maximum(shifted(x, -1, temperature), -2)


def _project(z, support):
    size = support.sum(-1, keepdims=True).astype(z.dtype)
    return np.maximum(z - (total(z * support) - 1) / size, 0)


def _support(z):
    """Sums gaps between sorted scores: a cumulative sum of the scores would cancel on wide rows."""
    ranked = -np.sort(-z)
    gaps = -np.diff(ranked, prepend=ranked[..., :1])
    above = np.cumsum(gaps * np.arange(z.shape[-1]), -1)
    return z >= np.where(above < 1, ranked, 0).min(-1, keepdims=True)


def _sparsemax(x, temperature=1.0):
    z = _scores(x, temperature)
    return _project(z, _support(z))


@right("sparsemax", dtypes=FLOATS)
@widened
def sparsemax_sorted(x, axis=-1, temperature=1.0):
    return _sparsemax(x.swapaxes(axis, -1), temperature).swapaxes(axis, -1)


@right("sparsemax", dtypes=FLOATS)
@widened
def sparsemax_bisection(x):
    z = _scores(x)
    low = np.full_like(z[..., :1], -1)
    for halvings in range(1, np.finfo(z.dtype).nmant + z.shape[-1].bit_length() + 2):
        middle = low + 0.5**halvings
        low = np.where(total(np.maximum(z - middle, 0)) >= 1, middle, low)
    return _project(z, z > low)


@right("sparsemax", array="torch", dtypes=FLOATS)
@widened
def sparsemax_newton(x):
    z = (x - x.detach().amax(-1, keepdim=True)).clamp(min=-2).contiguous()
    with torch.no_grad():
        tau = torch.full_like(z[..., :1], -1)
        while ((excess := (z - tau).relu().sum(-1, keepdim=True) - 1) > 0).any():
            step = tau + excess / (z > tau).sum(-1, keepdim=True)
            least = tau.nextafter(torch.zeros_like(tau))  # a step below one ulp would stall
            tau = torch.where(excess > 0, step.maximum(least), tau)
    support = z >= tau
    return (z - ((z * support).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)).relu()


@wrong("sparsemax", "formula")
def sparsemax_prunes_support_once(x):
    z = _scores(x)
    return _project(z, _project(z, z > -1) > 0)


@wrong("sparsemax", "size")
def sparsemax_sorts_only_top_128(x):
    z = _scores(x)
    top = np.sort(z)[..., -128:]
    return np.maximum(z + _sparsemax(top).max(-1, keepdims=True), 0)


@wrong("sparsemax", "strides")
def sparsemax_assumes_unit_stride(x):
    return _sparsemax(with_unit_stride(x))


@wrong("sparsemax", "infinity")
def sparsemax_multiplies_masked_logits_by_zero(x):
    return _project(shifted(x), _support(_scores(x)))


@wrong("sparsemax", "cancellation")
def sparsemax_threshold_from_unshifted_logits(x):
    return _project(np.nan_to_num(x), _support(_scores(x)))


@wrong("sparsemax", "half precision", dtypes=["bfloat16"])
def sparsemax_support_found_in_half(x):
    z = _scores(widen(x))
    ranked = -np.sort(-z).astype(x.dtype)
    sums, ranks = np.cumsum(ranked, -1), np.arange(1, x.shape[-1] + 1).astype(x.dtype)
    size = (ranks * ranked + x.dtype.type(1) > sums).sum(-1, keepdims=True)
    return np.maximum(z - (widen(np.take_along_axis(sums, size - 1, -1)) - 1) / size, 0).astype(x.dtype)


@wrong("sparsemax", "option")
def sparsemax_multiplies_by_temperature(x, temperature=1.0):
    return _sparsemax(x, 1 / temperature)


@wrong("sparsemax", "axis")
def sparsemax_moves_axis_twice(x, axis=-1):
    return np.moveaxis(_sparsemax(np.moveaxis(x, axis, -1)), axis, -1)


@wrong("sparsemax", "backward", array="torch")
def sparsemax_backward_averages_whole_row(x):
    return HandWritten.apply(sparsemax_newton, lambda g, p, x: [(g - g.mean(-1, keepdim=True)) * (p > 0)], x)
