"""Right and wrong implementations of every kind, written without sight of the laws."""

import importlib
import pkgutil

from zoo.registry import SPECIMENS


def specimens(*, held_out=False):
    """The main set, or the one that was kept back until the laws were written."""
    for module in pkgutil.walk_packages(__path__, "zoo."):
        if ("held_out" in module.name) == held_out:
            importlib.import_module(module.name)
    return [s for s in SPECIMENS if s.function.__name__.startswith("held_") == held_out]
