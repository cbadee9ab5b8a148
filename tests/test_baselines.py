"""CI fails only on new findings."""

import json
from pathlib import Path

import pytest

RUN = ("run", "ops.py", "--baseline", "known.json", "--json", "-", "--law", "matches_reference")


def statuses(done):
    return done.returncode, [result["status"] for result in done.report["results"]]


def test_a_baseline_follows_a_fault_until_it_is_mended(cli, ops):
    assert statuses(cli(*RUN, "--update-baseline")) == (0, ["expected"])
    assert statuses(cli(*RUN, "--seed", "7", "--law", "normalised")) == (1, ["expected", "failed"])

    Path(ops).write_text(Path(ops).read_text().replace("return np.exp(x) /", "return stable(x)  #"))
    mended = cli(*RUN)
    assert statuses(mended) == (0, ["passed"])
    assert "stale" in mended.stderr
    cli(*RUN, "--update-baseline")
    assert json.loads(Path("known.json").read_text())["failures"] == []


def test_a_known_input_that_fails_in_a_new_way_is_a_new_finding(cli, ops):
    cli(*RUN, "--update-baseline")
    Path(ops).write_text(Path(ops).read_text().replace("return np.exp(x) /", "raise KeyError  #"))
    assert statuses(cli(*RUN)) == (1, ["failed"])


@pytest.mark.parametrize("text", ["{", '{"format": 2, "failures": []}', '{"format": 1, "failures": [{}]}'])
def test_a_baseline_that_cannot_be_read_is_not_overwritten(cli, ops, write, text):
    write("known.json", text)
    assert cli(*RUN, "--update-baseline").returncode == 2
    assert Path("known.json").read_text() == text
