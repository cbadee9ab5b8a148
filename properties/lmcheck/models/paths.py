"""Ways to get the same scores out of a model. They use NumPy alone, so a standalone script can copy them."""

from typing import Any

import numpy as np

from lmcheck.models.capabilities import (
    Batches,
    Caches,
    CachesBatches,
    Generates,
    HasLoss,
    HasVariants,
    Packs,
    ScoresNext,
    Trains,
)


def log_probs(model: Any, rows: Any) -> Any:
    """Logits are defined up to a constant; the other two outputs are taken as they come."""
    values, output = np.asarray(rows, dtype=np.float64), getattr(model, "output", "logits")
    if output == "logits":
        values = values - values.max(-1, keepdims=True)
        return values - np.log(np.exp(values).sum(-1, keepdims=True))
    return np.log(values) if output == "probs" else values


def full_pass(model: Any, ids: Any, rows: slice = slice(None)) -> Any:
    if getattr(model, "logits", None):
        return np.asarray(model.logits(ids))[rows]
    return np.array([model.next_logits(ids[: t + 1]) for t in range(len(ids))[rows]])


def after_another(model: Any, ids: Any, other: Any) -> Any:
    full_pass(model, other)
    return full_pass(model, ids)


def next_row(model: ScoresNext, ids: Any, other: Any) -> Any:
    model.next_logits(other)
    return np.asarray(model.next_logits(ids))[None]


def renormalised(model: Any, ids: Any) -> Any:
    rows = np.asarray(full_pass(model, ids), dtype=np.float64)
    if model.output == "probs":
        return rows / rows.sum(-1, keepdims=True)
    return rows - np.logaddexp.reduce(rows, -1, keepdims=True)


def in_precision(model: Any, ids: Any, dtype: str) -> Any:
    return full_pass(model.with_dtype(dtype), ids)


def cached(model: Caches, ids: Any, cuts: list[int]) -> Any:
    state, rows = None, []
    for chunk in np.split(ids, cuts):
        new, state = model.extend(state, chunk)
        rows.append(np.array(new))
    return np.concatenate(rows)


def batched(model: Batches, ids: Any, mask: Any) -> Any:
    return np.asarray(model.batch_logits(ids, mask))[mask == 1]


def cached_batch(model: CachesBatches, ids: Any, mask: Any, cuts: list[int]) -> Any:
    state, rows = None, []
    for chunk, real in zip(np.split(ids, cuts, axis=1), np.split(mask, cuts, axis=1), strict=True):
        new, state = model.batch_extend(state, chunk, real)
        rows.append(np.array(new))
    return np.concatenate(rows, axis=1)[mask == 1]


def each_alone(model: Any, ids: Any, mask: Any) -> Any:
    return np.concatenate([full_pass(model, row[real == 1]) for row, real in zip(ids, mask, strict=True)])


def generated(model: Generates, ids: Any, count: int) -> Any:
    return np.asarray(model.generate_scores(ids[:-count], ids[-count:]))


def own_loss(model: HasLoss, ids: Any, mask: Any) -> float:
    return float(model.loss(ids, mask))


def own_log_prob(model: Any, ids: Any) -> float:
    return float(model.log_prob(ids))


def own_pseudo_log_likelihood(model: Any, ids: Any) -> float:
    return float(model.pseudo_log_likelihood(ids))


def chain_rule(model: Any, ids: Any) -> float:
    """The log-probability of each id after the first, given those before it, summed."""
    rows = log_probs(model, full_pass(model, ids, slice(len(ids) - 1)))
    return float(rows[np.arange(len(ids) - 1), ids[1:]].sum())


def mean_loss(model: Any, ids: Any, mask: Any) -> float:
    strings = [row[real == 1] for row, real in zip(ids, mask, strict=True) if real.sum() > 1]
    return -sum(chain_rule(model, row) for row in strings) / sum(len(row) - 1 for row in strings)


def framed_chain_rule(model: Any, ids: Any) -> float:
    return chain_rule(model, np.array([model.bos, *ids, model.eos]))


def masking_each(model: Any, ids: Any) -> float:
    hidden = np.where(np.eye(len(ids), dtype=bool), model.mask_id, ids)
    return float(sum(log_probs(model, full_pass(model, row)[t])[ids[t]] for t, row in enumerate(hidden)))


def packed(model: Packs, ids: Any, lengths: list[int]) -> Any:
    return np.asarray(model.packed_logits(ids, lengths))


def each_document(model: Any, ids: Any, lengths: list[int]) -> Any:
    return np.concatenate([full_pass(model, document) for document in np.split(ids, np.cumsum(lengths)[:-1])])


def in_the_form_of(model: Any, variant: Any, rows: Any) -> Any:
    """A variant may give probabilities where the model gives logits, or the other way round."""
    output = getattr(model, "output", "logits")
    if getattr(variant, "output", "logits") == output:
        return rows
    return np.exp(log_probs(variant, rows)) if output == "probs" else log_probs(variant, rows)


def variant_pass(model: HasVariants, ids: Any, name: str) -> Any:
    variant = model.variants()[name]
    return in_the_form_of(model, variant, full_pass(variant, ids))


def variant_batched(model: HasVariants, ids: Any, mask: Any, name: str) -> Any:
    variant = model.variants()[name]
    return in_the_form_of(model, variant, batched(variant, ids, mask))


def variant_cached(model: HasVariants, ids: Any, cuts: list[int], name: str) -> Any:
    variant = model.variants()[name]
    return in_the_form_of(model, variant, cached(variant, ids, cuts))


def accumulated(model: Trains, ids: Any, mask: Any, micro_batches: int) -> dict[str, Any]:
    gradient = model.gradient(ids, mask, micro_batches)
    return {name: np.asarray(value) for name, value in gradient.items() if value is not None}


def checkpointed(model: Any, ids: Any, mask: Any, micro_batches: int) -> Any:
    return model.gradient(ids, mask, micro_batches, checkpointing=True)


def padded_otherwise(model: Any, ids: Any, mask: Any) -> Any:
    """The same rows, with other ids as pads, and no column that is all padding."""
    width = mask.sum(1).max()
    other = np.where(mask == 1, ids, (ids + 1) % model.vocab_size)
    return accumulated(model, other[:, :width], mask[:, :width], 1)


def weighted_rows(model: Trains, ids: Any, mask: Any) -> Any:
    """The mean of the rows' own gradients, each weighted by its number of pairs."""
    lengths, total = mask.sum(1), dict[str, Any]()
    for row, length in zip(ids, lengths, strict=True):
        share = (length - 1) / (lengths - 1).sum()
        for name, value in accumulated(model, row[None, :length], np.ones((1, length), int), 1).items():
            if name in total:
                total[name] += np.float32(share) * value
            else:
                total[name] = np.float32(share) * value
    return total
