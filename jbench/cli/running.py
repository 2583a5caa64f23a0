"""The commands that train: run, train, screen and calibrate."""

import json
import os
import tempfile
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Argument, Option

from jbench.cli import flags
from jbench.cli.flags import Cluster, Machine, Task, option
from jbench.cli.shell import Result, command, progress_bar
from jbench.errors import JbenchError, choose
from jbench.rendering import terminal
from jbench.verdicts import PRACTICAL


@command
def run(
    idea: flags.IdeaName,
    *,
    track: flags.TrackName = None,
    seeds: Annotated[str | None, option("16 by default. auto stops when the answer is clear.", "N|auto")] = None,
    seed: flags.Seed = 0,
    baseline: flags.Baseline = None,
    protocol: flags.Protocol = "studies",
    margin: flags.Margin = None,
    require: Annotated[str | None, option("Exit with 1 unless this is the verdict.", "helps")] = None,
    out: flags.Out = None,
    force: flags.Force = False,
    no_cache: flags.NoCache = False,
    on: Task,
    machine: Machine,
    cluster: Cluster,
) -> Result | None:
    """Test an idea against a tuned baseline, and write the report."""
    if require:
        choose("verdict", require, dict.fromkeys(filter(None, PRACTICAL.values())))
    speaks = cluster.join()
    with progress_bar() as progress:
        from jbench import api, folders

        n = int(seeds) if seeds and seeds.isdecimal() else seeds and seeds.lower()
        request = on.request(
            idea, machine, track=track, baseline=baseline, seeds=n, seed=seed, protocol=protocol, margin=margin
        )
        design, plan = request.design(), request.layout(machine.threads)
        where = out or folders.ROOT
        report, folder = api.conduct(
            request.load(), design, plan, not no_cache, progress, where, force, not out, request
        )
    if not speaks:
        return None
    result = Result(report, terminal.summary(report, folder))
    if invalid := report.bench_report["invalid"]:
        return result._replace(code=3, complaint=f"Error: {invalid}")
    if require and report.practical_verdict != require:
        return result._replace(
            code=1, complaint=f"Required '{require}', and the verdict is '{report.practical_verdict}'."
        )
    return result


@command
def train(
    idea: flags.IdeaName,
    *,
    track: flags.TrackName = None,
    seed: flags.Seed = 0,
    no_cache: flags.NoCache = False,
    on: Task,
) -> Result:
    """Train the candidate once, and show its curves and probe values. Unset axes take their middle."""
    from jbench import single, store

    request = on.request(idea, Machine(), track=track, seed=seed)
    with progress_bar(), nullcontext() if no_cache else store.compilation_cache():
        data = single.train_once(request.load(), request.design().evaluation_seeds(1)[0])
    return Result(data, terminal.single_run(data))


@command
def screen(
    ideas: Annotated[list[str], Argument(metavar="IDEA...", help="Names, .py files, or folders of them.")],
    *,
    track: Annotated[list[str] | None, option("By default each idea's own. Repeatable.", "NAME|FILE")] = None,
    seeds: Annotated[int, Option(help="For the confirmation. Raised where Holm's correction needs more.")] = 32,
    seed: flags.Seed = 0,
    baseline: flags.Baseline = None,
    timeout: Annotated[float, Option(min=1, help="Seconds without progress after which an idea has hung.")] = 120,
    out: flags.Out = None,
    force: flags.Force = False,
    no_cache: flags.NoCache = False,
    on: Task,
    machine: Machine,
) -> Result:
    """Test many ideas, keeping the chance of any false verdict under 5%."""
    from jbench import folders, loading, screening
    from jbench.files import write_atomically
    from jbench.rendering.pages import screen_page
    from jbench.worker import Worker

    common = on.request("", machine, baseline=baseline, seeds=seeds, seed=seed)
    common.design(), common.layout(machine.threads)
    tracks = list(dict.fromkeys(each for text in track or [] for each in ([text] if ":" in text else text.split(","))))
    for each in tracks or [""] * bool(common.data):  # A mistake that all ideas share should stop the screen at once.
        replace(common, track=each or None).load_track(each)
    sources, found = loading.gather(ideas)
    entries = [
        {"idea": name, "source": source, "track": each, "asked": each}
        for name, source in sources.items()
        for each in tracks or [""]
    ]
    named = [loading.split_name(name)[0] for name in (*sources.values(), *tracks, baseline or "")]
    identity = folders.screen_identity([entries, asdict(common)], [*named, common.data or ""])
    folder = out or folders.ROOT / f"screen-{identity[:8]}"
    folders.claim_screen(folder, identity, force)
    with ExitStack() as stack:
        if no_cache:  # The ideas still share their baselines, through a store that ends with the screen.
            os.environ["JBENCH_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        worker, progress = stack.enter_context(closing(Worker(timeout))), stack.enter_context(progress_bar())

        def attempt(row: dict[str, Any], n: int, preliminary: bool) -> dict[str, Any]:
            place = [(entry["idea"], entry["asked"]) for entry in entries].index((row["idea"], row["asked"]))
            progress(f"{'first round' if preliminary else 'confirming'}: {row['idea']}", place, len(entries))
            request = asdict(replace(common, idea=row["source"], track=row["asked"] or None, seeds=n))
            answer = worker.ask(request=request, preliminary=preliminary, out=str(folder), threads=machine.threads)
            return answer | {"skipped": answer.get("no_idea") and row["source"] in found}

        data = screening.screen(entries, attempt, seeds) | {"experiment": identity, "screen_version": 1}
    if not data["results"]:
        raise JbenchError("None of these files defines an idea. Add: idea = jbench.Idea(track=..., candidate=...)")
    write_atomically(folder / "screen.json", json.dumps(data, indent=1, allow_nan=False) + "\n")
    write_atomically(folder / "screen.html", screen_page(data))
    return Result(data, terminal.screen(data, folder))


@command
def calibrate(
    *,
    track: flags.TrackName = None,
    experiments: Annotated[int, Option(help="Each has seeds and pilots of its own.")] = 40,
    seeds: Annotated[str, Option(metavar="N,N", help="With 64, --seeds auto is measured too.")] = "16",
    effects: Annotated[str, Option(metavar="PERCENT,PERCENT", help="The gains to plant.")] = "2,5",
    rate_only: Annotated[bool, Option("--rate-only", help="Run only the learning rate in disguise.")] = False,
    seed: flags.Seed = 0,
    protocol: flags.Protocol = "studies",
    no_cache: flags.NoCache = False,
    on: Task,
    machine: Machine,
) -> Result:
    """Measure how often the protocol's verdict is wrong on a track."""
    from jbench import calibration, loading, store
    from jbench.sweeps import Runner

    request = on.request("", machine, track=track, seed=seed, protocol=protocol)
    counts, gains = flags.numbers(seeds, "--seeds", int), flags.numbers(effects, "--effects", float)
    with progress_bar() as progress, nullcontext() if no_cache else store.compilation_cache():
        results = None if no_cache else store.ResultStore()
        runner = Runner(request.load_track(loading.default_track()), request.layout(machine.threads), results)
        data = calibration.calibrate(
            runner,
            experiments,
            counts,
            gains,
            request.design(),
            lambda done: progress("experiments", done, experiments),
            calibration.rate_placebo if rate_only else calibration.all_placebos,
        )
    return Result(data, terminal.calibration(data))


COMMANDS = (run, train, screen, calibrate)
