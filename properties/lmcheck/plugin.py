"""The pytest plug-in. In a run that does not use lmcheck it adds its options, and imports and does nothing else."""

import json
import sys
from collections.abc import Generator
from dataclasses import asdict
from typing import Any

import pytest

_OPTIONS: dict[str, dict[str, Any]] = {
    "": {
        "action": "append",
        "default": [],
        "metavar": "TARGET",
        "help": "what `pytest properties/` checks (lmref)",
    },
    "-as": {"metavar": "KIND", "help": "the kind of an undecorated FILE.py:NAME"},
    "-array": {"metavar": "LIBRARY", "help": "its arrays: numpy, torch or jax"},
    "-declare": {
        "action": "append",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "a convention that it follows",
    },
    "-dtype": {"action": "append", "default": [], "metavar": "DTYPE", "help": "check this dtype only"},
    "-law": {"action": "append", "default": [], "metavar": "GLOB", "help": "check these laws only"},
    "-device": {"metavar": "DEVICE", "help": "the device of torch and JAX subjects"},
    "-seed": {"type": int, "default": 0, "metavar": "N", "help": "the seed of the random search"},
    "-max-examples": {"type": int, "metavar": "N", "help": "random inputs for each main law"},
    "-strict": {"action": "store_true", "help": "count warned and inconclusive as failures"},
    "-baseline": {"metavar": "FILE", "help": "known failures, which become xfails"},
    "-update-baseline": {"action": "store_true", "help": "record this run's failures in the baseline"},
    "-json": {"metavar": "FILE", "help": "write one JSON report"},
    "-html": {"metavar": "FILE", "help": "write one HTML report"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lmcheck")
    for suffix, settings in _OPTIONS.items():
        group.addoption(f"--lmcheck{suffix}", **settings)


def pytest_configure(config: pytest.Config) -> None:
    if any(
        config.getoption(f"lmcheck_{name}")
        for name in ("baseline", "update_baseline", "declare", "dtype", "law")
    ):
        from lmcheck import UsageError, options, testing

        try:
            options.declarations(config.getoption("lmcheck_declare"), None)
            testing.settings_of(config)
            testing.known_failures(config)
        except UsageError as error:
            pytest.exit(str(error), 2)
    config.pluginmanager.register(_Collector(config))


class _Collector:
    """Results ride on pytest's own reports, so that those of xdist workers reach the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.received: dict[str, str] = {}
        self.lines: list[str] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self.config.getoption("lmcheck_baseline"):
            from lmcheck import testing

            node.workerinput["lmcheck_baseline"] = list(testing.known_failures(self.config).values())

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if (check := _check_of(item)) is not None:
            check.config, check.result = self.config, None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call" and (check := _check_of(item)) is not None and check.result is not None:
            report.lmcheck = json.dumps(asdict(check.result))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "lmcheck"):
            self.received[report.nodeid] = report.lmcheck

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self.received or hasattr(self.config, "workerinput"):
            return
        from lmcheck import testing

        self.lines, status = testing.conclude(
            self.config, [json.loads(self.received[key]) for key in sorted(self.received)]
        )
        session.exitstatus = max(session.exitstatus, status)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.lines:
            terminalreporter.section("lmcheck")
            terminalreporter.write_line("\n".join(self.lines))


def _check_of(item: pytest.Item) -> Any:
    testing = sys.modules.get("lmcheck.testing")
    check = getattr(getattr(item, "callspec", None), "params", {}).get("check")
    return check if testing is not None and isinstance(check, testing.Check) else None
