"""Drawing a plot. This needs the extra `plot`."""

import base64
import hashlib
import inspect
import io
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from lmproofs import examples
from lmproofs.experiments.base import Plot


def survival(generator: np.random.Generator) -> Plot:
    """A tight, a borderline and a leaking model, each with one symbol."""
    models = {
        "tight: a bounded state": examples.one_symbol(lambda t: min(t, 2)),
        "borderline, and tight: log t": examples.log_growth(1),
        "leaking: 2 log t": examples.log_growth(2),
    }
    curves = {name: np.cumprod(1 - np.array(examples.hazards(model, 1000))) for name, model in models.items()}
    curves = {name: np.where(alive > 1e-5, alive, np.nan) for name, alive in curves.items()}
    return Plot("length T", "chance of not having stopped", range(1, 1001), curves, True, "xy")


def fingerprint(run: Callable[..., Plot]) -> str:
    """Stands in a figure for the code that made it. Its pixels would differ from one machine to the next."""
    return hashlib.sha256("".join(inspect.getsource(run).split()).encode()).hexdigest()[:16]


def svg(run: Callable[[np.random.Generator], Plot]) -> str:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    plot, figure, text = (
        run(np.random.default_rng(0)),
        Figure((6.4, 3.4), layout="constrained"),
        io.StringIO(),
    )
    axes: Any = figure.subplots()
    for (name, values), style in zip(plot.curves.items(), ("-", "--", "-."), strict=False):
        axes.plot(plot.x, values, style, marker="o" * (len(plot.x) < 15), markersize=4, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label, **{f"{axis}scale": "log" for axis in plot.logarithmic})
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "lmproofs"}):
        figure.savefig(
            text, format="svg", metadata={"Date": None, "Creator": None, "Identifier": fingerprint(run)}
        )
    return text.getvalue()


def embedded(run: Callable[[np.random.Generator], Plot]) -> str:
    """A Markdown image that holds its own picture."""
    if find_spec("matplotlib") is None:
        return 'To see the plot, run `pip install ".[plot]"` in a clone of lmcheck.'
    return (
        f"![The experiment's plot](data:image/svg+xml;base64,{base64.b64encode(svg(run).encode()).decode()})"
    )
