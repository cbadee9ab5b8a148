"""Predicting the work of a large call from that of small ones."""

import bisect
from dataclasses import dataclass, field


@dataclass
class Growth:
    """Work as a function of one size: the parabola through the last three measurements.

    >>> growth = Growth([(1, 11), (2, 14), (4, 26)])
    >>> growth.at(10), growth.largest(110, 1000)
    (110.0, 10)
    """

    points: list[tuple[int, float]] = field(default_factory=list)

    def add(self, size: int, work: float) -> None:
        """Record a larger size. One with less work is left out, since the reference must have refused it."""
        if not self.points or (size > self.points[-1][0] and work >= self.points[-1][1]):
            self.points.append((size, work))

    def at(self, size: int) -> float:
        if len(self.points) < 3:
            last, work = self.points[-1]
            return work * size / last
        (a, at_a), (b, at_b), (c, at_c) = self.points[-3:]
        before, slope = (at_b - at_a) / (b - a), (at_c - at_b) / (c - b)
        curve = max((slope - before) / (c - a), 0)
        return at_c + (size - c) * (slope + curve * max(size - b, 0))

    def largest(self, cap: float, most: int) -> int:
        """The largest size up to `most` whose work is within the cap, or else the smallest that was measured."""
        return max(bisect.bisect(range(1, most + 1), cap, key=self.at), self.points[0][0])
