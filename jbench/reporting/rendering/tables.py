"""A report's results as tables, in LaTeX, Markdown and CSV."""

import csv
import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from jbench.reporting import cautions, wording
from jbench.reporting.findings import Details, Findings, Row
from jbench.reporting.rendering.figures import baseline_name
from jbench.reporting.rendering.text import latex, markdown, spreadsheet
from jbench.stats.overall import Overall

Table = list[list[str]]  # The header first.
_TRACKS_ABREAST = 6  # In LaTeX, more than these go on in a block below.
GRID_NOTE = (
    "Each cell is the change in the track's test score, in percent of the baseline's. "
    "A star marks what is significant after correction for the whole grid."
)


def of_pair(details: Details) -> Table:
    result = details.comparison
    baseline, idea = (f"{arm.scores.mean:.4g} ± {arm.scores.std:.2g}" for arm in (details.baseline, details.idea))
    middle, interval = wording.effect(result)
    wins = f"{result.idea_wins}/{result.n_pairs}" if result.paired else "unpaired"
    return [
        [
            details.track,
            f"{details.metric} (± std)",
            f"change ({wording.level(result.alpha)} interval)",
            "wins",
            "p",
        ],
        [baseline_name(details), baseline, "", "", ""],
        [
            details.idea_name,
            idea,
            f"{middle} ({interval})" if interval else middle,
            wins,
            wording.p_value(result.p_value),
        ],
    ]


def of_grid(findings: Findings, tracks: Sequence[str] | None = None, with_overall: bool = True) -> Table:
    """Ideas by tracks. An idea has a line for each value of `--over`, and its overall result on the first."""
    rows, overall = findings.rows, {each.idea: each for each in findings.overall}
    tracks = tracks or _tracks(findings)
    over = list(rows[0].result.at)
    first_of = {track: next(row.details for row in rows if row.result.track == track) for track in tracks}
    last = ["overall", "p"] if with_overall else []
    blank = [""] * len(last)
    units = [f"{each.metric} {'↓' if each.lower_is_better else '↑'}" for each in first_of.values()]
    table = [["", *over, *tracks, *last], [*[""] * (1 + len(over)), *units, *blank]]
    if len(set(units)) == 1 and len(units) > 1:  # Said once, it leaves the columns narrow.
        table[1] = [units[0], *[""] * (len(table[0]) - 1)]
    unlike = cautions.unlike_baselines(rows)
    baselines = _lines(rows, lambda row: baseline_name(row.details) + f" of {row.result.idea}" * unlike)
    for (name, *at), cells in baselines.items():
        means = [
            wording.number(cells[track].details.baseline.scores.mean) if track in cells else "" for track in tracks
        ]
        if any(means):
            table.append([name, *at, *means, *blank])
    seen = set()
    for (idea, *at), cells in _lines(rows, lambda row: row.result.idea).items():
        changes = [_cell(cells[track], overall.get(idea)) if track in cells else "" for track in tracks]
        pooled = _pooled(overall[idea]) if with_overall and idea in overall and idea not in seen else blank
        table.append([idea, *at, *changes, *pooled])
        seen.add(idea)
    return table


def grid_latex(findings: Findings) -> str:
    tracks, labels = _tracks(findings), 1 + len(findings.rows[0].result.at)
    starts = range(0, len(tracks), _TRACKS_ABREAST)
    blocks = [of_grid(findings, tracks[start : start + _TRACKS_ABREAST], start == starts[-1]) for start in starts]
    size = r"\footnotesize\setlength{\tabcolsep}{4pt}"
    body = "\\par\\medskip\n".join(_latex_block(block, labels) for block in blocks)
    return f"% {GRID_NOTE}\n{{{size}\n{body}\\par}}\n"


def _latex_block(block: Table, labels: int) -> str:
    """The units are wrapped, so that six tracks fit across a page."""
    names, units, *body = block
    wrapped = [textwrap.wrap(unit, 11, break_long_words=False) for unit in units]
    head = [names, *map(list, zip_longest(*wrapped, fillvalue=""))]
    return as_latex([*head, *body], len(head), labels)


def grid_csv(findings: Findings) -> str:
    """Ideas by tracks, as plain numbers in percent."""
    overall, over = {each.idea: each for each in findings.overall}, list(findings.rows[0].result.at)
    tracks, lines = _tracks(findings), []
    for (idea, *at), cells in _lines(findings.rows, lambda row: row.result.idea).items():
        changes = [cells[track].result.comparison.delta_pct if track in cells else None for track in tracks]
        own = overall.get(idea)
        pooled = [own.delta_pct, own.p_value, wording.overall_word(own, findings.rows)] if own else []
        lines.append([idea, *at, *changes, *pooled])
    return _csv([["idea", *over, *tracks, "overall", "p", "verdict"], *lines])


def results_csv(findings: Findings) -> str:
    """A line for each idea in each condition, with its own test."""
    figures = (
        "baseline_mean",
        "idea_mean",
        "delta_mean",
        "ci_low",
        "ci_high",
        "delta_pct",
        "ci_low_pct",
        "ci_high_pct",
    )
    lines = []
    for result, details in findings.rows:
        line = {"idea": result.idea, "track": result.track, **result.at, "metric": details.metric}
        line |= {name: getattr(result.comparison, name) for name in (*figures, "n_pairs", "p_value")}
        line["verdict"] = wording.in_a_word(result)
        if result.speedup:
            line |= {
                f"speedup_{name}": getattr(result.speedup, name) for name in ("steps", "ci_low", "ci_high", "seconds")
            }
        lines.append(line)
    return as_csv(lines)


def as_latex(table: Table, head: int = 1, labels: int = 1) -> str:
    """A `tabular` that needs no package. The first `head` lines and `labels` columns are text."""

    def cell(text: str, numeric: bool) -> str:
        if not numeric:
            return latex(text)
        # In text mode a sign would be set as a hyphen.
        return latex(text).replace("-", "$-$").replace("{*}", r"\rlap{$^*$}")

    lines = [
        " & ".join(cell(text, i >= head and j >= labels) for j, text in enumerate(line)) + r" \\"
        for i, line in enumerate(table)
    ]
    opening = rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(table[0]) - labels)}}}"
    return "\n".join([opening, r"\hline", *lines[:head], r"\hline", *lines[head:], r"\hline", r"\end{tabular}", ""])


def as_markdown(table: Table) -> str:
    head, *body = (f"| {' | '.join(map(markdown, line))} |" for line in table)
    return "\n".join([head, "|---|" + "--:|" * (len(table[0]) - 1), *body, ""])


def as_csv(lines: Sequence[Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for line in lines for name in line))
    return _csv([names, *([line.get(name) for name in names] for line in lines)])


def _csv(lines: Iterable[Sequence[Any]]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows(map(spreadsheet, line) for line in lines)
    return file.getvalue()


def _tracks(findings: Findings) -> list[str]:
    return list(dict.fromkeys(row.result.track for row in findings.rows))


def _lines(rows: Sequence[Row], name_of: Any) -> dict[tuple[str, ...], dict[str, Row]]:
    """The rows by a name and their values of `--over`, and then by track."""
    lines: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in rows:
        key = (name_of(row), *map(wording.number, row.result.at.values()))
        lines.setdefault(key, {}).setdefault(row.result.track, row)
    return lines


def _cell(row: Row, overall: Overall | None) -> str:
    if row.details.invalid:
        return "no verdict"
    significant = overall and row.result.condition in (*overall.helps_in, *overall.harms_in)
    return (_percent(row.result.comparison.delta_pct) or wording.effect(row.result.comparison)[0]) + (
        "*" if significant else ""
    )


def _percent(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:+.2f}%" if abs(value) < 10 else wording.percent(value)


def _pooled(overall: Overall) -> list[str]:
    star = "*" if overall.practical_verdict in ("helps", "harms") else ""
    return [(_percent(overall.delta_pct) or "n/a") + star, wording.p_value(overall.p_value)]
