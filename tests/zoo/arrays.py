"""Building blocks that the specimens of array functions share."""

import functools

import numpy as np
import torch

HALVES = ["float16", "bfloat16"]
FLOATS = [*HALVES, "float32", "float64"]


def cast(x, dtype):
    if isinstance(x, torch.Tensor):
        return x.to(dtype)
    return x.astype(dtype)


def widen(x):
    """Half types become float32; everything else is left alone."""
    if isinstance(x, list):
        return [widen(item) for item in x]
    if "float16" not in str(getattr(x, "dtype", "")):
        return x
    return cast(x, torch.float32 if isinstance(x, torch.Tensor) else np.float32)


def widened(function):
    """Compute in float32 at least, and round once, to the dtype of the first argument."""

    @functools.wraps(function)
    def wrapper(first, *rest, **options):
        with np.errstate(all="ignore"):
            return cast(function(widen(first), *map(widen, rest), **options), first.dtype)

    return wrapper


def moderate(*arguments, **options):
    """For `accepts`: finite entries are small enough for a float32 sum of their squares."""
    arrays = [a for item in arguments for a in (item if isinstance(item, list) else [item])]
    sizes = (abs(widen(a)) for a in arrays if hasattr(a, "shape"))
    return not any(bool(((size > 1e15) & (size < np.inf)).any()) for size in sizes)


def total(x, axis=-1):
    """A pairwise sum that keeps the axis. NumPy sums pairwise only along contiguous memory."""
    rows = np.ascontiguousarray(np.moveaxis(x, axis, -1))
    return np.expand_dims(rows.sum(-1), axis)


def running_total(x, axis=-1):
    """A strictly sequential sum in x's own dtype, which keeps the axis."""
    return np.cumsum(x, axis, dtype=x.dtype).take([-1], axis)


def blocks(x, size):
    return [x[..., start : start + size] for start in range(0, x.shape[-1], size)]


def whole_blocks(x, size):
    """What a tiled loop sees when it forgets the remainder. Short rows take another path."""
    width = x.shape[-1]
    return x if width < size else x[..., : width - width % size]


@np.errstate(over="ignore")
def shifted(x, axis=-1, temperature=1.0):
    """(x - max) / temperature. Halving is exact and keeps the difference from overflowing."""
    return (x / 2 - x.max(axis, keepdims=True) / 2) / temperature * 2


def log_probs(x, axis=-1, temperature=1.0, add=total):
    z = shifted(x, axis, temperature)
    return z - np.log(add(np.exp(z), axis))


@np.errstate(all="ignore")
def online(x, size=1024, guard=True, rescale=True):
    """The maximum and the sum of exp(x - maximum) over the last axis, in one pass over blocks."""
    top, mass = np.full_like(x[..., :1], -np.inf), np.zeros_like(x[..., :1])
    for block in blocks(x, size):
        before, top = top, np.maximum(top, block.max(-1, keepdims=True))
        origin = np.where(np.isneginf(top), 0, top) if guard else top
        mass = mass * (np.exp(before - origin) if rescale else 1) + total(np.exp(block - origin))
    return top, mass


def in_memory_order(x):
    """Read a transposed array as if it were row-major."""
    return x.ravel(order="K").reshape(x.shape)


def with_unit_stride(x):
    """Read the last axis as if its entries were adjacent. This stays inside x's own buffer."""
    if x.strides[-1] <= x.itemsize:
        return x
    return np.lib.stride_tricks.as_strided(x, strides=(*x.strides[:-1], x.itemsize), writeable=False)


class HandWritten(torch.autograd.Function):
    """`apply(forward, backward, *inputs)`; `backward(cotangent, output, *inputs)` lists the gradients."""

    @staticmethod
    def forward(ctx, forward, backward, *inputs):
        output = forward(*inputs)
        ctx.rule = backward
        ctx.save_for_backward(output, *inputs)
        return output

    @staticmethod
    def backward(ctx, cotangent):
        return None, None, *ctx.rule(cotangent, *ctx.saved_tensors)
