"""Wrong implementations of attention."""

import torch
import torch.nn.functional as F

from zoo.arrays import widen
from zoo.attention_parts import Flash, attend, repeat_heads, scale_of, scores_of, splits, visible, weigh
from zoo.kernels import TORCH, TORCH_BFLOAT16, TORCH_FLOAT16, as_row_major, capped, upcast
from zoo.registry import wrong


@wrong("attention", "infinity", **TORCH)
def attention_nan_after_masked_first_tile(q, k, v, causal=False, window=None, mask=None):
    """A wholly masked first tile of 64 keys leaves the maximum at −inf, and −inf − (−inf) is NaN."""

    class Kernel(Flash):
        def origin(self, top):
            return top

    return Kernel(causal, window=window, mask=mask)(q, k, v)


@wrong("attention", "half precision", **TORCH_FLOAT16, empty_rows="zero")
def attention_left_pad_overflows_in_float16(q, k, v, causal=False, mask=None):
    """The added mask value −65,504 overflows to −inf, so a query with no key gets NaN."""
    allowed = visible(q, k, causal, mask=mask)
    scores = scores_of(widen(q), widen(k)).to(q.dtype) + ~allowed * q.new_tensor(torch.finfo(q.dtype).min)
    out = widen(scores).softmax(-1) @ repeat_heads(widen(v), q.shape[1])
    return (out * allowed.any(-1, keepdim=True)).to(q.dtype)


@wrong("attention", "formula", **TORCH)
@upcast
def attention_scale_from_model_width(q, k, v, causal=False, scale=None):
    """The default scale comes from heads × d, not from d."""
    return attend(q, k, v, causal, scale or (q.shape[1] * q.shape[3]) ** -0.5)


@wrong("attention", "size", **TORCH)
@upcast
def attention_scale_from_padded_head(q, k, v, causal=False, scale=None):
    """Heads wider than 32 are padded to a multiple of 8, and the default scale uses the padded width."""
    d = q.shape[-1]
    padded = [F.pad(x, (0, -d % 8 if d > 32 else 0)) for x in (q, k, v)]
    return attend(*padded, causal, scale)[..., :d]


@wrong("attention", "option", **TORCH)
@upcast
def attention_decoding_drops_softcap(q, k, v, causal=False, softcap=None):
    """The path for one query on a longer cache leaves out the soft cap."""
    decoding = q.shape[2] == 1 and k.shape[2] > 1
    return attend(q, k, v, causal, softcap=None if decoding else softcap)


@wrong("attention", "mask", **TORCH)
@upcast
def attention_unpadded_batch_loses_window(q, k, v, causal=False, window=None, mask=None):
    """When the given mask hides nothing, the combined mask is dropped, and the window with it."""
    if mask is not None and mask.all():
        return attend(q, k, v, causal)
    return attend(q, k, v, causal, window=window, mask=mask)


@wrong("attention", "mask", **TORCH)
@upcast
def attention_leaks_across_documents(q, k, v, causal=False, mask=None):
    """The mask is reduced to one flag a key, so packed documents see each other."""
    return attend(q, k, v, causal, mask=None if mask is None else mask.any(2, keepdim=True))


@wrong("attention", "off by one", **TORCH)
@upcast
def attention_causal_from_top_left(q, k, v, causal=False):
    """The causal mask starts at the first key even when there are fewer queries than keys."""
    return weigh(scores_of(q, k), visible(q, k, causal, first=0), v)


@wrong("attention", "off by one", **TORCH)
def attention_window_one_too_wide(q, k, v, causal=False, window=None):
    """The window holds window + 1 keys."""
    return Flash(causal, window=None if window is None else window + 1)(q, k, v)


@wrong("attention", "size", **TORCH)
@upcast
def attention_window_skips_partial_tile(q, k, v, causal=False, window=None):
    """With a window over 64, the first tile of keys is found by rounding up, so its keys are lost."""
    allowed = visible(q, k, causal, window)
    if window is not None and window > 64:
        first = allowed.int().argmax(-1, keepdim=True)
        allowed = allowed & (torch.arange(k.shape[2]) >= (first + 63) // 64 * 64)
    return weigh(scores_of(q, k), allowed, v)


@wrong("attention", "axis", **TORCH)
@upcast
def attention_key_heads_tiled(q, k, v, causal=False):
    """Query head i reads key head i mod g."""
    times = (1, q.shape[1] // k.shape[1], 1, 1)
    return attend(q, k.repeat(times), v.repeat(times), causal)


@wrong("attention", "option", **TORCH)
@upcast
def attention_bias_inside_softcap(q, k, v, softcap=None, bias=None):
    """The bias is added before the soft cap."""
    return weigh(capped(scores_of(q, k, bias=bias), softcap), visible(q, k), v)


@wrong("attention", "mask", **TORCH)
@upcast
def attention_mask_inside_softcap(q, k, v, causal=False, softcap=None):
    """The causal mask comes before the soft cap, which turns −inf into −softcap."""
    scores = scores_of(q, k).masked_fill(~visible(q, k, causal), -torch.inf)
    return weigh(capped(scores, softcap), visible(q, k), v)


@wrong("attention", "mask", **TORCH)
@upcast
def attention_mask_is_minus_ten_thousand(q, k, v, causal=False, mask=None):
    """Hidden keys have only 10,000 subtracted from their scores."""
    return weigh(scores_of(q, k) - 1e4 * ~visible(q, k, causal, mask=mask), visible(q, k), v)


@wrong("attention", "size", **TORCH)
@upcast
def attention_padding_keys_get_weight(q, k, v, causal=False):
    """Without `causal`, the zero keys that fill a later tile of 64 are not masked."""
    s = k.shape[2]
    padding = (0, 0, 0, -s % 64 if s > 64 and not causal else 0)
    return attend(q, F.pad(k, padding), F.pad(v, padding), causal)


@wrong("attention", "state", **TORCH)
def attention_output_not_rescaled(q, k, v, causal=False):
    """When a later tile of 128 keys raises the maximum, the sum is rescaled but the output is not."""

    class Kernel(Flash):
        tile = 128

        def carry(self, out, mass, shrink):
            return out, mass * shrink

    return Kernel(causal)(q, k, v)


@wrong("attention", "size", **TORCH)
@upcast
def attention_splits_merged_without_maxima(q, k, v):
    """Splits of 512 keys are weighted by their sums alone, though each has its own maximum."""
    _, masses, outs = splits(scores_of(q, k), v, 512)
    return (masses / masses.sum(0) * outs).sum(0)


@wrong("attention", "cancellation", **TORCH)
def attention_maximum_starts_at_zero(q, k, v, causal=False, bias=None):
    """The running maximum starts at 0, so rows of very negative scores underflow."""

    class Kernel(Flash):
        def origin(self, top):
            return top.clamp(min=0)

    return Kernel(causal)(q, k, v, bias)


@wrong("attention", "half precision", **TORCH_BFLOAT16)
@upcast
def attention_positions_compared_in_half(q, k, v, causal=False):
    """The causal mask compares positions in bfloat16, which merges neighbours above 256."""
    positions = torch.arange(k.shape[2]).bfloat16()
    allowed = positions[-q.shape[2] :, None] >= positions if causal else visible(q, k)
    return weigh(scores_of(q, k), allowed, v)


@wrong("attention", "strides", **TORCH)
@upcast
def attention_values_assumed_contiguous(q, k, v, causal=False):
    """A transposed v is read as if it were contiguous."""
    return attend(q, k, as_row_major(v), causal)


@wrong("attention", "axis", **TORCH)
@upcast
def attention_first_rows_bias_for_all(q, k, v, causal=False, bias=None):
    """The bias of the batch's first row serves every row."""
    return attend(q, k, v, causal, bias=None if bias is None else bias[:1])


@wrong("attention", "axis", **TORCH, layout="bthd")
@upcast
def attention_answer_reshaped_not_transposed(q, k, v, causal=False):
    """The answer is reshaped to [b,t,h,d] instead of being transposed."""
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal).reshape(q.shape)


@wrong("attention", "mask", **TORCH, empty_rows="zero")
@upcast
def attention_empty_row_averages_values(q, k, v, causal=False, mask=None):
    """A query with no key gets the mean of all values instead of zeros."""
    scores = scores_of(q, k).masked_fill(~visible(q, k, causal, mask=mask), torch.finfo(q.dtype).min)
    return weigh(scores, visible(q, k), v)


@wrong("attention", "backward", **TORCH)
def attention_backward_ignores_softcap(q, k, v, causal=False, softcap=None):
    """The backward pass leaves out the slope of the soft cap."""

    class Kernel(Flash):
        def cap_slope(self, scores):
            return 1

    return Kernel(causal, softcap=softcap)(q, k, v)


@wrong("attention", "backward", **TORCH)
def attention_backward_keeps_last_head_of_group(q, k, v, causal=False):
    """The heads of a group overwrite each other's gradients of k and v."""

    class Kernel(Flash):
        def fold_heads(self, gradient, groups):
            return gradient.unflatten(1, (groups, -1))[:, :, -1]

    return Kernel(causal)(q, k, v)


@wrong("attention", "strides", **TORCH)
def attention_backward_assumes_contiguous_cotangent(q, k, v, causal=False):
    """A transposed cotangent is read as if it were contiguous."""

    class Kernel(Flash):
        def backward(self, g, *saved):
            return super().backward(as_row_major(g), *saved)

    return Kernel(causal)(q, k, v)


@wrong("attention", "backward", **TORCH)
def attention_bias_gradient_scaled(q, k, v, scale=None, bias=None):
    """The bias's gradient is multiplied by the scale, as those of q and k are."""

    class Kernel(Flash):
        def backward(self, *saved):
            *others, d_bias = super().backward(*saved)
            return *others, None if d_bias is None else d_bias * scale_of(q, scale)

    return Kernel(scale=scale)(q, k, v, bias)


@wrong("attention", "size", **TORCH)
@upcast
def attention_decoding_drops_partial_block_of_heads(q, k, v):
    """Decoding without grouped heads takes the heads in blocks of 8, and rounds the number of blocks down."""
    out, heads = attend(q, k, v), q.shape[1]
    if q.shape[2] > 1 or heads != k.shape[1] or heads <= 8:
        return out
    return out * (torch.arange(heads) < heads // 8 * 8)[:, None, None]


@wrong("attention", "mask", **TORCH, alignment="top_left")
@upcast
def attention_window_unmasked_in_far_tiles(q, k, v, causal=False, window=None):
    """A window of a tile or more is masked only within 256 keys of its edge, and older keys are not skipped."""
    allowed = visible(q, k, causal, window, first=0)
    if window is not None and window >= 64:
        allowed = allowed | torch.arange(q.shape[2])[:, None].sub(torch.arange(k.shape[2])).ge(window + 256)
    return attend(q, k, v, mask=allowed)
