"""Where a protocol is known to mislead: at a flat optimum, among chance failures, with a noisier arm, at a ceiling."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.errors import Serious, Voiding
from jbench.experiment.outcomes import Outcome
from jbench.experiment.protocol import shared_ranges
from jbench.experiment.studied import Studied

# From this spread of good values on, in decades, a shared pilot passes too many placebos: see docs/calibration.md.
FLAT = 0.4
_FAILING = 0.1
_MORE_SCATTER = 1.4
_STANDARD_ERRORS = 3  # About one pair of equal arms in a hundred is then taken for unequal.


def warnings(outcome: Outcome) -> Iterator[str]:
    verdict = outcome.comparison.practical_verdict
    arms = {role: outcome.arms[role] for role in ("baseline", "idea")}
    if outcome.at_ceiling:
        yield Serious(
            "Both arms sit at the ceiling: most seeds reach the very same best score, so the task cannot tell them "
            "apart, however many seeds there are. Make it harder or shorter, or score the mean of the learning curve."
        )
    elif outcome.entry.design.tuner.pilot_seeds and (cause := _against_a_pilot(arms.values())):
        weight = Serious if verdict in ("helps", "harms") else str
        yield weight(
            f"{cause}, where {outcome.entry.protocol} passes too many placebos. Confirm with --protocol independent."
        )
    if verdict in ("helps", "harms"):
        yield from _of_scores(outcome)
    theirs, own = (studied.last_line for studied in arms.values())
    if theirs is None or own is None or arms["idea"].seed_offset:
        return
    if ratio := scatter_ratio(own, theirs):
        noisier, favoured = ("idea", "helps") if ratio > 1 else ("baseline", "harms")
        weight = Serious if verdict == favoured else str
        yield weight(
            f"The {noisier}'s trials scatter {max(ratio, 1 / ratio):.1f} times as much as the other arm's. A noisier "
            "arm wins the best of several trials even where its runs are no better on average."
        )


def _of_scores(outcome: Outcome) -> Iterator[str]:
    roles = ("baseline", "idea")
    varies = [np.ptp(outcome.scores[role]) > 0 for role in roles]
    kinds = {outcome.entry.evaluator.has_one_score(outcome.arms[role].arm) for role in roles}
    if not any(varies):
        # One arm may always fail and the other always succeed.
        weight = Serious if all(outcome.scores[role][0] % 1 == 0 for role in roles) else Voiding
        yield weight("Each arm has the very same score on every seed. If the seed changes nothing, p means nothing.")
    elif all(varies) and len(kinds) > 1:  # An arm that is always perfect only seems to have one score.
        yield Serious("One arm gives one score, which is compared with the other's test score. Make both give two.")


def _against_a_pilot(arms: Collection[Studied]) -> str | None:
    """What gives a pilot a large error, which all seeds then share."""
    if any(map(_diverges_by_chance, arms)):
        return "Runs diverge by chance"
    is_flat = any(studied.tuning.spread > FLAT for studied in arms)
    return "The optimum is flat or hard to find" if is_flat else None


def _diverges_by_chance(studied: Studied) -> bool:
    """Whether many runs diverge in the midst of rates that work, and not only beyond them."""
    if not (names := shared_ranges(studied.arm, studied.arm)):
        return False
    rates = np.array([run.setting[names[0]] for run in studied.every_run])
    finished = np.isfinite([run.validation for run in studied.every_run])
    if not finished.any():
        return False
    low, high = np.quantile(rates[finished], [0.1, 0.9], method="nearest")
    return bool(np.mean(~finished[(low <= rates) & (rates <= high)]) >= _FAILING)


def scatter_ratio(own: NDArray[Any], theirs: NDArray[Any]) -> float | None:
    """How much more the first arm's trials scatter than the second's, where that clearly differs from 1."""
    with np.errstate(all="ignore"):
        logs = np.log(_scatter(own)) - np.log(_scatter(theirs))
    logs = logs[np.isfinite(logs)]
    if len(logs) < 4:
        return None
    least = max(math.log(_MORE_SCATTER), _STANDARD_ERRORS * logs.std(ddof=1) / math.sqrt(len(logs)))
    return math.exp(logs.mean()) if abs(logs.mean()) > least else None


def _scatter(lines: NDArray[Any]) -> NDArray[Any]:
    """Each seed's root mean square of what a smooth curve through its evenly spaced trials leaves over."""
    trials = lines.shape[1]
    smooth = np.vander(np.arange(trials), min(3, trials - 1))
    left_over = lines.astype(float) @ (np.eye(trials) - smooth @ np.linalg.pinv(smooth))
    if (whole := np.isfinite(left_over).all(axis=1)).any():  # What all seeds share is the shape of the optimum.
        left_over -= np.median(left_over[whole], axis=0)
    scatter = np.sqrt(np.mean(left_over**2, axis=1))
    return np.where(scatter > 1e-5 * np.abs(lines).mean(axis=1), scatter, np.nan)  # Less is rounding.
