"""Answers and arguments as trees: nested tuples, lists and dicts, with arrays at the leaves."""

from collections.abc import Callable, Mapping
from typing import Any


def leaves(tree: object, path: str = "") -> dict[str, Any]:
    """Each leaf by the subscripts that reach it. A tree that is just one leaf has the path "".

    >>> leaves((1.5, {"w": 2.5}))
    {'[0]': 1.5, "[1]['w']": 2.5}
    """
    if isinstance(tree, Mapping):
        branches = list(tree.items())
    elif isinstance(tree, list | tuple):
        branches = list(enumerate(tree))
    else:
        return {} if tree is None else {path: tree}
    return {at: leaf for key, branch in branches for at, leaf in leaves(branch, f"{path}[{key!r}]").items()}


def with_leaves(tree: object, new: Mapping[str, object], path: str = "") -> Any:
    """A copy of the tree in which the leaves at these paths are replaced. A named tuple stays one."""
    if isinstance(tree, Mapping):
        return {key: with_leaves(branch, new, f"{path}[{key!r}]") for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [with_leaves(branch, new, f"{path}[{key}]") for key, branch in enumerate(tree)]
        return branches if isinstance(tree, list) else getattr(tree, "_make", tuple)(branches)
    return new.get(path, tree)


def map_leaves(function: Callable[[Any], object], tree: object) -> Any:
    return with_leaves(tree, {path: function(leaf) for path, leaf in leaves(tree).items()})


def argument_leaves(arguments: Mapping[str, object]) -> dict[str, Any]:
    """The leaves of a call's arguments, with paths such as "x" and "params['bias']"."""
    return {path: leaf for name, value in arguments.items() for path, leaf in leaves(value, name).items()}


def with_argument_leaves(arguments: Mapping[str, object], new: Mapping[str, object]) -> dict[str, Any]:
    return {name: with_leaves(value, new, name) for name, value in arguments.items()}
