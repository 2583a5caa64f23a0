"""`jbench report`: draw saved results again."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jbench.cli.shell import Result, command
from jbench.errors import JbenchError
from jbench.reporting.rendering.text import printable


@command
def report(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The folder of a run, a screen or a history, or a report file.")
    ],
    paper: Annotated[bool, Option("--paper", help="Add figures, tables, the scores and a methods paragraph.")] = False,
) -> Result:
    """Draw the page again from saved results, without training."""
    from jbench.files import write_atomically
    from jbench.reporting.rendering import pages
    from jbench.reporting.rendering.paper import paper_files
    from jbench.reporting.report import Report
    from jbench.reporting.verification import check_whole

    content: dict[str, str | bytes] = {}
    into, stem = (folder, "report") if folder.is_dir() else (folder.parent, folder.stem)
    if (folder / "screen.json").is_file():
        content["screen.html"] = pages.screen_page(json.loads((folder / "screen.json").read_bytes()))
    if (folder / "history.json").is_file():
        from jbench import histories

        content[histories.PAGE] = histories.page(histories.load(folder))
    if not content or (folder / "report.json").is_file():
        loaded = Report.load(folder)
        check_whole(loaded)
        content[f"{stem}.html"] = pages.report_page(loaded)
        prefix = "" if stem == "report" else f"{stem}-"
        content |= {prefix + name: each for name, each in paper_files(loaded).items()} if paper else {}
    elif paper:
        raise JbenchError(
            "--paper is for one run. Name the folder of a diff, or of a confirmed idea inside a screen's."
        )
    for name, each in content.items():
        write_atomically(into / name, each)
    written = [str(into / name) for name in content]
    return Result({"files": written}, "\n".join(map(printable, written)))
