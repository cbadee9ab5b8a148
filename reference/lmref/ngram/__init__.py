"""N-gram models: fitting with six smoothings, ARPA files and plain-text corpora."""

from lmref.ngram.arpa import ArpaError, read_arpa, write_arpa
from lmref.ngram.corpus import read_corpus
from lmref.ngram.model import NGramModel
from lmref.ngram.smoothing import fit

__all__ = ["ArpaError", "NGramModel", "fit", "read_arpa", "read_corpus", "write_arpa"]
