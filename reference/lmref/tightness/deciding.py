"""Choosing the strongest argument that applies to a model."""

from dataclasses import replace

import numpy as np

from lmref._arrays import Array
from lmref.decoding import Decoding
from lmref.exact.ngram import ExactNGram
from lmref.models.alphabet import BOS, EOS, Alphabet
from lmref.models.base import LanguageModel
from lmref.models.finite_state import StatefulModel
from lmref.models.representation import RepresentationModel, Softmax
from lmref.neural.networks import Network
from lmref.ngram.model import NGramModel, RelativeCounts, StupidBackoff
from lmref.ngram.printed import ArpaModel
from lmref.tightness.enumeration import enumerate_bounds
from lmref.tightness.heads import Head
from lmref.tightness.verdict import Tightness, from_floor


def decide(
    model: LanguageModel | ExactNGram,
    decoding: Decoding | None = None,
    *,
    encoder_bound: float | None = None,
    p: float = 2.0,
) -> Tightness:
    """Decide whether generation stops with probability 1.

    `encoder_bound` is your promise that a representation-based model's encoder has at most that p-norm
    on every context.

    >>> from lmref.models import FiniteStateModel
    >>> model = FiniteStateModel({"<s>": {"a": 0.6, "</s>": 0.4}, "a": {"a": 0.6, "</s>": 0.4}})
    >>> decide(model).verdict, decide(model, Decoding(greedy=True)).verdict
    ('tight', 'not_tight')
    """
    rule = decoding or Decoding()
    if isinstance(model, StupidBackoff) or getattr(model, "smoothing", None) == "stupid_backoff":
        raise ValueError("stupid backoff gives scores, not a distribution, so it has no stopping probability")
    if isinstance(model, ExactNGram):
        model = _ExactContexts(model)
    caveats = _check_arpa(model) if isinstance(model, ArpaModel) else ()
    untruncated = not rule.truncates(len(model.alphabet.outputs))
    found = _floor_of(model, rule.temperature, encoder_bound, p) if untruncated else None
    if found is None and isinstance(model, StatefulModel):
        from lmref.tightness.chains import decide_finite  # SciPy is slow to import.

        found = decide_finite(model, rule)
        if not untruncated:
            caveats += ("Ties at a cut go to the symbol that the model lists first.",)
    found = found or enumerate_bounds(model.next_probs, rule)
    return replace(found, caveats=found.caveats + caveats)


def _floor_of(model: LanguageModel, temperature: float, bound: float | None, p: float) -> Tightness | None:
    if isinstance(model, NGramModel) and not isinstance(model, RelativeCounts):
        from lmref.tightness.backoff import decide_smoothed  # SciPy is slow to import.

        return decide_smoothed(model, temperature)
    if not (isinstance(model, RepresentationModel) and isinstance(model.projection, Softmax)):
        return None
    head, temperature = Head(model.embeddings, model.alphabet.eos), temperature * model.projection.temperature
    if isinstance(model, Network) and model.feature_range is not None:
        low, high = model.feature_range
        floor = head.ball_floor((high - low) / 2, p=np.inf, centre=(high + low) / 2, temperature=temperature)
        reason = f"The activation keeps every feature between {low:g} and {high:g}"
    elif bound is not None:
        floor = head.ball_floor(bound, p=p, temperature=temperature)
        reason = f"As declared, the encoder's {p:g}-norm is at most {bound:g}"
    else:
        return None
    return from_floor(floor, f"{reason}, which bounds how far any logit can exceed that of eos.")


def _check_arpa(model: ArpaModel) -> tuple[str, ...]:
    if not model.probs[model.trie.words == model.alphabet.eos].any():
        raise ValueError(f"the file gives {EOS} no probability anywhere, so the model has no way to stop")
    states, totals, allowed = model.normalisation()
    worst = int(np.nan_to_num(np.abs(totals - 1) / allowed, nan=np.inf).argmax())
    if not abs(totals[worst] - 1) <= allowed[worst]:
        context = model.describe(int(states[worst]))
        raise ValueError(
            f"the file is not normalised: after {context!r} its probabilities total {totals[worst]:.6g}"
        )
    if model.probs[1:][model.trie.words[1:] == model.alphabet.bos].any():
        return (f"The file gives {BOS} some probability. That was removed, and each context renormalised.",)
    return ()


class _ExactContexts(StatefulModel):
    """An n-gram model in Fractions, with its contexts as states."""

    def __init__(self, counts: ExactNGram) -> None:
        self._counts = counts
        self.alphabet = Alphabet(word for word in counts.vocabulary if word not in (BOS, EOS))
        self.start = (BOS,) * (counts.order - 1)

    def emit(self, state: tuple[str, ...]) -> Array:
        return np.array([self._counts.prob(word, state) for word in self.alphabet.outputs])

    def advance(self, state: tuple[str, ...], symbol: int) -> tuple[str, ...]:
        return (*state, self.alphabet.symbols[symbol])[1:]

    def describe(self, state: tuple[str, ...]) -> str:
        return " ".join(state)
