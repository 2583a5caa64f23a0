"""`jbench check`: whether an idea is sound, and what it will cost."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from jbench.cli import flags
from jbench.cli.data_flags import Data
from jbench.cli.flags import Machine, Task
from jbench.cli.shell import Result, command, option, progress_bar
from jbench.reporting.rendering import terminal
from jbench.reporting.rendering.text import printable

if TYPE_CHECKING:
    from jbench.experiment.checks import Checked


@command
def check(
    idea: flags.IdeaName,
    *,
    track: flags.TrackName = None,
    baseline: flags.Baseline = None,
    seeds: Annotated[int | None, option("For the estimate. By default as many as run takes.", "N")] = None,
    protocol: flags.Protocol = None,
    reading: Data,
    on: Task,
    machine: Machine,
) -> Result:
    """Say from a few runs whether an idea is sound, and what the whole experiment will take."""
    from jbench.execution.compilation import compilation_cache
    from jbench.execution.resources import evaluator_for
    from jbench.experiment import checks
    from jbench.plugins.assembly import assembled

    asked = on.flags(reading, idea=idea, track=track, baseline=baseline, seeds=seeds, protocol=protocol)
    experiment = machine.experiment(asked, cache=False)
    with progress_bar(), compilation_cache(), assembled(experiment) as (entry,):
        checked = checks.check(entry, lambda track: evaluator_for(entry.arms["idea"], track, experiment.resources))
    return Result(asdict(checked), _text(checked), 0 if checked.ok else 1)


def _text(checked: "Checked") -> str:
    from jbench.cli.forecast import duration
    from jbench.reporting import throughput

    lines = [
        f"{terminal.coloured(each.status)}  {each.name:10} "
        + "\n                 ".join(map(printable, each.detail.splitlines()))
        for each in checked.checks
    ]
    if cost := checked.estimate:
        if cost.runs_per_second and cost.peak_memory_bytes:
            rates = throughput.rates(cost.runs_per_second, cost.flops_per_second)
            lines.append(f"The candidate trains at {rates}; {throughput.memory(cost.peak_memory_bytes)}.")
        compiling = f"{cost.compilations} compilations, " if cost.compilations else ""
        lines.append(
            f"An experiment with {cost.seeds} seeds takes {compiling}about {cost.runs:,} runs "
            f"and about {duration(cost.seconds)}."
        )
    return terminal.lines(*lines)
