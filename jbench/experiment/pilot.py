"""The pilot of `studies`: a few seeds that are never evaluated pick an arm's choices and centre its ranges."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jbench.errors import Serious
from jbench.execution.evaluator import Evaluator
from jbench.spec.arm import Arm
from jbench.spec.axes import RATE_NAMES, Range, Setting

SPACING = 0.25  # decades between neighbouring trials
WIDENING = 4  # decades that the search may leave a range by
_REFINED = 3  # spacings on each side of the best coarse value
_LEVEL = 0.1  # Scores within this many of the seeds' standard deviations of the best are on one plateau with it.
ALL_DIVERGED = Serious("every pilot run diverged, so the seeds start from the middle of the search space")


class Tried(NamedTuple):
    """A setting and its score on each seed. NaN is a diverged run."""

    setting: Setting
    scores: NDArray[Any]


class Line(NamedTuple):
    """The search along one range. `plateau_end` is the inner end of a plateau from the best value to one edge.

    A weight decay or a penalty's weight does nothing below some size. Where on that plateau the best score falls is
    chance, by whole decades, while the place where it ends is the same in every pilot.
    """

    rank: tuple[int, float]
    centre: float
    bracketed: bool
    losses: NDArray[Any]  # `[values, seeds]`, around the best value
    plateau_end: float | None = None
    idle: bool = False
    spread: float = 0.0


class _Search(NamedTuple):
    """What the pilot found for one combination of choices."""

    rank: tuple[int, float]
    centre: Setting
    lines: dict[str, Line]
    losses: NDArray[Any]

    def start(self, ranges: Sequence[str]) -> Setting:
        """The centre, with each of these ranges moved to the end of its plateau if it has one."""
        return self.centre | {name: end for name in ranges if (end := self.lines[name].plateau_end)}


@dataclass
class Tuning:
    """What a pilot found.

    Attributes:
        centre: Its best choices, with the centre of each range.
        tried: Each setting that it tried, with its validation scores.
        warnings: Clauses for the report, such as that an optimum was not bracketed.
        seconds: The time that its runs took.
        starts: Under `studies`, where each seed's searches begin: one for each combination of shared choices that
            the pilot could not rule out.
        spread: The standard deviation, in decades, of the first range's values that score about as well as the best.
    """

    centre: Setting
    tried: list[Tried] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    starts: list[Setting] = field(default_factory=list)
    spread: float = 0.0


def rank(losses: NDArray[Any]) -> tuple[int, float]:
    """Settings order by their diverged seeds, and then by their mean."""
    finite = losses[np.isfinite(losses)]
    return len(losses) - len(finite), float(finite.mean(dtype=float)) if len(finite) else math.inf


def pilot(
    evaluator: Evaluator, arm: Arm, seeds: Sequence[int], ranges: Sequence[str] = (), lists: Sequence[str] = ()
) -> Tuning:
    """Search each combination of choices by validation score. `ranges` and `lists` are those that both arms tune."""
    tuning = Tuning(arm.middle(), starts=[arm.middle()])
    if not arm.tuned:
        return tuning
    seen: dict[str, NDArray[Any]] = {}

    def losses(settings: list[Setting]) -> NDArray[Any]:
        if new := list({repr(each): each for each in settings if repr(each) not in seen}.values()):
            results = evaluator.evaluate(arm, list(product(new, seeds)))
            scores = results.validation.reshape(len(new), len(seeds))
            seen.update(zip(map(repr, new), evaluator.losses(scores.astype(float)), strict=True))
            tuning.tried += map(Tried, new, scores)
            tuning.seconds += float(results.seconds.sum())
        return np.stack([seen[repr(each)] for each in settings])

    if not arm.ranges:
        losses(arm.combinations())  # One batch, where there is nothing to search.
    every = [_search(arm, start, losses) for start in arm.combinations()]
    searches = [every[i] for i in best_of_each(arm, lists, [each.rank for each in every])]
    best = searches[0]
    if best.rank[0] == len(seeds):
        tuning.warnings.append(ALL_DIVERGED)
        return tuning
    if len(searches) > 1 and arm.ranges:
        lowest = np.array([each.losses.min(0) for each in searches])
        behind = clearly_behind(lowest, noise_level(list(map(margin, best.losses.T.tolist()))))
        searches = [best, *(each for each, out in zip(searches[1:], behind[1:], strict=True) if not out)]
    tuning.centre, tuning.starts = best.centre, [each.start(ranges[1:]) for each in searches]
    lines = best.lines.items()
    tuning.spread = next((line.spread for _, line in lines), 0.0)
    tuning.warnings += [unbracketed_warning(name, best.centre[name]) for name, line in lines if not line.bracketed]
    tuning.warnings += [idle_warning(name) for name, line in lines if line.idle]
    return tuning


def unbracketed_warning(name: str, value: float) -> str:
    return Serious(f"the best {name} lies at the edge of the search, at {value:.3g}, so the optimum was not bracketed")


def idle_warning(name: str) -> str:
    return Serious(f"every {name} gave the same scores, so tuning it did nothing. Check that the recipe uses it")


def best_of_each(arm: Arm, lists: Sequence[str], ranks: Sequence[Any]) -> list[int]:
    """For each combination of these lists' values, the index of the best of the arm's combinations. Best first."""
    indices = list(product(*(range(len(axis.values)) for axis in arm.choices.values())))
    best: dict[tuple[int, ...], int] = {}
    for i in sorted(range(len(indices)), key=lambda i: ranks[i]):
        best.setdefault(tuple(at for name, at in zip(arm.choices, indices[i], strict=True) if name in lists), i)
    return list(best.values())


def margin(losses: Sequence[float]) -> float:
    """By how much the best loss beats the next. It is not finite unless two of the losses are."""
    best, second, *_ = *sorted(losses), math.inf
    return second - best


def noise_level(margins: Sequence[float]) -> float:
    """A difference in loss that chance, or a step of the grid, easily makes: about 1.5 standard deviations of a run.

    It comes from the margins by which best trials won, since those ignore the runs that blew up beside them.
    """
    finite = sorted(filter(math.isfinite, margins))
    if not finite:
        return 0.0
    most = 3 * statistics.median(finite)
    return 1.75 * sum([min(each, most) for each in finite]) / len(finite)


def good_values(values: Sequence[float], losses: Sequence[float], noise: float) -> tuple[float, float]:
    """The mean and variance of a sweep's values, weighted by how near their losses are to the best."""
    lowest, weights = min(losses), []
    for i, loss in enumerate(losses):
        # The pilot's values lie closer together near its best, so each stands for less of the range there.
        left, right = max(i - 1, 0), min(i + 1, len(values) - 1)
        width = (values[right] - values[left]) / (right - left) if right > left else 1.0
        weights.append(width * (math.exp((lowest - loss) / noise) if noise else loss == lowest))
    total = sum(weights)
    mean = sum(weight * value for weight, value in zip(weights, values, strict=True)) / total
    return mean, sum(weight * (value - mean) ** 2 for weight, value in zip(weights, values, strict=True)) / total


def clearly_behind(losses: NDArray[Any], noise: float) -> NDArray[np.bool_]:
    """Which choices, given as rows of losses with a column for each seed, no seed is ever likely to pick.

    One that is merely worse stays in. A seed gains from having it to pick from, so dropping it in one arm and not in
    the other would make a difference between them.
    """
    losses = losses[:, np.isfinite(losses).any(0)]
    if not losses.size:
        return np.zeros(len(losses), bool)
    gaps = np.minimum(losses - losses.min(0), 1e300)
    quartile, median = np.quantile(gaps, [0.25, 0.5], axis=1)
    # Seeds may disagree more about the choices than about the rate.
    spread = np.clip(2 * (median - quartile), noise, 4 * noise)
    return np.asarray(quartile > 2 * spread)


def _search(arm: Arm, centre: Setting, losses: Callable[[list[Setting]], NDArray[Any]]) -> _Search:
    """Centre one range at a time, the learning rate first. Where there are several, go round twice."""
    if not arm.ranges:
        return _Search(rank(losses([centre])[0]), centre, {}, losses([centre]))
    names = sorted(arm.ranges, key=lambda name: name not in RATE_NAMES)
    lines = {}
    for name in names * min(len(names), 2):

        def along(values: Iterable[float], at: Setting = centre, name: str = name) -> NDArray[Any]:
            return losses([at | {name: value} for value in values])

        lines[name] = _line(arm.ranges[name], along)
        centre = centre | {name: lines[name].centre}
    near_best = lines[names[0]].losses
    return _Search(lines[names[-1]].rank, centre, lines, np.where(np.isnan(near_best), np.inf, near_best))


def _line(axis: Range, losses: Callable[[Iterable[float]], NDArray[Any]]) -> Line:
    top = 2 * math.ceil(math.log10(axis.high / axis.low) / (2 * SPACING) - 1e-9)
    slack = round(WIDENING / SPACING) if axis.widen else 0

    def value(step: float) -> float:
        return axis.clip(axis.low * 10 ** (step * SPACING))

    def ranks(steps: Iterable[int]) -> list[tuple[int, float]]:
        return [rank(row) for row in losses(map(value, steps))]

    low, high = 0, top
    while True:
        coarse = range(low, high + 1, 2)
        ranked = ranks(coarse)
        tied = [step for step, each in zip(coarse, ranked, strict=True) if each == min(ranked)]
        best = tied[len(tied) // 2]
        worse = [coarse[row] for row in _clearly_worse(losses(map(value, coarse)), coarse.index(best))]
        # The studies reach more than half a decade from the centre, so the best value needs two points on each side.
        # Where no value is clearly worse, the search has not yet met what this range does.
        contending = tied if worse else coarse
        wider = max(min(low, contending[0] - 4), -slack), min(max(high, contending[-1] + 4), top + slack)
        if wider == (low, high):
            break
        low, high = wider
    fine = range(max(low, best - _REFINED), min(high, best + _REFINED) + 1)
    lowest, near_best = min(ranks(fine)), losses(map(value, fine))
    if math.isinf(lowest[1]):
        return Line(lowest, math.sqrt(axis.low * axis.high), bracketed=True, losses=near_best)
    idle, plateau_end = len(tied) == len(coarse) > 1, None
    if worse and not worse[0] < best < worse[-1]:
        plateau_end = value(worse[0] - 2 if best < worse[0] else worse[-1] + 2)
    centre = value(_soft_minimum(fine, near_best))
    noise = noise_level([margin(each) for each in np.nan_to_num(near_best, nan=np.inf).T.tolist()])
    sweeps = [each for each in np.nan_to_num(losses(map(value, coarse)), nan=np.inf).T.tolist() if min(each) < np.inf]
    spread = SPACING * math.sqrt(np.mean([good_values(coarse, each, noise)[1] for each in sweeps] or 0))
    return Line(lowest, centre, idle or low < best < high, near_best, plateau_end, idle, spread)


def _clearly_worse(losses: NDArray[Any], best: int) -> list[int]:
    diverged, means = np.array([rank(row) for row in losses]).T
    spread = np.std(losses[best], where=np.isfinite(losses[best])) if np.isfinite(means[best]) else 0.0
    return np.flatnonzero((diverged > diverged[best]) | (means > means[best] + _LEVEL * spread)).tolist()


def _soft_minimum(steps: Sequence[int], losses: NDArray[Any]) -> float:
    """The mean of the steps, weighted by how far their scores are from the best in units of the seeds' noise.

    The plain minimum jumps from one grid point to the next. Two arms that differ only in where their grids fall then
    get centres apart, and enough seeds detect that.
    """
    diverged, means = np.array([rank(row) for row in losses]).T
    usable = diverged == diverged.min()
    residuals = np.abs(np.diff(losses[usable] - means[usable, None], axis=0))
    noise = np.median(residuals[np.isfinite(residuals)]) if np.isfinite(residuals).any() else 0.0
    gaps = means[usable] - means[usable].min()
    # Beside a cliff the noise is that of runs that blew up. It must not outweigh the rise around the best itself.
    noise = min(noise, 4 * np.sort(gaps)[:3].max())
    weights = np.exp(-gaps / noise) if noise else gaps == 0
    return float(np.average(np.array(steps)[usable], weights=weights))
