"""The weights that two torch models share, changed alike in both for the length of a comparison."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from lmcheck.adapters.torch_network import Network, address, tensors_read
from lmcheck.adapters.weight_matches import (
    Match,
    by_name,
    by_place,
    by_value,
    is_constant,
    is_derived,
    laid_out,
    matches_of,
)
from lmcheck.core.errors import Skip
from lmcheck.core.precision import Array

#: Two gradients that differ by less than this share of their norm belong to the same weight.
_SAME = 1e-3
#: A gradient under this share of the largest is rounding, or is hidden behind a weight of 0.
_SILENT = 1e-5
#: A larger gradient is kept only as its products with two random vectors.
_MOST_ENTRIES = 2**16


class PairedWeights:
    """Pairs varied weights by their values, and constant ones by their names, their places or their gradients.

    Of a `costly` pair only the constant weights are perturbed, so that no copy of a model is made.
    """

    def __init__(self, a: Network, b: Network, *, seed: int, costly: bool) -> None:
        self._networks, self._seed, self._costly = {"A": a, "B": b}, seed, costly
        self._constant = {
            side: {name: tensor for name, tensor in network.weights.items() if is_constant(tensor)}
            for side, network in self._networks.items()
        }
        self.has_constants = bool(self._constant["A"])
        self.padding_ids = a.padding_ids | b.padding_ids
        self.unread: list[str] = []
        self._matches: list[Match] = []

    @property
    def paired(self) -> list[str]:
        return [name for match in self._matches for name in match.a]

    @property
    def unpaired(self) -> list[str]:
        return list(self._without("A", self._matches))

    @property
    def transposed(self) -> list[str]:
        return [
            match.name
            for match in self._matches
            if self._verbatim and match.b[match.name] and self._is_constant(match)
        ]

    def pair(self, forward: Callable[[str], Any], agree: Callable[[], bool], ids: Array) -> None:
        a, b = (network.weights for network in self._networks.values())
        if self._verbatim:
            self._matches = self._verbatim
        else:
            varied = [{n: x[n] for n in x if n not in self._constant[s]} for s, x in (("A", a), ("B", b))]
            self._matches = by_value(*varied) + list(filter(self._is_constant, by_place(a, b)))
        cached = self._cached(forward)
        self._matches = [m for m in self._matches if cached.isdisjoint(_members(m))]
        placed = list(filter(self._is_constant, self._matches))
        if placed and not agree():
            self._matches = [match for match in self._matches if match not in placed]
        else:
            placed = []
        self._pair_by_gradients(placed, cached, ids)

    @contextmanager
    def perturbed(self) -> Iterator[None]:
        with torch.inference_mode(False):
            tensors = self._replacements()
        a, b = self._networks.values()
        with a.holding(tensors), b.holding(tensors):
            yield

    def gradients(self, side: str, ids: Array) -> tuple[Array, dict[str, Array]]:
        found: dict[str, Array] = {}

        def add(match: Match, transposed: bool, gradient: Any) -> None:
            summary = _summary(laid_out(gradient, match.values, transposed=transposed))
            found[match.name] = found.get(match.name, 0) + summary

        hooks = {
            name: partial(add, match, transposed)
            for match in self._matches
            for name, transposed in (match.b if side == "B" else dict.fromkeys(match.a, False)).items()
        }
        return self._backward(side, ids, hooks), found

    @cached_property
    def _verbatim(self) -> list[Match]:
        """The matches, if both models have the same state dict."""
        a, b = (network.weights for network in self._networks.values())
        found = by_name(a, b) if a.keys() == b.keys() else []
        return found if len(found) == len(a) else []

    def _is_constant(self, match: Match) -> bool:
        return match.name in self._constant["A"]

    def _without(self, side: str, matches: Sequence[Match]) -> dict[str, Any]:
        taken = {member for match in matches for member in _members(match)}
        return {name: x for name, x in self._networks[side].weights.items() if (side, name) not in taken}

    def _replacements(self) -> dict[int, Any]:
        """Return a new parameter for each weight's id, so that the user's own get no gradient and run no hook."""
        a, b = self._networks.values()
        tensors = {id(old): _like(old, old.detach()) for old in (*a.weights.values(), *b.weights.values())}
        for match in self._matches:
            new = (
                match.values if self._costly and not self._is_constant(match) else match.perturbed(self._seed)
            )
            for side, name in _members(match):
                old = self._networks[side].weights[name]
                tensors[id(old)] = _like(old, laid_out(new, old, transposed=side == "B" and match.b[name]))
        for match in by_name(a.buffers, b.buffers):  # A cast of a model rounds its rotary frequencies too.
            for old in a.buffers[match.name], b.buffers[match.name]:
                cast = match.values.to(old)
                if not match.b[match.name] and cast.shape == old.shape and not torch.equal(cast, old):
                    tensors[id(old)] = cast
        return tensors

    def _cached(self, forward: Callable[[str], Any]) -> set[tuple[str, str]]:
        """Return the weights of which a model uses a copy that it made earlier, and that would go stale."""
        unread, held = {}, {}
        for side, network in self._networks.items():
            forward(side)  # A copy may be made at the first call.
            with self.perturbed():
                now = {name: x for name, x in network.root.named_parameters() if name in network.weights}
                # Where the memory is still the user's, a view of it may be an old one.
                keys = {
                    n: id(x) if address(x) == address(network.weights[n]) else address(x)
                    for n, x in now.items()
                }
                read = [(x, {id(x), address(x)}) for x in tensors_read(partial(forward, side))]
                seen, own = set().union(*(each for _, each in read)), set(map(address, now.values()))
                unread[side] = {name: network.weights[name] for name in now if keys[name] not in seen}
                held[side] = [x for x, _ in read if address(x) not in own]
        cached = set()
        for side, other in ("AB", "BA"):
            spare = [*unread[side].values(), *self._without(other, self._matches).values()]
            copies = [x for x in held[side] if any(_may_hold(x, matrix) for matrix in spare)]
            reads_none = len(unread[side]) == len(self._networks[side].weights)
            for name, weight in unread[side].items():
                is_varied = name not in self._constant[side] or weight.numel() == 1
                is_merged = name.startswith(self._networks[side].merged)
                if reads_none or is_varied or is_merged or _may_be_folded(weight, held[side], copies):
                    cached.add((side, name))
            derived = [*held[side], *self._without(side, self._matches).values()]
            for match in self._matches:
                if not self._is_constant(match) and any(is_derived(x, match.values) for x in derived):
                    cached.add(("A", match.name))
        self.unread = [name for name in unread["B"] if ("B", name) not in cached and name not in unread["A"]]
        return cached

    def _pair_by_gradients(self, placed: list[Match], cached: set[tuple[str, str]], ids: Array) -> None:
        """Pair the remaining constant weights that have the same gradient, and so the same meaning.

        Of the `placed` pairs, under which the models disagree, keep those that no other layout or order explains.
        """
        while True:
            a, b = (
                {
                    n: x
                    for n, x in self._without(s, self._matches).items()
                    if n in self._constant[s] and (s, n) not in cached
                }
                for s in "AB"
            )
            if not (a and b):
                return
            ours, theirs = self._whole_gradients({"A": a, "B": b}, ids)
            alike = [
                match
                for x in ours
                for y in ([x] if self._verbatim else theirs)
                if y in theirs and _close(ours[x].norm(), theirs[y].norm())
                for match in matches_of(x, a[x], y, b[y])
                if _close(ours[x], laid_out(theirs[y], a[x], transposed=match.b[y]))
            ]
            sure = [m for m in alike if sum(not _members(m).isdisjoint(_members(o)) for o in alike) == 1]
            if not sure:
                break
            self._matches += sure  # Once these are perturbed, more weights may have a gradient.

        def is_rearranged(name: str) -> bool:
            others = [theirs[y] for y in ([name] if self._verbatim else theirs) if y in theirs]
            return any(_close(ours[name].flatten().msort(), other.flatten().msort()) for other in others)

        is_converted = any(n not in self._constant[s] for s in "AB" for n in self._without(s, self._matches))
        ignored = [m for x in ours for y in self.unread if y in b for m in matches_of(x, a[x], y, b[y])]
        for match in placed + ([] if self._verbatim else ignored):
            (other,) = match.b
            if not (match.name in a and other in b):
                continue
            if match.name not in ours:
                is_kept = bool(self._verbatim)
            elif is_rearranged(match.name):
                is_kept = any((each.a, each.b) == (match.a, match.b) for each in alike)
            else:
                is_kept = (
                    bool(self._verbatim) or other in self.unread or (other in theirs and not is_converted)
                )
            if is_kept:
                self._matches.append(match)
                del a[match.name], b[other]

    def _whole_gradients(self, weights: Mapping[str, Mapping[str, Any]], ids: Array) -> list[dict[str, Any]]:
        """Return each side's gradients of these weights, without those that are 0 but for rounding."""

        def add(found: dict[str, Any], name: str, gradient: Any) -> None:
            found[name] = found.get(name, 0) + gradient.float().cpu()

        sides = []
        with self.perturbed():
            for side, names in weights.items():
                found: dict[str, Any] = {}
                with suppress(Skip):
                    self._backward(side, ids, {name: partial(add, found, name) for name in names})
                least = _SILENT * max((each.norm() for each in found.values()), default=0)
                sides.append(
                    {name: found[name] for name in names if name in found and found[name].norm() > least}
                )
        return sides

    def _backward(self, side: str, ids: Array, hooks: Mapping[str, Callable[[Any], None]]) -> Array:
        label, last = side, ids.shape[1]
        try:
            for label in self._networks:
                last = last if self._networks[label].scores_every_position else 1
            label = side
            return self._networks[side].backward(ids, last, hooks)
        except Skip as reason:
            raise Skip(f"{label}: {reason}") from None


def _members(match: Match) -> set[tuple[str, str]]:
    return {("A", name) for name in match.a} | {("B", name) for name in match.b}


def _like(old: Any, values: Any) -> Any:
    """Return a parameter with the dtype and strides of `old`, which shares the memory of `values` if it can."""
    new = values.to(old)
    if new.stride() != old.stride():
        new = torch.empty_like(old, requires_grad=False).copy_(new)
    return torch.nn.Parameter(new, old.requires_grad and not new.is_inference())


def _may_hold(tensor: Any, matrix: Any) -> bool:
    """Whether a tensor has the size of a matrix, or of several fused. One of two values is a mask."""
    fits = min(tensor.squeeze().ndim, matrix.squeeze().ndim) > 1 and tensor.numel() % matrix.numel() == 0
    return bool(fits and len(tensor.unique()) != 2)


def _may_be_folded(weight: Any, held: Sequence[Any], copies: Sequence[Any]) -> bool:
    """Whether a constant weight may be part of a copied matrix, or of a constant tensor that is no weight."""
    shape = weight.squeeze().shape
    return any(set(shape) & set(copy.shape) for copy in copies) or any(
        x.squeeze().ndim <= len(shape) and x.numel() % weight.numel() == 0 and is_constant(x) for x in held
    )


def _close(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and (a - b).norm() <= _SAME * a.norm())


def _summary(gradient: Any) -> Array:
    if gradient.ndim > 1 and gradient.numel() > _MOST_ENTRIES:
        matrix = gradient.flatten(0, -2)
        left, right = (torch.tensor(np.random.default_rng(0).normal(size=n)).to(matrix) for n in matrix.shape)
        gradient = torch.cat([left @ matrix, matrix @ right])
    return np.array(gradient.detach().double().cpu().flatten().numpy())
