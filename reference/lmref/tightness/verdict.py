"""What can be said of whether a model stops."""

import math
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Tightness:
    """A verdict, bounds on the probability of stopping, and the reason in words.

    `log_eos_floor` bounds ln p(eos) in every context. `mean_length` counts symbols before eos, and is None
    where it is not known. `caveats` says what the certificate does not cover. Exact figures are Fractions.
    """

    verdict: Literal["tight", "not_tight", "unknown"]
    stop_probability: tuple[Any, Any]
    certificate: str
    log_eos_floor: float | None = None
    mean_length: Any = None
    caveats: tuple[str, ...] = ()


def from_floor(log_floor: float, reason: str, mean_length: float | None = None) -> Tightness:
    """The bounded-encoder theorem: a constant floor c on p(eos) makes the tail geometric."""
    shown = math.floor(log_floor * 1e4) / 1e4
    certificate = (
        f"{reason} So in every context p(eos) ≥ c, where ln c = {shown:.4f}. The chance of surviving "
        "T steps is then at most (1 − c)^T, which tends to 0."
    )
    caveats = (
        "Floating point: this certifies the model over the real numbers. A sampler may round p(eos) to 0.",
        "Truncated decoding: top-k, top-p or greedy decoding can remove eos, and is not covered.",
    )
    return Tightness("tight", (1, 1), certificate, log_floor, mean_length, caveats)
