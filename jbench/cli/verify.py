"""`jbench verify`: audit a report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jbench.cli.shell import Result, command, option, progress_bar
from jbench.errors import JbenchError
from jbench.reporting.rendering import terminal
from jbench.reporting.rendering.terminal import Json
from jbench.reporting.rendering.text import printable


@command
def verify(
    report: Annotated[Path, Argument(metavar="REPORT", help="A report, or the folder of a run or a history.")],
    rerun: Annotated[
        bool, Option("--rerun", help="Train again. This runs the idea file that the report names.")
    ] = False,
    jobs: Annotated[int | None, option("For --rerun: the runs of a script at once.", "N")] = None,
) -> Result:
    """Recompute all that follows from a report's scores."""
    from jbench.reporting import reruns, verification
    from jbench.reporting.report import Report

    folder = report.parent if report.name == "history.json" else report
    if (folder / "history.json").is_file():
        from jbench import histories
        from jbench.reporting import history

        if rerun:
            raise JbenchError("To train a history again, give the command on its page --no-cache.")
        data = history.verify(histories.load(folder)).to_dict()
        return Result(data, _text(data), 0 if data["ok"] else 1)
    loaded = Report.load(report)
    audit = verification.verify(loaded)
    if rerun and not audit.unreadable:
        from jbench import conducting

        with progress_bar() as progress:
            reruns.compare_reruns(audit, loaded, conducting.rerun(loaded, jobs, progress))
    return Result(audit.to_dict(), _text(audit.to_dict(), rerun), 1 if audit.failures else 0)


def _text(data: Json, rerun: bool = False) -> str:
    failures = data["failures"]
    opening = f"{len(failures)} contradiction(s)." if failures else f"{data['checked']} values follow from the scores."
    if rerun and not failures:
        opening += " Training again agreed."
    # Those that carry a note matter most, and a changed score can contradict thousands of others.
    shown = sorted(failures, key=lambda failure: not failure["note"])[:20]
    return terminal.lines(
        terminal.headline("fail" if failures else "pass", opening),
        *(
            printable(f"  {f['field']}: stated {f['stated']}, recomputed {f['recomputed']}. {f['note']}".rstrip())
            for f in shown
        ),
        terminal.fields(("warning", text) for text in data["warnings"]),
    )
