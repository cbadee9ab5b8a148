"""Faults caught, by class, beside torch.testing.assert_close on normal draws."""

import argparse
import sys
from collections import Counter, defaultdict

import numpy as np
import torch
from common import row, table

import zoo
from lmcheck.api import plan
from lmcheck.core.errors import Fault, NotAsked, Skip
from lmcheck.kinds.function import FunctionKind
from lmcheck.kinds.registry import KINDS
from lmcheck.runner.execution import Execution, Monitor, quietly
from lmcheck.runner.tasks import Settings
from lmcheck.strategies.recipe import Recipe
from zoo.judging import false_alarms, first_finding
from zoo.registry import FAULT_CLASSES


def peer_objects(specimen):
    """The usual test: normal draws of two small shapes, each option tried alone, and the default tolerances."""
    settings = Settings(laws=["matches_reference"])
    for task, subject in plan([(specimen.function, specimen.kind, specimen.declared)], settings):
        probe = Execution(task, subject, settings, Monitor()).probe
        options = [(), *(((name, probe.choices[name][1]),) for name in subject.keywords)]
        recipes = [
            Recipe((4,), width, settings=o, seed=seed)
            for width in (10, 64)
            for o in options
            for seed in range(5)
        ]
        try:
            with quietly():
                probe.prepare()
                for recipe in recipes:
                    compare(probe, recipe)
        except (AssertionError, Fault):
            return True
        except Skip:
            continue
    return False


def compare(probe, recipe):
    try:
        got = probe(**probe.build(recipe)).value
    except NotAsked:
        return
    dtype = getattr(torch, probe.precision.name)
    torch.testing.assert_close(*(torch.from_numpy(np.array(a, float)).to(dtype) for a in (got, probe.exact)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--held-out", action="store_true", help="the set that was written after the laws")
    options = parser.parse_args()
    counts = defaultdict(Counter)
    for specimen in zoo.specimens(held_out=options.held_out):
        if specimen.fault is None:
            flagged = bool(false_alarms(specimen))
        else:
            flagged = all(first_finding(specimen, seed=seed) for seed in range(options.seeds))
        if flagged == (specimen.fault is None):
            print(f"misjudged: {specimen.name}", file=sys.stderr)
        comparable = isinstance(KINDS[specimen.kind], FunctionKind)
        seen = {
            "all": 1,
            "ours": flagged,
            "comparable": comparable,
            "peer": comparable and peer_objects(specimen),
        }
        for group in [specimen.fault, "**all faults**"] if specimen.fault else ["**right implementations**"]:
            counts[group].update({name: int(value) for name, value in seen.items()})
    table("class", "lmcheck flags", "`assert_close` flags, of the array functions")
    for group in filter(counts.get, [*FAULT_CLASSES, "**all faults**", "**right implementations**"]):
        row(
            group, "{ours} of {all}".format(**counts[group]), "{peer} of {comparable}".format(**counts[group])
        )


if __name__ == "__main__":
    main()
