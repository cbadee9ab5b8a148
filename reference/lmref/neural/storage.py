"""Saved models: an npz archive of the weights, with a JSON header. Nothing is pickled."""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np

from lmref._files import replacing
from lmref.models.alphabet import Alphabet
from lmref.neural.networks import ElmanRNN, FixedWindow, Network

FORMAT = 1
_MODELS: dict[str, type[Network]] = {"rnn": ElmanRNN, "window": FixedWindow}


def save(model: Network, path: str | os.PathLike[str]) -> None:
    """Write an `ElmanRNN` or a `FixedWindow` atomically."""
    header = {
        "format": FORMAT,
        "model": {cls: name for name, cls in _MODELS.items()}[type(model)],
        "symbols": model.alphabet.symbols,
        "unk": model.alphabet.unk,
        "settings": model.settings(),
    }
    arrays: dict[str, Any] = {"header": json.dumps(header), **model.params}
    with replacing(path) as stream:
        np.savez(stream, **arrays)


def load(path: str | os.PathLike[str]) -> Network:
    """Read what `save` wrote."""
    with open(path, "rb") as stream:
        try:
            arrays = dict(np.lib.npyio.NpzFile(stream, allow_pickle=False))
            header = json.loads(str(arrays.pop("header")))
            if header["format"] != FORMAT:
                raise ValueError(f"it has format {header['format']!r}, and this release reads {FORMAT}")
            alphabet = Alphabet(header["symbols"], unk=header["unk"])
            model = _MODELS[header["model"]](alphabet, arrays, **header["settings"])
            model.next_probs([])
        except (
            ValueError,
            LookupError,
            TypeError,
            EOFError,
            MemoryError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise ValueError(f"{path} cannot be read as a saved model: {error}") from None
    return model
