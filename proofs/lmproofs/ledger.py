"""The claims, in the order of a course. Their text lives in course/."""

import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Literal, NamedTuple

Status = Literal["definition", "holds", "conditional", "false", "empirical"]


@dataclass(frozen=True)
class Claim:
    """`statement` is always true. The status "false" marks a claim that is often put in a false form.

    `code` names what implements it, within lmref.
    """

    id: str
    title: str
    status: Status
    statement: str
    code: str | None = None


class Section(NamedTuple):
    title: str
    prose: str
    claims: list[Claim]


class Chapter(NamedTuple):
    slug: str
    title: str
    opening: str
    sections: list[Section]


def _chapter(slug: str, text: str) -> Chapter:
    stored = tomllib.loads(text)
    sections = [
        Section(
            each["title"],
            each["prose"].strip(),
            [Claim(name, **fields) for name, fields in each["claims"].items()],
        )
        for each in stored["sections"]
    ]
    return Chapter(slug, stored["title"], stored["opening"].strip(), sections)


CHAPTERS = [
    _chapter(file.name.removesuffix(".toml"), file.read_text(encoding="utf-8"))
    for file in sorted(resources.files("lmproofs").joinpath("course").iterdir(), key=lambda file: file.name)
]
CLAIMS = {claim.id: claim for chapter in CHAPTERS for section in chapter.sections for claim in section.claims}
