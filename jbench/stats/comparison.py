"""Two arms' paired scores, and all that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from jbench.core.experiments import worst
from jbench.errors import JbenchError, choose
from jbench.stats.permutation import checked, rounding, test_and_intervals
from jbench.stats.power import detectable, seeds_to_find
from jbench.stats.verdicts import (
    ALPHA,
    BETTER,
    FORMULAS,
    MIN_SEEDS,
    PRACTICAL,
    UNDECIDED,
    WORSE,
    Margin,
    finite,
    verdict_of,
)

_RESAMPLES = 1000
_RESAMPLE_FLIPS = 1024


@dataclass(frozen=True)
class Comparison:
    """What two arms' scores show: a report's `comparison`.

    Differences are idea − baseline, so a gain in a loss is negative. Percentages are of the size of the baseline's
    mean, and are None where the scores lie round zero. An interval's end is None where too few seeds leave it open.

    Attributes:
        verdict: "idea better (significant)", "no significant win" or "idea worse (significant)". None with too few
            seeds.
        system_worked: Whether the idea is significantly better.
        p_value: The two-sided p of the permutation test.
        alpha: The threshold for p. The intervals have the level 1 − alpha.
        delta_mean: The difference of the means.
        ci_low: The lowest difference that the test does not reject.
        ci_high: The highest.
        delta_pct: The difference of the means, in percent.
        ci_low_pct: The lowest percentage that the test does not reject.
        ci_high_pct: The highest.
        idea_wins: The seeds on which the idea is better. Unpaired: its runs that beat the baseline's median.
        n_pairs: The number of seeds. Unpaired: the number of the idea's runs.
        mde: Half the width of the t interval: an effect that is found about half the time.
        mde_rel_pct: `mde` in percent.
        mde_80: The effect that these seeds find with 80% power. None if they cannot give a p below `alpha`.
        seeds_needed: The seeds that find an effect of the observed size with 80% power. None beyond a billion.
        margin: If one was asked for: its `percent`, its `status` ("ruled out", "exceeded" or "undecided"), and the
            `seeds_to_settle` an undecided one.
        baseline_mean: The baseline's mean score.
        idea_mean: The idea's mean score.
        lower_is_better: The score's direction.
        score_dtype: The dtype whose rounding decides what counts as a tie.
        per_seed_diffs: Each seed's difference. Empty if unpaired.
        warnings: Reasons for caution, as sentences.
        paired: False if the arms share no seeds, and the test was the unpaired one.
        scale: Under "log" the two means are geometric. A difference `d` is then one of natural logarithms, as are its
            interval and the detectable effects, and each percentage is `100 (exp(d) − 1)`.

    Examples:
        >>> import jbench as jb
        >>> found = jb.compare([5.0, 5.2, 4.9, 5.1, 5.3, 4.5], [4.5, 4.8, 4.4, 4.5, 4.7, 4.1])
        >>> found.idea_wins, round(found.ci_low, 1), round(found.ci_high, 1)
        (6, -0.6, -0.4)
    """

    verdict: str | None
    system_worked: bool
    p_value: float
    alpha: float
    delta_mean: float
    ci_low: float | None
    ci_high: float | None
    delta_pct: float | None
    ci_low_pct: float | None
    ci_high_pct: float | None
    idea_wins: int
    n_pairs: int
    mde: float
    mde_rel_pct: float | None
    mde_80: float | None
    seeds_needed: int | None
    margin: Margin | None
    baseline_mean: float
    idea_mean: float
    lower_is_better: bool
    score_dtype: str
    per_seed_diffs: list[float]
    warnings: list[str]
    paired: bool = True
    scale: str = "linear"

    @property
    def practical_verdict(self) -> str | None:
        return PRACTICAL[self.verdict]

    @property
    def settled(self) -> bool:
        """Whether more seeds are needless: there is a significant difference, or the margin is ruled out."""
        return self.verdict in (BETTER, WORSE) or (self.margin is not None and self.margin["status"] == "ruled out")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def compare(
    baseline: ArrayLike,
    idea: ArrayLike,
    lower_is_better: bool = True,
    *,
    margin: float | None = None,
    alpha: float = ALPHA,
    scale: str = "linear",
    formulas: int = FORMULAS,
) -> Comparison:
    """Test paired scores with the two-sided sign-flip test.

    Args:
        baseline: The baseline's score on each seed.
        idea: The idea's score on the same seeds, in the same order.
        lower_is_better: True for a loss, and False for an accuracy.
        margin: Asks whether a gain of that many percent is ruled out.
        alpha: The threshold for p. The intervals have the level 1 − alpha.
        scale: "log" compares geometric means, for scores above zero that span decades.
        formulas: The version of the report whose formulas to use. Only an audit of an older report needs it.

    Returns:
        The verdict, with its p, intervals and power.

    Examples:
        >>> import jbench as jb
        >>> found = jb.compare([5.0, 5.2, 4.9, 5.1, 5.3, 4.5], [4.5, 4.8, 4.4, 4.5, 4.7, 4.1])
        >>> found.practical_verdict, found.p_value, round(found.delta_pct)
        ('helps', 0.03125, -10)
    """
    a, b, dtype = checked_arms(baseline, idea)
    if len(a) != len(b) or len(a) < 2:
        raise JbenchError(f"There are {len(a)} and {len(b)} scores. Give the same number, at least 2.")
    labels = [list(each.keys()) for each in (baseline, idea) if hasattr(each, "keys")]  # A pandas index.
    if len(labels) == 2 and labels[0] != labels[1] and set(labels[0]) & set(labels[1]):
        raise JbenchError("Scores pair by position, and these two indexes differ. Align them, as with sort_index().")
    check_margin(margin)
    check_alpha(alpha)
    if formulas not in range(1, FORMULAS + 1):
        raise JbenchError(f"The formulas have the versions 1 to {FORMULAS}, not {formulas}. Try a newer jbench.")

    a, b = on_scale(a, scale), on_scale(b, scale)
    diffs, n = b - a, len(a)
    slack = slack_of(a, b, dtype, scale)
    p, ((low, high), (low_share, high_share)) = test_and_intervals(diffs, slack, [np.ones(n), np.abs(a)], alpha)
    delta, sd, base = float(diffs.mean()), std(diffs), float(a.mean())
    gains = -diffs if lower_is_better else diffs
    verdict = verdict_of(p, float(gains.mean()), alpha) if n >= MIN_SEEDS else None
    mde = float(stdtrit(n - 1, 1 - alpha / 2)) * sd / math.sqrt(n)
    found = Comparison(
        verdict=verdict,
        system_worked=verdict == BETTER,
        p_value=p,
        alpha=alpha,
        delta_mean=delta,
        ci_low=finite(low),
        ci_high=finite(high),
        delta_pct=finite(100 * delta / abs(base)) if base else None,
        ci_low_pct=finite(100 * low_share),
        ci_high_pct=finite(100 * high_share),
        idea_wins=int(np.sum(gains > 0)),
        n_pairs=n,
        mde=mde,
        mde_rel_pct=finite(100 * mde / abs(base)) if base else None,
        mde_80=detectable(sd, n, alpha),
        seeds_needed=seeds_to_find(abs(delta), sd, alpha),
        margin=None,
        baseline_mean=base,
        idea_mean=float(b.mean()),
        lower_is_better=lower_is_better,
        score_dtype=dtype.name,
        per_seed_diffs=diffs.tolist(),
        warnings=_warnings(a, b),
    )
    if formulas < FORMULAS:
        from jbench.legacy import formulas_2

        return replace(found, **formulas_2.figures(delta, low, high, sd, n, base, lower_is_better, margin, alpha))
    if scale == "linear":
        return with_margin(found, a, b, margin, sd)
    found = replace(
        found,
        scale=scale,
        baseline_mean=math.exp(base),
        idea_mean=math.exp(found.idea_mean),
        delta_pct=percent_of_log(delta),
        ci_low_pct=percent_of_log(low),
        ci_high_pct=percent_of_log(high),
        mde_rel_pct=percent_of_log(mde),
    )
    return found if margin is None else replace(found, margin=_margin(margin, found, sd * found.baseline_mean))


def on_scale(scores: ArrayLike, scale: str) -> NDArray[Any]:
    """The scores as they are compared: under "log", their logarithms."""
    values = np.asarray(scores, float)
    if choose("scale", scale, {"linear": True, "log": False}):
        return values
    if (values <= 0).any():
        raise JbenchError(f'A score is {values.min():.4g}, and scale="log" needs all above zero. Leave out the scale.')
    return np.log(values)


def mean_of(scores: ArrayLike, scale: str) -> float:
    mean = float(on_scale(scores, scale).mean())
    return math.exp(mean) if scale == "log" else mean


def percent_of_log(difference: float) -> float | None:
    return finite(100 * math.expm1(min(difference, 700))) if math.isfinite(difference) else None


def slack_of(baseline: NDArray[Any], idea: NDArray[Any], dtype: Any, scale: str) -> NDArray[Any]:
    """Each pair's rounding allowance, for scores on their scale. A score's rounding moves its logarithm by as much."""
    return rounding(dtype, 2.0 if scale == "log" else np.abs(baseline) + np.abs(idea), idea - baseline)


def with_margin(
    found: Comparison, baseline: NDArray[Any], idea: NDArray[Any], margin: float | None, sd: float
) -> Comparison:
    """The comparison without percentages that mean nothing, and with the margin's status by those that remain."""
    if round_zero(baseline, idea):
        found = replace(found, delta_pct=None, ci_low_pct=None, ci_high_pct=None, mde_rel_pct=None)
        if margin is not None:
            warning = "The scores are near zero, so a margin in percent has no size. Read the interval instead."
            found = replace(found, warnings=[*found.warnings, warning])
    return found if margin is None else replace(found, margin=_margin(margin, found, sd))


def round_zero(baseline: NDArray[Any], idea: NDArray[Any]) -> bool:
    """Whether a percentage would mislead: the baseline's scores cross zero, or are near it while the idea's cross."""
    base = float(baseline.mean())
    side = np.sign(base)
    if not base or (side * baseline < 0).any():
        return True
    return bool((side * idea < 0).any()) and abs(base) < 3 * std(baseline)


def checked_arms(baseline: ArrayLike, idea: ArrayLike) -> tuple[NDArray[Any], NDArray[Any], np.dtype[Any]]:
    """Both arms' scores in float64, and the coarser of the dtypes in which they came."""
    first, second = checked(baseline, "baseline's scores"), checked(idea, "idea's scores")
    floats = [each.dtype for each in (first, second) if each.dtype.kind not in "biu"]
    dtype = min(floats, key=lambda each: each.itemsize, default=np.dtype(float))
    a, b = first.astype(float), second.astype(float)
    if max(np.abs(a).max(), np.abs(b).max()) > 1e300:
        raise JbenchError("A score is beyond 1e300. Divide all scores by a common factor.")
    return a, b, dtype


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise JbenchError(f"alpha lies between 0 and 1, not at {alpha}.")


def check_margin(margin: float | None) -> None:
    if margin is not None and not 0 < margin < math.inf:
        raise JbenchError(f"The margin is a percentage above zero, such as 2, not {margin}.")


def std(values: ArrayLike) -> float:
    """With ddof 1, and without overflow."""
    values = np.asarray(values, float)
    scale = np.abs(values).max()
    return float(np.std(values / scale, ddof=1) * scale) if scale and len(values) > 1 else 0.0


def confidence(comparison: Comparison) -> float:
    """Ten times the share of bootstrap resamples of the seeds that give the same verdict."""
    if comparison.verdict is None:
        return 0.0
    rng, n = np.random.default_rng(0), comparison.n_pairs
    gains = np.array(comparison.per_seed_diffs) * (-1 if comparison.lower_is_better else 1)
    gains /= np.abs(gains).max() or 1
    samples = _RESAMPLES if n <= 10_000 else _RESAMPLES // 10
    resampled = np.stack([rng.choice(gains, n) for _ in range(samples)], 1)
    if 2**n <= _RESAMPLE_FLIPS:
        subsets = (np.arange(2**n)[:, None] >> np.arange(n)) & 1
    else:
        half = rng.integers(2, size=(_RESAMPLE_FLIPS, n), dtype=np.int8)
        subsets = np.concatenate([half, 1 - half])
    sums = np.concatenate([block.astype(float) @ resampled for block in np.array_split(subsets, 16)])
    better, worse = (2 * np.mean(side * sums <= 0, 0) < comparison.alpha for side in (1, -1))
    same = {BETTER: better, WORSE: worse, UNDECIDED: ~better & ~worse}[comparison.verdict]
    return round(10 * float(same.mean()), 1)


def penalised(scores: Sequence[NDArray[Any]], constant: ArrayLike | None, lower_is_better: bool) -> list[NDArray[Any]]:
    """Each arm's scores, a diverged one replaced by the worse of the constant predictor's and the worst of all arms."""
    stand_in = worst(np.concatenate(scores), lower_is_better)
    if constant is not None:
        stand_in = np.fmax(stand_in, constant) if lower_is_better else np.fmin(stand_in, constant)
    return [np.where(np.isfinite(each), each, stand_in).astype(each.dtype) for each in scores]


def invalidity(baseline: NDArray[Any], constant: NDArray[Any], lower_is_better: bool) -> str | None:
    """Why there can be no verdict, if the baseline is not ahead of a constant by two standard errors."""
    known = np.isfinite(constant)
    if not known.any():  # Some metrics, such as a cosine, have no value at the best constant.
        return None
    gains = (constant - baseline)[known].astype(float) * (1 if lower_is_better else -1)
    if gains.mean() > 2 * std(gains) / np.sqrt(len(gains)):
        return None
    return (
        f"The tuned baseline ({baseline.mean(dtype=float):.4g}) is no better than a constant predictor "
        f"({constant[known].mean(dtype=float):.4g}), so beating it means nothing. Check the data, or add epochs."
    )


def mostly_failed(failed: int, seeds: int) -> str | None:
    """Why there can be no verdict, if most of the baseline's scores are stand-ins."""
    if 2 * failed <= seeds:
        return None
    return f"The baseline has no score on {failed} of {seeds} seeds, so beating it means nothing. Mend it first."


def _margin(percent: float, found: Comparison, sd: float) -> Margin:
    if not found.baseline_mean:
        raise JbenchError("The baseline's mean is zero, so a margin in percent has no size. Leave out the margin.")
    if found.delta_pct is None:
        return {"percent": percent, "status": "undecided", "seeds_to_settle": None}
    low = -math.inf if found.ci_low_pct is None else found.ci_low_pct
    high = math.inf if found.ci_high_pct is None else found.ci_high_pct
    gain, least, most = (-found.delta_pct, -high, -low) if found.lower_is_better else (found.delta_pct, low, high)
    if most < percent or least > percent:
        return {"percent": percent, "status": "ruled out" if most < percent else "exceeded", "seeds_to_settle": None}
    # Either answer settles it: that there is a gain, or that there is none of this size. Plan for the nearer.
    distance = abs(percent - gain) if least > 0 else max(gain, percent - gain)
    needed = seeds_to_find(distance / 100 * abs(found.baseline_mean), sd, found.alpha, found.paired)
    return {"percent": percent, "status": "undecided", "seeds_to_settle": needed and max(needed, found.n_pairs + 1)}


def _skew(values: NDArray[Any]) -> float:
    spread = std(values)
    return float(np.mean(((values - values.mean()) / spread) ** 3)) if spread > 1e-12 * np.abs(values).max() else 0.0


def _warnings(a: NDArray[Any], b: NDArray[Any]) -> list[str]:
    if len(a) < MIN_SEEDS:
        return [f"With {len(a)} pairs p cannot fall below {ALPHA}. A verdict needs at least {MIN_SEEDS}."]
    spreads = sorted((std(a), std(b)))
    lopsided = abs(_skew(b - a)) > 1.5 or (abs(_skew(a) - _skew(b)) > 1 and spreads[1] > 2 * spreads[0])
    if not lopsided:
        return []
    erratic = "idea" if std(b) > std(a) else "baseline"
    return [
        f"The differences are skewed, and the {erratic} is the more erratic arm. The test assumes symmetry, and can "
        "favour such an arm: add seeds, and look at the scores."
    ]
