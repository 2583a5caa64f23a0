"""The command line. Commands import the engine only when they run, so that `--help` answers at once."""

import gc
import os
import signal
import sys
from contextlib import suppress

import typer

from jbench import __version__
from jbench.cli import cache, calibrate, check, compare, diff, history, listing, new, report, run, screen, train, verify
from jbench.cli.revision_flags import WithCommand
from jbench.cli.shell import Command, stop_scripts

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in (
    run.run,
    diff.diff,
    history.history,
    train.train,
    screen.screen,
    calibrate.calibrate,
    listing.list_,
    new.new,
    check.check,
    cache.cache,
    compare.compare,
    verify.verify,
    report.report,
):
    _parser = WithCommand if _command in (diff.diff, history.history) else Command
    app.command(_command.__name__.rstrip("_"), cls=_parser)(_command)


@app.callback(invoke_without_command=True)
def jbench(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Does this idea really beat a tuned baseline, and for the reason claimed? Start with: jbench new mine"""
    if version:
        typer.echo(f"jbench {__version__}")


def main() -> None:
    # A scheduler warns of a job's end with the last three, which would leave the scripts' jobs in its queue.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"):
        # Under nohup, a hang-up is to be ignored.
        if (number := getattr(signal, name, None)) and (name == "SIGINT" or signal.getsignal(number) == signal.SIG_DFL):
            signal.signal(number, _interrupt)
    if "--json" in sys.argv:  # Libraries in C write to descriptor 1 behind Python's back.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # Imports and tracing make a million objects that stay. Collecting among them costs a second of each command.
    gc.set_threshold(100_000, 10, 50)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Only profilers read these, and they slow lowering.
    try:
        app(prog_name="jbench")
    finally:
        gc.freeze()


def _interrupt(number: int, _: object) -> None:
    """Leave at once: a chunk cannot be cancelled, JAX can swallow KeyboardInterrupt, and all files are whole."""
    stop_scripts()
    show_cursor = b"\x1b[?25h" * os.isatty(2)
    with suppress(OSError):  # After a hang-up there is no terminal.
        os.write(2, show_cursor + b"\nInterrupted. The same command goes on from the runs that are stored.\n")
    # The module may be in the middle of its import.
    if abandon := getattr(sys.modules.get("jbench.execution.hosts"), "abandon", None):
        abandon(f"It was interrupted by {signal.Signals(number).name}.", 128 + number)
    os._exit(128 + number)
