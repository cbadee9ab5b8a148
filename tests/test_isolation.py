"""The command line survives its subjects."""

import json
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

SUBJECT = """
    import ctypes, os, pathlib, time
    import lmcheck, lmref

    @lmcheck.subject("entropy", dtypes=["float64"])
    def unruly(p):
        print("from Python")
        os.write(1, b"from C")
        if p.shape[-1] == 4096:
            {action}
        return lmref.entropy(p)
"""
LAWS = ("--law", "matches_reference", "--law", "uniform_is_largest", "--json", "-")


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("while True: pass", "within 2 s"),
        ("ctypes.string_at(0)", "signal 11"),
        ("os._exit(0)", "exit status 0"),
    ],
)
def test_a_hang_or_a_crash_costs_one_result(cli, write, action, words):
    done = cli("run", write("unruly.py", SUBJECT.format(action=action)), "--timeout", "2", *LAWS)
    stopped, other = done.report["results"]
    assert (done.returncode, stopped["status"], other["status"]) == (1, "failed", "passed")
    assert words in stopped["message"]
    assert json.loads(Path(stopped["case"]).read_text())["inputs"]["p"]["array"]["shape"][-1] == 4096
    assert cli("replay", stopped["case"], "--timeout", "2").returncode == 1


def test_ctrl_c_keeps_the_results_so_far(write):
    write("unruly.py", SUBJECT.format(action="pathlib.Path('stuck').touch(); time.sleep(100)"))
    options = ("unruly.py", "--law", "matches_reference", "--dtype", "float64")
    write("first.py", "import lmcheck, lmref\nf = lmcheck.subject('logsumexp')(lmref.logsumexp)")
    command = [sys.executable, "-m", "lmcheck", "run", "first.py", *options, "--json", "report.json"]
    # A job in the background of a shell inherits an ignored SIGINT.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, preexec_fn=heed
    ) as process:
        while not Path("stuck").exists() and process.poll() is None:
            time.sleep(0.1)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
    report = json.loads(Path("report.json").read_text())
    assert (process.returncode, report["interrupted"]) == (2, True)
    assert [result["status"] for result in report["results"]] == ["passed"]


def test_two_runs_in_one_folder_keep_each_others_files(ops):
    def start(law):
        options = [
            "--law",
            law,
            "--baseline",
            "known.json",
            "--update-baseline",
            "--workers",
            "2",
            "--json",
            "-",
        ]
        return subprocess.Popen(
            [sys.executable, "-m", "lmcheck", "run", ops, *options], stdout=subprocess.PIPE
        )

    reports = [
        json.loads(process.communicate()[0]) for process in [start("matches_reference"), start("normalised")]
    ]
    assert all(json.loads(Path(report["results"][0]["case"]).read_text()) for report in reports)
    assert len(json.loads(Path("known.json").read_text())["failures"]) == 2
