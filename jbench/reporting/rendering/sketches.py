"""Small charts of one row of a grid, as coordinates for a template.

A grid may have 2,000 rows, and matplotlib takes a tenth of a second for each figure.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jbench.reporting import wording
from jbench.reporting.findings import ArmRecord, Details, PartRecord
from jbench.reporting.rendering import figures
from jbench.spec.axes import is_number

LEFT, RIGHT, TOP, BOTTOM = 62, 262, 10, 120  # Of the data, in a picture of 280 by 145.
_MOST_POINTS = 48
Points = Sequence[tuple[float, float | None]]
Tick = tuple[int, str]


class Sketch(NamedTuple):
    """`series` has the pixels of each arm's points, by its role. `zero` is the height of the line of no difference."""

    caption: str
    series: dict[str, list[tuple[int, int]]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: bool
    dots: bool
    zero: int | None = None


def of_row(details: Details) -> list[Sketch]:
    return [sketch for sketch in (_seeds(details), *_sweeps(details), *_curves(details)) if sketch]


def _drawn(details: Details) -> dict[str, ArmRecord]:
    return {role: arm for role, arm in details.arms.items() if not isinstance(arm, PartRecord)}


def _seeds(details: Details) -> Sketch | None:
    if details.comparison.paired:
        differences = list(enumerate(sorted(details.comparison.per_seed_diffs), 1))
        kind = "log ratio to" if details.comparison.scale == "log" else "difference from"
        caption = f"Each seed's {kind} the baseline, sorted ({details.metric_direction})."
        return _sketch(caption, {"idea": differences}, lines=False, with_zero=True)
    scores = {role: list(enumerate(sorted(arm.scores.per_seed), 1)) for role, arm in details.arms.items()}
    return _sketch(f"Each run's score, sorted ({details.metric_direction}).", scores, lines=False)


def _sweeps(details: Details) -> Iterator[Sketch | None]:
    score = wording.score(details.baseline.sweep_split, details.metric)
    arms = _drawn(details)
    for axis in figures.tuned_axes(list(arms.values())):
        best = {role: figures.best_along(arm, axis, details.lower_is_better) for role, arm in arms.items()}
        values = [value for points in best.values() for value, _ in points]
        caption = f"The best {score} at each {axis} that was tried"
        if all(map(is_number, values)):
            yield _sketch(f"{caption}.", {role: sorted(points) for role, points in best.items()})
        else:
            choices = list(dict.fromkeys(map(str, values)))
            numbered = {
                role: sorted((choices.index(str(value)) + 1, at) for value, at in points)
                for role, points in best.items()
            }
            key = ", ".join(f"{i} is {choice}" for i, choice in enumerate(choices, 1))
            yield _sketch(f"{caption}: {key}.", numbered, lines=False)


def _curves(details: Details) -> Iterator[Sketch | None]:
    for field, what in (("validation_curve", wording.score("validation", details.metric)), ("curve", "training loss")):
        if curves := {role: curve for role, arm in _drawn(details).items() if (curve := getattr(arm, field))}:
            series = {
                role: list(zip(figures.along(curve)[1], curve.median, strict=True)) for role, curve in curves.items()
            }
            unit = figures.along(next(iter(curves.values())))[0]
            yield _sketch(f"The median {what} at each {unit}.", series, dots=False)


def _sketch(
    caption: str, series: Mapping[str, Points], *, lines: bool = True, dots: bool = True, with_zero: bool = False
) -> Sketch | None:
    known = {role: _thinned([(x, y) for x, y in points if y is not None]) for role, points in series.items()}
    every = [point for points in known.values() for point in points]
    if not every:
        return None
    to_x, x_ticks = _axis([x for x, _ in every], LEFT, RIGHT, may_be_log=lines and dots)
    to_y, y_ticks = _axis([y for _, y in every] + [0.0] * with_zero, BOTTOM, TOP, may_be_log=lines)
    pixels = {role: [(to_x(x), to_y(y)) for x, y in points] for role, points in known.items() if points}
    return Sketch(caption, pixels, x_ticks, y_ticks, lines, dots, zero=to_y(0) if with_zero else None)


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if len(points) <= _MOST_POINTS:
        return points
    return [points[i] for i in np.linspace(0, len(points) - 1, _MOST_POINTS).round().astype(int)]


def _axis(values: Sequence[float], start: int, end: int, may_be_log: bool) -> tuple[Callable[[float], int], list[Tick]]:
    """From a value to its pixel, and the ticks. A logarithmic axis has one in the middle too, which gives it away."""
    low, high = min(values), max(values)
    is_log = may_be_log and 0 < 4 * low < high
    scaled: Callable[[float], float] = math.log if is_log else float

    def pixel(value: float) -> int:
        share = (scaled(value) - scaled(low)) / (scaled(high) - scaled(low)) if high > low else 0.5
        return round(start + share * (end - start))

    ticks = dict.fromkeys([low, math.sqrt(low) * math.sqrt(high), high] if is_log else [low, high])
    digits = 3 if high - low > 0.05 * abs(high) else 5
    return pixel, [(pixel(tick), f"{tick:.0f}" if 100 <= abs(tick) < 1e6 else f"{tick:.{digits}g}") for tick in ticks]
