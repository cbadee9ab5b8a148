"""Write the book's chapters, and any figure whose code has changed."""

from pathlib import Path

from lmcheck.study import law_files
from lmproofs import book, figures

FOLDER = Path(__file__).parent / "book"

if __name__ == "__main__":
    (FOLDER / "figures").mkdir(parents=True, exist_ok=True)
    for name, text in book.pages(law_files()).items():
        (FOLDER / name).write_text(text, encoding="utf-8")
    for name, run in book.FIGURES.items():
        path = FOLDER / "figures" / f"{name}.svg"
        if not path.exists() or figures.fingerprint(run) not in path.read_text(encoding="utf-8"):
            path.write_text(figures.svg(run), encoding="utf-8")
