"""Flags that several commands take."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from jbench.errors import JbenchError

if TYPE_CHECKING:
    from jbench.request import Request


def option(help: str, metavar: str | None = None) -> Any:
    return Option(help=help, metavar=metavar, show_default=False)


IdeaName = Annotated[str, Argument(metavar="IDEA", help="A built-in name, a .py file, or optax:NAME.")]
TrackName = Annotated[str | None, option("A built-in name or a .py file, in place of the idea's own.", "NAME|FILE")]
Baseline = Annotated[str | None, option("Compare against this idea's candidate.", "IDEA")]
Seed = Annotated[int, Option(help="Each value gives a disjoint set of seeds.")]
Protocol = Annotated[str, Option(metavar="studies|classic", help="classic is biased, and for reproducing old reports.")]
Margin = Annotated[float | None, option("Ask whether a gain of this size is ruled out.", "PERCENT")]
Out = Annotated[Path | None, option("The folder to write to. By default a new one in jbench-runs.", "DIR")]
Force = Annotated[bool, Option("--force", help="Overwrite what a different experiment left in the folder.")]
NoCache = Annotated[bool, Option("--no-cache", help="Neither read nor write stored results and programs.")]
Decimal = Annotated[str | None, option("The file's decimal mark, where it is ambiguous.", ".|,")]
Sheet = Annotated[str | None, option("The sheet of an xlsx file.", "NAME")]


@dataclass
class Task:
    """What to train on."""

    data: Annotated[str | None, option("Your own CSV, TSV, Parquet, xlsx or .npz file as the track.", "FILE")] = None
    target: Annotated[str | None, option("The column to predict.", "COLUMN")] = None
    task: Annotated[str | None, option("Override what is assumed.", "regression|classification")] = None
    metric: Annotated[str | None, option("For --data: mse, mae, cross_entropy or accuracy.", "NAME")] = None
    split: Annotated[str | None, option("A column that says train, validation or test.", "COLUMN")] = None
    group: Annotated[str | None, option("Keep rows that share this value in one split.", "COLUMN")] = None
    time: Annotated[str | None, option("Train on the earliest rows, test on the latest.", "COLUMN")] = None
    drop: Annotated[list[str] | None, option("Leave out a column. Repeatable.", "COLUMN")] = None
    categories: Annotated[list[str] | None, option("Read a column as categories. Repeatable.", "COLUMN")] = None
    layout: Annotated[str | None, option("How to read .npz inputs.", "image|sequence|flat")] = None
    decimal: Decimal = None
    sheet: Sheet = None
    epochs: Annotated[int | None, option("Override the track's epochs.", "N")] = None
    set: Annotated[list[str] | None, option("Also baseline.AXIS=V and track.OPTION=V. Repeatable.", "AXIS=V,V")] = None

    def request(self, idea: str, machine: "Machine", **more: Any) -> "Request":
        from jbench.request import Request

        reading = {name: value for name, value in asdict(self).items() if value not in (None, [])}
        own = {name: reading.pop(name) for name in ("data", "epochs", "set") if name in reading}
        return Request(idea, reading=reading, chunk=machine.chunk, plan=machine.plan, **own, **more)


@dataclass
class Machine:
    """How to lay the runs out."""

    chunk: Annotated[int | None, option("The runs that a device trains at once.", "N")] = None
    plan: Annotated[str, Option(metavar="auto|cpu|accelerator", help="Small chunks, or the widest vmap.")] = "auto"
    threads: Annotated[int | None, option("The chunks in flight. By default two a core.", "N")] = None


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
        from jbench import hosts

        return hosts.join(*given)


def numbers(text: str, flag: str, kind: type) -> list[Any]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise JbenchError(f"{flag} takes numbers with commas between them, not {text!r}.") from None
