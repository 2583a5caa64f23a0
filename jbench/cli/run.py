"""`jbench run`: judge ideas, and write the report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jbench.cli import flags, gates
from jbench.cli.data_flags import Data
from jbench.cli.flags import Cluster, Machine, Task
from jbench.cli.shell import Result, command, option, progress_bar
from jbench.errors import JbenchError


@command
def run(
    ideas: Annotated[list[str], Argument(metavar="IDEA...", help="Built-in names, .py files, or optax:NAME.")],
    *,
    track: Annotated[list[str] | None, option("In place of each idea's own. Repeatable.", "NAME|FILE")] = None,
    suite: Annotated[str | None, option("A set of tracks: tables, real, or a folder of track files.", "NAME")] = None,
    over: Annotated[
        list[str] | None,
        option(
            "Repeat at each value of budget, track.OPTION or an axis. A,B=1:2,3:4 moves two together. Repeatable.",
            "NAME=V,V",
        ),
    ] = None,
    speedup: Annotated[bool, Option("--speedup", help="Find how much training the idea saves.")] = False,
    strong: flags.Strong = False,
    strong_idea: Annotated[bool, Option("--strong-idea", help="As --strong, and search the idea alike.")] = False,
    seeds: Annotated[
        str | None,
        option("8 on real tracks and scripts, else 16. auto stops when the answer is clear.", "N|auto"),
    ] = None,
    seed: flags.Seed = 0,
    baseline: flags.Baseline = None,
    protocol: flags.Protocol = None,
    margin: flags.Margin = None,
    require: gates.Require = None,
    max_runs: flags.MaxRuns = None,
    out: flags.Out = None,
    force: flags.Force = False,
    no_cache: flags.NoCache = False,
    reading: Data,
    on: Task,
    machine: Machine,
    cluster: Cluster,
) -> Result | None:
    """Test one or more ideas against a tuned baseline, and write the report."""
    gates.check(require, margin)
    if max_runs is not None and cluster != Cluster():
        raise JbenchError("--max-runs counts the runs of one process, so it does not go with --distributed.")
    speaks = cluster.join()
    with progress_bar() as progress:
        from jbench.cli.forecast import Forecast
        from jbench.conducting import Filing, conduct
        from jbench.reporting import folders
        from jbench.reporting.rendering.summary import summary

        asked = on.flags(
            reading,
            idea=ideas,
            track=track,
            suite=suite,
            over=over,
            speedup=speedup,
            strong=strong,
            strong_idea=strong_idea,
            baseline=baseline,
            seeds=flags.seeds_of(seeds),
            seed=seed,
            protocol=protocol,
            margin=margin,
            require=require if require == gates.NO_HARM else None,
        )
        here, forecast = Path.cwd(), Forecast(progress)
        filing = Filing(here / (out or folders.ROOT), force=force, nested=not out)
        experiment = machine.experiment(asked, cache=not no_cache, max_runs=max_runs)
        report, folder = conduct(experiment, filing, forecast.progress, announce=forecast.announce)
    if not speaks:
        return None
    findings = report.findings
    result = Result(report, summary(findings, out or (folder and folder.relative_to(here))))
    return gates.gated(result, findings, require, margin)
