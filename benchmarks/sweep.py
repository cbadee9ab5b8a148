"""Check a tiny random model of many architectures, and say whether each one's head earns a certificate."""

import argparse
import sys

from common import row, table

import lmcheck

ARCHITECTURES = """
    gpt2 gpt_neo gpt_neox gptj gpt_bigcode codegen opt bloom falcon mpt xglm biogpt llama mistral mixtral qwen2
    qwen3 qwen2_moe gemma gemma2 gemma3_text phi phi3 stablelm starcoder2 olmo olmo2 cohere granite deepseek_v3
    bart mamba mamba2 falcon_mamba bert roberta distilbert albert electra
"""


def verdict(target):
    try:
        return lmcheck.tightness(target).verdict
    except lmcheck.UsageError:
        return ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES.split())
    table("architecture", "passed", "skipped", "other results", "tightness")
    for name in parser.parse_args().architectures:
        report = lmcheck.check(f"hf-tiny:{name}")
        others = [f"{r.status}: {r.law}" for r in report.results if r.status not in ("passed", "skipped")]
        row(
            name,
            report.counts["passed"],
            report.counts["skipped"],
            ", ".join(others),
            verdict(f"hf-tiny:{name}"),
        )
        if others:
            print(report, file=sys.stderr)
