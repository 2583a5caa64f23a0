"""What a paper needs from a report: vector figures, tables in LaTeX and Markdown, the scores, and the methods."""

from jbench.errors import InvalidExperiment, JbenchError
from jbench.reporting import frames, wording
from jbench.reporting.findings import SingleFindings
from jbench.reporting.folders import slug
from jbench.reporting.rendering import tables
from jbench.reporting.rendering.methods import methods
from jbench.reporting.rendering.pages import plots
from jbench.reporting.rendering.text import latex, markdown
from jbench.reporting.report import Report
from jbench.reporting.verification import verify


class FailedAudit(JbenchError):
    exit_code = 1


def paper_files(report: Report) -> dict[str, str | bytes]:
    """Each file's content by its name. `figure.pdf` is the figure that carries the result."""
    findings = report.findings
    rows = findings.rows
    if all(row.details.invalid for row in rows):
        raise InvalidExperiment(f"This experiment has no verdict to publish. {rows[0].details.invalid}")
    # A version 1 report's figures are recomputed from its scores, so what it states is not published.
    if report.version > 1 and (failures := verify(report).failures):
        raise FailedAudit(
            f"This report contradicts its own scores at {failures[0]['field']}, so it is not fit to publish. "
            "jbench verify lists all that is wrong. Run the experiment again."
        )
    figures = plots(findings)
    files: dict[str, str | bytes] = {f"{slug(plot.name)}.pdf": plot.render("pdf") for plot in figures}
    files["figure.pdf"] = next(iter(files.values()))
    files["captions.md"] = "".join(f"- `{slug(plot.name)}.pdf`: {markdown(plot.caption)}\n" for plot in figures)
    seeds = report.rows()
    if isinstance(findings, SingleFindings):
        details = findings.bench_report
        table = tables.of_pair(details)
        files |= {"table.tex": tables.as_latex(table), "table.md": tables.as_markdown(table)}
        files["table.csv"] = tables.results_csv(findings)
        seeds = [{"name": details.idea_name, "track": details.track, **seed} for seed in seeds]
    else:
        files["table.tex"] = tables.grid_latex(findings)
        files["table.md"] = f"{tables.as_markdown(tables.of_grid(findings))}\n{tables.GRID_NOTE}\n"
        files |= {"table.csv": tables.grid_csv(findings), "results.csv": tables.results_csv(findings)}
    if doubt := wording.distrust(findings.voiding_warnings):
        files["table.tex"] = f"{files['table.tex']!s}\\par {latex(doubt)}\n"
        files["table.md"] = f"{files['table.md']!s}\n{markdown(doubt)}\n"
    if parts := frames.of_each_row(findings, frames.parts):
        files["parts.csv"] = tables.as_csv(parts)
    return files | {"scores.csv": tables.as_csv(seeds), "methods.md": markdown(methods(findings)) + "\n"}
