"""Does a model stop? A locally normalised model can leak probability to strings that never end."""

from lmref.tightness.deciding import decide
from lmref.tightness.heads import Head
from lmref.tightness.theorems import (
    encoder_norm,
    euclidean_bound,
    log_condition_survival,
    log_eos_floor,
    spread,
    stop_probability,
)
from lmref.tightness.verdict import Tightness

__all__ = [
    "Head",
    "Tightness",
    "decide",
    "encoder_norm",
    "euclidean_bound",
    "log_condition_survival",
    "log_eos_floor",
    "spread",
    "stop_probability",
]
