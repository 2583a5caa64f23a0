"""Figures of the runs themselves: the seeds' differences, the curves, the tuning and the probes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from jbench.reporting import wording
from jbench.reporting.findings import ArmRecord, Curve, Details, ProbeValue, Row
from jbench.reporting.rendering import drawing
from jbench.reporting.rendering.drawing import (
    BLUE,
    GREEN,
    GREY,
    VERMILION,
    Draw,
    Plot,
    Style,
    name_in_legend,
)
from jbench.reporting.rendering.names import distinct, shortened
from jbench.spec.axes import RATE_NAMES, is_number

_MOST_DOTS = 128


class Shown(NamedTuple):
    """An arm under its own name."""

    name: str
    style: Style
    arm: ArmRecord


class Condition(NamedTuple):
    """The arms of one condition, each baseline once. The title is empty where there is no other condition."""

    title: str
    details: Details
    arms: list[Shown]


def styles(rows: Sequence[Row]) -> dict[str, Style]:
    ideas = list(dict.fromkeys(row.result.idea for row in rows))
    return dict(zip(ideas, drawing.idea_styles(len(ideas)), strict=True))


def baseline_name(details: Details) -> str:
    name = details.baseline.name
    return name if name.casefold() == "baseline" else f"{name} (baseline)"


def conditions(rows: Sequence[Row]) -> list[Condition]:
    """All tracks at the first value of `--over`, then all at the next."""
    points = list(dict.fromkeys(repr(row.result.at) for row in rows))
    grouped: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: points.index(repr(row.result.at))):
        grouped.setdefault(row.result.condition, []).append(row)
    style_of, short, found = styles(rows), distinct(grouped, 42), []
    for title, own in grouped.items():
        baselines = {baseline_name(row.details): row.details.baseline for row in own}
        arms = [Shown(name, drawing.BASELINE, arm) for name, arm in baselines.items()]
        arms += [Shown(row.details.idea_name, style_of[row.result.idea], row.details.idea) for row in own]
        found.append(Condition(short[title] if len(grouped) > 1 else "", own[0].details, arms))
    return found


def differences(details: Details) -> Plot:
    if not details.comparison.paired:
        return Plot("scores", "Each run's test score, and each arm's mean.", [partial(_unpaired, details)])
    caption = "Each seed's paired difference, with their mean and its interval."
    return Plot("differences", caption, [partial(_differences, details)])


def of_training(rows: Sequence[Row]) -> list[Plot]:
    """The figures that these rows have the data for."""
    every, plots = conditions(rows), []
    band = "the median, and the middle 80% of seeds."
    for name, field, caption in (
        ("validation", "validation_curve", f"The validation score of the chosen runs: {band}"),
        ("curves", "curve", f"The chosen runs' training loss without any penalty: {band}"),
    ):
        drawn = [each for each in every if any(getattr(shown.arm, field) for shown in each.arms)]
        plots += drawing.paged(name, caption, [partial(_curves, each, field) for each in drawn])
    tuned = [(each, axis) for each in every for axis in tuned_axes([shown.arm for shown in each.arms])]
    caption = "The best score at each value first tried, without settings that diverged. Ticks mark the seeds' choices."
    plots += drawing.paged("tuning", caption, [partial(_tuning, each, axis, len(tuned) > 1) for each, axis in tuned])
    return plots + drawing.paged("probes", f"Probes along training: {band}", list(_probe_panels(rows)))


def _differences(details: Details, axes: Axes) -> None:
    result = details.comparison
    diffs = np.array(result.per_seed_diffs)
    lost = np.isin(np.arange(len(diffs)), details.baseline.diverged_seeds + details.idea.diverged_seeds)
    # Of thousands of seeds, evenly spaced ranks show the same shape.
    ranks = np.unique(np.linspace(0, len(diffs) - 1, _MOST_DOTS).round().astype(int))
    shown = np.argsort(diffs)[ranks]
    axes.axhline(0, color="black", linewidth=0.8)
    for chosen, marker, colour, label in ((~lost[shown], "o", GREY, "seed"), (lost[shown], "x", VERMILION, "diverged")):
        if chosen.any():
            size = 4 if len(shown) <= 32 else 2.5
            name_in_legend(axes.plot(ranks[chosen] + 1, diffs[shown][chosen], marker, color=colour, ms=size)[0], label)
    name_in_legend(axes.axhline(result.delta_mean, color=BLUE), "mean")
    if result.ci_low is not None and result.ci_high is not None:
        band = axes.axhspan(result.ci_low, result.ci_high, color=BLUE, alpha=0.2, linewidth=0)
        name_in_legend(band, wording.level(result.alpha))
    if 0 < 30 * (usual := np.median(np.abs(diffs))) < np.abs(diffs).max():
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(usual)))
        drawing.plain_ticks(axes.yaxis, ticker.SymmetricalLogLocator(cast(Any, axes.yaxis.get_transform())))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    short = distinct([details.idea_name, details.baseline.name], 20)
    axes.set_title(f"{short[details.idea_name]} − {short[details.baseline.name]}")
    axes.set_xlabel("seeds, sorted by difference")
    metric = ("log " if result.scale == "log" else "") + shortened(details.metric, 24)
    axes.set_ylabel(f"difference in {metric} ({details.metric_direction})")


def _unpaired(details: Details, axes: Axes) -> None:
    short = distinct([baseline_name(details), details.idea_name], 22)
    names = [short[baseline_name(details)], short[details.idea_name]]
    for x, arm in enumerate((details.baseline, details.idea)):
        scores = arm.scores.per_seed[:_MOST_DOTS]
        axes.plot(x + np.linspace(-0.15, 0.15, len(scores)), scores, "o", color=GREY)
        axes.plot([x - 0.25, x + 0.25], [arm.scores.mean] * 2, color=BLUE)
    axes.set(xticks=[0, 1], xticklabels=names, xlim=(-0.5, 1.5))
    axes.set_ylabel(f"{shortened(details.metric, 24)} ({details.metric_direction})")


def along(curve: Curve) -> tuple[str, Sequence[int]]:
    """What a curve's points count, and their positions."""
    if curve.epoch:
        return "epoch", curve.epoch
    return ("step", curve.step) if curve.step else ("point of the curve", range(1, len(curve.median) + 1))


def _band(axes: Axes, curve: Curve, style: Style, name: str, with_band: bool) -> None:
    unit, at = along(curve)
    low, median, high = (np.array(values, float) for values in (curve.low, curve.median, curve.high))
    name_in_legend(axes.plot(at, median, **style.of_line(markers=len(median) < 4))[0], name)
    if with_band:
        axes.fill_between(at, low, high, color=style.colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True))
    axes.set_xlabel(unit)


def _curves(condition: Condition, field: str, axes: Axes) -> None:
    for shown in condition.arms:
        if curve := getattr(shown.arm, field):
            _band(axes, curve, shown.style, shown.name, with_band=len(condition.arms) <= 4)
    drawing.scale(axes, "y", *axes.dataLim.intervaly)
    axes.set_title(condition.title)
    axes.set_ylabel(
        "training loss" if field == "curve" else shortened(wording.score("validation", condition.details.metric), 30)
    )


def _own_name(arm: ArmRecord, axis: str) -> str | None:
    """What this arm calls the axis, if its pilot tried several values of it."""
    for name in RATE_NAMES if axis in RATE_NAMES else (axis,):
        if len({repr(tried.cfg[name]) for tried in arm.sweep if name in tried.cfg and tried.mean is not None}) > 1:
            return name
    return None


def tuned_axes(arms: Sequence[ArmRecord]) -> list[str]:
    """Each axis that some arm's pilot varied, the learning rate first."""
    names = [name for arm in arms for tried in arm.sweep for name in tried.cfg]
    varied = [name for name in dict.fromkeys(names) if any(_own_name(arm, name) for arm in arms)]
    return [name for name in varied if name in RATE_NAMES][:1] + [name for name in varied if name not in RATE_NAMES]


def best_along(arm: ArmRecord, axis: str, lower_is_better: bool) -> list[tuple[Any, float]]:
    """Each value that the pilot tried, with its score. Where other axes vary too, that is the best of them."""
    name = _own_name(arm, axis)
    sound = [(tried.cfg[name], tried.mean) for tried in arm.sweep if name in tried.cfg and not tried.diverged]
    scored = [(value, mean) for value, mean in sound if mean is not None]
    worst_first = sorted(scored, key=lambda point: point[1], reverse=lower_is_better)
    return list({repr(value): (value, mean) for value, mean in worst_first}.values())


def _tuning(condition: Condition, axis: str, narrow: bool, axes: Axes) -> None:
    sign = 1 if condition.details.lower_is_better else -1
    named = [(shown, name) for shown in condition.arms if (name := _own_name(shown.arm, axis))]
    values = [tried.cfg[name] for shown, name in named for tried in shown.arm.sweep if name in tried.cfg]
    numeric = all(map(is_number, values))
    categories = list(dict.fromkeys(map(str, values)))

    def position(value: Any) -> float:
        return value if numeric else categories.index(str(value))

    losses: list[float] = []
    for row, (shown, name) in enumerate(named):
        best = {position(at): score for at, score in best_along(shown.arm, axis, condition.details.lower_is_better)}
        line = axes.plot(sorted(best), [best[at] for at in sorted(best)], **shown.style.of_line(), ms=2.5)
        name_in_legend(line[0], shown.name)
        losses += [sign * score for score in best.values()]
        picks = [each[name] for each in shown.arm.per_seed_cfg or [shown.arm.best_cfg] if each.get(name) is not None]
        ticks = np.unique([position(pick) for pick in picks if numeric or str(pick) in categories])
        ticks = ticks[:: len(ticks) // _MOST_DOTS + 1]
        height = np.full(len(ticks), 0.03 + 0.14 * row / len(named))
        axes.plot(ticks, height, "|", color=shown.style.colour, ms=5, transform=axes.get_xaxis_transform())
    if losses and min(losses) < max(losses):
        # Runs that blew up would flatten the rest, so they leave by the top.
        worst = min(max(losses), 30 * min(losses)) if min(losses) > 0 else max(losses)
        low, high = sorted((sign * min(losses), sign * worst))
        forth, back = (np.log, np.exp) if drawing.scale(axes, "y", low, high) else (float, float)
        span = forth(high) - forth(low)
        axes.set_ylim(back(forth(low) - 0.28 * span), back(forth(high) + 0.05 * span))
    if not numeric:
        axes.set_xticks(range(len(categories)), list(distinct(categories, 8).values()), rotation=30)
    elif 0 < 8 * min(values) < max(values):
        drawing.log_axis(axes, "x", min(values), max(values), most=3 if narrow else 5)
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3 if narrow else 5))
    axes.set_title(condition.title)
    axes.set_xlabel("learning rate" if axis in RATE_NAMES else shortened(axis, 24))
    axes.set_ylabel(shortened(wording.score(condition.details.baseline.sweep_split, condition.details.metric), 30))


def _probe_panels(rows: Sequence[Row]) -> Iterator[Draw]:
    def draw(row: Row, name: str, value: ProbeValue, axes: Axes) -> None:
        assert value.along
        _band(axes, value.along, style_of[row.result.idea], row.details.idea_name, with_band=True)
        if value.bound:
            name_in_legend(axes.axhline(value.bound.value, color=GREEN, linewidth=0.8, linestyle="--"), "bound")
        axes.set_title(short[row.result.condition] if len(rows) > 1 else "")
        axes.set_ylabel(shortened(name.replace("_", " ")))

    style_of, short = styles(rows), distinct((row.result.condition for row in rows), 42)
    for row in rows:
        for probe in row.details.mechanism_signature.probes:
            yield from (partial(draw, row, name, value) for name, value in probe.values.items() if value.along)


def probe_strip(value: ProbeValue, diverged: Sequence[int]) -> Plot:
    """A probe's value on each seed, before and after training, with the predicted region shaded."""

    def draw(axes: Axes) -> None:
        assert value.bound
        for row, (values, colour) in enumerate(((value.trained, VERMILION), (value.untrained, GREY))):
            seen = np.delete(np.array(values, float), list(diverged))
            seen = np.sort(seen[np.isfinite(seen)])
            seen = seen[np.unique(np.linspace(0, len(seen) - 1, 48).round().astype(int))] if len(seen) else seen
            axes.plot(seen, np.full(len(seen), row), "|", color=colour, markersize=9, markeredgewidth=1.1)
        at, tolerance = value.bound.value, value.bound.tolerance
        for edge in (at - tolerance, at + tolerance):
            axes.axvline(edge, color=GREEN, linewidth=1)
        axes.margins(x=0.12)
        left, right = axes.get_xlim()
        region = {"below": (left, at), "above": (at, right), "near": (at - tolerance, at + tolerance)}
        axes.axvspan(*region[value.bound.kind], color=GREEN, alpha=0.15, linewidth=0)
        axes.set(xlim=(left, right), ylim=(-0.6, 1.6), yticks=[0, 1], yticklabels=["trained", "untrained"])
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3))
        axes.xaxis.set_major_formatter("{x:.6g}")

    return Plot("probe", "", [draw], height=0.8)


class Interval(NamedTuple):
    """A named change in percent. An open marker, where it is not `final`, is from a screen's first round."""

    name: str
    verdict: str | None
    middle: float
    low: float | None
    high: float | None
    final: bool = True


def screen_forest(rows: Sequence[Mapping[str, Any]]) -> Plot:
    fields = ("idea", "practical_verdict", "delta_pct", "ci_low_pct", "ci_high_pct")
    lines = [Interval._make([*(row[name] for name in fields), row["round"] == "confirmation"]) for row in rows]
    return _intervals("screen", "", lines, "change from the baseline", rows[0]["lower_is_better"])


def of_parts(details: Details) -> list[Plot]:
    lines = [
        Interval(each.part, each.practical_verdict, change, each.effect.ci_low_pct, each.effect.ci_high_pct)
        for each in details.parts
        if (change := each.effect.delta_pct) is not None
    ]
    caption = (
        "The whole idea against the idea without each part, with an uncorrected interval. A circle helps, a square "
        "harms, and a diamond is inconclusive."
    )
    return (
        [_intervals("parts", caption, lines, "change from adding the part", details.lower_is_better)] if lines else []
    )


def _intervals(name: str, caption: str, lines: Sequence[Interval], what: str, lower_is_better: bool) -> Plot:
    short = distinct((line.name for line in lines), 44)
    marks = {"helps": (BLUE, "o"), "harms": (VERMILION, "s")}

    def draw(axes: Axes) -> None:
        axes.axvline(0, color="black", linewidth=0.8)
        for y, line in enumerate(lines):
            colour, marker = marks.get(line.verdict or "", (GREY, "D"))
            axes.plot(np.array([line.low, line.high], float), [y, y], color=colour)
            axes.plot(line.middle, y, marker, color=colour, markerfacecolor=colour if line.final else "white", ms=4)
            # A name above its line has the figure's whole width, and a stripe ties the two together.
            stripe = "white" if y % 2 else "0.94"
            axes.axhspan(y - 0.7, y + 0.3, color=stripe, linewidth=0, zorder=0)
            box, beside = {"facecolor": stripe, "edgecolor": "none", "pad": 0.5}, axes.get_yaxis_transform()
            axes.text(0, y - 0.24, short[line.name], transform=beside, fontsize=7.5, bbox=box, in_layout=False)
        drawing.percent_axis(axes, "x", [line.middle for line in lines])
        axes.spines["left"].set_visible(False)
        axes.set(ylim=(len(lines) - 0.5, -0.8), yticks=[])
        axes.set_xlabel(f"{what}, % ({'left' if lower_is_better else 'right'} is better)")

    return Plot(name, caption, [draw], height=0.6 + 0.32 * len(lines))
