"""Every law, by id."""

import importlib
import pkgutil

import lmcheck.laws
from lmcheck.core.errors import unknown
from lmcheck.kinds.base import Kind
from lmcheck.laws.base import REGISTERED, Law

# A module registers its laws as it is imported.
for _module in pkgutil.walk_packages(lmcheck.laws.__path__, "lmcheck.laws."):
    importlib.import_module(_module.name)

#: A kind's agreement with its reference comes first, since that failure is the easiest to read.
LAWS = dict(sorted(REGISTERED.items(), key=lambda item: not item[0].endswith("/matches_reference")))


def laws_of(kind: Kind) -> list[Law]:
    return [law for law in LAWS.values() if law.kind is kind]


def law_named(name: str) -> Law:
    if name not in LAWS:
        raise unknown("law", name, LAWS, "`lmcheck laws` lists them all.")
    return LAWS[name]
