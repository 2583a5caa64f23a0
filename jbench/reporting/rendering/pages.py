"""The pages of a run, a grid and a screen: each one file, with no script and nothing to fetch."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
from markupsafe import Markup

from jbench.reporting import cautions, wording
from jbench.reporting.findings import Findings, SingleFindings
from jbench.reporting.rendering import figures, grid_figures, summary, tables
from jbench.reporting.rendering.drawing import Plot
from jbench.reporting.report import Report
from jbench.reporting.verification import verify

_MOST_PLOTS = 24
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("jbench.reporting.rendering"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def plots(findings: Findings) -> list[Plot]:
    """All the figures that a report has the data for, the one that carries the result first."""
    found = grid_figures.of_grid(findings)
    if isinstance(findings, SingleFindings):
        found.append(figures.differences(findings.bench_report))
    return found + figures.of_training(findings.rows)


def report_page(report: Report) -> str:
    findings = report.findings
    every = plots(findings)
    shared = {"findings": findings, "plots": every[:_MOST_PLOTS], "more_plots": len(every[_MOST_PLOTS:])}
    shared |= {"svg": _svg, "wording": wording, "cautions": cautions, "reproduce": findings.whole.reproduce}
    if not isinstance(findings, SingleFindings):
        return _PAGES.get_template("grid.html").render(
            **shared, word=summary.grid_word(findings), warnings=findings.warnings, summary=summary, tables=tables
        )
    diverged = findings.bench_report.idea.diverged_seeds
    return _PAGES.get_template("report.html").render(
        **shared,
        details=findings.bench_report,
        word=wording.in_a_word(findings),
        warnings=findings.warnings if report.version > 1 else _version_1_warnings(report),
        strip=lambda value: _svg(figures.probe_strip(value, diverged)),
        spread=lambda values: _spread(values, diverged),
    )


def screen_page(screen: Mapping[str, Any]) -> str:
    rows = screen["results"]
    tracks = list(dict.fromkeys(row["track"] for row in rows if row["track"]))
    plotted = [row for row in rows if not row["error"] and row["delta_pct"] is not None]
    forests = {}
    for track in tracks:
        if own := [row for row in plotted if row["track"] == track]:
            forests[track] = _svg(figures.screen_forest(own))
    return _PAGES.get_template("screen.html").render(
        screen=screen,
        ideas=list(dict.fromkeys(row["idea"] for row in rows)),
        tracks=tracks,
        cells={(row["idea"], row["track"]): row for row in rows},
        forests=forests,
        wording=wording,
    )


def _version_1_warnings(report: Report) -> list[str]:
    audit = verify(report)
    contradictions = [
        f"{each['field']} is stated as {each['stated']}, and the scores give {each['recomputed']}."
        for each in audit.failures
    ]
    opening = "This is a version 1 report. The verdict and figures here are recomputed from its scores."
    return [opening, *contradictions, *audit.warnings]


def _svg(plot: Plot) -> Markup:
    text = plot.render("svg").decode()
    return Markup(text[text.index("<svg") :])  # Matplotlib has escaped the text in it.


def _spread(values: Iterable[float | None], diverged: Iterable[int]) -> str:
    """The median and the range, over the seeds that count."""
    lost = set(diverged)
    known = [value for i, value in enumerate(values) if value is not None and i not in lost]
    if not known:
        return "n/a"
    low, middle, high = (wording.number(float(f(known))) for f in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low} to {high})"
