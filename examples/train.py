"""Train n-gram, fixed-window and RNN models on a text file, and compare them on held-out lines.

python examples/train.py book.txt
"""

import argparse
import math
import sys

from rich.console import Console
from rich.progress import Progress

from lmref import Adam, neural, ngram
from lmref.models import Alphabet

UNKNOWN = "\N{REPLACEMENT CHARACTER}"
LONGEST, BATCH = 200, 32


def pieces(corpus):
    """A long line is cut up, since a batch is padded to its longest string."""
    return [line[start : start + LONGEST] for line in corpus for start in range(0, len(line), LONGEST)]


def fit(name, model, data, steps, bar):
    """Train for about this many steps, checking the validation loss after each pass."""
    data = data._replace(train=data.train[: steps * BATCH], validation=data.validation[:300])
    epochs, task = math.ceil(steps / math.ceil(len(data.train) / BATCH)), bar.add_task(name)

    def show(progress):
        bar.update(task, completed=progress.step, total=progress.steps)

    neural.train(
        model, data, optimiser=lambda: Adam(0.01), epochs=epochs, batch_size=BATCH, patience=10, callback=show
    )
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="UTF-8 text, one string a line")
    parser.add_argument("--words", action="store_true", help="model words, not characters")
    parser.add_argument("--steps", type=int, default=600, help="for each neural model (default: 600)")
    options = parser.parse_args()
    try:
        data = neural.split(pieces(ngram.read_corpus(options.file, characters=not options.words)))
        alphabet = Alphabet.of(data.train, unk=UNKNOWN)
        models = {
            f"trigram, {name}": ngram.fit(data.train, 3, name, unk=UNKNOWN)
            for name in ("laplace", "kneser_ney")
        }
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    networks = {
        "window of 5": neural.FixedWindow.random(alphabet, window=5, hidden=96, dtype="float32"),
        "rnn": neural.ElmanRNN.random(alphabet, width=32, hidden=96, dtype="float32"),
    }
    with Progress(console=Console(stderr=True), transient=True) as bar:
        models |= {
            name: fit(name, model, data, max(1, options.steps), bar) for name, model in networks.items()
        }
    sys.stdout.reconfigure(errors="backslashreplace")
    print(f"{'model':<22}{'perplexity':>10}   sample")
    for name, model in models.items():
        sample = (" " if options.words else "").join(
            model.sample(0, max_length=12 if options.words else 60).words
        )
        print(f"{name:<22}{model.perplexity(data.test):>10.2f}   {sample!r}")


if __name__ == "__main__":
    main()
