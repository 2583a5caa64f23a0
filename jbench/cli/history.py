"""`jbench history`: which commits of a range are real, and what the range gained."""

from typing import TYPE_CHECKING, Annotated

import typer

from jbench.cli import flags
from jbench.cli.revision_flags import Reading, Running, split
from jbench.cli.shell import Result, command, option, progress_bar
from jbench.errors import JbenchError

if TYPE_CHECKING:
    from jbench.experiment.history import History


@command
def history(
    arguments: Annotated[
        list[str], typer.Argument(metavar="OLD..NEW -- COMMAND...", help="At most 500 commits, along first parents.")
    ],
    *,
    reading: Reading,
    seeds: Annotated[
        str | None, option("For every commit. By default auto: 8 to 64, as each commit needs.", "N|auto")
    ] = None,
    seed: flags.Seed = 0,
    protocol: flags.Protocol = None,
    running: Running,
) -> Result:
    """Say which commits of a range really changed the score, and what the whole range gained."""
    ranges, words = split(arguments)
    if len(ranges) != 1:
        raise JbenchError("Name one range before --, as in: jbench history main..HEAD -- python train.py ...")
    with progress_bar() as progress:
        import msgspec

        from jbench import histories
        from jbench.reporting.rendering.history import summary

        asked = {"seeds": flags.seeds_of(seeds), "seed": seed, "protocol": protocol}
        findings, folder = histories.conduct(
            reading.training(words), ranges[0], asked, running.resources(), running.filing(), progress, _announce
        )
    result = Result(msgspec.to_builtins(findings), summary(findings, running.shown(folder) / histories.PAGE))
    if findings.voiding_warnings:
        return result._replace(code=3, complaint=f"Error: {findings.voiding_warnings[0]}")
    return result


def _announce(history: "History") -> None:
    more = "; commits that stay open get more" if history.design.seeds == "auto" else ""
    typer.echo(f"About {history.expected_runs:,} runs, less those that are stored{more}.", err=True)
