"""Figures across conditions: the forest plot, the score against the budget, and the effect along `--over`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from jbench.reporting import headlines, wording
from jbench.reporting.findings import Findings, Row
from jbench.reporting.rendering import drawing, figures
from jbench.reporting.rendering.drawing import Plot, Style, name_in_legend
from jbench.reporting.rendering.names import distinct, shortened
from jbench.spec.axes import is_number
from jbench.stats.comparison import Comparison, mean_of
from jbench.stats.overall import Overall, label

_MOST_MARKS = 72  # With more results than this, the forest plot has only each idea's overall one.
_MOST_IDEAS = 5
_MOST_LINES = 40
_MARKS = {"s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚", "<": "◀", "X": "✖", ">": "▶"}


class Change(NamedTuple):
    """A change of the score in percent with its interval, signed as in the tables."""

    middle: float
    low: float
    high: float


def _change(result: Comparison | Overall) -> Change | None:
    if (middle := result.delta_pct) is None:
        return None
    if result.ci_low_pct is None or result.ci_high_pct is None:
        return Change(middle, middle, middle)
    return Change(middle, result.ci_low_pct, result.ci_high_pct)


def of_grid(findings: Findings) -> list[Plot]:
    rows = [row for row in findings.rows if not row.details.invalid]
    if not rows:
        return []
    style_of, plots = figures.styles(findings.rows), []
    if len(findings.rows) > 1:
        plots.append(_forest(findings, rows, style_of))
    by_budget = [own for own in _groups(rows, "budget").items() if _budgets_differ(own[1])]
    caption = "The mean test score of complete, tuned runs at each budget, with its standard error over the seeds."
    if any(row.result.speedup for row in rows):
        caption += (
            " An arrow runs from an idea to where the baseline matches it. The corner has the speed-up at each budget."
        )
    panels = [partial(_budget, title if len(by_budget) > 1 else "", own, style_of) for title, own in by_budget]
    plots += drawing.paged("budget", caption, panels)
    for name in rows[0].result.at:
        groups = _groups(rows, name)
        panels = [
            partial(_along, title if len(groups) > 1 else "", own, name, style_of) for title, own in groups.items()
        ]
        caption = f"The change from the baseline at each value of {name}, with its interval."
        plots += drawing.paged(f"over-{name}", caption, panels)
    return plots


def _groups(rows: Sequence[Row], along: str) -> dict[str, list[Row]]:
    """The rows that differ only in their idea and in one name of `--over`, by a title."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        rest = {name: value for name, value in row.result.at.items() if name != along}
        groups.setdefault(label(row.result.track, rest), []).append(row)
    return dict(zip(distinct(groups, 42).values(), groups.values(), strict=True))


def _change_label(rows: Sequence[Row], ways: tuple[str, str], lower_is_better: set[bool]) -> str:
    """`ways` are the words for towards less and towards more on this axis."""
    metrics = {row.details.metric for row in rows}
    what = shortened(wording.score("test", metrics.pop()), 24) if len(metrics) == 1 else "score"
    better = "↓ or ↑" if len(lower_is_better) > 1 else ways[0] if True in lower_is_better else ways[1]
    return f"change in {what}, % ({better} is better)"


def _forest(findings: Findings, rows: Sequence[Row], style_of: dict[str, Style]) -> Plot:
    """For each line, each idea's change and whether it is significant after correction."""
    ranked = headlines.ranked(findings.overall)
    left_out = ranked[_MOST_LINES - 10 : -10]
    overall = {each.idea: each for each in ([*ranked[: _MOST_LINES - 10], *ranked[-10:]] if left_out else ranked)}
    lines: dict[str, dict[str, tuple[Change | None, bool]]] = {}
    lower_is_better: dict[str, bool] = {}
    several = len({row.result.condition for row in rows}) > 1
    by_condition = several and len(rows) <= _MOST_MARKS and len(overall) <= _MOST_IDEAS
    if by_condition:
        for result, details in rows:
            significant = result.condition in (*overall[result.idea].helps_in, *overall[result.idea].harms_in)
            lines.setdefault(result.condition, {})[result.idea] = _change(result.comparison), significant
            lower_is_better[result.condition] = details.lower_is_better
    for idea, each in overall.items():
        name = "overall" if by_condition else idea
        lines.setdefault(name, {})[idea] = _change(each), each.practical_verdict in ("helps", "harms")
        lower_is_better[name] = each.lower_is_better
    directions = set(lower_is_better.values())
    labels = [
        f"{short} {'↓' if lower_is_better[name] else '↑'}" if len(directions) > 1 else short
        for name, short in distinct(lines, 26).items()
    ]
    per_line = max(map(len, lines.values()))

    def draw(axes: Axes) -> None:
        axes.axvline(0, color="black", linewidth=0.8)
        for y, marks in enumerate(lines.values()):
            if y % 2 == 0:
                axes.axhspan(y - 0.5, y + 0.5, color="0.94", linewidth=0, zorder=0)
            for idea, (found, significant) in marks.items():
                place = list(overall).index(idea) if per_line > 1 else 0
                style = style_of[idea] if by_condition else drawing.BASELINE
                if found:
                    at = y + 0.8 * ((place + 0.5) / per_line - 0.5)
                    axes.plot([found.low, found.high], [at, at], color=style.colour, linewidth=1)
                    face = style.colour if significant else "white"
                    axes.plot(found.middle, at, style.marker, color=style.colour, markerfacecolor=face)
        for idea in overall if by_condition else ():
            name_in_legend(axes.plot([], [], style_of[idea].marker, color=style_of[idea].colour)[0], idea)
        if by_condition:
            axes.axhline(len(lines) - 1.5, color="black", linewidth=0.5)
        drawing.percent_axis(
            axes, "x", [found.middle for marks in lines.values() for found, _ in marks.values() if found]
        )
        axes.set_yticks(range(len(lines)), labels)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.set_ylim(len(lines) - 0.5, -0.5)
        axes.set_xlabel(_change_label(rows, ("left", "right"), directions))

    caption = (
        f"Each {'' if by_condition or not several else 'overall '}change from the baseline, with its uncorrected "
        f"{wording.level(rows[0].details.comparison.alpha)} interval. A filled marker is significant after correction "
        "for the whole grid. Scores near zero have no percentage."
    )
    if left_out:
        caption += f" The {len(left_out):,} ideas in the middle of the ranking are left out."
    return Plot("forest", caption, [draw], height=0.65 + len(lines) * max(0.17, 0.09 * per_line + 0.04))


def _budget_of(row: Row) -> float:
    return float(row.result.at.get("budget", 1))


def _budgets_differ(rows: Sequence[Row]) -> bool:
    return len(set(map(_budget_of, rows))) > 1 or any(len(row.details.baseline_budgets) > 1 for row in rows)


def _budget(title: str, rows: Sequence[Row], style_of: dict[str, Style], axes: Axes) -> None:
    first = rows[0].details
    unit = first.budget.steps / _budget_of(rows[0]) if first.budget.steps else 1
    series: dict[tuple[str, Style], dict[float, Sequence[float]]] = {}
    for row in rows:
        baseline = series.setdefault((figures.baseline_name(row.details), drawing.BASELINE), {})
        baseline[_budget_of(row)] = row.details.baseline.scores.per_seed
        for other in row.details.baseline_budgets:
            baseline.setdefault(_budget_of(row) * other.multiple, other.per_seed)
        idea = series.setdefault((row.details.idea_name, style_of[row.result.idea]), {})
        idea[_budget_of(row)] = row.details.idea.scores.per_seed
    for (name, style), scores in series.items():
        budgets = sorted(scores)
        means = [mean_of(scores[each], first.comparison.scale) for each in budgets]
        errors = [np.std(scores[each], ddof=1) / np.sqrt(len(scores[each])) for each in budgets]
        name_in_legend(axes.plot(unit * np.array(budgets), means, **style.of_line())[0], name)
        axes.errorbar(unit * np.array(budgets), means, errors, color=style.colour, linestyle="", linewidth=0.8)
    _mark_speedups(axes, rows, unit, style_of)
    every = sorted({unit * budget for scores in series.values() for budget in scores})
    axes.set_xscale("log")
    drawing.plain_ticks(axes.xaxis, ticker.FixedLocator(_spread_out(every, 3 if title else 6)))
    axes.xaxis.set_major_formatter("{x:,.0f}" if first.budget.steps else "{x:g}")
    axes.margins(x=0.08, y=0.1)
    drawing.scale(axes, "y", *axes.dataLim.intervaly)
    axes.set_title(title)
    axes.set_xlabel("budget in steps" if first.budget.steps else "budget, as a multiple")
    axes.set_ylabel(shortened(wording.score("test", first.metric), 24))


def _mark_speedups(axes: Axes, rows: Sequence[Row], unit: float, style_of: dict[str, Style]) -> None:
    """The figures go into the corner that the curves leave empty, a line for each idea."""
    by_idea: dict[str, list[str]] = {}
    for row in rows:
        steps = row.result.speedup.steps if row.result.speedup else None
        if row.result.speedup:
            by_idea.setdefault(row.result.idea, []).append(f"{steps:.2f}" if steps else "n/a")
        if steps:
            start, score = unit * _budget_of(row), row.details.idea.scores.mean
            colour = style_of[row.result.idea].colour
            arrow = {"arrowstyle": "->", "color": colour, "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", (start * steps, score), (start, score), arrowprops=arrow)
    on_top = rows[0].details.lower_is_better
    for line, (idea, speedups) in enumerate(list(by_idea.items())[:_MOST_IDEAS]):
        shown = speedups if len(speedups) <= 3 else [speedups[0], "…", speedups[-1]]
        mark = f"{_MARKS[style_of[idea].marker]} " if len(by_idea) > 1 else "speed-up "
        axes.annotate(
            f"{mark}{' '.join(shown)}",
            (1, int(on_top)),
            xycoords="axes fraction",
            xytext=(0, 7.5 * line * (-1 if on_top else 1) + (0 if on_top else 2)),
            textcoords="offset points",
            ha="right",
            va="top" if on_top else "bottom",
            fontsize=6.5,
            color=style_of[idea].colour,
        )


def _spread_out(values: Sequence[float], most: int) -> list[float]:
    """Those of the rising values that are far enough apart on a log axis to be labelled."""
    least = (values[-1] / values[0]) ** (0.9 / most)
    kept = [values[0]]
    for value in values[1:]:
        if value >= kept[-1] * least:
            kept.append(value)
    return kept


def _along(title: str, rows: Sequence[Row], name: str, style_of: dict[str, Style], axes: Axes) -> None:
    values: list[Any] = []
    for row in rows:
        if row.result.at[name] not in values:
            values.append(row.result.at[name])
    ideas, middles = list(dict.fromkeys(row.result.idea for row in rows)), []
    axes.axhline(0, color="black", linewidth=0.8)
    for place, idea in enumerate(ideas):
        own = [
            (values.index(row.result.at[name]), _change(row.result.comparison))
            for row in rows
            if row.result.idea == idea
        ]
        points = [(at + 0.3 * ((place + 0.5) / len(ideas) - 0.5), found) for at, found in own if found]
        style = style_of[idea]
        line = axes.plot([at for at, _ in points], [found.middle for _, found in points], **style.of_line())
        name_in_legend(line[0], idea)
        for at, found in points:
            axes.plot([at, at], [found.low, found.high], color=style.colour, linewidth=0.8)
            middles.append(found.middle)
    drawing.percent_axis(axes, "y", middles)
    short = distinct(map(str, values), 8)
    labels = [f"{value:g}" if is_number(value) else short[str(value)] for value in values]
    every = -(-len(values) // (5 if title else 9))
    axes.set_xticks(range(0, len(values), every), labels[::every])
    axes.set_xlim(-0.4, len(values) - 0.6)
    axes.set_title(title)
    axes.set_xlabel("budget, as a multiple" if name == "budget" else shortened(name.removeprefix("track."), 24))
    axes.set_ylabel(_change_label(rows, ("down", "up"), {rows[0].details.lower_is_better}))
