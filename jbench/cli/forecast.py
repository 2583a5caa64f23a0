"""Telling the user what a long experiment will take, before it starts."""

from math import inf

import typer

from jbench.execution.evaluator import Progress
from jbench.experiment.grid import Grid

_WORTH_SAYING = 60  # Seconds. A JAX experiment that is shorter passes without a word.
_WAVES = 6  # About this many batches of an arm's runs wait for each other, however many jobs there are.
_FLOPS_A_SECOND = 5e10  # What two CPU cores reach on small models. It only decides whether to speak.


class Forecast:
    """Prints the count of runs at the start, and the time as soon as one run's is known."""

    def __init__(self, shown: Progress) -> None:
        self._shown = shown
        self._waiting: Grid | None = None

    def announce(self, grid: Grid) -> None:
        arms = grid.arms()
        runs = sum(each.expected_runs for each in arms)
        flops = [
            each.expected_runs * (each.evaluator.arm_facts(each.arm, each.arm.middle()).flops or inf) for each in arms
        ]
        if sum(flops) < _WORTH_SAYING * _FLOPS_A_SECOND:
            return
        more = ["--seeds auto may add more"] if grid.entries[0].design.seeds == "auto" else []
        if grid.with_speedup:
            more.append("the speed-up adds the baseline's at other budgets")
        typer.echo(f"About {runs:,} runs, less those that are stored{''.join(f'; {each}' for each in more)}.", err=True)
        self._waiting = grid
        self._say_time()

    def progress(self, stage: str, done: float, total: int) -> None:
        self._say_time()
        self._shown(stage, done, total)

    def _say_time(self) -> None:
        if (grid := self._waiting) is None:
            return
        arms = grid.arms()
        times = {each: each.evaluator.seconds_a_run(each.arm) for each in arms}
        known = [(seconds / each.budget) for each, seconds in times.items() if seconds]
        if not known:
            return
        self._waiting = None
        typical = sum(known) / len(known)
        seconds = sum(
            each.expected_runs * (times[each] or typical * each.budget) / each.evaluator.parallel_runs for each in arms
        )
        seconds = max(seconds, _WAVES * typical * max(each.budget for each in arms))
        typer.echo(f"At {duration(typical)} a run, they take about {duration(seconds)}.", err=True)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
