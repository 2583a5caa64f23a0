"""The gate for a refactoring: whether the interval rules out a loss of a given size."""

import math
from typing import Literal

from jbench.stats.comparison import Comparison

Status = Literal["ruled out", "exceeded", "undecided"]


def loss_of(percent: float, comparison: Comparison) -> Status:
    """What the interval says of a loss of that many percent."""
    if comparison.paired and not any(comparison.per_seed_diffs):
        return "ruled out"
    low, high = comparison.ci_low_pct, comparison.ci_high_pct
    if comparison.delta_pct is None:  # The scores lie round zero, so only the side of the interval can tell.
        low, high, percent = comparison.ci_low, comparison.ci_high, 0.0
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    least, most = (low, high) if comparison.lower_is_better else (-high, -low)
    if most < percent:
        return "ruled out"
    return "exceeded" if least > percent else "undecided"
