"""The evaluator for scripts: it looks runs up, starts the others, stores each as it ends, and counts what failed."""

import hashlib
import math
import statistics
import tempfile
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import redirect_stderr, redirect_stdout
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import numpy as np

from jbench.errors import JbenchError
from jbench.execution import store
from jbench.execution.evaluator import ArmFacts, Evaluator, Once, Progress, Results, Runs, TaskFacts
from jbench.execution.scripts import clusters, pools, worker
from jbench.execution.scripts.describing import Describer
from jbench.execution.scripts.loaded import Loaded, ScriptRun
from jbench.execution.scripts.outcomes import SCORES, Outcome
from jbench.execution.scripts.processes import Cancelled
from jbench.spec.arm import Arm
from jbench.spec.axes import Range, Setting, is_number
from jbench.spec.predictions import Probe
from jbench.spec.script import Command, Script, ScriptTrack

MAX_JOBS = 1024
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
    in the machine, so the next command tries that run again.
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
            jobs, executor, lambda: clusters.launcher_for(executor, jobs, time_limit, self._logs / _SPARE_FOLDER)
        )
        self._release = weakref.finalize(self, self._pool.release)
        self.parallel_runs = self._pool.launcher.slots
        self.concurrent_arms = min(self.parallel_runs, 32)
        self._ended: BaseException | None = None  # Why no more runs start. Every thread that waits raises it.
        self._loaded: dict[Any, Loaded] = {}
        self._others: list[ScriptEvaluator] = []
        self._outcomes: dict[str, Outcome] = {}
        self._started: dict[str, Future[None]] = {}
        self._asked: dict[Arm, dict[str, ScriptRun]] = defaultdict(dict)
        self._working: set[Loaded] = set()
        self._called: set[Loaded] = set()  # The functions that ran in this process.
        self._done = self._total = 0

    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        loaded = self._load(arm)
        planned = [self.plan(arm, setting, seed) for setting, seed in runs]
        with self._lock:
            self._asked[arm].update((run.key, run) for run in planned)
        if planned and loaded not in self._working:
            self._see_it_work(arm, planned)
        return _results(self._finish(loaded, planned))

    def attempt(self, arm: Arm, runs: Runs) -> list[tuple[ScriptRun, Outcome]]:
        """How each run ended, in full. Unlike `evaluate`, it goes on whatever fails."""
        planned = [self.plan(arm, setting, seed) for setting, seed in runs]
        return list(zip(planned, self._finish(self._load(arm), planned), strict=True))

    def once(self, arm: Arm, setting: Mapping[str, Any], seed: int, probes: Sequence[Probe] = ()) -> Once:
        self.prepare(arm, probes)
        ((run, outcome),) = self.attempt(arm, [(setting, seed)])
        return Once(outcome.result if outcome.kind == "finished" else {}, outcome.seconds, outcome.brief_error, run.log)

    def plan(self, arm: Arm, setting: Mapping[str, Any], seed: int) -> ScriptRun:
        assert isinstance(arm, Script)
        loaded, arguments = self._load(arm), arm.arguments(setting, seed, self.budget, self.track.name)
        given = arm.build.filled(arguments) if isinstance(arm.build, Command) else sorted(arguments.items())
        key = _hash(loaded.name, self.track.name, Describer().describe(given))[:24]
        return ScriptRun(key, setting, seed, arguments, loaded.logs / f"seed{arguments['seed']}-{key[:12]}.log")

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

    def sources(self, arm: Arm) -> list[Path]:
        """The files whose change makes the arm train again."""
        return self._load(arm).sources.files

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
        other._loaded = self._loaded
        self._others.append(other)
        return other

    def seconds_a_run(self, arm: Arm) -> float | None:
        """The usual time of one run, from those that have finished here or are stored. None if there are none."""
        with self._lock:
            records = [record for each in self._load(arm).stored.values() for record in each]
        finished = [record for record in records if record["outcome"]["kind"] == "finished"]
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
        with self._lock:
            runs = [run for key, run in self._asked[arm].items() if key in self._outcomes]
        runs.sort(key=lambda run: (run.seed, run.key))
        edited = [
            f"{name} was edited during the experiment, so the runs of {arm.name} do not compare. Run the command again."
            for name in self._load(arm).edited_inputs
        ]
        return ArmFacts(warnings=[*edited, *self._failures(arm, runs), *self._ignored_seed(arm, runs)])

    def close(self) -> None:
        self._end(Cancelled())
        for other in self._others:
            other.close()
        wait([future for future in list(self._started.values()) if not future.cancel()])
        for loaded in self._called:
            loaded.sources.overlook_own_changes(loaded.script)
        self._called.clear()
        self._release()

    def _load(self, arm: Arm) -> Loaded:
        if not isinstance(arm, Script):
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
                loaded = Loaded(arm, self.store, self._logs)
                _refuse_twins(loaded, self._loaded.values())
                self._loaded[identity] = loaded
            return self._loaded[identity]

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
                missing = {key: run for key, run in distinct.items() if not self._look_up(loaded, run)}
                futures = {} if here else {self._start(loaded, run): run for run in missing.values()}
            yield from (run for key, run in distinct.items() if key not in missing)
            for run in missing.values() if here else ():
                self._called.add(loaded)
                self._keep(loaded, run, {}, _call_here(loaded, run))
                yield run
            for future in as_completed(futures):
                future.result()
                yield futures[future]
        except GeneratorExit:
            raise
        except BaseException as error:
            raise self._end(error) from None

    def _end(self, cause: BaseException) -> BaseException:
        """Stop all runs, and give the first cause."""
        with self._lock:
            self._ended = self._ended or cause
            return self._ended

    def _look_up(self, loaded: Loaded, run: ScriptRun) -> bool:
        if run.key in self._outcomes:
            return True
        outcome = loaded.look_up(run, self._time_limit)
        if outcome is None:
            return False
        self._outcomes[run.key] = outcome
        self.reused += 1
        if outcome.kind == "finished":
            self._working.add(loaded)
        return True

    def _start(self, loaded: Loaded, run: ScriptRun) -> Future[None]:
        if run.key not in self._started:
            order = loaded.order(run, self._time_limit)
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
                "ScriptRun the command again. To keep the finished runs, undo the change first."
            )
        record = None
        if outcome.kind in ("finished", "timed out"):
            record = loaded.record(run, self.budget, named, outcome)
        with self._lock:
            self._outcomes[run.key] = outcome
            self.trained += 1
            if record:
                loaded.remember(record)
            if outcome.kind == "finished":
                self._working.add(loaded)

    def _see_it_work(self, arm: Arm, runs: Sequence[ScriptRun]) -> None:
        """Wait for one run to finish, before many are queued. If the first ones fail, look for one on another seed."""
        loaded, failed = self._load(arm), list[ScriptRun]()
        for run in self._as_they_end(loaded, runs[: max(_PATIENCE, self.parallel_runs)]):
            if loaded in self._working:
                return
            failed.append(run)
            if len(failed) == _PATIENCE:
                break
        elsewhere = [self.plan(arm, setting, failed[0].seed ^ 1) for setting in _spread(arm)]
        for run in elsewhere:
            list(self._as_they_end(loaded, [run]))
            if loaded in self._working:
                return
        middle = elsewhere[0]
        own_error = self._outcomes[middle.key].brief_error
        message = f"{arm.name} fails at every setting that was tried. See {middle.log}\n{own_error}"
        raise self._end(JbenchError(message))

    def _failures(self, arm: Arm, runs: Sequence[ScriptRun]) -> list[str]:
        kinds = {
            run.key: "diverged" if self._outcomes[run.key].diverged else self._outcomes[run.key].kind for run in runs
        }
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

    def _ignored_seed(self, arm: Arm, runs: Sequence[ScriptRun]) -> list[str]:
        """Seeds are tuned at settings of their own, so a script that ignores its seed shows only in one more run."""
        scored = [run for run in runs if self._outcomes[run.key].kind == "finished"]
        scored = [run for run in scored if not self._outcomes[run.key].diverged]
        if not scored:
            return []
        first = scored[0]
        seeds = [run.seed for run in scored if run.setting == first.setting and run.seed != first.seed]
        (_, other), *_ = self.attempt(arm, [(first.setting, seeds[0] if seeds else first.seed ^ 1)])
        if other.kind != "finished" or other.result != self._outcomes[first.key].result:
            return []
        return [
            f"{arm.name} gave the very same result on two seeds. If it ignores its seed, the seeds are copies of one "
            "run, and the p-value and the interval mean nothing."
        ]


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


def _results(outcomes: Sequence[Outcome]) -> Results:
    def curves(name: str) -> Any:
        listed = [outcome.result.get(name, []) for outcome in outcomes]
        padded = np.full((len(listed), max(map(len, listed), default=0)), np.nan)
        for row, curve in zip(padded, listed, strict=True):
            row[: len(curve)] = curve
        return padded

    usable = [outcome.kind == "finished" and not outcome.diverged for outcome in outcomes]
    validation, test = (
        np.array([each.result[name] if ok else np.nan for each, ok in zip(outcomes, usable, strict=True)])
        for name in SCORES
    )
    seconds = np.array([outcome.seconds for outcome in outcomes])
    return Results(validation, test, seconds, curves("train_curve"), curves("validation_curve"))


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
