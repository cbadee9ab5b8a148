"""Arrays with chosen strides, and copies that keep them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lmcheck.core.blocks import in_blocks
from lmcheck.core.precision import Array, is_floating

LAYOUTS = (
    "contiguous",
    "transposed",
    "stepped",
    "padded",
    "reversed",
    "broadcast",
    "swapped",
    "column-major",
)
#: These swap two inner axes in memory, as heads and positions often are, and so need rank 3.
SWAPS = {"swapped": (-3, -2), "column-major": (-2, -1)}


def lay_out(values: Array, layout: str) -> Array:
    """A view with these values in that layout. "broadcast" repeats the first slice along axis 0."""
    if layout == "contiguous" or values.ndim < (3 if layout in SWAPS else 1):
        return values.copy(order="C")
    if layout in SWAPS:
        return values.swapaxes(*SWAPS[layout]).copy().swapaxes(*SWAPS[layout])
    if layout == "transposed":
        return values.copy(order="F")
    if layout == "reversed":
        return values[..., ::-1].copy()[..., ::-1]
    if layout == "broadcast":
        return np.broadcast_to(values[:1].copy(), values.shape)
    width = values.shape[-1]
    used = slice(0, None, 2) if layout == "stepped" else slice(0, width)
    # The gaps hold ones: a plausible value, even as an id, for code that reads them by mistake.
    view = np.ones((*values.shape[:-1], 2 * width if layout == "stepped" else width + 3), values.dtype)[
        ..., used
    ]
    view[...] = values
    return view


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """How far into its memory a view's first entry lies, and how many bytes that memory spans."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    if 0 in shape:
        return 0, 0
    return -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + itemsize


def raw_bytes(array: Array) -> Array:
    """The memory that a view spans, gaps included."""
    lowest = array[(*(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides), ..., None)]
    _, span = extent(array.shape, array.strides, array.itemsize)
    return np.lib.stride_tricks.as_strided(lowest.view(np.uint8), (span,), (1,), writeable=False)


def rebuild(memory: Array, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int]) -> Array:
    """A writeable view of a copy of `memory`, with room after it for code that ignores strides to read."""
    offset, span = extent(shape, strides, dtype.itemsize)
    buffer = np.zeros(max(span, offset + int(np.prod(shape)) * dtype.itemsize), np.uint8)
    buffer[:span] = memory
    return np.ndarray(tuple(shape), dtype, buffer, offset, tuple(strides))


def clone(array: Array) -> Array:
    if array.flags.c_contiguous:
        return array.copy()
    return rebuild(raw_bytes(array), array.dtype, array.shape, array.strides)


def map_arrays(function: Callable[[Array], Any], tree: Any) -> Any:
    """Apply `function` to each array in nested lists, tuples and dicts, which are copied."""
    if isinstance(tree, np.ndarray):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_arrays(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        mapped = [map_arrays(function, value) for value in tree]
        return mapped if isinstance(tree, list) else getattr(tree, "_make", tuple)(mapped)
    return tree


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """Contiguous copies of the floating arrays in another dtype. The rest is left as it is."""
    return map_arrays(lambda array: array.astype(dtype, order="C") if is_floating(array) else array, tree)


def entries_in(tree: Any) -> int:
    return sum(array.size for array in arrays_in(tree))


def arrays_in(tree: Any) -> Iterator[Array]:
    if isinstance(tree, np.ndarray):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for value in tree.values() if isinstance(tree, dict) else tree:
            yield from arrays_in(value)


def identical(a: Array, b: Array) -> bool:
    """The same shape, dtype and bits."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a is b or all(ours.tobytes() == theirs.tobytes() for ours, theirs in in_blocks(a, b))
