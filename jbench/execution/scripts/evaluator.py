"""The evaluator for scripts: it looks runs up, starts the others, stores each as it ends, and counts what failed."""

import hashlib
import logging
import math
import statistics
import tempfile
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import numpy as np

from jbench.errors import JbenchError, Serious, Voiding, listed, printable
from jbench.execution import store
from jbench.execution.evaluator import ArmFacts, Evaluator, Once, OutOfRuns, Progress, Results, Runs, TaskFacts
from jbench.execution.scripts import clusters, git, pools, worker
from jbench.execution.scripts.copies import Checkout
from jbench.execution.scripts.describing import Describer
from jbench.execution.scripts.loaded import Loaded, ScriptRun
from jbench.execution.scripts.outcomes import SCORES, Outcome
from jbench.execution.scripts.processes import Cancelled
from jbench.execution.scripts.rechecking import Rechecker
from jbench.execution.scripts.unused_inputs import Inquiry
from jbench.spec.arm import Arm
from jbench.spec.axes import Range, Setting, is_number
from jbench.spec.predictions import Probe
from jbench.spec.script import Command, Script, ScriptTrack

MAX_JOBS = 1024
_COMPILING = 600  # Seconds. A first run that takes longer is not mostly compilation.
_PATIENCE = 3  # Failures of a script that has never finished a run, after which jbench asks whether it can.
_FAILURES = {
    "crashed": "crashed",
    "killed": "were killed",
    "timed out": "ran past the time limit",
    "no result": "gave no result",
    "diverged": "scored NaN",
}


class ScriptEvaluator(Evaluator):
    """Runs scripts on one track. Any number of threads may call `evaluate`.

    A result is stored as soon as its run ends, and so is a time-out with its limit. A crash is not: its cause may lie
    in the machine, so the next command tries that run again. Stored runs are reused only after one of them was
    trained again, and held.
    """

    # One for all evaluators: a progress callback, which is called under it, may ask any of them for its time.
    _lock = threading.RLock()

    def __init__(
        self,
        track: ScriptTrack,
        results: store.ResultStore | None = None,
        progress: Progress | None = None,
        *,
        jobs: int | None = None,
        executor: Any = None,
        time_limit: float | None = None,
        budget: float = 1.0,
    ) -> None:
        super().__init__(track.lower_is_better, progress)
        if jobs is not None and not (type(jobs) is int and 1 <= jobs <= MAX_JOBS):
            raise JbenchError(f"--jobs is a whole number from 1 to {MAX_JOBS:,}, not {jobs!r}.")
        if time_limit is not None and not (is_number(time_limit) and 0 < time_limit < math.inf):
            raise JbenchError(f"--time-limit is a number of seconds above 0, not {time_limit!r}.")
        self.track, self.store, self.budget = track, results, budget
        self._jobs, self._executor, self._time_limit = jobs, executor, time_limit
        self._logs = _log_folder(results, shared=executor is not None)
        self._pool = pools.acquire(
            jobs, executor, lambda: clusters.launcher_for(executor, jobs, self._logs / _SPARE_FOLDER)
        )
        self._release = weakref.finalize(self, self._pool.release)
        self.parallel_runs = self._pool.launcher.slots
        self.concurrent_arms = min(self.parallel_runs, 32)
        self._ended: BaseException | None = None  # Why no more runs start. Every thread that waits raises it.
        self._loaded: dict[Any, Loaded] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._started: dict[str, Future[None]] = {}
        self._asked: dict[Arm, dict[str, ScriptRun]] = defaultdict(dict)
        self._working: set[Loaded] = set()
        self._called: set[Loaded] = set()  # The functions that ran in this process.
        self._done = self._total = 0
        self._checkouts: dict[Any, Checkout] = {}
        self._family = [self]  # The evaluators of this track at all budgets.
        self._rechecker = Rechecker(track.lower_is_better, self.rechecks)
        self._inquiries: dict[Arm, Inquiry] = {}
        self._changed: set[str] = set()  # The untracked paths that runs in a copy of a revision wrote to.

    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        loaded = self._load(arm)
        planned = [self.plan(arm, setting, seed) for setting, seed in runs]
        with self._lock:
            self._asked[arm].update((run.key, run) for run in planned)
        self._reuse(arm, planned)
        if planned and (error := self._why_nothing_works(arm, planned)):
            raise self._end(JbenchError(error))
        outcomes = self._finish(loaded, planned)
        for run, outcome in zip(planned, outcomes, strict=True):
            loaded.retire_what_differs(run, outcome)
        later = [outcome.seconds for _, outcome in self._ended_runs(arm) if outcome.scored and not outcome.is_first]
        return _results(outcomes, statistics.median(later) if later else math.inf)

    def attempt(self, arm: Arm, runs: Runs) -> list[tuple[ScriptRun, Outcome]]:
        """How each run ended, in full. Unlike `evaluate`, it goes on whatever fails."""
        planned = [self.plan(arm, setting, seed) for setting, seed in runs]
        return list(zip(planned, self._look_up_or_run(planned), strict=True))

    def once(self, arm: Arm, setting: Mapping[str, Any], seed: int, probes: Sequence[Probe] = ()) -> Once:
        self.prepare(arm, probes)
        ((run, outcome),) = self.attempt(arm, [(setting, seed)])
        return Once(outcome.result if outcome.kind == "finished" else {}, outcome.seconds, outcome.brief_error, run.log)

    def failure(self, arm: Arm, runs: Runs) -> str | None:
        """The error that `evaluate` would raise for a script that never finishes a run. It stops no other arm."""
        planned = [self.plan(arm, setting, seed) for setting, seed in runs]
        self._reuse(arm, planned)
        return self._why_nothing_works(arm, planned)

    def plan(self, arm: Arm, setting: Mapping[str, Any], seed: int) -> ScriptRun:
        assert isinstance(arm, Script)
        loaded, arguments = self._load(arm), arm.arguments(setting, seed, self.budget, self.track.name)
        given = arm.build.filled(arguments) if isinstance(arm.build, Command) else sorted(arguments.items())
        key = _hash(loaded.name, self.track.name, Describer().describe(given))[:24]
        return ScriptRun(arm, key, setting, seed, arguments, loaded.logs / f"seed{arguments['seed']}-{key[:12]}.log")

    def has_one_score(self, arm: Arm) -> bool:
        scored = [outcome.scores for _, outcome in self._ended_runs(arm) if outcome.scored]
        return bool(scored) and all(validation == test for validation, test in scored)

    def crashes(self, arm: Arm) -> tuple[Runs, Runs]:
        ended = self._ended_runs(arm)
        crashed = [(run.setting, run.seed) for run, outcome in ended if outcome.kind != "finished"]
        return crashed, [(run.setting, run.seed) for run, outcome in ended if outcome.kind == "finished"]

    def prepare(self, arm: Arm, probes: Sequence[Probe] = ()) -> None:
        loaded = self._load(arm)
        if probes:
            raise JbenchError(
                "A probe looks into a JAX model, and jbench cannot look into a script. Remove the probes."
            )
        if not self._runs_here(loaded):
            loaded.order(self.plan(arm, arm.middle(), 0), self._time_limit)

    def fingerprint(self, arm: Arm, probes: Sequence[Probe] = ()) -> str:
        assert isinstance(arm, Script)
        return _hash(self._load(arm).name, self.budget, sorted(arm.factors.items()), arm.reseed)

    def sources(self, arm: Arm) -> list[Path] | None:
        return None if self._load(arm).revision else self._load(arm).sources.files

    def at_budget(self, multiple: float) -> "ScriptEvaluator":
        other = ScriptEvaluator(
            self.track,
            self.store,
            self.progress,
            jobs=self._jobs,
            executor=self._executor,
            time_limit=self._time_limit and self._time_limit * max(multiple, 1),
            budget=self.budget * multiple,
        )
        other._loaded, other._checkouts, other._family = self._loaded, self._checkouts, self._family
        self._family.append(other)
        return other

    def seconds_a_run(self, arm: Arm) -> float | None:
        """The usual time of one run, from those that have finished here or are stored. None if there are none."""
        with self._lock:
            records = [record for each in self._load(arm).stored.values() for record in each]
        finished = [record for record in records if record["outcome"]["kind"] == "finished"]
        if later := [record for record in finished if not record["outcome"].get("is_first")]:
            finished = later
        elif len(finished) <= self.parallel_runs and all(each["outcome"]["seconds"] < _COMPILING for each in finished):
            return None  # A process's second run will tell. Where none gets a second, every run does compile.
        same = [record for record in finished if record["budget"] == self.budget]
        scaled = [record["outcome"]["seconds"] * self.budget / record["budget"] for record in same or finished]
        return statistics.median(scaled) if scaled else None

    def task_facts(self) -> TaskFacts:
        with self._lock:
            listed = [outcome.result.get("curve_steps", ()) for outcome in self._outcomes.values()]
        steps = max(listed, key=lambda each: (len(each), each), default=())
        agree = steps and all(list(each) == steps[: len(each)] for each in listed) and all(map(math.isfinite, steps))
        return TaskFacts(
            name=self.track.name,
            metric=self.track.metric,
            notes=self.track.notes,
            warnings=self.track.warnings,
            curve_steps=[int(step) for step in steps] if agree else None,
        )

    def arm_facts(self, arm: Arm, setting: Mapping[str, Any]) -> ArmFacts:
        loaded, warnings = self._load(arm), list[str]()
        for name in loaded.edited_inputs:
            # A folder may also be where only some runs write, such as the best so far.
            weight = Serious if (loaded.sources.home / name).is_dir() else Voiding
            warnings.append(
                weight(f"{name} was edited during the experiment, so the runs of {arm.name} may not compare.")
            )
        warnings += self._unused_inputs(arm)
        if arm.tuned and self.has_one_score(arm) and not any(each.gave_one_score for _, each in self._ended_runs(arm)):
            warnings.append(f"{arm.name} gives one number as both its validation and its test score: it has one score.")
        if changed := {name for each in self._family for name in each._changed}:
            warnings.append(self._wrote_to(sorted(changed)))
        ends = [
            outcome.result.get("curve_steps") or [math.nan] for _, outcome in self._ended_runs(arm) if outcome.scored
        ]
        steps = [int(each[-1]) for each in ends if math.isfinite(each[-1])]
        return ArmFacts(
            steps=statistics.median_low(steps) if steps else None, warnings=[*warnings, *self._failures(arm)]
        )

    def close(self) -> None:
        self._end(Cancelled())
        is_first = self is self._family[0]
        for other in self._family[1:] if is_first else ():
            other.close()
        wait([future for future in list(self._started.values()) if not future.cancel()])
        for loaded in self._called:
            loaded.sources.overlook_own_changes(loaded.script)
        self._called.clear()
        self._release()
        for checkout in self._checkouts.values() if is_first else ():
            checkout.close()

    def _load(self, arm: Arm) -> Loaded:
        if not (isinstance(arm, Script) and "seed" in arm.given):
            raise JbenchError(
                f"{self.track.name} is a ScriptTrack, and {arm.name} is no script. "
                "Make the candidate and the baseline with jbench.script or jbench.command: Idea(..., baseline=...)."
            )
        if self.budget != 1 and "budget" not in arm.given:
            where = "{budget} to its command" if isinstance(arm.build, Command) else "a parameter named budget"
            raise JbenchError(
                f"{arm.name} takes no budget, so it cannot train for longer or shorter. "
                f"Add {where}: a multiple of its usual training, which may be a fraction."
            )
        objects = [value for axis in arm.choices.values() for value in axis.values if callable(value)]
        identity = id(arm.build), arm.files, *map(id, objects)
        with self._lock:
            if identity not in self._loaded:
                loaded = Loaded(arm, self.store, self._logs, self._checkout_of(arm))
                _refuse_twins(loaded, self._loaded.values())
                self._loaded[identity] = loaded
            return self._loaded[identity]

    def _checkout_of(self, arm: Script) -> Checkout | None:
        """All revisions of a repository share one, and so see the same ignored files."""
        command = arm.build
        if not (isinstance(command, Command) and command.revision):
            return None
        key = command.folder, command.without
        if key not in self._checkouts:
            within = self._logs / _SPARE_FOLDER if self._executor else None
            own = [store.folder() / part for part in store.PARTS]
            self._checkouts[key] = Checkout(git.root_of(command.folder), command.without, own, within)
        return self._checkouts[key]

    def _wrote_to(self, names: Sequence[str]) -> Voiding:
        linked = [name for name in names if any(name in each.linked for each in self._checkouts.values())]
        yours = f" {listed(linked, 3)} was not all copied, so your own files there may have changed." if linked else ""
        return Voiding(
            f"A run changed {listed(names, 3)}, which git does not track, so runs may have resumed from what lay there."
            f"{yours} If the script needs nothing from there, pass --without {names[0]}."
        )

    def _ended_runs(self, arm: Arm) -> list[tuple[ScriptRun, Outcome]]:
        """The runs that `evaluate` was asked for, in an order that does not depend on when they ended."""
        with self._lock:
            ended = [(run, self._outcomes[key]) for key, run in self._asked[arm].items() if key in self._outcomes]
        return sorted(ended, key=lambda each: (each[0].seed, each[0].key))

    def _runs_here(self, loaded: Loaded) -> bool:
        """A function that Python code passes in is simply called, unless that was not asked for or cannot be done."""
        from_idea_file = loaded.home is not None and loaded.home[0].startswith("jbench_file")
        plain = self._jobs is None and self._executor is None and self._time_limit is None and self.parallel_runs == 1
        return plain and not from_idea_file and not isinstance(loaded.script.build, Command)

    def _finish(self, loaded: Loaded, runs: Sequence[ScriptRun]) -> list[Outcome]:
        """The outcome of each run. The progress that is shown is that of all threads."""
        with self._lock:
            if self._done == self._total:
                self._done = self._total = 0
            self._total += len({run.key for run in runs})
            self.progress(self.stage, self._done, self._total)
        for _ in self._as_they_end(loaded, runs):
            with self._lock:
                self._done += 1
                self.progress(self.stage, self._done, self._total)
        return [self._outcomes[run.key] for run in runs]

    def _as_they_end(self, loaded: Loaded, runs: Sequence[ScriptRun]) -> Iterator[ScriptRun]:
        """Each distinct run, once it has an outcome."""
        distinct, here = {run.key: run for run in runs}, self._runs_here(loaded)
        try:
            with self._lock:
                if self._ended:
                    raise self._ended
                missing = {key: run for key, run in distinct.items() if key not in self._outcomes}
                self.spend(len(missing.keys() - self._started.keys()))
                futures = {} if here else {self._start(loaded, run): run for run in missing.values()}
            yield from (run for key, run in distinct.items() if key not in missing)
            for run in missing.values() if here else ():
                self._called.add(loaded)
                self._keep(loaded, run, {}, _call_here(loaded, run))
                yield run
            for future in as_completed(futures):
                future.result()
                yield futures[future]
        except (GeneratorExit, OutOfRuns):
            raise
        except BaseException as error:
            raise self._end(error) from None

    def _end(self, cause: BaseException) -> BaseException:
        """Stop all runs, and give the first cause."""
        with self._lock:
            self._ended = self._ended or cause
            return self._ended

    def _reuse(self, arm: Arm, runs: Sequence[ScriptRun]) -> None:
        """Take from the store what it has of these runs, where that still holds."""
        loaded = self._load(arm)
        with self._lock:
            eras = loaded.look_up([run for run in runs if run.key not in self._outcomes], self._time_limit)
        for era, stored in eras.items():
            stored = [each for each in stored if each.run.key not in self._outcomes]
            if not (stored and self._rechecker.holds(loaded, era, stored, partial(self._finish, loaded))):
                continue
            with self._lock:
                for run, outcome, record in stored:
                    if run.key not in self._outcomes:
                        self._outcomes[run.key] = outcome
                        self.reused += 1
                        loaded.note_inputs(record)
                    if outcome.kind == "finished":
                        self._working.add(loaded)

    def _look_up_or_run(self, runs: Sequence[ScriptRun]) -> list[Outcome]:
        """For runs of one arm, at least one."""
        self._reuse(runs[0].arm, runs)
        return self._finish(self._load(runs[0].arm), runs)

    def _start(self, loaded: Loaded, run: ScriptRun) -> Future[None]:
        if run.key not in self._started:
            order = replace(loaded.order(run, self._time_limit), budget=self.budget)
            named = loaded.sources.named(order.words or ())
            self._started[run.key] = self._pool.submit(
                order,
                stopped=lambda: self._ended is not None,
                keep=lambda outcome: self._keep(loaded, run, named, outcome),
            )
        return self._started[run.key]

    def _keep(self, loaded: Loaded, run: ScriptRun, named: Mapping[str, Any], outcome: Outcome) -> None:
        if outcome.kind == "refused":
            raise JbenchError(f"{loaded.script.name} did not start. {outcome.error}")
        if changed := loaded.sources.changed():
            raise JbenchError(
                f"{changed} changed while {loaded.script.name} was running, and runs of two versions do not compare. "
                "Run the command again. To keep the finished runs, undo the change first."
            )
        record = None
        if run.kept and outcome.kind in ("finished", "timed out") and not outcome.changed:
            record = loaded.record(run, self._rechecker.era_of(run.arm), self.budget, named, outcome)
        with self._lock:
            self._outcomes[run.key] = outcome
            if run.kept:
                self.trained += 1
            else:
                self.checked += 1
            if outcome.changed and not self._changed:  # Said at once, since the experiment may take hours.
                logging.getLogger("jbench").warning("Warning: %s", printable(self._wrote_to(outcome.changed)))
            self._changed.update(outcome.changed)
            if record:
                loaded.remember(record)
            if outcome.kind == "finished":
                self._working.add(loaded)

    def _why_nothing_works(self, arm: Arm, runs: Sequence[ScriptRun]) -> str | None:
        """Wait for one run to finish, before many are queued. If the first ones fail, look for one on another seed."""
        loaded, failed = self._load(arm), list[ScriptRun]()
        if loaded in self._working:
            return None
        for run in self._as_they_end(loaded, runs[: max(_PATIENCE, self.parallel_runs)]):
            if loaded in self._working:
                return None
            failed.append(run)
            if len(failed) == _PATIENCE:
                break
        elsewhere = [self.plan(arm, setting, failed[0].seed ^ 1) for setting in _spread(arm)]
        for run in elsewhere:
            list(self._as_they_end(loaded, [run]))
            if loaded in self._working:
                return None
        middle, where = elsewhere[0], "at every setting" if arm.tuned else "on every seed"
        return f"{arm.name} fails {where} that was tried. See {middle.log}\n{self._outcomes[middle.key].brief_error}"

    def _failures(self, arm: Arm) -> list[str]:
        runs = [run for run, _ in self._ended_runs(arm)]
        kinds = {run.key: "diverged" if outcome.diverged else outcome.kind for run, outcome in self._ended_runs(arm)}
        sentences = []
        for kind, count in sorted(Counter(kinds.values()).items()):
            if kind == "finished":
                continue
            first = next(run for run in runs if kinds[run.key] == kind)
            what = _FAILURES[kind].replace("were", "was" if count == 1 else "were")
            sentences.append(
                f"{count} of the {len(runs)} runs of {arm.name} {what}, which counts as diverged. "
                f"{'Its log' if count == 1 else 'The log of one'} is {first.log}."
            )
        return sentences

    def _unused_inputs(self, arm: Arm) -> list[str]:
        scored = [(run, outcome) for run, outcome in self._ended_runs(arm) if outcome.scored]
        if not scored:
            return []
        if arm not in self._inquiries:
            self._inquiries[arm] = Inquiry(scored, self.lower_is_better, partial(self.plan, arm), self._look_up_or_run)
        by_budget = defaultdict[float, list[tuple[ScriptRun, Outcome]]](list)
        for each in self._family:
            for other in list(each._asked):
                if each._load(other) is self._load(arm):
                    by_budget[each.budget] += [ended for ended in each._ended_runs(other) if ended[1].scored]
        by_budget_with_scores = {budget: ended for budget, ended in by_budget.items() if ended}
        return [*self._inquiries[arm].of_seed, *self._inquiries[arm].of_budget(by_budget_with_scores)]


# Where a cluster's own files go. The name has the form that `jbench cache --clear` deletes.
_SPARE_FOLDER = f"{'0' * 40}-cluster"
_calling = threading.Lock()


def _call_here(loaded: Loaded, run: ScriptRun) -> Outcome:
    with _calling:
        try:
            log = TextIOWrapper(worker.open_log(loaded.bare_order(run)), "utf-8", "replace", write_through=True)
        except OSError as error:
            return Outcome("refused", error=f"Cannot write to {error.filename}: {error.strerror}.")
        with log, redirect_stdout(log), redirect_stderr(log):
            return worker.call(loaded.script.build, run.arguments)


def _refuse_twins(new: Loaded, others: Iterable[Loaded]) -> None:
    """Two copies of a project that differ only in files that jbench cannot see would share their runs."""
    for other in others:
        if other.name == new.name and other.revision != new.revision and other.script.space == new.script.space:
            names = f"{other.script.name} and {new.script.name}"
            raise JbenchError(f"{names} have the same files, so there is nothing to compare.")
        if other.name == new.name and other.sources.home != new.sources.home:
            raise JbenchError(
                f"The scripts in {other.sources.home} and in {new.sources.home} have the same code, so jbench cannot "
                "tell them apart. List the configuration or data in which they differ in files=[...]."
            )


def _log_folder(results: store.ResultStore | None, shared: bool) -> Path:
    if results:
        return results.root.absolute()
    # A cluster's nodes see the current folder, and each has a /tmp of its own.
    return Path.cwd() / "jbench-runs" / "logs" if shared else Path(tempfile.mkdtemp(prefix="jbench-logs-"))


def _spread(arm: Arm) -> list[Setting]:
    """The middle of the search space, and each axis at its ends or its other choices."""
    middle, settings = arm.middle(), [arm.middle()]
    for name, axis in arm.space.items():
        values = (axis.low, axis.high) if isinstance(axis, Range) else axis.values
        settings += [middle | {name: value} for value in values if value is not middle[name]]
    return settings


def _results(outcomes: Sequence[Outcome], usual_seconds: float) -> Results:
    """A first call counts as a usual one, or the arm that starts would pay for all that a process does once."""

    def curves(name: str) -> Any:
        listed = [outcome.result.get(name, []) for outcome in outcomes]
        padded = np.full((len(listed), max(map(len, listed), default=0)), np.nan)
        for row, curve in zip(padded, listed, strict=True):
            row[: len(curve)] = curve
        return padded

    validation, test = (
        np.array([each.result[name] if each.scored else np.nan for each in outcomes]) for name in SCORES
    )
    seconds = np.array([min(each.seconds, usual_seconds) if each.is_first else each.seconds for each in outcomes])
    return Results(validation, test, seconds, curves("train_curve"), curves("validation_curve"))


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
