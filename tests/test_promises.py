"""What a release has offered or stored keeps working. Add to the fixtures; never change what is there."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

import lmcheck
from lmcheck.cli import main
from lmcheck.laws.registry import LAWS
from lmcheck.plugin import _OPTIONS
from lmcheck.views import json_report
from lmproofs.ledger import CLAIMS
from lmref import neural

FIXTURES = Path(__file__).parent / "fixtures"
MODULES = ["lmcheck", "lmcheck.strategies", "lmref", "lmref.exact.ngram"]
MODULES += [f"lmref.{name}" for name in ("estimation", "exact", "models", "neural", "ngram", "tightness")]


def arguments(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    return f"({', '.join(inspect.signature(value).parameters)})"


def public_surface():
    for module in map(importlib.import_module, MODULES):
        yield from (f"{module.__name__}.{name}{arguments(getattr(module, name))}" for name in module.__all__)
    for name, command in main.commands.items():
        yield from (f"lmcheck {name} {flag}" for parameter in command.params for flag in parameter.opts)
    yield from (f"pytest --lmcheck{suffix}" for suffix in _OPTIONS)
    yield from (f"law {name}" for name in sorted(LAWS))
    yield from (f"claim {name}" for name in sorted(CLAIMS))


def test_the_public_surface_is_the_one_promised():
    assert set(public_surface()) == set((FIXTURES / "public.txt").read_text().splitlines())


def test_a_format_1_case_replays(cli, ops):
    done = cli("replay", FIXTURES / "case-1.json", "--json", "-")
    assert [(r["subject"], r["status"]) for r in done.report["results"]] == [("naive", "failed")]


def test_a_format_1_baseline_is_honoured(cli, ops):
    done = cli(
        "run", ops, "--law", "matches_reference", "--baseline", FIXTURES / "baseline-1.json", "--json", "-"
    )
    assert [result["status"] for result in done.report["results"]] == ["expected"]


def test_a_report_has_every_key_of_format_1(ops):
    stored = json.loads((FIXTURES / "report-1.json").read_text())
    fresh = json.loads(json_report.render(lmcheck.check(ops, laws="matches_reference")))
    assert (fresh.keys() >= stored.keys(), fresh["results"][0].keys() >= stored["results"][0].keys()) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("name", "log_prob"), [("rnn-1.npz", -8.482439076103), ("window-1.npz", -6.912686950541)]
)
def test_a_format_1_model_gives_its_old_scores(name, log_prob):
    assert neural.load(FIXTURES / name).log_prob("abz") == pytest.approx(log_prob, abs=1e-9)
