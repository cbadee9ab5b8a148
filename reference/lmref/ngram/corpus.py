"""Plain-text corpora."""

import os
import sys
from pathlib import Path


def read_corpus(path: str | os.PathLike[str], *, characters: bool = False) -> list[list[str]]:
    """One string for each line of a UTF-8 file that is not blank: its words, or its characters.

    Blanks at the ends of a line are dropped, and a run of them inside it counts as one space.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    lines = filter(None, map(str.split, text.split("\n")))
    corpus = [list(" ".join(words) if characters else map(sys.intern, words)) for words in lines]
    if not corpus:
        raise ValueError(f"{path} is empty; a corpus needs at least one line of text")
    return corpus
