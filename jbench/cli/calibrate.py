"""`jbench calibrate`: how often the verdict is wrong."""

from typing import Annotated, Any

from typer import Argument, Option

from jbench.cli import flags
from jbench.cli.data_flags import Data
from jbench.cli.flags import Machine, Task
from jbench.cli.shell import Result, command, option, progress_bar


@command
def calibrate(
    idea: Annotated[str | None, Argument(metavar="[IDEA]", help="Use this idea's track and its baseline.")] = None,
    *,
    track: Annotated[list[str] | None, option("With several, a grid's claims are measured.", "NAME|FILE")] = None,
    baseline: Annotated[str | None, option("Make the placebos of this idea's candidate.", "IDEA")] = None,
    placebos: Annotated[int, Option(metavar="N", help="Judge this many together, as a grid of ideas.")] = 1,
    experiments: Annotated[int, Option(help="Each has seeds and pilots of its own.")] = 40,
    seeds: Annotated[str | None, option("By default as for run. With 64, --seeds auto is measured too.", "N,N")] = None,
    effects: Annotated[str, Option(metavar="PERCENT,PERCENT", help="The gains to plant.")] = "2,5",
    rate_only: Annotated[bool, Option("--rate-only", help="Only the placebo with a rescaled learning rate.")] = False,
    seed: flags.Seed = 0,
    protocol: flags.Protocol = None,
    strong: flags.Strong = False,
    no_cache: flags.NoCache = False,
    reading: Data,
    on: Task,
    machine: Machine,
) -> Result:
    """Measure how often the protocol's verdict is wrong on a track."""
    from jbench import conducting
    from jbench.experiment import calibration

    asked = on.flags(reading, idea=idea, track=track, baseline=baseline, seed=seed, protocol=protocol, strong=strong)
    experiment = machine.experiment(asked, cache=not no_cache)
    counts = flags.numbers(seeds, "--seeds", int) if seeds is not None else None
    gains = flags.numbers(effects, "--effects", float)
    with progress_bar() as progress, conducting.subjects(experiment, rate_only) as subjects:
        counts = counts or [max(calibration.usual_seeds(each.design) for each in subjects)]

        def advance(done: int) -> None:
            progress("experiments", done, experiments)

        if len(subjects) == 1 and placebos == 1:
            data = calibration.calibrate(subjects[0], experiments, counts, gains, advance)
        else:
            data = calibration.calibrate_grid(subjects, placebos, experiments, counts, advance)
    return Result(data, _text(data))


def _text(data: dict[str, Any]) -> str:
    from jbench.reporting.rendering import terminal
    from jbench.reporting.rendering.text import printable
    from jbench.reporting.wording import count, share

    rates = "false positives (95% interval)"
    title = printable(
        f"{data['protocol']} on {data['track']}, {count(data['experiments'], 'experiment')}. "
        "The aim is 5% false positives."
    )
    if "claims" in data:
        claims = [[row["claim"], row["seeds"], share(row["false_positive"])] for row in data["claims"]]
        return terminal.lines(
            title, terminal.table([f"claim about {count(data['ideas'], 'placebo')}", "seeds", rates], claims)
        )
    wrong = [
        [row["placebo"], row["seeds"], row["experiments"], share(row["false_positive"])] for row in data["placebos"]
    ]
    found = [
        [f"{row['effect_pct']:g}%", row["seeds"], *(share(row[key]) for key in ("power", "coverage_pct", "coverage"))]
        for row in data["planted"]
    ]
    return terminal.lines(
        title,
        terminal.table(["placebo", "seeds", "experiments", rates], wrong),
        terminal.table(["planted gain", "seeds", "power", "covered in percent", "covered in units"], found),
    )
