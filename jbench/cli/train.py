"""`jbench train`: one run, looked at closely."""

from contextlib import nullcontext
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from jbench.cli import flags
from jbench.cli.data_flags import Data
from jbench.cli.flags import Machine, Task
from jbench.cli.shell import Result, command, progress_bar
from jbench.reporting import wording
from jbench.reporting.rendering import terminal
from jbench.reporting.rendering.text import printable
from jbench.reporting.wording import number

if TYPE_CHECKING:
    from jbench.experiment.entries import Entry

_ROWS = 13  # The points of a curve that are printed, at most.
_VERDICTS = {True: "holds", False: "fails"}


@command
def train(
    idea: flags.IdeaName,
    *,
    track: flags.TrackName = None,
    baseline: flags.Baseline = None,
    seed: flags.Seed = 0,
    no_cache: flags.NoCache = False,
    reading: Data,
    on: Task,
    machine: Machine,
) -> Result:
    """Train the candidate once, and show its curves and probe values. Unset axes take their middle."""
    from jbench.execution.compilation import compilation_cache
    from jbench.plugins.assembly import assembled
    from jbench.reporting.building import single_run

    experiment = machine.experiment(
        on.flags(reading, idea=idea, track=track, baseline=baseline, seed=seed), cache=False
    )
    with progress_bar(), nullcontext() if no_cache else compilation_cache(), assembled(experiment) as (entry,):
        data = single_run(entry)
        return Result(data, _text(data, entry))


def _text(data: dict[str, Any], entry: "Entry") -> str:
    score = "diverged" if data["test"] is None else f"test {data['metric']} {number(data['test'])}"
    heading = f"{data['idea']} on {data['track']} ({wording.setting(data['setting'])}), seed {data['seed']}: {score}"
    values = [
        [name, number(value["untrained"][0]), number(value["trained"][0]), wording.bound(probe.bounds.get(name))]
        for probe, record in zip(entry.idea.probes, data["probes"], strict=True)
        for name, value in record["values"].items()
    ]
    judged = [record for record in data["probes"] if record["confirmed"] is not None]
    return terminal.lines(
        printable(heading),
        _curves(data, by_epoch=entry.evaluator.task_facts().epochs is not None),
        terminal.table(["probe value", "untrained", "trained", "prediction"], values) if values else "",
        terminal.fields((_VERDICTS[record["confirmed"]], record["prediction"]) for record in judged),
        printable(f"Its output is in {data['log']}") if "log" in data else "",
    )


def _curves(data: dict[str, Any], by_epoch: bool) -> str:
    curves = {"training loss": data["train_curve"], "validation": data["validation_curve"]}
    curves = {name: curve for name, curve in curves.items() if curve}
    points = list(zip_longest(*curves.values()))
    if not points:
        return ""
    if by_epoch or len(data["curve_steps"]) != len(points) or None in data["curve_steps"]:
        unit, places = "epoch" if by_epoch else "point", list(range(1, len(points) + 1))
    else:
        unit, places = "step", [int(step) for step in data["curve_steps"]]
    rows = [[place, *map(number, point)] for place, point in zip(places, points, strict=True)]
    every = len(rows) // _ROWS + 1
    return terminal.table([unit, *curves], rows[(len(rows) - 1) % every :: every])
