"""N-gram speed beside NLTK and KenLM, on a corpus with one string a line. This needs `pip install kenlm`."""

import argparse
import math
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import kenlm
import numpy as np
from common import best_times, row, table
from nltk.lm import KneserNeyInterpolated
from nltk.lm.preprocessing import padded_everygram_pipeline

from lmref import ngram

fit = partial(ngram.fit, order=3, smoothing="kneser_ney", unk="<unk>")


def against_nltk(corpus, scoring_time):
    models = []

    def their_fit():
        models.append(KneserNeyInterpolated(3, discount=0.75))
        models[-1].fit(*padded_everygram_pipeline(3, corpus))

    (ours,), (theirs,) = best_times(partial(fit, corpus)), best_times(their_fit, rounds=1)
    row("fitting", "NLTK", f"{theirs / ours:.0f} times as fast")
    words = max(corpus[:20], key=len)
    (theirs,) = best_times(
        lambda: [models[0].score(words[t], words[t - 2 : t]) for t in range(2, len(words))], rounds=1
    )
    row(
        "Kneser-Ney scoring, per token",
        "NLTK",
        f"{theirs / (len(words) - 2) / scoring_time:,.0f} times as fast",
    )


def against_kenlm(corpus, model):
    lines = [" ".join(words) for words in corpus]
    with tempfile.TemporaryDirectory() as folder:
        ngram.write_arpa(model, path := Path(folder, "model.arpa"))
        peer = kenlm.Model(str(path))
    ours, theirs = best_times(partial(model.token_log_probs, corpus), lambda: list(map(peer.score, lines)))
    row("scoring the corpus", "KenLM", f"{ours / theirs:.1f} times the time")
    unseen = [words[::-1] for words in corpus[:2000]]
    scores = [score for words in unseen for score, *_ in peer.full_scores(" ".join(words))]
    gap = np.abs(model.token_log_probs(unseen) / math.log(10) - scores).max()
    row("a file that we wrote, on reversed lines", "KenLM", f"scores differ by at most {gap:.0e}")
    return ours / sum(len(words) + 1 for words in corpus)


def growth(corpus):
    # Each copy renames another tenth of the words, so that the model grows too.
    words = sorted(set().union(*corpus))
    renamed = [{word: f"{word}{n}" for word in words[n::10]} for n in range(10)]
    tenfold = [[names.get(word, word) for word in line] for names in renamed for line in corpus]
    once, ten_times = best_times(partial(fit, corpus), partial(fit, tenfold), rounds=3)
    tracemalloc.start()
    fit(tenfold)
    row(
        "fitting ten times the corpus",
        "itself",
        f"{ten_times / once:.1f} times the time, {tracemalloc.get_traced_memory()[1] >> 20} MiB",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    text = ngram.read_corpus(parser.parse_args().corpus)
    table("what", "peer", "ratio")
    against_nltk(text, against_kenlm(text, fit(text)))
    growth(text)
