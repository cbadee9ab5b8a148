"""The training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmref.models.alphabet import Corpus
from lmref.neural.networks import Network, Regularisation
from lmref.neural.objectives import teacher_forced
from lmref.optimisers import Adam, Optimiser


class Split(NamedTuple):
    """Strings to fit on, to choose the stopping point on, and to report on."""

    train: Corpus
    validation: Corpus
    test: Corpus


class Progress(NamedTuple):
    """What the callback hears after each step. `validation` is the best cross-entropy so far."""

    step: int
    steps: int
    loss: float
    validation: float


class DivergedError(ArithmeticError):
    """The loss stopped being finite. The model holds the best weights seen before that."""


def split(corpus: Corpus, *, validation: float = 0.1, test: float = 0.1, seed: int = 0) -> Split:
    """Shuffle a corpus into three parts, each with at least one string.

    >>> [len(part) for part in split([[str(n)] for n in range(10)])]
    [8, 1, 1]
    """
    first, second = (max(1, round(share * len(corpus))) for share in (validation, test))
    if first + second >= len(corpus):
        raise ValueError(
            f"{len(corpus)} string(s) are too few to split into train, validation and test parts"
        )
    strings = [corpus[index] for index in np.random.default_rng(seed).permutation(len(corpus))]
    return Split(strings[first + second :], strings[:first], strings[first : first + second])


def train(
    model: Network,
    data: Split,
    *,
    optimiser: Callable[[], Optimiser] = Adam,
    epochs: int = 10,
    batch_size: int = 32,
    patience: int = 3,
    regularisation: Regularisation | None = None,
    scheduled_sampling: float = 0.0,
    curriculum: Callable[[Sequence[str]], float] | None = None,
    callback: Callable[[Progress], None] | None = None,
    seed: int = 0,
) -> list[float]:
    """Fit `model` in place, and return its validation cross-entropy before training and after each epoch.

    Training ends after `patience` epochs without a gain. However it ends, the best weights are restored.
    `optimiser` makes one rule for each tensor. `curriculum` rates a string's difficulty, and the first
    epoch then runs from easy to hard.
    """
    if not len(data.train) or min(epochs, batch_size, patience) < 1:
        raise ValueError("training needs a string to fit, and epochs, batch_size and patience of at least 1")
    generator = np.random.default_rng(seed)
    rules = {name: optimiser() for name in model.params}
    per_epoch = math.ceil(len(data.train) / batch_size)
    # One divisor for every batch, so that a token weighs the same whichever batch it falls in.
    divisor = sum(len(words) + 1 for words in data.train) / per_epoch
    history, step = [model.cross_entropy(data.validation)], 0
    best = {name: tensor.copy() for name, tensor in model.params.items()}
    try:
        for epoch in range(epochs):
            for strings in _batches(data.train, batch_size, generator, curriculum if epoch == 0 else None):
                step, draw = step + 1, int(generator.integers(2**31))
                batch = teacher_forced(model.alphabet, strings, divisor=divisor)
                with np.errstate(over="raise", invalid="raise"):
                    if scheduled_sampling:
                        batch = model.scheduled_sampling(batch, scheduled_sampling, draw)
                    loss, grads = model.loss_and_grads(batch, regularisation, draw + 1)
                    for name, tensor in model.params.items():
                        tensor[...] = rules[name].step(tensor, grads[name])
                if not (math.isfinite(loss) and all(np.isfinite(t).all() for t in model.params.values())):
                    raise FloatingPointError
                if callback is not None:
                    callback(Progress(step, epochs * per_epoch, loss, min(history)))
            with np.errstate(over="raise", invalid="raise"):
                history.append(model.cross_entropy(data.validation))
            if history[-1] < min(history[:-1]):
                best = {name: tensor.copy() for name, tensor in model.params.items()}
            elif len(history) - 1 - int(np.argmin(history)) >= patience:
                break
    except FloatingPointError:
        raise DivergedError(
            f"the loss is not finite at step {step}; the best weights are kept. Try a lower learning rate"
        ) from None
    finally:
        for name, tensor in model.params.items():
            tensor[...] = best[name]
    return history


def _batches(
    corpus: Corpus,
    size: int,
    generator: np.random.Generator,
    difficulty: Callable[[Sequence[str]], float] | None,
) -> Iterator[Corpus]:
    strings = [corpus[index] for index in generator.permutation(len(corpus))]
    if difficulty is not None:
        strings.sort(key=difficulty)
    return (strings[start : start + size] for start in range(0, len(strings), size))
