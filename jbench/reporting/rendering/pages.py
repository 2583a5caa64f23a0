"""The pages of a run, a grid and a screen: each one file, with no script and nothing to fetch."""

import base64
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
from markupsafe import Markup

from jbench.reporting import cautions, throughput, wording
from jbench.reporting.findings import Findings, SingleFindings
from jbench.reporting.rendering import figures, grid_figures, maps, sketches, summary
from jbench.reporting.rendering.drawing import PANELS, Plot
from jbench.reporting.report import Report
from jbench.reporting.verification import verify

_MOST_OVERLAID = 8  # The ideas that one panel can tell apart.
_FOREST_LINES = 20  # As many as fit on a printed page.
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
        found += [figures.differences(findings.bench_report), *figures.of_parts(findings.bench_report)]
    return found + figures.of_training(findings.rows)


def report_page(report: Report) -> str:
    findings = report.findings
    if not isinstance(findings, SingleFindings):
        return _grid_page(findings)
    diverged = findings.bench_report.idea.diverged_seeds
    return _PAGES.get_template("report.html").render(
        findings=findings,
        plots=plots(findings),
        word=wording.in_a_word(findings),
        warnings=findings.warnings if report.version > 1 else _version_1_warnings(report),
        strip=lambda value: _svg(figures.probe_strip(value, diverged)),
    )


def _grid_page(findings: Findings) -> str:
    rows, overall = findings.rows, {each.idea: each for each in findings.overall}
    ideas, conditions = {row.result.idea for row in rows}, {row.result.condition for row in rows}
    drawn = grid_figures.of_grid(findings)
    if len(ideas) > _MOST_OVERLAID:
        drawn = drawn[:1]
    elif len(conditions) <= PANELS:  # Beyond that, each row's own sketches say more, and sooner.
        drawn += figures.of_training(rows)
    return _PAGES.get_template("grid.html").render(
        findings=findings,
        plots=drawn,
        word=summary.grid_word(findings),
        warnings=findings.warnings,
        map=maps.of_grid(findings),
        corrected_word=lambda row: maps.corrected_word(row, overall.get(row.result.idea)),
    )


def notebook_cell(text: str, findings: Findings) -> str:
    """The summary, and the main figure as an image, which a notebook shows even where it trusts no HTML."""
    image = [(plot, base64.b64encode(plot.render("svg")).decode()) for plot in plots(findings)[:1]]
    return _PAGES.get_template("notebook.html").render(text=text, figures=image)


def screen_page(screen: Mapping[str, Any]) -> str:
    rows = screen["results"]
    by_track: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        if not row["error"] and row["delta_pct"] is not None:
            by_track.setdefault(row["track"], []).append(row)
    forests = [
        (track, figures.screen_forest(own[start : start + _FOREST_LINES]))
        for track, own in by_track.items()
        for start in range(0, len(own), _FOREST_LINES)
    ]
    several_tracks = len({row["track"] for row in rows if row["track"]}) > 1
    return _PAGES.get_template("screen.html").render(
        screen=screen, forests=forests, map=maps.of_screen(rows) if several_tracks else []
    )


def render(template: str, **values: Any) -> str:
    return _PAGES.get_template(template).render(**values)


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


_PAGES.globals.update(wording=wording, cautions=cautions, summary=summary, sketches=sketches, throughput=throughput)
_PAGES.globals.update(svg=_svg, spread=_spread)
