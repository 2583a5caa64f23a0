"""`jbench screen`: many ideas, in two rounds."""

import json
import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jbench.cli import flags
from jbench.cli.data_flags import Data
from jbench.cli.flags import Machine, Task
from jbench.cli.shell import Result, command, option, progress_bar
from jbench.errors import JbenchError
from jbench.reporting.rendering import terminal
from jbench.reporting.rendering.terminal import Json
from jbench.reporting.rendering.text import printable

_FLAGS_OF_VERSION_1 = {
    **dict.fromkeys(("idea", "track", "data", "reading", "baseline", "set", "epochs", "seeds", "seed", "protocol")),
    "margin": None,
    "chunk": None,
    "plan": "auto",
}


@command
def screen(
    ideas: Annotated[list[str], Argument(metavar="IDEA...", help="Names, .py files, or folders of them.")],
    *,
    track: Annotated[list[str] | None, option("By default each idea's own. Repeatable.", "NAME|FILE")] = None,
    seeds: Annotated[int, Option(help="For the confirmation. Raised where Holm's correction needs more.")] = 32,
    seed: flags.Seed = 0,
    baseline: flags.Baseline = None,
    protocol: flags.Protocol = None,
    timeout: Annotated[float, Option(min=1, help="Seconds without progress after which an idea has hung.")] = 120,
    out: flags.Out = None,
    force: flags.Force = False,
    no_cache: flags.NoCache = False,
    reading: Data,
    on: Task,
    machine: Machine,
) -> Result:
    """Test many ideas, keeping the chance of any false verdict under 5%."""
    from jbench.cli.worker import Worker
    from jbench.experiment import screening
    from jbench.files import write_atomically
    from jbench.plugins import loading
    from jbench.reporting import folders
    from jbench.reporting.rendering.pages import screen_page

    common = on.flags(reading, baseline=baseline, seeds=seeds, seed=seed, protocol=protocol)
    common |= {"chunk": machine.chunk, "plan": machine.plan, "time_limit": machine.time_limit}
    machine.experiment(common)  # Bad flags are refused before any worker starts.
    tracks = list(dict.fromkeys(each for text in track or [] for each in ([text] if ":" in text else text.split(","))))
    sources, found = loading.gather(ideas)
    entries = [
        {"idea": name, "source": source, "track": each, "asked": each}
        for name, source in sources.items()
        for each in tracks or [""]
    ]
    named = [loading.split_name(name)[0] for name in (*sources.values(), *tracks, baseline or "")]
    identity = folders.screen_identity([entries, _as_first_stored(common)], [*named, common["data"] or ""])
    folder = out or folders.ROOT / f"screen-{identity[:8]}"
    folders.claim_by_hash(folder / "screen.json", identity, force)
    with ExitStack() as stack:
        if no_cache:  # The ideas still share their baselines, through a store that ends with the screen.
            os.environ["JBENCH_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        worker, progress = stack.enter_context(closing(Worker(timeout))), stack.enter_context(progress_bar())

        # A mistake that all ideas share stops the screen at once. Loading a track may start JAX, and hold the
        # device against the worker, so the worker does it.
        for each in tracks or ([""] if common["data"] else []):
            if error := worker.ask(flags=common, only_track=each).get("error"):
                raise JbenchError(error)

        def attempt(row: dict[str, Any], n: int, preliminary: bool) -> dict[str, Any]:
            place = [(entry["idea"], entry["asked"]) for entry in entries].index((row["idea"], row["asked"]))
            progress(f"{'first round' if preliminary else 'confirming'}: {row['idea']}", place, len(entries))
            own = common | {"idea": row["source"], "track": row["asked"] or None, "seeds": n}
            answer = worker.ask(flags=own, preliminary=preliminary, out=str(folder.absolute()), machine=asdict(machine))
            return answer | {"skipped": answer.get("no_idea") and row["source"] in found}

        data = screening.screen(entries, attempt, seeds) | {"experiment": identity, "screen_version": 1}
    if not data["results"]:
        raise JbenchError("None of these files defines an idea. Add: idea = jbench.Idea(track=..., candidate=...)")
    write_atomically(folder / "screen.json", json.dumps(data, indent=1, allow_nan=False) + "\n")
    write_atomically(folder / "screen.html", screen_page(data))
    return Result(data, _text(data, folder))


def _as_first_stored(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags without the later ones that are not used, so that a stored screen keeps its identity."""
    asked = _FLAGS_OF_VERSION_1 | {name: value for name, value in flags.items() if value or name in _FLAGS_OF_VERSION_1}
    return asked | {"idea": "", "set": flags["set"] or [], "protocol": flags["protocol"] or "studies"}


def _text(data: Json, folder: Path) -> str:
    from jbench.reporting import wording

    rows = [
        [row["idea"], row["track"] or "", row["practical_verdict"] or "failed", *wording.screened(row)]
        for row in data["results"]
    ]
    fields = [("scope", text) for text in wording.screen_terms(data)]
    fields += [
        ("failed", f"{row['idea']}: {' '.join(row['error'].split())}") for row in data["results"] if row["error"]
    ]
    fields += [("warning", text) for text in wording.screen_warnings(data, "serious_warnings")]
    fields.append(("skipped", ", ".join(data["skipped"]) + " (no idea in the file)" * bool(data["skipped"])))
    return terminal.lines(
        wording.screen_headline(data),
        terminal.table(["idea", "track", "verdict", "change", "seeds", "p", "Holm p"], rows),
        terminal.fields(fields),
        f"report     {printable(folder / 'screen.html')}",
    )
