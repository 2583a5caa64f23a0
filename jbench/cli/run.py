"""`jbench run`: judge ideas, and write the report."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from jbench.cli import flags
from jbench.cli.data_flags import Data
from jbench.cli.flags import Cluster, Machine, Task
from jbench.cli.shell import Result, command, option, progress_bar
from jbench.errors import choose

if TYPE_CHECKING:
    from jbench.reporting.findings import Findings


@command
def run(
    ideas: Annotated[list[str], Argument(metavar="IDEA...", help="Built-in names, .py files, or optax:NAME.")],
    *,
    track: Annotated[list[str] | None, option("In place of each idea's own. Repeatable.", "NAME|FILE")] = None,
    suite: Annotated[str | None, option("A set of tracks: tables, real, or a folder of track files.", "NAME")] = None,
    over: Annotated[
        list[str] | None, option("Repeat at each value of budget, track.OPTION or an axis. Repeatable.", "NAME=V,V")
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
    require: Annotated[str | None, option("Exit with 1 unless every idea has this verdict.", "helps")] = None,
    out: flags.Out = None,
    force: flags.Force = False,
    no_cache: flags.NoCache = False,
    reading: Data,
    on: Task,
    machine: Machine,
    cluster: Cluster,
) -> Result | None:
    """Test one or more ideas against a tuned baseline, and write the report."""
    if require:
        choose("verdict", require, dict.fromkeys(("helps", "inconclusive", "harms")))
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
            seeds=int(seeds) if seeds and seeds.isdecimal() else seeds and seeds.lower(),
            seed=seed,
            protocol=protocol,
            margin=margin,
        )
        here, forecast = Path.cwd(), Forecast(progress)
        filing = Filing(here / (out or folders.ROOT), force=force, nested=not out)
        experiment = machine.experiment(asked, cache=not no_cache)
        report, folder = conduct(experiment, filing, forecast.progress, announce=forecast.announce)
    if not speaks:
        return None
    findings = report.findings
    result = Result(report, summary(findings, out or (folder and folder.relative_to(here))))
    if all(row.details.invalid for row in findings.rows):
        return result._replace(code=3, complaint=f"Error: {findings.rows[0].details.invalid}")
    if require and (unmet := _unmet(findings, require)):
        return result._replace(code=1, complaint=f"Required '{require}', and {unmet}.")
    return result


def _unmet(findings: "Findings", required: str) -> str | None:
    """Why the report does not meet `--require`, if it does not."""
    if findings.voiding_warnings:
        return f"the verdict cannot be trusted. {findings.voiding_warnings[0].removesuffix('.')}"
    for row in findings.rows:
        if row.details.invalid:
            return f"there is no verdict on {row.result.condition}"
    for overall in findings.overall:
        whose = f" for {overall.idea}" if len(findings.overall) > 1 else ""
        if overall.practical_verdict != required:
            return f"the verdict{whose} is '{overall.practical_verdict}'"
        if required == "helps" and overall.harms_in:
            return f"{overall.idea} harms on {overall.harms_in[0]}"
    return None
