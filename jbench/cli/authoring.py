"""The commands for finding, writing and checking an idea, and for the cache: list, new, check and cache."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jbench.cli import flags
from jbench.cli.flags import Machine, Task, option
from jbench.cli.shell import Result, command, progress_bar
from jbench.errors import JbenchError, choose
from jbench.rendering import terminal
from jbench.rendering.text import printable


@command
def list_() -> Result:
    """Show the ideas with their axes and variants, and the tracks with their options."""
    from jbench import catalogue

    data = catalogue.catalogue()
    return Result(data, terminal.catalogue(data))


@command
def new(
    name: Annotated[str, Argument(metavar="NAME", help="The file is NAME.py.")],
    kind: Annotated[str, Option(metavar="optimizer|module|loss|track")] = "optimizer",
) -> Result:
    """Write a short idea or track file that runs as it stands."""
    import shlex
    import sys

    from jbench.files import write_atomically

    templates = {each.name.partition(".")[0]: each for each in (files("jbench") / "templates").iterdir()}
    template, path = choose("kind", kind, templates), Path(name.removesuffix(".py") + ".py")
    if path.exists():
        raise JbenchError(f"{path} exists. Choose another name.")
    if path.stem in {*sys.stdlib_module_names, "jbench", "jax", "flax", "optax", "numpy"}:
        raise JbenchError(f"{path.name} would hide Python's module {path.stem}. Choose another name.")
    write_atomically(path, template.read_bytes())
    typed = printable(shlex.quote(str(path)))
    return Result(
        {"file": str(path), "kind": kind}, f"Wrote {typed}. Next:\n  jbench check {typed}\n  jbench run {typed}"
    )


@command
def check(
    idea: flags.IdeaName,
    *,
    track: flags.TrackName = None,
    baseline: flags.Baseline = None,
    seeds: Annotated[int, Option(help="For the estimate.")] = 16,
    on: Task,
    machine: Machine,
) -> Result:
    """Say in seconds whether an idea is sound, and what a full run will take."""
    from jbench import checking, loading, store

    request = on.request(idea, machine, track=track, baseline=baseline, seeds=seeds)
    request.design()
    with progress_bar(), store.compilation_cache():
        loaded = request.load()
        data = checking.check(loaded, loading.load_track(loaded.track), seeds, request.layout(machine.threads))
    return Result(data, terminal.checks(data), 0 if data["ok"] else 1)


@command
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the stored results and compiled programs.")] = False,
    move: Annotated[Path | None, option("Move them into this folder.", "DIR")] = None,
) -> Result:
    """Show where the cache is and how large, or clear or move it."""
    from jbench import store

    if clear and move:
        raise JbenchError("Give --clear or --move, not both.")
    if clear:
        store.clear()
    if move:
        store.move(move)
    data: dict[str, Any] = {"folder": str(store.folder()), "bytes": store.sizes(), "moved_to": move and str(move)}
    lines = [data["folder"], *(f"  {part:9}{size / 1e6:9.1f} MB" for part, size in data["bytes"].items())]
    lines += [f"Moved. To use it there, set JBENCH_CACHE_DIR={move.absolute()}"] if move else []
    return Result(data, "\n".join(map(printable, lines)))


COMMANDS = (list_, new, check, cache)
