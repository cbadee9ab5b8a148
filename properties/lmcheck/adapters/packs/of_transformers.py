"""The logits processors of transformers, which take rows [B, V]."""

from functools import partial
from typing import Any

from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lmcheck.adapters.marks import subject
from lmcheck.adapters.packs import EVERY_DTYPE

own = partial(subject, array="torch", dtypes=EVERY_DTYPE)


def processed(processor: Any, logits: Any) -> Any:
    return processor(None, logits.reshape(-1, logits.shape[-1])).reshape(logits.shape)


@own("softmax", name="transformers.TemperatureLogitsWarper")
def tempered(x: Any, temperature: float) -> Any:
    return processed(TemperatureLogitsWarper(temperature), x).softmax(-1)


@own("top_k", name="transformers.TopKLogitsWarper")
def top_k(logits: Any, k: int) -> Any:
    return processed(TopKLogitsWarper(k), logits)


@own("top_p", name="transformers.TopPLogitsWarper")
def top_p(logits: Any, p: float) -> Any:
    return processed(TopPLogitsWarper(p), logits)
