"""Models made of an embedding matrix, an encoder and a projection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from numpy.typing import ArrayLike

from lmref._arrays import Array, floats, positive
from lmref.models.alphabet import Alphabet
from lmref.models.base import LanguageModel
from lmref.projections import softmax, sparsemax

Encoder: TypeAlias = Callable[[Sequence[int]], Array]
Projection: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Softmax:
    """Softmax at a temperature, as a projection."""

    temperature: float = 1.0

    def __post_init__(self) -> None:
        positive(self.temperature, "temperature")

    def __call__(self, logits: Array) -> Array:
        return softmax(logits, temperature=self.temperature)


@dataclass(frozen=True)
class Sparsemax:
    """Sparsemax, as a projection."""

    def __call__(self, logits: Array) -> Array:
        return sparsemax(logits)


class RepresentationModel(LanguageModel):
    """p(· ∣ prefix) = projection(E · encoder(prefix)). E has a row for each symbol, and last for eos.

    >>> model = RepresentationModel(Alphabet("a"), [[1.0], [0.0]], lambda prefix: [0.0])
    >>> model.string_prob("aa")
    0.125
    """

    def __init__(
        self,
        alphabet: Alphabet,
        embeddings: ArrayLike,
        encoder: Encoder,
        projection: Projection | None = None,
    ) -> None:
        self.alphabet = alphabet
        self.embeddings = floats(embeddings)
        self.encoder = encoder
        self.projection = projection or Softmax()
        if self.embeddings.ndim != 2 or len(self.embeddings) != len(alphabet.outputs):
            raise ValueError(
                f"embeddings need {len(alphabet.outputs)} rows, one for each symbol and one for eos; "
                f"got shape {self.embeddings.shape}"
            )

    def next_logits(self, prefix: Sequence[int]) -> Array:
        """The inner product of the encoded prefix with each output's embedding."""
        return floats(self.embeddings @ floats(self.encoder(prefix)))

    def next_probs(self, prefix: Sequence[int]) -> Array:
        return self.projection(self.next_logits(prefix))
