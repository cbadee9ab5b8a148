"""A claim's page, as Markdown or as plain text. Both are made from the same blocks."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from lmproofs.derivation import Line
from lmproofs.derivations import DERIVATIONS
from lmproofs.experiments import EXPERIMENTS
from lmproofs.formulas import printing
from lmproofs.ledger import CLAIMS, Claim
from lmproofs.misstatements import MISSTATEMENTS

STATUS_WORDS = {
    "definition": "a definition",
    "holds": "holds",
    "conditional": "holds under the conditions given",
    "false": "often misstated",
    "empirical": "observed, not proved",
}
_RELATIONS = {":=": "=", "≤": r"\le", "≥": r"\ge"}
#: The most characters of text that one display is to stand for.
_LONGEST = 76


class Block(NamedTuple):
    """A sentence with a bold lead or a closing mark, and the formulas that go under it."""

    sort: Literal["plain", "aside"]
    lead: str
    words: str
    mark: str = ""
    lines: Sequence[Line] = ()


def as_markdown(claim: Claim) -> str:
    parts = []
    for block in _blocks(claim):
        sentence = " ".join(
            filter(
                None,
                (
                    block.lead and f"**{block.lead}**",
                    escaped(block.words),
                    block.mark and f"*({block.mark})*",
                ),
            )
        )
        parts.append(f"> {sentence}" if block.sort == "aside" else sentence)
        parts += [f"```math\n{display}\n```" for display in _displays(block.lines)]
    return re.sub(r"(?m)^(> .*)\n\n(?=> )", "\\1\n>\n", "\n\n".join(parts))


def as_text(claim: Claim) -> str:
    parts = []
    for block in _blocks(claim):
        sentence = " ".join(filter(None, (block.lead, block.words, block.mark and f"[{block.mark}]")))
        formulas = [f"      {_text(line)}" for line in block.lines]
        parts.append(
            "\n".join([textwrap.fill(sentence, 100, initial_indent="  ", subsequent_indent="  "), *formulas])
        )
    return "\n\n".join(parts)


def escaped(words: str) -> str:
    return re.sub(r"([*_<\\])", r"\\\1", words).replace("\\< ", "< ")


def _blocks(claim: Claim) -> Iterator[Block]:
    if wrong := MISSTATEMENTS.get(claim.id):
        yield Block("aside", "Common misstatement.", wrong.tempting)
        yield Block("aside", "Counterexample.", wrong.worked)
    yield Block("plain", "The right form." if wrong else "", claim.statement)
    lines, steps = DERIVATIONS[claim.id].lines if claim.id in DERIVATIONS else [], 0
    for place, line in enumerate(lines):
        if line.why:
            steps += line.sort is not None
            end = next((n for n in range(place + 1, len(lines)) if lines[n].why), len(lines))
            lead = f"Step {steps}." if line.sort else "Set-up." if not place else ""
            yield Block(
                "plain", lead, line.why, line.mark, [each for each in lines[place:end] if each.relation]
            )
    if shown := EXPERIMENTS.get(claim.id):
        shared = f"See the experiment under “{CLAIMS[shown.first_claim].title}”."
        yield Block(
            "plain",
            "A demonstration, not a proof.",
            shown.description if shown.first_claim == claim.id else shared,
        )


def _text(line: Line) -> str:
    left = "" if line.continues else printing.text(line.left)
    relation = f"{line.relation.removeprefix(':')} {printing.text(line.right)}"
    return (
        f"{left}\n        {relation}" if left and len(left + relation) > 90 else f"{left or ' '} {relation}"
    )


def _displays(lines: Sequence[Line]) -> list[str]:
    """Short definitions share a display, and a long equation takes two."""
    sides = [
        (printing.latex(n.left), f"{_RELATIONS.get(n.relation, n.relation)} {printing.latex(n.right)}")
        for n in lines
    ]
    if sum(len(printing.text(n.left) + printing.text(n.right)) for n in lines) <= _LONGEST:
        joined = [
            rf"\qquad {right}" if n.continues else f"{left} {right}"
            for n, (left, right) in zip(lines, sides, strict=True)
        ]
        return [r", \qquad ".join(joined)] if joined else []
    if len(lines) > 1:
        return [display for line in lines for display in _displays([line])]
    return [sides[0][0]] * (not lines[0].continues) + [rf"\qquad {sides[0][1]}"]
