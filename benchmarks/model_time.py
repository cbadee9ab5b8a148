"""The time and memory of checking a transformers model, and the share of that time spent inside it."""

import argparse
import resource
import time
from contextlib import contextmanager

from common import row, table

from lmcheck.api import plan
from lmcheck.runner.execution import Monitor, execute
from lmcheck.runner.reporting import report_of
from lmcheck.runner.tasks import Settings


class Stopwatch(Monitor):
    inside = 0.0

    @contextmanager
    def watch(self):
        start = time.perf_counter()
        yield
        self.inside += time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="hf:distilbert/distilgpt2")
    target, settings, stopwatch, start = (
        parser.parse_args().target,
        Settings(),
        Stopwatch(),
        time.perf_counter(),
    )
    tasks = plan([(target, None, {})], settings)
    loaded = time.perf_counter()
    report_of([execute(task, subject, settings, stopwatch) for task, subject in tasks], settings).assert_ok()
    checking, peak = time.perf_counter() - loaded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    table("target", "loading", "checking", "of which inside the model", "peak memory")
    row(
        target,
        f"{loaded - start:.0f} s",
        f"{checking:.0f} s",
        f"{stopwatch.inside / checking:.0%}",
        f"{peak:.1f} GiB",
    )
