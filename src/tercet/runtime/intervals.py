"""Confidence intervals, at 95%."""

import math
import statistics
from collections.abc import Sequence

Z = 1.96


def share_interval(share: float, count: float) -> tuple[float, float]:
    """Wilson's, which holds also for few trials and for shares near 0 or 1."""
    centre = (share * count + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def standard_error(values: Sequence[float]) -> float:
    """Of the mean of two values or more."""
    return statistics.stdev(values) / math.sqrt(len(values))


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's, for two values or more."""
    degrees = len(values) - 1
    # From 3 degrees of freedom on, this series is within 1% of the quantile.
    t = {1: 12.71, 2: 4.3}.get(degrees, Z + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3)
    mean, half = statistics.fmean(values), t * standard_error(values)
    return mean - half, mean + half
