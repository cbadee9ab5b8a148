"""The time and memory of checking transformers models, and the share of the CPU time spent inside them."""

import argparse
import resource
import sys
from contextlib import contextmanager
from time import perf_counter, process_time

from common import row, table

from lmcheck.api import plan
from lmcheck.runner.execution import Monitor, execute
from lmcheck.runner.reporting import report_of
from lmcheck.runner.tasks import Settings


class Stopwatch(Monitor):
    inside = 0.0

    @contextmanager
    def watch(self):
        start = process_time()
        yield
        self.inside += process_time() - start


def measure(target):
    settings, stopwatch, results, start = Settings(), Stopwatch(), [], process_time()
    tasks = plan([(target, None, {})], settings)
    loaded, clock = process_time(), perf_counter()
    for task, subject in tasks:
        began = process_time()
        results.append(execute(task, subject, settings, stopwatch))
        print(
            f"{task.law}: {results[-1].status}, {process_time() - began:.1f} s", file=sys.stderr, flush=True
        )
    report_of(results, settings).assert_ok()
    checking, peak = process_time() - loaded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    inside = stopwatch.inside / checking
    times = (loaded - start, checking, perf_counter() - clock)
    return target, *(f"{seconds:.0f} s" for seconds in times), f"{inside:.0%}", f"{peak:.1f} GiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["hf-tiny:llama", "hf:distilbert/distilgpt2"])
    rows = [measure(target) for target in parser.parse_args().targets]
    table(
        "target",
        "loading, CPU",
        "checking, CPU",
        "checking, elapsed",
        "inside the model",
        "peak memory so far",
    )
    for cells in rows:
        row(*cells)
