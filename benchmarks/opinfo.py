"""Spoiled operators of torch's own OpInfo database, each against the operator itself. It needs `expecttest`."""

import argparse
import sys
import warnings
from collections import Counter
from itertools import cycle, islice

import torch
from common import row, table
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

from lmcheck import UsageError
from spoiling import SPOILERS, shows, status, with_spoiled_answer, with_spoiled_gradient

LAWS = {"matches_reference": with_spoiled_answer, "gradient": with_spoiled_gradient}
EXPECTED = {"right": ("passed", "warned", "skipped", "refused"), "spoiled": ("failed", "inconclusive")}


def call_of(info, dtype):
    """The operator as a function of its first tensor, with the largest of its first small samples."""
    torch.manual_seed(0)
    samples = [s for s in islice(info.sample_inputs("cpu", dtype), 12) if torch.is_tensor(s.input)]
    samples = [s for s in samples if s.input.layout == torch.strided and s.input.dtype == dtype]
    samples = [s for s in samples if 1 < s.input.numel() <= 2000]
    if not samples:
        return None
    sample = max(samples, key=lambda s: s.input.numel())

    def operator(x):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.to(x.dtype) if t.dtype == dtype else t, (sample.args, sample.kwargs)
        )
        return info.op(x.clone(), *args, **kwargs)

    return operator, (sample.input.contiguous(),)


def outcomes(info, dtype, spoilers):
    """Pairs of what was judged, "right" or "spoiled", and its status."""
    if (call := call_of(info, dtype)) is None:
        return
    right, inputs = call
    for law, spoiled in LAWS.items():
        if law == "gradient" and not info.supports_autograd:
            continue
        try:
            yield "right", status(right, right, inputs, law), law
            name = next(spoilers)
            if shows(right, wrong := spoiled(right, SPOILERS[name]), inputs, law):
                yield "spoiled", status(wrong, right, inputs, law), f"{law}, {name}"
        except UsageError:  # It draws random numbers, or answers with complex ones.
            yield "right", "refused", law
            return
        except (RuntimeError, TypeError):  # The spoiler does not apply to this answer.
            continue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    counts, spoilers, operators = {"right": Counter(), "spoiled": Counter()}, cycle(SPOILERS), set()
    for place, info in enumerate(op_db):
        dtype = (torch.float32, torch.bfloat16)[place % 2]
        dtype = dtype if dtype in info.dtypes else torch.float32
        if dtype not in info.dtypes or "empty" in info.name or (names and info.name not in names):
            continue
        for what, found, how in outcomes(info, dtype, spoilers):
            counts[what][found] += 1
            operators.add(info.full_name)
            if found not in EXPECTED[what]:
                print(f"{what} {info.full_name} in {dtype} ({how}): {found}", file=sys.stderr, flush=True)
    statuses = ("passed", "warned", "skipped", "inconclusive", "failed", "error", "refused")
    table(f"laws on {len(operators)} operators", *statuses)
    for what, seen in counts.items():
        row(what, *(seen[each] for each in statuses))


if __name__ == "__main__":
    main()
