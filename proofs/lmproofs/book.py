"""The book as Markdown files, which read on a code host as they are."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import lmref
from lmproofs import figures
from lmproofs.derivation import SORTS
from lmproofs.derivations import DERIVATIONS
from lmproofs.experiments import EXPERIMENTS
from lmproofs.ledger import CHAPTERS, CLAIMS, Chapter, Claim
from lmproofs.misstatements import MISSTATEMENTS
from lmproofs.pages import STATUS_WORDS, as_markdown

#: For each claim, the laws that cite it: their ids, and their files within the repository.
Laws = Mapping[str, Sequence[tuple[str, str]]]
FIGURES = {each.name: each.run for each in EXPERIMENTS.values()} | {"survival": figures.survival}
_GENERATED = "<!-- Made by `make book` from proofs/lmproofs. Edit it there. -->"
_MOST_LAWS = 4


def pages(laws: Laws) -> dict[str, str]:
    """Each file's name and text."""
    parts = {"README.md": _contents()} | {
        f"{c.slug}.md": _chapter(n, c, laws) for n, c in enumerate(CHAPTERS, 1)
    }
    return {name: "\n\n".join([*each, _GENERATED]) + "\n" for name, each in parts.items()}


def _contents() -> Iterator[str]:
    steps = Counter(line.sort for derivation in DERIVATIONS.values() for line in derivation.lines)
    closed_forms = sum(len(derivation.closed_forms) for derivation in DERIVATIONS.values())
    yield "# The foundations of language models, checked"
    yield (
        f"This book runs from vectors to training in {len(CLAIMS)} claims. It assumes some calculus and probability. "
        f"{len(DERIVATIONS)} claims are derived step by step, "
        f"{len(MISSTATEMENTS)} come with a tempting false form, and "
        f"{len(FIGURES) - 1} experiments show what is only observed. "
        "`lmcheck explain ID` prints any claim in a terminal."
    )
    yield "\n".join(
        f"{n}. [{c.title}]({c.slug}.md): {'; '.join(s.title[0].lower() + s.title[1:] for s in c.sections)}"
        for n, c in enumerate(CHAPTERS, 1)
    )
    yield "## How far to trust a step"
    meanings = (
        "SymPy proved it with the sizes left as symbols, or there is no size in it.",
        "SymPy proved it for all values of the variables, at those sizes only.",
        "No machine has checked it. Read it as you would any proof.",
    )
    rows = (
        f"| {words} | {steps[sort]} | {meaning} |"
        for (sort, words), meaning in zip(SORTS.items(), meanings, strict=True)
    )
    yield "\n".join(["| mark | steps | meaning |", "|---|--:|---|", *rows])
    yield (
        "A formula is printed from the same text that is checked, and an undecided answer counts as a failure. "
        f"{closed_forms} closed forms are also evaluated against `lmref.exact`, to 40 places. "
        "`pytest proofs/` checks it all."
    )
    yield "## Notation"
    yield (
        "Σ is the alphabet; bos and eos mark the start and the end of a string. A sum with no limits runs from 1 to D. "
        "τ is the temperature, logarithms are natural, and δᵢₖ is 1 if i = k and 0 otherwise. An index that is not "
        "summed over stands for any place in its range. Quantities inside a logarithm, "
        "or under a fraction bar, are taken "
        "to be where these are defined."
    )


def _chapter(number: int, chapter: Chapter, laws: Laws) -> Iterator[str]:
    yield from (f"# {number}. {chapter.title}", chapter.opening)
    for section in chapter.sections:
        yield from (f"## {section.title}", section.prose)
        for claim in section.claims:
            yield from (
                f"### {claim.title}",
                f"`{claim.id}` · {STATUS_WORDS[claim.status]}",
                as_markdown(claim),
            )
            if (shown := EXPERIMENTS.get(claim.id)) and shown.first_claim == claim.id:
                yield f"![The plot of the experiment just described](figures/{shown.name}.svg)"
            if claim.id == "tight.sharp":
                yield "![Survival against length, for a tight, a borderline and a leaking model](figures/survival.svg)"
            yield from filter(None, [_links(claim, laws.get(claim.id, ()))])
    following = CHAPTERS[number : number + 1]
    yield " · ".join(["[Contents](README.md)", *(f"Next: [{c.title}]({c.slug}.md)" for c in following)])


def _links(claim: Claim, laws: Sequence[tuple[str, str]]) -> str:
    parts = []
    if claim.code:
        module = inspect.getmodule(reduce(getattr, claim.code.split("."), lmref))
        assert module is not None
        parts.append(f"Code: [`lmref.{claim.code}`](../../reference/{module.__name__.replace('.', '/')}.py).")
    if laws:
        links = ", ".join(f"[`{name}`](../../{file})" for name, file in laws[:_MOST_LAWS])
        more = f" and {len(laws) - _MOST_LAWS} more" * (len(laws) > _MOST_LAWS)
        parts.append(f"Law{'s' * (len(laws) > 1)}: {links}{more}.")
    commands = [f"`lmcheck run --law {claim.id}`"] * bool(laws)
    commands += [f"`pytest proofs/ -k {claim.id}`"] * any(
        claim.id in each for each in (DERIVATIONS, EXPERIMENTS, MISSTATEMENTS)
    )
    parts += [f"Run: {' or '.join(commands)}."] * bool(commands)
    return f"<sub>{' '.join(parts)}</sub>" if parts else ""
