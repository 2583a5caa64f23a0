"""`jbench diff`: whether a change to training code helps."""

from typing import Annotated

from typer import Argument

from jbench.cli import flags, gates
from jbench.cli.revision_flags import Reading, Running, split
from jbench.cli.shell import Result, command, option, progress_bar
from jbench.errors import JbenchError


@command
def diff(
    arguments: Annotated[
        list[str], Argument(metavar="OLD [NEW] -- COMMAND...", help="Without NEW, the working tree as it is now.")
    ],
    *,
    reading: Reading,
    seeds: Annotated[str | None, option("8 by default. auto stops when the answer is clear.", "N|auto")] = None,
    seed: flags.Seed = 0,
    protocol: flags.Protocol = None,
    margin: flags.Margin = None,
    require: gates.Require = None,
    running: Running,
) -> Result:
    """Test a change to your training code against a git revision."""
    revisions, words = split(arguments)
    if len(revisions) == 1 and "..." in revisions[0]:
        raise JbenchError("For where two branches parted, write: jbench diff $(git merge-base OLD NEW) NEW -- ...")
    if len(revisions) == 1 and ".." in revisions[0]:
        revisions = [each or "HEAD" for each in revisions[0].split("..")]
    if len(revisions) not in (1, 2):
        raise JbenchError("Name one revision or two before --, as in: jbench diff main -- python train.py ...")
    gates.check(require, margin)
    with progress_bar() as progress:
        from jbench.cli.forecast import Forecast
        from jbench.conducting import conduct
        from jbench.plugins.revisions import difference
        from jbench.reporting.rendering.summary import summary

        training, forecast = reading.training(words), Forecast(progress)
        asked = {"seeds": flags.seeds_of(seeds), "seed": seed, "protocol": protocol, "margin": margin}
        asked["require"] = require if require == gates.NO_HARM else None
        experiment, request = difference(training, revisions, asked, running.resources())
        again = training.command_line("diff", revisions, asked | {"time_limit": running.time_limit})
        report, folder = conduct(
            experiment, running.filing(), forecast.progress, announce=forecast.announce, asked_as=(again, request)
        )
    result = Result(report, summary(report.findings, folder and running.shown(folder)))
    return gates.gated(result, report.findings, require, margin)
