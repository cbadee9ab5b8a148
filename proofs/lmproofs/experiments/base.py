"""What an experiment is."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import lmref
from lmref._arrays import Array


class Plot(NamedTuple):
    """Curves over one x. `logarithmic` names the axes that are, and `seen` says whether the effect appeared."""

    x_label: str
    y_label: str
    x: Sequence[Any] | Array
    curves: Mapping[str, Sequence[Any] | Array]
    seen: bool
    logarithmic: str = ""


class Experiment(NamedTuple):
    name: str
    first_claim: str
    description: str
    run: Callable[[np.random.Generator], Plot]


EXPERIMENTS: dict[str, Experiment] = {}
Run = Callable[[np.random.Generator], Plot]


def experiment(*claims: str) -> Callable[[Run], Run]:
    """The docstring gives the set-up, and what to see."""

    def register(run: Run) -> Run:
        words = " ".join((inspect.getdoc(run) or "").split())
        EXPERIMENTS.update(dict.fromkeys(claims, Experiment(run.__name__, claims[0], words, run)))
        return run

    return register


def regression_gradient(w: Array, inputs: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """The gradient of the mean cross-entropy of the logits inputs · w."""
    classes = w.shape[1]
    wanted = (1 - smoothing) * lmref.one_hot(labels, classes) + smoothing / classes
    return np.asarray(inputs.T @ (lmref.softmax(inputs @ w) - wanted) / len(inputs))


def labels_from(logits: Array, generator: np.random.Generator) -> Array:
    """One draw from the softmax of each row."""
    return np.asarray((logits + generator.gumbel(size=logits.shape)).argmax(-1))
