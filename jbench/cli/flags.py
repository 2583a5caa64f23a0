"""Flags that several commands take."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from jbench.cli.data_flags import Data
from jbench.cli.shell import option
from jbench.errors import JbenchError

if TYPE_CHECKING:
    from jbench.plugins.experiments import Experiment


IdeaName = Annotated[str, Argument(metavar="IDEA", help="A built-in name, a .py file, or optax:NAME.")]
TrackName = Annotated[str | None, option("A built-in name or a .py file, in place of the idea's own.", "NAME|FILE")]
Baseline = Annotated[str | None, option("Compare against this idea's candidate.", "IDEA")]
Seed = Annotated[int, Option(help="Each value gives a disjoint set of seeds.")]
Protocol = Annotated[
    str | None, option("independent, lean, studies or the biased classic. By default the track's own.", "NAME")
]
Strong = Annotated[
    bool, Option("--strong", help="Search all of the baseline's AdamW, and train until more training gains little.")
]
Margin = Annotated[
    float | None, option("Ask whether a gain of this size is ruled out. Under no-harm, a loss.", "PERCENT")
]
Out = Annotated[Path | None, option("The folder to write to. By default a new one in jbench-runs.", "DIR")]
Force = Annotated[bool, Option("--force", help="Overwrite what a different experiment left in the folder.")]
NoCache = Annotated[bool, Option("--no-cache", help="Neither reuse nor store results and programs.")]
Jobs = Annotated[int | None, option("The runs of a script at once. By default one, or one a GPU.", "N")]
Executor = Annotated[str | None, option("Send a script's runs to a cluster.", "slurm|dask[:OPTION=V,...]")]
TimeLimit = Annotated[float | None, option("A script's run that takes longer has failed.", "SECONDS")]
MaxRuns = Annotated[int | None, option("Train at most this many runs. Stored ones do not count.", "N")]


@dataclass
class Task:
    """Changes to the track and the arms."""

    epochs: Annotated[int | None, option("Override the track's epochs.", "N")] = None
    steps: Annotated[int | None, option("Train for this many steps, in place of the track's budget.", "N")] = None
    precision: Annotated[
        str | None, option("For both arms. bfloat16 is mixed precision.", "float32|tensorfloat32|bfloat16")
    ] = None
    set: Annotated[
        list[str] | None,
        option("A hyperparameter's values. Also baseline.AXIS=V and track.OPTION=V. Repeatable.", "AXIS=V,V"),
    ] = None

    def flags(self, reading: Data, **more: Any) -> dict[str, Any]:
        """These flags with a command's others, as `command_lines.parse` takes them."""
        given = {name: value for name, value in asdict(reading).items() if value not in (None, [])}
        return {"data": given.pop("data", None), "reading": given, **asdict(self), **more}


@dataclass
class Machine:
    """How to lay the runs out."""

    chunk: Annotated[int | None, option("The runs that a device trains at once.", "N")] = None
    plan: Annotated[str, Option(metavar="auto|cpu|accelerator", help="A few runs at once, or all that fit.")] = "auto"
    threads: Annotated[int | None, option("The chunks in flight. By default two a core.", "N")] = None
    checkpoint: Annotated[float, Option(metavar="SECONDS", help="How often a long JAX run is saved.")] = 60.0
    jobs: Jobs = None
    executor: Executor = None
    time_limit: TimeLimit = None

    def experiment(self, flags: dict[str, Any], cache: bool = True, max_runs: int | None = None) -> "Experiment":
        from jbench.execution.plans import Plan
        from jbench.execution.resources import Resources
        from jbench.plugins.command_lines import parse

        resources = Resources(
            cache=cache,
            plan=Plan(self.plan, self.chunk, self.threads),
            checkpoint=self.checkpoint,
            jobs=self.jobs,
            executor=self.executor,
            time_limit=self.time_limit,
            max_runs=max_runs,
        )
        return parse(flags, resources)


@dataclass
class Cluster:
    """Several hosts. Under SLURM, Open MPI or on a TPU pod, --distributed finds the other three."""

    distributed: Annotated[bool, Option("--distributed", help="Share the runs through jax.distributed.")] = False
    coordinator: Annotated[str | None, option("Where process 0 listens.", "HOST:PORT")] = None
    processes: Annotated[int | None, option("The number of processes.", "N")] = None
    process_id: Annotated[int | None, option("This process, from 0.", "I")] = None

    def join(self) -> bool:
        """Join the job, if one was asked for. Returns whether this process speaks for it."""
        given = (self.coordinator, self.processes, self.process_id)
        if not self.distributed and given == (None, None, None):
            return True
        from jbench.execution import hosts

        return hosts.join(*given)


def seeds_of(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text and text.lower()


def numbers(text: str, flag: str, kind: type) -> list[Any]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise JbenchError(f"{flag} takes numbers with commas between them, not {text!r}.") from None
