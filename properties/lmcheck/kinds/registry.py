"""Every kind, by name."""

from lmcheck.core.errors import unknown
from lmcheck.kinds import filters, information, ngram, normalisation, optimisers, projections, randomness, rnn
from lmcheck.kinds.base import Kind
from lmcheck.kinds.lm import kinds as lm
from lmcheck.kinds.probe import Probe

THEORY = Kind(
    name="theory", arguments=(), definition="Laws of the mathematics itself.", probe=Probe, typed=False
)

_MODULES = (projections, information, normalisation, randomness, optimisers, filters, ngram, rnn, lm)
KINDS = {kind.name: kind for module in _MODULES for kind in vars(module).values() if isinstance(kind, Kind)}
KINDS["theory"] = THEORY


def kind_named(name: object) -> Kind:
    if not isinstance(name, str) or name not in KINDS:
        raise unknown("kind", name, KINDS, "`lmcheck laws` lists them all.")
    return KINDS[name]
