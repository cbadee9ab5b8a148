"""Seeded demonstrations of what is observed rather than proved, by the id of the claim."""

from lmproofs.experiments import generalisation, optimisation
from lmproofs.experiments.base import EXPERIMENTS

__all__ = ["EXPERIMENTS", "generalisation", "optimisation"]
