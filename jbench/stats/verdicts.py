"""The test's sizes, the verdict table, and the rule for looking at the evidence more than once."""

import math
from typing import Literal, TypedDict

FORMULAS = 3  # The version of the report that today's formulas came with.
# The core has these three too, and a test holds them equal: `--help` reads this file, and must not wait for JAX.
ALPHA, EXACT_PAIRS, DRAWS = 0.05, 20, 2**16
MIN_SEEDS = 6
MIN_RUNS = 3  # For each arm of an unpaired test.
BETTER, UNDECIDED, WORSE = "idea better (significant)", "no significant win", "idea worse (significant)"
PRACTICAL = {BETTER: "helps", UNDECIDED: "inconclusive", WORSE: "harms", None: None}
# Seeds and threshold at each look of `--seeds auto`. The thresholds sum to ALPHA, which bounds the error of all.
LOOKS = {8: 0.008, 16: 0.008, 32: 0.009, 64: 0.025}


class Margin(TypedDict):
    """Whether a gain of `percent` is ruled out."""

    percent: float
    status: Literal["ruled out", "exceeded", "undecided"]
    seeds_to_settle: int | None


def verdict_of(p_value: float, gain: float, alpha: float) -> str:
    """The verdict for a p-value and a gain, which is positive where the idea is ahead."""
    if p_value >= alpha:
        return UNDECIDED
    return BETTER if gain > 0 else WORSE


def finite(value: float) -> float | None:
    """A figure as a report holds it: JSON has no infinity."""
    return float(value) if math.isfinite(value) else None


def system_verdict(verdict: str | None, mechanism: bool | None) -> str | None:
    """The verdict on score and mechanism together. `mechanism` is None where there is no probe."""
    if verdict is None:
        return None
    if verdict == BETTER:
        return "partial" if mechanism is False else "worked"
    return "partial" if mechanism else "failed"
