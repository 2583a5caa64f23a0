"""What all commands share: their groups of flags, their output, their progress bar and their exit codes."""

import functools
import inspect
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import is_dataclass
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from jbench.reporting.rendering.text import printable
from jbench.tracebacks import explain

_JSON = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


class Result(NamedTuple):
    """A command's answer for programs and for people. `complaint` goes to stderr, beside an exit code other than 0."""

    data: Mapping[str, Any]
    text: str
    code: int = 0
    complaint: str = ""


class Command(TyperCommand):
    """Refuses a flag that is given twice and takes one value, where the parser would drop the first in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for parameter, times in Counter(given).items():
            if times > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                ctx.fail(f"{parameter.opts[0]} is given twice, and takes one value here. Keep one.")
        return super().parse_args(ctx, args)


def command(function: Callable[..., Result | None]) -> Callable[..., None]:
    """Give a function `--json` and error handling, and turn each dataclass parameter into that class's flags."""
    own = inspect.signature(function).parameters
    groups = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]

    @functools.wraps(function)
    def wrapped(as_json: bool, **flags: Any) -> None:
        try:
            with redirect_stdout(sys.stderr):  # An idea's prints stay out of the answer.
                built = {name: groups[name](**{key: flags.pop(key) for key in keys}) for name, keys in members.items()}  # type: ignore[operator]
                result = function(**flags, **built)
        except SystemExit as stop:  # From a user's code, where it would pass for a result.
            message = f"Your code called exit({stop.code!r}), so there is no result. Raise an error there, or return."
            result = Result({"error": message}, "", 2, f"Error: {message}")
        except Exception as error:
            result = Result({"error": explain(error)}, "", getattr(error, "exit_code", 2), f"Error: {explain(error)}")
        if result is None:
            return
        if as_json or result.text:
            typer.echo(json.dumps(dict(result.data), allow_nan=False) if as_json else result.text)
        if result.complaint:
            typer.echo("\n".join(map(printable, result.complaint.splitlines())), err=True)
        if "error" in result.data and (hosts := sys.modules.get("jbench.execution.hosts")):
            hosts.abandon(result.data["error"], result.code)
        raise typer.Exit(result.code)

    flat = [each for name, p in own.items() for each in (members[name].values() if name in groups else [p])]
    flat.append(inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JSON))
    wrapped.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {p.name: p.annotation for p in flat}
    return wrapped


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float, int], None]]:
    """A bar on stderr, where that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = (
        progress.SpinnerColumn(),
        label,
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("left"),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=600) as bar:
        task = bar.add_task("preparing", total=None)
        yield lambda stage, done, total: bar.update(task, description=printable(stage), completed=done, total=total)


def stop_scripts() -> None:
    """End the processes and the queued jobs of users' scripts, and remove their copies of revisions."""
    if pools := sys.modules.get("jbench.execution.scripts.pools"):
        pools.stop_everything()
    if copies := sys.modules.get("jbench.execution.scripts.copies"):
        copies.remove_all()
