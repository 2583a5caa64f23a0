"""The commands on results that exist already: compare, verify and report."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jbench.cli import flags
from jbench.cli.flags import option
from jbench.cli.shell import Result, command, progress_bar
from jbench.errors import JbenchError
from jbench.rendering import terminal
from jbench.rendering.text import printable
from jbench.report import Report


@command
def compare(
    file: Annotated[Path, Argument(metavar="FILE", help="Scores as CSV, TSV, Parquet or xlsx.")],
    baseline: Annotated[str, option("A column or, in a long table, a value.", "COLUMN")] = "baseline",
    idea: Annotated[str, option("A column or, in a long table, a value.", "COLUMN")] = "idea",
    higher_is_better: Annotated[bool, Option("--higher-is-better", help="As for accuracy.")] = False,
    seed_column: Annotated[str | None, option("The column to pair by, if it is not called seed.", "COLUMN")] = None,
    score: Annotated[str | None, option("The column of scores in a long table.", "COLUMN")] = None,
    diverged: Annotated[str, Option(metavar="refuse|worst", help="What to do about NaN and empty scores.")] = "refuse",
    margin: flags.Margin = None,
    decimal: flags.Decimal = None,
    sheet: flags.Sheet = None,
) -> Result:
    """Run the paired test on scores from any framework."""
    from jbench import comparison
    from jbench.score_files import read_scores

    lower = not higher_is_better
    read = read_scores(
        file,
        baseline,
        idea,
        lower,
        seed_column=seed_column,
        score=score,
        diverged=diverged,
        decimal=decimal,
        sheet=sheet,
    )
    result = comparison.compare(read.baseline, read.idea, lower, margin=margin)
    data = result.to_dict() | {"practical_verdict": result.practical_verdict, "notes": read.notes}
    data["warnings"] = result.warnings + read.warnings
    return Result(data, terminal.comparison(data, baseline, idea))


@command
def verify(
    report: Annotated[Path, Argument(metavar="REPORT", help="A report of version 1 or 2, or a run's folder.")],
    rerun: Annotated[
        bool, Option("--rerun", help="Train again. This runs the idea file that the report names.")
    ] = False,
) -> Result:
    """Recompute all that follows from a report's scores."""
    from jbench import verification

    loaded = Report.load(report)
    audit = verification.verify(loaded)
    if rerun:
        from jbench.api import conduct
        from jbench.request import Request

        asked = loaded.bench_report.get("reproduce", {}).get("request")
        if not asked:
            raise JbenchError("--rerun needs a version 2 report whose idea came from a name or a file.")
        request = Request(**asked)
        with progress_bar() as progress:
            again, _ = conduct(request.load(), request.design(), request.layout(), cache=False, progress=progress)
        verification.compare_reruns(audit, loaded, again)
    return Result(audit.to_dict(), terminal.audit(audit.to_dict()), 1 if audit.failures else 0)


@command
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder of a run or a screen, or a report file.")],
    paper: Annotated[bool, Option("--paper", help="Add a figure, tables, the scores and a methods paragraph.")] = False,
) -> Result:
    """Draw the page again from saved results, without training."""
    from jbench.files import write_atomically
    from jbench.rendering import pages
    from jbench.rendering.paper import paper_files

    content: dict[str, str | bytes] = {}
    into, stem = (folder, "report") if folder.is_dir() else (folder.parent, folder.stem)
    if (folder / "screen.json").is_file():
        content["screen.html"] = pages.screen_page(json.loads((folder / "screen.json").read_bytes()))
    if not content or (folder / "report.json").is_file():
        loaded = Report.load(folder)
        content[f"{stem}.html"] = pages.report_page(loaded)
        prefix = "" if stem == "report" else f"{stem}-"
        content |= {prefix + name: each for name, each in paper_files(loaded).items()} if paper else {}
    elif paper:
        raise JbenchError("--paper is for one run. Name the folder of a confirmed idea inside this screen's.")
    for name, each in content.items():
        write_atomically(into / name, each)
    written = [str(into / name) for name in content]
    return Result({"files": written}, "\n".join(map(printable, written)))


COMMANDS = (compare, verify, report)
