"""Neural language models with hand-written gradients, and the loop that trains them."""

from lmref.neural.autodiff import differentiate
from lmref.neural.bptt import gradient_by_use
from lmref.neural.masked import MaskedModel
from lmref.neural.networks import ElmanRNN, FixedWindow, Regularisation
from lmref.neural.objectives import reinforce, teacher_forced
from lmref.neural.storage import load, save
from lmref.neural.training import DivergedError, Progress, Split, split, train

__all__ = [
    "DivergedError",
    "ElmanRNN",
    "FixedWindow",
    "MaskedModel",
    "Progress",
    "Regularisation",
    "Split",
    "differentiate",
    "gradient_by_use",
    "load",
    "reinforce",
    "save",
    "split",
    "teacher_forced",
    "train",
]
