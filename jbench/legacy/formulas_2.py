"""The figures that reports of versions 1 and 2 computed in another way, kept so that `verify` can audit them.

Their interval in percent takes the baseline's mean for exact, and their power is the t test's at 0.05. Change nothing.
"""

import math
from typing import Any

from scipy.special import stdtrit

from jbench.errors import JbenchError
from jbench.stats.verdicts import ALPHA, MIN_SEEDS, finite


def figures(
    delta: float,
    low: float,
    high: float,
    sd: float,
    n: int,
    base: float,
    lower_is_better: bool,
    margin: float | None,
    alpha: float,
) -> dict[str, Any]:
    """Fields of a `Comparison`, from the differences' mean, interval, standard deviation and number."""

    def percent(value: float) -> float | None:
        return finite(100 * value / abs(base)) if base else None

    mde = float(stdtrit(n - 1, 0.975)) * sd / math.sqrt(n)
    gain, least, most = (-delta, -high, -low) if lower_is_better else (delta, low, high)
    return {
        "ci_low_pct": percent(low),
        "ci_high_pct": percent(high),
        "mde": mde,
        "mde_rel_pct": percent(mde),
        "mde_80": _detectable(sd, n, ALPHA),
        "seeds_needed": _seeds_to_find(abs(delta), sd, ALPHA),
        "margin": None if margin is None else _margin(margin, abs(base), gain, least, most, sd, n, alpha),
    }


def _detectable(sd: float, n: int, alpha: float) -> float:
    return float(stdtrit(n - 1, 1 - alpha / 2) + stdtrit(n - 1, 0.8)) * sd / math.sqrt(n)


def _seeds_to_find(effect: float, sd: float, alpha: float) -> int | None:
    low, high = MIN_SEEDS, 10**9
    if not effect or _detectable(sd, high, alpha) > effect:
        return None
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if _detectable(sd, middle, alpha) <= effect else (middle + 1, high)
    return low


def _margin(
    percent: float, base: float, gain: float, end: float, other_end: float, sd: float, n: int, alpha: float
) -> dict[str, Any]:
    if not base:
        raise JbenchError("The baseline's mean is zero, so a margin in percent has no size. Leave out the margin.")
    size = percent / 100 * base
    least, most = sorted((end, other_end))
    status = "ruled out" if most < size else "exceeded" if least > size else "undecided"
    needed = _seeds_to_find(abs(size - gain) if least > 0 else max(gain, size - gain), sd, alpha)
    return {
        "percent": percent,
        "status": status,
        "seeds_to_settle": needed and max(needed, n + 1) if status == "undecided" else None,
    }
