"""A history as lines for a terminal, and as a page with the score along the commits."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from jbench.reporting import wording
from jbench.reporting.history import SHORT, Change, HistoryFindings
from jbench.reporting.rendering import terminal
from jbench.reporting.rendering.text import printable
from jbench.stats.verdicts import LOOKS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROWS = 30  # With more commits than this, the terminal lists only those that are not inconclusive.
_SHOWN_WARNINGS = 5
_SUBJECT = 48
_MOST_LABELS = 16


def summary(history: HistoryFindings, page: Path) -> str:
    shown = history.commits
    if len(shown) > _MOST_ROWS:
        shown = [each for each in shown if each.practical_verdict != "inconclusive"]
    rows = [[*_cells(each), _cut(each.subject)] for each in shown]
    fields = [("total", _total(history)), ("reading", _reading(history))]
    if hidden := len(history.commits) - len(shown):
        fields.insert(0, ("commits", f"{hidden} more are inconclusive."))
    fields += [("failed", " ".join(each.error.split())) for each in _failed(history)[:2] if each.error]
    fields += [("warning", text) for text in history.warnings[:_SHOWN_WARNINGS]]
    if more := len(history.warnings[_SHOWN_WARNINGS:]):
        fields.append(("warning", f"The report has {more} more."))
    fields += [("runs", _runs(history)), ("reuse", history.reuse)]
    return terminal.lines(
        terminal.headline(_word(history), headline(history)),
        terminal.table(_header(history), rows),
        terminal.fields(fields),
        f"report     {printable(page)}",
    )


def page(history: HistoryFindings) -> str:
    from jbench.reporting.rendering import pages
    from jbench.reporting.rendering.drawing import COLUMN, Plot

    caption = "Each commit's mean on the seeds that all commits share. A verdict may rest on more seeds than these."
    draw = partial(_draw, history)
    return pages.render(
        "history.html",
        history=history,
        word=_word(history),
        headline=headline(history),
        total=_total(history),
        reading=_reading(history),
        runs=_runs(history),
        header=_header(history),
        rows=[(each, _cells(each)) for each in history.commits],
        failed=_failed(history),
        wide=Plot("history", caption, [partial(draw, _MOST_LABELS)], height=2.8, width=2.2 * COLUMN),
        narrow=Plot("history", caption, [partial(draw, _MOST_LABELS // 2)], height=2.6),
        printable=printable,
    )


def headline(history: HistoryFindings) -> str:
    total, commits = history.total, history.commits
    span = f"From {(total.against or '')[:SHORT]} to {total.short}, the {history.metric}"
    if history.voiding_warnings:
        return wording.distrust(history.voiding_warnings)
    moved = {"helps": "got better", "harms": "got worse"}.get(
        total.practical_verdict or "", "shows no significant change"
    )
    if not any(each.seeds for each in commits):
        return f"{span} {moved}: {_effect(total)}."
    helping, harming = (sum(each.practical_verdict == word for each in commits) for word in ("helps", "harms"))
    counts = f"{helping or 'none'} {'helps' if helping < 2 else 'help'}"
    counts += f" and {harming or 'none'} {'harms' if harming < 2 else 'harm'}"
    return f"{span} {moved}: {_effect(total)}. Of {wording.count(len(commits), 'commit')}, {counts}."


def _word(history: HistoryFindings) -> str | None:
    return wording.UNTRUSTED if history.voiding_warnings else history.total.practical_verdict


def _header(history: HistoryFindings) -> list[str]:
    return ["commit", "verdict", "change", "p", "seeds", history.metric, "subject"]


def _cells(change: Change) -> list[str]:
    verdict = change.practical_verdict or ("does not run" if change.error else "no verdict")
    p_value = "" if change.p_value is None or not change.practical_verdict else wording.p_value(change.p_value)
    score = "" if change.score is None else wording.number(change.score)
    return [change.short, verdict, _effect(change), p_value, str(change.seeds or ""), score]


def _effect(change: Change) -> str:
    if change.delta_pct is not None:
        return wording.percent(change.delta_pct)
    return "" if change.delta_mean is None else f"{change.delta_mean:+.3g}"


def _interval(change: Change) -> str:
    if change.ci_low_pct is not None and change.ci_high_pct is not None:
        return f"{wording.percent(change.ci_low_pct)} to {wording.percent(change.ci_high_pct)}"
    return "" if change.ci_low is None or change.ci_high is None else f"{change.ci_low:+.3g} to {change.ci_high:+.3g}"


def _total(history: HistoryFindings) -> str:
    total = history.total
    interval = (
        f" ({wording.level(total.alpha)} interval {_interval(total)})" if total.alpha and _interval(total) else ""
    )
    means = [wording.number(sum(scores) / total.seeds) for scores in (total.before, total.after)]
    return (
        f"{_effect(total)}{interval}, from {means[0]} to {means[1]}, on {total.seeds} seeds, "
        f"p = {wording.p_value(total.p_value or 1.0)}"
    )


def _reading(history: HistoryFindings) -> str:
    tuned = f"Each commit had {wording.listed(history.tuned)} tuned anew." if history.tuned else "Nothing was tuned."
    coarse = any(each.alpha == LOOKS[8] and each.seeds == 8 for each in (history.total, *history.commits))
    floor = ", and cannot fall below 0.049 on 8 seeds" if coarse else ""
    return (
        f"A change {'below' if history.lower_is_better else 'above'} zero is a gain. Each p is corrected for all "
        f"commits and looks{floor}. An inconclusive commit may still hold a small gain, which the total counts. {tuned}"
    )


def _runs(history: HistoryFindings) -> str:
    return f"{history.runs_trained:,} trained, {history.runs_reused:,} reused, {history.seconds:.1f} s"


def _failed(history: HistoryFindings) -> list[Change]:
    return [each for each in (history.start, *history.commits) if each.error]


def _cut(subject: str) -> str:
    return subject if len(subject) <= _SUBJECT else f"{subject[: _SUBJECT - 1]}…"


def _draw(history: HistoryFindings, most_labels: int, axes: "Axes") -> None:
    from jbench.reporting.rendering.drawing import BLUE, GREY, VERMILION, name_in_legend

    commits = [history.start, *history.commits]
    scored = {i: each.score for i, each in enumerate(commits) if each.score is not None}
    axes.plot(list(scored), list(scored.values()), color=GREY, linewidth=0.8)
    better, worse = "v^" if history.lower_is_better else "^v"
    small = 3.5 if len(commits) <= 60 else 1.5
    for verdict, marker, colour, size in (
        (None, "s", "black", small),
        ("inconclusive", "o", GREY, small),
        ("helps", better, BLUE, 7),
        ("harms", worse, VERMILION, 7),
    ):
        if own := [i for i in scored if commits[i].practical_verdict == verdict]:
            (dots,) = axes.plot(own, [scored[i] for i in own], marker, color=colour, markersize=size)
            name_in_legend(dots, verdict or ("start" if len(own) == 1 else "no verdict"))
    for i, each in enumerate(commits):
        if each.error:
            name_in_legend(axes.axvline(i, color=GREY, linestyle=":", linewidth=0.8), "does not run")
    # The real commits are named first, and then others wherever there is room.
    gap, named = len(commits) / (2 * most_labels), list[int]()
    real = [i for i in scored if commits[i].practical_verdict in ("helps", "harms")]
    for i in [*sorted(real, key=lambda i: -abs(commits[i].delta_mean or 0)), 0, *reversed(range(len(commits)))]:
        if all(abs(i - other) >= gap for other in named):
            named.append(i)
    axes.set_xticks(named, [commits[i].short for i in named], rotation=90, family="monospace")
    for i, label in zip(named, axes.get_xticklabels(), strict=True):
        label.set_fontweight("bold" if i in real else "normal")
    axes.set_ylabel(f"{printable(history.metric)} ({'lower' if history.lower_is_better else 'higher'} is better)")
