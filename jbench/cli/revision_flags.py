"""What `jbench diff` and `jbench history` share: the command after `--`, and the flags that say how to read it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jbench.cli import flags
from jbench.cli.shell import Command, option

if TYPE_CHECKING:
    from jbench.conducting import Filing
    from jbench.execution.resources import Resources
    from jbench.plugins.revisions import Training

_DASHES = "\0"  # No argument can hold it.


class WithCommand(Command):
    """Marks the place of `--` among the arguments, where the parser would drop it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            at = args.index("--")
            self.make_parser(ctx).parse_args(args[:at])  # A flag that lacks its value must not take the dashes.
            args = [*args[: at + 1], _DASHES, *args[at + 1 :]]
        elif args and "--help" not in args:
            ctx.fail(f"Put -- before the command, as in: jbench {self.name} ... -- python train.py --seed {{seed}}")
        return super().parse_args(ctx, args)


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The revisions and the command."""
    at = arguments.index(_DASHES)
    return arguments[:at], arguments[at + 1 :]


@dataclass
class Reading:
    """How to start the command and read its score."""

    score: Annotated[str | None, option("Take the last value printed under this name, in place of JSON.", "NAME")] = (
        None
    )
    select_by: Annotated[str | None, option("The name of a validation score, by which --set tunes.", "NAME")] = None
    higher_is_better: Annotated[bool, Option("--higher-is-better", help="For an accuracy or a reward.")] = False
    lower_is_better: Annotated[
        bool, Option("--lower-is-better", help="The default, unless the score's name says otherwise.")
    ] = False
    seed_env: Annotated[str | None, option("Pass the seed in this variable, in place of {seed}.", "NAME")] = None
    set: Annotated[
        list[str] | None, option("Tune {AXIS} for each revision: lr=log_range(1e-4,1e-1). Repeatable.", "AXIS=V,V")
    ] = None
    without: Annotated[
        list[str] | None, option("An untracked path that the runs start without, such as logs. Repeatable.", "PATH")
    ] = None

    def training(self, words: list[str]) -> "Training":
        from jbench.plugins.revisions import Training

        given: dict[str, Any] = asdict(self) | {"set": self.set or [], "without": self.without or []}
        return Training(words=words, folder=str(Path.cwd()), **given)


@dataclass
class Running:
    """Where the runs and the result go."""

    max_runs: flags.MaxRuns = None
    jobs: flags.Jobs = None
    executor: flags.Executor = None
    time_limit: flags.TimeLimit = None
    out: flags.Out = None
    force: flags.Force = False
    no_cache: flags.NoCache = False

    def resources(self) -> "Resources":
        from jbench.execution.resources import Resources

        where = {name: getattr(self, name) for name in ("max_runs", "jobs", "executor", "time_limit")}
        return Resources(cache=not self.no_cache, **where)

    def filing(self) -> "Filing":
        from jbench.conducting import Filing
        from jbench.reporting import folders

        return Filing(Path.cwd() / (self.out or folders.ROOT), force=self.force, nested=not self.out, hidden=True)

    def shown(self, folder: Path) -> Path:
        return self.out or folder.relative_to(Path.cwd())
