"""Language models over strings: one notion of a model, and two general ways to build one."""

from lmref.models.alphabet import BOS, EOS, Alphabet
from lmref.models.base import LanguageModel, Sample
from lmref.models.finite_state import FiniteStateModel
from lmref.models.representation import RepresentationModel, Softmax, Sparsemax

__all__ = [
    "BOS",
    "EOS",
    "Alphabet",
    "FiniteStateModel",
    "LanguageModel",
    "RepresentationModel",
    "Sample",
    "Softmax",
    "Sparsemax",
]
