"""`jbench compare`: a verdict on runs that are finished."""

import hashlib
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jbench.cli import flags
from jbench.cli.data_flags import Decimal, Sheet
from jbench.cli.shell import Result, command, option


@command
def compare(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Tables of scores, a tracker's exports, or folders of logs.")
    ],
    *,
    baseline: Annotated[str, option("A column or, where each run has a row, a value.", "ARM")] = "baseline",
    idea: Annotated[list[str] | None, option("As --baseline. By default all others. Repeatable.", "ARM")] = None,
    score: Annotated[str | None, option("The column of scores, where each run has a row.", "COLUMN")] = None,
    higher_is_better: Annotated[bool, Option("--higher-is-better", help="As for accuracy.")] = False,
    by: Annotated[str | None, option("The column that names the tasks.", "COLUMN")] = None,
    select_by: Annotated[str | None, option("The validation score by which a seed picks its run.", "COLUMN")] = None,
    seed_column: Annotated[str | None, option("The column to pair by, if it is not called seed.", "COLUMN")] = None,
    unpaired: Annotated[bool, Option("--unpaired", help="For runs that share no seeds.")] = False,
    diverged: Annotated[str, Option(metavar="refuse|worst", help="What to do about a seed with no score.")] = "refuse",
    margin: flags.Margin = None,
    out: Annotated[Path | None, option("Write a report and its page to this folder.", "DIR")] = None,
    force: flags.Force = False,
    decimal: Decimal = None,
    sheet: Sheet = None,
) -> Result:
    """Test finished runs from any framework."""
    given = {name: value for name, value in locals().items() if name not in ("files", "out", "force")}
    from jbench.data.run_tables import Asked
    from jbench.data.score_files import read_finished
    from jbench.experiment.finished import judge_finished
    from jbench.reporting import folders
    from jbench.reporting.building import Origin, build
    from jbench.reporting.rendering.summary import summary
    from jbench.reporting.report import Report

    asked = Asked(
        baseline=baseline,
        ideas=idea or (),
        by=by,
        score=score,
        select_by=select_by,
        seed_column=seed_column,
        unpaired=unpaired,
        decimal=decimal,
    )
    read = read_finished(files, asked, lower_is_better=not higher_is_better, diverged=diverged, sheet=sheet)
    grid = judge_finished(read.tracks, read.arms, select_lowest=read.select_lowest, paired=not unpaired, margin=margin)
    names = [(each.entry.idea.name, each.entry.track.name) for each in grid.outcomes]
    hashes = [
        hashlib.sha256(repr((named, [scores.tolist() for scores in each.scores.values()])).encode()).hexdigest()
        for named, each in zip(names, grid.outcomes, strict=True)
    ]
    origin = Origin(
        how_to_run=_command(files, given), files=folders.FILES if out else [], code_hashes=hashes, experiments=hashes
    )
    findings = build(grid, origin)
    report = Report.of(findings)
    if out:
        seeds = [each.comparison.n_pairs for each in grid.outcomes]
        folders.claim(
            out, folders.Identity(rows=hashes, names=names, seed=0, seeds=seeds, speedup=False), force, report
        )
        folders.write(out, report)
    data = report.comparison | {key: report[key] for key in ("practical_verdict", "warnings", "overall", "best")}
    data |= {key: report[key] for key in ("serious_warnings", "voiding_warnings")}
    data["notes"] = findings.rows[0].details.data_notes
    data["results"] = [{key: value for key, value in row.items() if key != "details"} for row in report.results]
    return Result(data, summary(findings, out))


def _command(files: list[Path], given: dict[str, Any]) -> str:
    words = ["jbench", "compare", *(str(file.absolute()) for file in files)]
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value and (name, value) != ("diverged", "refuse"):
            words += [f"{flag}={each}" for each in (value if isinstance(value, list) else [value])]
    return shlex.join(words)
