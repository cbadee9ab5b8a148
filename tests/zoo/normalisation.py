"""Right and wrong layer_norm, rms_norm and batch_norm."""

import jax
import numpy as np
import torch

from zoo import arrays
from zoo.arrays import FLOATS, HALVES, HandWritten, moderate, running_total, total, widen, widened
from zoo.registry import right, wrong


def _mean(x, add=total):
    return add(x) / x.shape[-1]


def _shrunk(x, eps):
    """The same problem divided by a power of two, so that no square overflows."""
    power = np.maximum(np.frexp(abs(x).max(-1, keepdims=True))[1], 0)
    return np.ldexp(x, -power), np.maximum(np.ldexp(x.dtype.type(eps), -2 * power), np.finfo(x.dtype).tiny)


def _two_pass(x, add=total):
    mean = _mean(x, add)
    return mean, _mean((x - mean) ** 2, add)


def _sequential(x):
    return _two_pass(x, running_total)


def _merged(x, size=512, between=True):
    """Chan's update: merge the mean and the squared deviations of each block into running ones."""
    seen, mean, squares = 0, 0, 0
    for block in arrays.blocks(x, size):
        count, (block_mean, block_variance) = block.shape[-1], _two_pass(block)
        gap, share = block_mean - mean, count / (seen + count)
        squares = squares + block_variance * count + (gap**2 * (seen * share) if between else 0)
        seen, mean = seen + count, mean + gap * share
    return mean, squares / seen


def _raw_moments(x):
    mean = _mean(x)
    return mean, np.maximum(_mean(x * x) - mean**2, 0)


def _standard(x, eps, moments=_two_pass):
    x, eps = _shrunk(x, eps)
    mean, variance = moments(x)
    return (x - mean) / np.sqrt(variance + eps)


def _standard_torch(x, eps, dim):
    centred = x - x.mean(dim, keepdim=True)
    scale = (centred.square().mean(dim, keepdim=True) + eps).rsqrt()
    return centred * scale, scale


def _by_feature(x):
    return x.reshape(-1, x.shape[-1]).sum(0)


@right("layer_norm", dtypes=FLOATS)
@widened
def layer_norm_sequential(x, weight, bias, eps):
    return _standard(x, eps, _sequential) * weight + bias


@right("layer_norm", dtypes=FLOATS)
@widened
def layer_norm_merged_blocks(x, weight, bias, eps):
    return _standard(x, eps, _merged) * weight + bias


@right("layer_norm", array="torch", dtypes=FLOATS, accepts=moderate)
@widened
def layer_norm_torch(x, weight, bias, eps):
    return _standard_torch(x, eps, -1)[0] * weight + bias


@wrong("layer_norm", "formula")
def layer_norm_eps_outside_root(x, weight, bias, eps):
    mean, variance = _two_pass(x)
    return (x - mean) / (np.sqrt(variance) + eps) * weight + bias


@wrong("layer_norm", "size")
def layer_norm_moments_drop_last_block(x, weight, bias, eps):
    return _standard(x, eps, lambda x: _two_pass(arrays.whole_blocks(x, 256))) * weight + bias


@wrong("layer_norm", "strides")
def layer_norm_assumes_unit_stride_in_bias(x, weight, bias, eps):
    return _standard(x, eps) * weight + arrays.with_unit_stride(bias)


@wrong("layer_norm", "cancellation")
def layer_norm_variance_from_raw_moments(x, weight, bias, eps):
    return _standard(x, eps, _raw_moments) * weight + bias


@wrong("layer_norm", "half precision", dtypes=["float16"])
def layer_norm_squares_in_half(x, weight, bias, eps):
    centred = widen(x) - _mean(widen(x))
    variance = _mean(widen(centred.astype(x.dtype) ** 2))
    return (centred / np.sqrt(variance + eps) * weight + bias).astype(x.dtype)


@wrong("layer_norm", "off by one")
def layer_norm_unbiased_variance(x, weight, bias, eps):
    def moments(x):
        return _mean(x), total((x - _mean(x)) ** 2) / max(x.shape[-1] - 1, 1)

    return _standard(x, eps, moments) * weight + bias


@wrong("layer_norm", "axis")
def layer_norm_over_all_but_the_batch_axis(x, weight, bias, eps):
    rows = x.reshape(len(x), -1) if x.ndim > 1 else x
    return _standard(rows, eps).reshape(x.shape) * weight + bias


@wrong("layer_norm", "state")
def layer_norm_merge_forgets_gap_between_means(x, weight, bias, eps):
    return _standard(x, eps, lambda x: _merged(x, 64, between=False)) * weight + bias


@wrong("layer_norm", "backward", array="torch")
def layer_norm_backward_holds_variance_constant(x, weight, bias, eps):
    def backward(g, y, x, weight, bias):
        (unit, scale), h = _standard_torch(x, eps, -1), g * weight
        return (h - h.mean(-1, keepdim=True)) * scale, _by_feature(g * unit), _by_feature(g)

    return HandWritten.apply(lambda *inputs: layer_norm_torch(*inputs, eps), backward, x, weight, bias)


def _unit_rms(x, eps, mean=_mean):
    x, eps = _shrunk(x, eps)
    return x / np.sqrt(mean(x * x) + eps)


@right("rms_norm", dtypes=FLOATS)
@widened
def rms_norm_sequential(x, weight, eps):
    return _unit_rms(x, eps, lambda squares: _mean(squares, running_total)) * weight


@right("rms_norm", dtypes=FLOATS)
@widened
def rms_norm_chained_hypot(x, weight, eps):
    root = np.hypot.reduce(x / x.shape[-1] ** 0.5, -1, keepdims=True, initial=eps**0.5)
    return x / root * weight


@right("rms_norm", array="torch", dtypes=FLOATS, accepts=moderate)
@widened
def rms_norm_torch(x, weight, eps):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


@right("rms_norm", array="jax", dtypes=["bfloat16", "float32"], accepts=moderate)
@widened
def rms_norm_jax(x, weight, eps):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


@wrong("rms_norm", "formula")
def rms_norm_eps_as_floor(x, weight, eps):
    return x / np.sqrt(np.maximum(_mean(x * x), eps)) * weight


@wrong("rms_norm", "size")
def rms_norm_divides_by_padded_width(x, weight, eps):
    width = x.shape[-1] + (-x.shape[-1] % 128 if x.shape[-1] > 128 else 0)
    return _unit_rms(x, eps, lambda squares: total(squares) / width) * weight


@wrong("rms_norm", "strides")
def rms_norm_assumes_unit_stride_in_weight(x, weight, eps):
    return _unit_rms(x, eps) * arrays.with_unit_stride(weight)


@wrong("rms_norm", "half precision", dtypes=["float16"])
def rms_norm_squares_in_half(x, weight, eps):
    return (widen(x) / np.sqrt(_mean(widen(x * x)) + eps) * weight).astype(x.dtype)


@wrong("rms_norm", "option")
def rms_norm_fixed_eps(x, weight, eps):
    return _unit_rms(x, 1e-6) * weight


@wrong("rms_norm", "axis")
def rms_norm_over_all_but_the_batch_axis(x, weight, eps):
    rows = x.reshape(len(x), -1) if x.ndim > 1 else x
    return _unit_rms(rows, eps).reshape(x.shape) * weight


@wrong("rms_norm", "state")
def rms_norm_overwrites_its_input(x, weight, eps):
    return np.multiply(_unit_rms(x, eps), weight, out=x if x.flags.c_contiguous else None)


@wrong("rms_norm", "backward", array="torch")
def rms_norm_weight_gradient_averaged_over_rows(x, weight, eps):
    def backward(g, y, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        unit, h, rows = x * scale, g * weight, x.numel() // x.shape[-1]
        return (h - unit * (h * unit).mean(-1, keepdim=True)) * scale, _by_feature(g * unit) / rows

    return HandWritten.apply(lambda *inputs: rms_norm_torch(*inputs, eps), backward, x, weight)


@right("batch_norm", dtypes=FLOATS)
@widened
def batch_norm_sequential(x, weight, bias, eps):
    return _standard(x.T, eps, _sequential).T * weight + bias


@right("batch_norm", dtypes=FLOATS)
@widened
def batch_norm_merged_blocks(x, weight, bias, eps):
    return _standard(x.T, eps, _merged).T * weight + bias


@right("batch_norm", array="torch", dtypes=FLOATS, accepts=moderate)
@widened
def batch_norm_torch(x, weight, bias, eps):
    variance, mean = torch.var_mean(x, 0, correction=0)
    return torch.addcmul(bias, x - mean, weight / (variance + eps).sqrt())


@wrong("batch_norm", "formula")
def batch_norm_bias_before_weight(x, weight, bias, eps):
    return (_standard(x.T, eps).T + bias) * weight


@wrong("batch_norm", "size")
def batch_norm_each_chunk_on_its_own(x, weight, bias, eps):
    return np.hstack([_standard(chunk, eps) for chunk in arrays.blocks(x.T, 1024)]).T * weight + bias


@wrong("batch_norm", "strides")
def batch_norm_assumes_row_major(x, weight, bias, eps):
    return _standard(arrays.in_memory_order(x).T, eps).T * weight + bias


@wrong("batch_norm", "cancellation")
def batch_norm_variance_from_raw_moments(x, weight, bias, eps):
    return _standard(x.T, eps, _raw_moments).T * weight + bias


@wrong("batch_norm", "half precision", dtypes=HALVES)
def batch_norm_accumulates_in_half(x, weight, bias, eps):
    def moments(columns):
        return _two_pass(columns, lambda terms: widen(running_total(terms.astype(x.dtype))))

    return (_standard(widen(x).T, eps, moments).T * widen(weight) + widen(bias)).astype(x.dtype)


@wrong("batch_norm", "off by one")
def batch_norm_unbiased_variance(x, weight, bias, eps):
    return (x - x.mean(0)) / np.sqrt(x.var(0, ddof=1) + eps) * weight + bias


@wrong("batch_norm", "axis")
def batch_norm_variance_pooled_over_features(x, weight, bias, eps):
    centred = x - x.mean(0)
    return centred / np.sqrt((centred**2).mean() + eps) * weight + bias


_RUNNING_MEANS = {}


@wrong("batch_norm", "state")
def batch_norm_centres_on_running_mean(x, weight, bias, eps):
    (mean, variance), key = _two_pass(x.T), (x.shape[1], x.dtype)
    running = _RUNNING_MEANS[key] = 0.9 * _RUNNING_MEANS.get(key, mean) + 0.1 * mean
    return ((x.T - running) / np.sqrt(variance + eps)).T * weight + bias


@wrong("batch_norm", "backward", array="torch")
def batch_norm_backward_holds_mean_constant(x, weight, bias, eps):
    def backward(g, y, x, weight, bias):
        (unit, scale), h = _standard_torch(x, eps, 0), g * weight
        return (h - unit * (h * unit).mean(0)) * scale, (g * unit).sum(0), g.sum(0)

    return HandWritten.apply(lambda *inputs: batch_norm_torch(*inputs, eps), backward, x, weight, bias)


@wrong("rms_norm", "formula", dtypes=["float32"])
def rms_norm_floors_rows_at_a_share_of_the_largest(x, weight, eps):
    """A guard against tiny rows is relative to the whole batch, so a large row shrinks a small one."""
    squares = _mean(x.astype(np.float64) ** 2)
    return (x / np.sqrt(np.maximum(squares, 1e-8 * squares.max()) + eps) * weight).astype(x.dtype)
