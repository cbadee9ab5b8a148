"""Checking the gradient of any loss by central differences, with no step or tolerance to choose."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lmcheck.adapters.bridges import as_numpy, like
from lmcheck.core.describe import telling_apart
from lmcheck.core.errors import UsageError, one_line
from lmcheck.core.precision import MARGIN, Array, is_floating, precision_of
from lmcheck.core.results import Report, Result, Status
from lmcheck.runner.execution import quietly
from lmcheck.runner.reporting import report_of
from lmcheck.runner.tasks import Settings

LossAndGradients = Callable[[dict[str, Any]], tuple[Any, Mapping[str, Any]]]
#: A pass means that the gradient is known to at least this relative accuracy.
_USEFUL = 0.02
#: How many roundings of a number near 1 a step of the loss is taken to span at most.
_GRAINS = 4096
_OFFSETS = np.array([-3, -2, -1, 1, 2, 3])
# Central differences of fourth and of sixth order, and the sixth difference, which a smooth loss leaves at 0.
_FOURTH, _SIXTH = np.array([0, 1, -8, 8, -1, 0]) / 12, np.array([-1, 9, -45, 45, -9, 1]) / 60
_ROUGHNESS = np.array([1, -6, 15, 15, -6, 1]) / 20


class _Slope(NamedTuple):
    """The loss's slope along a direction, by differences and by the gradient, and the former's uncertainty."""

    measured: float
    claimed: float
    error: float
    size: float
    rough: bool = False

    @property
    def ratio(self) -> float:
        return abs(self.measured - self.claimed) / (MARGIN * self.error + 1e-300)

    @property
    def telling(self) -> bool:
        return MARGIN * self.error <= _USEFUL * self.size


def check_gradient(loss_and_grad: LossAndGradients, params: Mapping[str, Any], *, seed: int = 0) -> Report:
    """Check `loss_and_grad(params) -> (loss, gradients)`, where both dicts hold arrays.

    The function is given NumPy arrays, or torch tensors where `params` has those.
    There is one result for each tensor, with its name as the subject. It is `inconclusive` at a kink, or where
    the precision is too coarse to tell; then the report is not `ok`.

    >>> check_gradient(lambda p: (np.sin(p["w"]).sum(), {"w": np.cos(p["w"])}), {"w": np.arange(3.0)}).ok
    True
    """
    point = {name: as_numpy(value) for name, value in params.items()} if isinstance(params, Mapping) else {}
    if not (callable(loss_and_grad) and any(map(is_floating, point.values()))):
        raise UsageError(
            "check_gradient takes a function, and a dict that holds at least one array of floats."
        )

    def function(moved: dict[str, Array]) -> Any:
        return loss_and_grad({name: like(array, params[name]) for name, array in moved.items()})

    with quietly():
        checker = _Checker(function, point, np.random.default_rng(abs(seed)))
        results = [
            checker.result(name) for name, tensor in point.items() if is_floating(tensor) and tensor.size
        ]
    return report_of(results, Settings(seed))


class _Checker:
    def __init__(
        self, function: LossAndGradients, point: dict[str, Array], generator: np.random.Generator
    ) -> None:
        self.function, self.point, self.generator = function, point, generator
        loss, gradients = self._call(point)
        self.loss, self.gradients = float(loss), gradients
        if not np.isfinite(self.loss):
            raise UsageError(
                f"The loss is {self.loss} at these params, so it has no gradient. Check a point where it is finite."
            )
        arrays = (loss, *point.values(), *gradients.values())
        self.u = max(precision_of(array).u for array in filter(is_floating, arrays))
        self.jitter = abs(float(self._call(point)[0]) - self.loss)

    def result(self, name: str) -> Result:
        tensor, gradient = self.point[name], self.gradients.get(name)
        if gradient is None or gradient.shape != tensor.shape:
            found = (
                "no gradient"
                if gradient is None
                else f"a gradient of shape {gradient.shape}, not {tensor.shape}"
            )
            return self._result(name, "failed", None, f"{name} has {found}")
        if not np.isfinite(gradient.astype(np.float64)).all():
            return self._result(name, "failed", None, f"the gradient for {name} is not finite")
        # A random direction weighs every entry alike; the gradient's own gives the clearest signal of a wrong scale.
        own = np.sign(gradient.astype(np.float64)) * self.generator.uniform(0.5, 1.5, tensor.shape)
        slopes = [self._best(name, d) for d in (self.generator.standard_normal(tensor.shape), own) if d.any()]
        worst = max(slopes, key=lambda slope: slope.ratio)
        if worst.ratio > 1:
            claimed, measured = telling_apart(worst.claimed, worst.measured)
            found = f"the gradient for {name} gives a slope of {claimed}, where the loss has {measured}"
            return self._result(name, "failed", worst.ratio, f"{found} ± {MARGIN * worst.error:.1g}")
        told = any(slope.telling or slope.measured == slope.claimed == 0 for slope in slopes)
        if (told and not any(s.rough and not s.telling for s in slopes)) or self._stationary(slopes):
            return self._result(name, "passed", worst.ratio, None)
        kink = f"the loss has a kink in {name} here, or is not repeatable; try a point nearby"
        coarse = f"rounding hides the slope in {name}; compute the loss in float64"
        return self._result(
            name, "inconclusive", worst.ratio, kink if any(s.rough for s in slopes) else coarse
        )

    def _stationary(self, slopes: list[_Slope]) -> bool:
        """A gradient that is 0 has no relative error, so it is held to the size of the loss instead."""
        return all(not s.rough and MARGIN * s.error < 1e-8 * max(1, abs(self.loss)) for s in slopes)

    def _best(self, name: str, direction: Array) -> _Slope:
        """Shorten the step until the loss looks smooth over it. A disagreement must survive a second step."""
        scale = float(np.sqrt(np.mean(self.point[name].astype(np.float64) ** 2))) or 1.0
        step = min(scale, max(1.0, scale * self.u**0.25)) * self.u**0.2 / np.abs(direction).max()
        tried = [(self._slope(name, direction, step), step)]
        while len(tried) < 7 and (tried[-1][0].rough or not tried[-1][0].telling):
            longer = not any(slope.rough for slope, _ in tried)
            if not longer and not tried[-1][0].rough:
                break
            step *= 8 if longer else 1 / 8
            tried.append((self._slope(name, direction, step), step))
        best, step = min(tried, key=lambda pair: pair[0].error)
        if best.ratio <= 1:
            return best
        others = [self._slope(name, direction, step * factor) for factor in (0.37, 0.61)]
        spread = max(abs(other.measured - best.measured) for other in others)
        return best._replace(error=max(best.error, spread, *(other.error for other in others)))

    def _slope(self, name: str, direction: Array, step: float) -> _Slope:
        tensor = self.point[name]
        wide, gradient = tensor.astype(np.float64), self.gradients[name].astype(np.float64)
        moved = [(wide + offset * step * direction).astype(tensor.dtype) for offset in _OFFSETS]
        rises = np.array([self._loss_at(self.point | {name: each}) for each in moved]) - self.loss
        # The gradient is applied to the moves as they were rounded, so that rounding them costs nothing.
        claimed = _SIXTH @ [np.vdot(gradient, each.astype(np.float64) - wide) for each in moved] / step
        measured, terms = _SIXTH @ rises / step, np.abs(gradient * direction)
        rounding = self.u * (abs(self.loss) + np.abs(rises).max() + np.linalg.norm(gradient * wide))
        misfit = abs(_ROUGHNESS @ rises) + abs((_SIXTH - _FOURTH) @ rises) + self.jitter
        own_rounding = 4 * self.u * terms.sum()
        error = (rounding + 2 * misfit) / step + own_rounding
        # A loss that is a small difference of larger terms moves in coarse steps, and may not have moved at all.
        if len({0.0, *rises}) <= len(rises) and abs(claimed) * step < _GRAINS * self.u * max(
            1, abs(self.loss)
        ):
            error = max(error, abs(claimed))
        if not np.isfinite(error) or all(np.array_equal(each, tensor) for each in moved):
            return _Slope(0, np.finfo(float).tiny, np.inf, 0, rough=not np.isfinite(error))
        size = max(abs(measured), float(np.linalg.norm(terms)))
        return _Slope(float(measured), float(claimed), float(error), size, bool(misfit > 64 * rounding))

    def _loss_at(self, point: dict[str, Array]) -> float:
        try:
            return float(self._call(point)[0])
        except (
            ArithmeticError,
            ValueError,
        ):  # The step has left the loss's domain, so a shorter one is tried.
            return np.nan

    def _call(self, point: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        answer = self.function(point)
        try:
            loss, gradients = answer
            return as_numpy(loss).reshape(()), {k: as_numpy(v) for k, v in gradients.items() if v is not None}
        except (TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"The function must return (a number, a dict of gradients): {one_line(error)}."
            ) from None

    def _result(self, name: str, status: Status, ratio: float | None, found: str | None) -> Result:
        return Result(
            law="gradient/central_difference",
            claim="autodiff.backprop",
            kind="gradient",
            subject=name,
            dtype=self.point[name].dtype.name,
            device="cpu",
            declared={},
            status=status,
            examples=2,
            worst_ratio=ratio,
            message=found,
            statement="The gradient gives the slope of the loss in every direction.",
            details=(("found", found),) if found else (),
        )
