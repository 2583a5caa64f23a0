"""One experiment from end to end: assemble its grid, run it, and file its report."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from jbench.errors import JbenchError
from jbench.execution.evaluator import Progress
from jbench.experiment import strengthening
from jbench.experiment.calibration import Subject
from jbench.experiment.entries import Entry, code_hash
from jbench.experiment.grid import Grid
from jbench.experiment.outcomes import GridOutcome
from jbench.experiment.tries import count_try
from jbench.files import write_atomically
from jbench.plugins import command_lines, loading, revisions
from jbench.plugins.assembly import assembled
from jbench.plugins.experiments import Experiment
from jbench.reporting import folders, frames
from jbench.reporting.building import Origin, build
from jbench.reporting.report import Report
from jbench.spec.axes import plain
from jbench.spec.idea import Idea
from jbench.training.optimizers import adam
from jbench.training.precision import precision


@dataclass(frozen=True)
class Filing:
    """Where a report goes: into `folder` or, if `nested`, into a folder of its own inside that.

    A `hidden` folder tells git to ignore it.
    """

    folder: Path
    force: bool = False
    nested: bool = False
    hidden: bool = False

    def folder_for(self, identity: folders.Identity) -> Path:
        return self.folder / identity.folder_name if self.nested else self.folder

    def hide(self) -> None:
        """Before writing. A folder that the user named and that holds other files is left as it is."""
        is_ours = self.nested or not self.folder.exists() or not any(self.folder.iterdir())
        if self.hidden and is_ours and not (self.folder / ".gitignore").exists():
            write_atomically(self.folder / ".gitignore", "*\n")


def conduct(
    experiment: Experiment,
    filing: Filing | None = None,
    progress: Progress | None = None,
    *,
    adjust: Callable[[Entry], Entry] = lambda entry: entry,
    announce: Callable[[Grid], None] = lambda grid: None,
    asked_as: tuple[str, dict[str, Any]] | None = None,
) -> tuple[Report, Path | None]:
    """The report, and the folder that it was written to. `announce` sees the grid before anything trains.

    `asked_as` is the shell command and the request of an experiment that did not come from `jbench run`.
    """
    began = time.perf_counter()
    with assembled(experiment, progress) as found:
        entries = list(map(adjust, found))
        if experiment.is_strong:
            strengthening.check(entries)
        grid = Grid(entries, with_speedup=experiment.speedup)
        grid.prepare()
        code_hashes = [code_hash(entry) for entry in entries]
        identity = _identity(entries, code_hashes, experiment)
        folder = filing.folder_for(identity) if filing else None
        # Asking JAX for its process would start its back end, and take the GPU from a script.
        writes = not jax.distributed.is_initialized() or jax.process_index() == 0
        if filing and folder and writes:
            folders.claim(folder, identity, filing.force)
        if experiment.is_strong:
            grid = Grid(_strengthened(entries, experiment), with_speedup=experiment.speedup)
            grid.prepare()
        announce(grid)
        outcome = grid.run()
        for each, code in zip(outcome.outcomes, code_hashes, strict=True):
            if writes and not each.entry.design.preliminary:
                each.warnings += count_try(experiment.resources.store(), (code, each.entry.at), each.entry.design.seed)
        how_to_run, request = asked_as or _asked_as(experiment, entries)
        origin = Origin(
            how_to_run=how_to_run,
            files=folders.FILES if folder else [],
            code_hashes=code_hashes,
            experiments=identity.rows,
            request=request,
            seconds=time.perf_counter() - began,
        )
        report = Report.of(build(outcome, origin), _weights(outcome), frames.unsaved(outcome))
    if filing and folder and writes:
        folders.claim(folder, identity, filing.force, report)  # Another run may have finished there meanwhile.
        filing.hide()
        folders.write(folder, report)
    return report, folder


def rerun(report: Report, jobs: int | None, progress: Progress | None) -> Report:
    """A report's experiment, trained again by the rules of its version."""
    reproduce = report.findings.whole.reproduce
    if not reproduce.request:
        raise JbenchError("--rerun needs a report of version 2 or later, whose idea came from a name or a file.")
    try:
        parse = revisions.asked_again if "diff" in reproduce.request else command_lines.parse
        experiment = parse(reproduce.request)
    except (TypeError, AttributeError) as error:
        raise JbenchError(f"The report's reproduce.request is damaged: {error}.") from error

    def by_its_own_rules(entry: Entry) -> Entry:
        return replace(entry, design=replace(entry.design, seeds_pick_choices=report.version > 2))

    experiment = replace(experiment, resources=replace(experiment.resources, cache=False, jobs=jobs))
    # Telling JAX what holds anyway would change how some operations lower, and with that the code's hash.
    is_as_then = not experiment.precision and reproduce.precision == precision()
    told = None if experiment.precision else reproduce.precision
    with nullcontext() if is_as_then else jax.default_matmul_precision(told):
        return conduct(experiment, progress=progress, adjust=by_its_own_rules)[0]


@contextmanager
def subjects(experiment: Experiment, rate_only: bool) -> Iterator[list[Subject]]:
    """For a calibration: each track with the placebos of its baseline, found as `conduct` would find it."""
    idea: Any = next(iter(experiment.ideas), experiment.baseline)
    if idea is None:  # A stand-in of the track's kind, which is never trained.
        first = next(iter(experiment.named_tracks()), loading.default_track())
        own = (
            experiment.build_track(first, {}).baseline
            if loading.is_python_file(loading.split_name(str(first))[0])
            else None
        )
        idea = Idea(first, own or adam)
    with assembled(replace(experiment, ideas=[idea])) as entries:
        if experiment.is_strong:
            strengthening.check(entries)
            entries = _strengthened(entries, experiment)
        yield [Subject.of(entry, rate_only) for entry in entries]


def _strengthened(entries: Sequence[Entry], experiment: Experiment) -> list[Entry]:
    return strengthening.strengthened(entries, fixed_budget=experiment.has_own_budget, ideas_too=experiment.strong_idea)


def _identity(entries: Sequence[Entry], code_hashes: Sequence[str], experiment: Experiment) -> folders.Identity:
    names = [(entry.idea.name, entry.track.name) for entry in entries]
    rows = []
    for entry, code, named in zip(entries, code_hashes, names, strict=True):
        design, searched = entry.design, (experiment.strong, experiment.strong_idea)
        parts = (code, named, dict(entry.at), int(design.seed), design.protocol, searched)
        rows.append(hashlib.sha256(repr(parts).encode()).hexdigest())
    seeds: Any = "auto" if experiment.seeds == "auto" else [int(entry.design.seeds) for entry in entries]
    return folders.Identity(rows=rows, names=names, seed=int(experiment.seed), seeds=seeds, speedup=experiment.speedup)


def _weights(grid: GridOutcome) -> Callable[[int, str], Any] | None:
    if not all(outcome.entry.evaluator.keeps_weights for outcome in grid.outcomes):
        return None

    def weights(row: int, role: str) -> Any:
        outcome = grid.outcomes[row]
        return outcome.entry.evaluator.weights(outcome.arms[role].arm, outcome.arms[role].runs)

    return weights


def _asked_as(experiment: Experiment, entries: Sequence[Entry]) -> tuple[str, dict[str, Any] | None]:
    if flags := command_lines.flags_of(experiment):
        flags = command_lines.anchored(flags)
        return command_lines.command(flags), flags
    return _call(experiment, entries), None


def _call(experiment: Experiment, entries: Sequence[Entry]) -> str:
    """The call that repeats an experiment whose ideas or tracks have no name that a command could load."""
    design = entries[0].design
    arguments: dict[str, Any] = {}
    if len(entries) == 1:
        arguments = {"seeds": design.seeds, "seed": design.seed, "protocol": design.protocol}
    flags = command_lines.flags_of(replace(experiment, ideas=[], tracks=[], baseline=None, over={})) or {}
    arguments |= {name: value for name, value in (flags | {"plan": None, "over": experiment.over}).items() if value}
    listed = "".join(f", {name}={plain(value)!r}" for name, value in arguments.items())
    ideas = ", ".join(map(repr, dict.fromkeys(entry.idea.name for entry in entries)))
    tracks = ", ".join(map(repr, dict.fromkeys(entry.track.name for entry in entries)))
    return f"jbench.benchmark(idea{listed})  # {ideas} on the track {tracks}"
