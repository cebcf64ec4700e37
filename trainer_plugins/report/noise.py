"""Decides how far a time may move between two captures without meaning anything."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

SIGMAS = 3.0
# A few steps in a row vary less than two runs do, so the measured spread alone would call most reruns a change.
STEP_FLOOR = {"host_us": 0.10, "device_us": 0.03}
ROW_FLOOR = {"host_us": 0.25, "device_us": 0.05}
ROW_FLOOR_OF_STEP = {"host_us": 0.005, "device_us": 0.001}
ROW_FLOOR_US = {"host_us": 100.0, "device_us": 2.0}
MIN_DRIFT_ROWS = 6


def drift(unchanged: Iterable[tuple[float, float]]) -> float | None:
    """The median ratio of times, after to before, over rows whose work is the same. None if they are too few."""
    ratios = [after / before for before, after in unchanged if before > 0 and after > 0]
    return statistics.median(ratios) if len(ratios) >= MIN_DRIFT_ROWS else None


def _scatter(spreads: Iterable[float | None]) -> float:
    return SIGMAS * math.hypot(*(spread or 0.0 for spread in spreads))


@dataclass(frozen=True)
class Noise:
    """The noise of one pair of captures. `metric` is their leading time, and `total_us` its total."""

    metric: str
    total_us: float
    drift: float | None

    def of_step(self, before: float, spreads: Iterable[float | None]) -> float:
        return max(_scatter(spreads), STEP_FLOOR[self.metric] * before)

    def of_row(self, before: float, after: float, spreads: Iterable[float | None]) -> float:
        """A row must also move further than the machine moved every other row."""
        carried = before * ((self.drift or 1.0) - 1.0)
        carried = abs(carried) if carried * (after - before) > 0 else 0.0
        return carried + max(
            _scatter(spreads),
            ROW_FLOOR[self.metric] * min(before + carried, max(before, after)),
            ROW_FLOOR_OF_STEP[self.metric] * self.total_us,
            ROW_FLOOR_US[self.metric],
        )
