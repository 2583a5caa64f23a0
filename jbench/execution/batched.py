"""What all evaluators of traced programs share: group runs by their program, look them up, and dispatch the rest."""

import hashlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from numbers import Integral
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from jbench.errors import JbenchError
from jbench.execution import hosts
from jbench.execution.dispatch import AnyJob, Dispatcher, Hooks, Records, Traceable, outputs_of, record_type
from jbench.execution.evaluator import Evaluator, Measured, Progress, Results, Runs
from jbench.execution.plans import Plan
from jbench.execution.segments import Interrupted
from jbench.execution.store import Checkpoint, ResultStore
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting, identity, is_number
from jbench.spec.predictions import Probe
from jbench.training.precision import precision
from jbench.xla.programs import compiler_digest

_ARMS_AT_ONCE = 8
T = TypeVar("T", bound=Traceable)


class BatchedEvaluator(Evaluator, Generic[T]):
    """Traces each arm once, trains its runs in chunks on every device and host, and keeps them in the `store`.

    A subclass says how an arm is traced, and what its jobs are: "scores", "weights" and "probes". An unfinished chunk
    is saved every `checkpoint` seconds.
    """

    keeps_weights = True

    def __init__(
        self, lower_is_better: bool, plan: Plan, store: ResultStore | None, progress: Progress | None, checkpoint: float
    ) -> None:
        super().__init__(lower_is_better, progress)
        if not (is_number(checkpoint) and checkpoint >= 0):
            raise JbenchError(f"--checkpoint is a number of seconds, 0 or more, and not {checkpoint!r}.")
        self.plan, self.store, self.chunks_at_once = plan, store, plan.workers
        self._dispatcher = Dispatcher(plan, checkpoint)
        if plan.wide and jax.process_count() == 1:  # Hosts must exchange their scores in one order.
            self.concurrent_arms = _ARMS_AT_ONCE
        self._x64 = jax.config.values["jax_enable_x64"]
        self._closed = False
        self._arms: dict[Hashable, T] = {}
        self._jobs: dict[Any, AnyJob] = {}
        self._anticipated: set[AnyJob] = set()
        self._stored: dict[str, dict[bytes, bytes]] = {}
        self._seconds: dict[Traceable, float] = {}
        self._widths: dict[Traceable, int] = {}

    @abstractmethod
    def _trace(self, arm: Arm, floats: Setting, statics: Setting) -> T:
        """The arm's programs at these static values."""

    @abstractmethod
    def _job(self, traced: T, kind: str, probes: tuple[Probe, ...]) -> AnyJob:
        """What computes this kind of output. That of "scores" has the arrays of `Results`, without the seconds."""

    def _identity(self, arm: Arm) -> Hashable:
        """All that shapes an arm's programs, apart from its setting."""
        return arm.identity

    def _keep_scores(self, traced: T, seed: int, outputs: dict[str, Any]) -> None:
        """Take what else the job "scores" gave out of its outputs. `seed` is that of their first row."""

    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        with jax.enable_x64(self._x64):  # A grid may call from another thread, which has its own setting.
            outputs, seconds = self._compute(arm, runs, "scores")
        return Results(seconds=seconds, **outputs)

    def probe(self, arm: Arm, runs: Runs, probes: Sequence[Probe]) -> Measured:
        """Each probe's values as `[runs, times]`. The runs are trained again: no weights are kept."""
        return self._compute(arm, runs, "probes", tuple(probes))[0]

    def weights(self, arm: Arm, runs: Runs) -> Any:
        return self._compute(arm, runs, "weights")[0]

    def close(self) -> None:
        self._closed = True

    def prepare(self, arm: Arm, probes: Sequence[Probe] = ()) -> None:
        """Trace the arm and its probes, and start compiling in the background what has never run."""
        jobs = self._jobs_of(arm, probes)
        for job in [jobs[0], jobs[-1]] if probes else [jobs[0]]:
            if job not in self._anticipated and not self.plan.wide and not self._load(job)[1]:
                job.compile(self._dispatcher.chunking(job.arm), wide=False)
            self._anticipated.add(job)

    def fingerprint(self, arm: Arm, probes: Sequence[Probe] = ()) -> str:
        return hashlib.sha256(repr([job.digest for job in self._jobs_of(arm, probes)]).encode()).hexdigest()

    def seconds_a_run(self, arm: Arm) -> float | None:
        known = self._dispatcher.seconds_a_run | self._seconds
        return next((seconds for traced, seconds in known.items() if traced.arm.build is arm.build), None)

    def width(self, arm: Arm, setting: Mapping[str, Any]) -> int | None:
        traced = self.traced(arm, setting)
        return None if self._dispatcher.fixed_chunk(traced) else self._widths.get(traced)

    def seconds_at(self, arm: Arm, run: tuple[Mapping[str, Any], int], width: int) -> float:
        setting, seed = run
        job = self.job(self.traced(arm, setting), "scores")
        records = np.zeros(width, record_type(job))
        records["run"]["seed"], records["run"]["floats"] = seed, list(arm.split(setting)[0].values())
        plan = replace(self.plan, chunk=-(-width // len(self.plan.devices)))
        unsaved = Hooks(lambda _: None, lambda done: self.progress("timing", done, width), lambda _: None)
        Dispatcher(plan, self._dispatcher.checkpoint).compute(job, records, np.arange(width), unsaved)
        return float(np.median(records["seconds"]))

    def traced(self, arm: Arm, setting: Mapping[str, Any]) -> T:
        """The arm's programs at this setting's static values, which are traced the first time."""
        floats, statics = arm.split(setting)
        key = (self._identity(arm), tuple(floats), identity(statics))
        if key not in self._arms:
            self._arms[key] = self._trace(arm, floats, statics)
        return self._arms[key]

    def chunk(self, traced: T) -> int:
        if traced in self._widths and not self._dispatcher.fixed_chunk(traced):  # Its runs may all have been stored.
            return -(-self._widths[traced] // len(self.plan.devices))
        return self._dispatcher.chunking(traced).chunk

    def job(self, traced: T, kind: str, probes: tuple[Probe, ...] = ()) -> AnyJob:
        if (traced, kind, probes) not in self._jobs:
            self._jobs[traced, kind, probes] = self._job(traced, kind, probes)
        return self._jobs[traced, kind, probes]

    def _machine(self, *packages: str) -> dict[str, Any]:
        """The fields of `TaskFacts` that say where the runs were made."""
        return {
            "versions": {name: version(name) for name in ("jax", "jaxlib", *packages, "numpy")},
            "device": f"{jax.device_count()} x {jax.local_devices()[0].device_kind}",
            "plan": "accelerator" if self.plan.wide else "cpu",
            "precision": precision(self.track.precision),
            "peak_memory_bytes": self.plan.peak_memory(),
        }

    def _jobs_of(self, arm: Arm, probes: Sequence[Probe]) -> list[AnyJob]:
        jobs = [self.job(self.traced(arm, setting), "scores") for setting in arm.combinations()]
        if probes:
            jobs.append(self.job(self.traced(arm, arm.middle()), "probes", tuple(probes)))
        return jobs

    def _compute(self, arm: Arm, runs: Runs, kind: str, probes: tuple[Probe, ...] = ()) -> tuple[Any, NDArray[Any]]:
        """The job's outputs and the seconds, for each run."""
        parts, positions = [], list[int]()

        def progress(done: float) -> None:
            if self._closed and kind == "scores":  # Another arm has failed, or the user has interrupted.
                raise Interrupted
            self.progress(self.stage, len(positions) + done, len(runs))

        for traced, group in self._grouped(arm, runs).items():
            job = self.job(traced, kind, probes)
            seeds, where, values = zip(*sorted(group), strict=True)
            records = np.zeros(len(group), record_type(job))
            records["run"]["seed"], records["run"]["floats"] = seeds, values
            records = self._fill(job, records, progress)
            outputs = outputs_of(job, records)
            if kind == "scores":
                self._keep_scores(traced, seeds[0], outputs)
                self._seconds[traced] = float(np.median(records["seconds"]))
                self._widths[traced] = int(np.quantile(records["width"], 0.5, method="nearest"))
            parts.append((outputs, records["seconds"]))
            positions += where
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[np.argsort(positions)], *parts)

    def _grouped(self, arm: Arm, runs: Runs) -> dict[T, list[tuple[int, int, list[float]]]]:
        """Each run's seed, position and traced floats, by the program that trains it."""
        by_statics: dict[Hashable, T] = {}
        placed = {}
        for name, setting in {id(setting): setting for setting, _ in runs}.items():
            floats, statics = arm.split(setting)
            if (key := (tuple(floats), identity(statics))) not in by_statics:
                by_statics[key] = self.traced(arm, setting)
            placed[name] = by_statics[key], list(floats.values())
        groups = defaultdict[T, list[tuple[int, int, list[float]]]](list)
        for position, (setting, seed) in enumerate(runs):
            if not (isinstance(seed, Integral) and 0 <= seed < 2**63):
                raise JbenchError(f"A seed is a whole number from 0 to 2**63 - 1, not {seed!r}.")
            traced, floats = placed[id(setting)]
            groups[traced].append((seed, position, floats))
        return groups

    def _fill(self, job: AnyJob, records: Records, progress: Callable[[float], None]) -> Records:
        """Complete each record, from the store or by computing it."""
        name, stored = self._load(job)
        mine, missing = hosts.mine(records["run"]["seed"]), []
        for row in np.flatnonzero(mine):
            if found := stored.get(records["run"][row].tobytes()):
                records[row] = np.frombuffer(found, records.dtype)[0]
            else:
                missing.append(row)
        if job.trains:
            self.spend(len(missing))
        known = len(records) - len(missing)
        progress(known)
        records["fresh"] = False

        def save(chunk: Records) -> None:
            if name and self.store:
                self.store.save(name, chunk.tobytes())
                stored.update(_by_run(chunk))

        def checkpoint(chunk: str) -> Checkpoint | None:
            return self.store.checkpoint(name, chunk) if name and self.store else None

        hooks = Hooks(save=save, progress=lambda done: progress(known + done), checkpoint=checkpoint)
        self._dispatcher.compute(job, records, np.array(missing, int), hooks)
        records[~mine] = np.zeros(1, records.dtype)
        records = hosts.exchange(records)
        if job.trains:
            self.trained += int(records["fresh"].sum())
            self.reused += int((~records["fresh"]).sum())
        return records

    def _load(self, job: AnyJob) -> tuple[str | None, dict[bytes, bytes]]:
        """The name under which the job's records are stored, if they are, and those that exist by their run."""
        if not self.store or job.kind == "weights" or not job.digest:
            return None, {}
        dtype = record_type(job)
        digest = hashlib.sha256(repr((job.digest, compiler_digest(), dtype.descr)).encode()).hexdigest()
        # Rounding differs between chunk sizes, so each size has its own results.
        name = f"{digest[:40]}-{self._dispatcher.fixed_chunk(job.arm) or 'wide'}"
        if name not in self._stored:
            whole = (chunk for chunk in self.store.load(name) if len(chunk) % dtype.itemsize == 0)
            self._stored[name] = _by_run(np.frombuffer(b"".join(whole), dtype))
        return name, self._stored[name]


def _by_run(records: Records) -> dict[bytes, bytes]:
    data, size, run = records.tobytes(), records.dtype.itemsize, records.dtype["run"].itemsize
    return {data[at : at + run]: data[at : at + size] for at in range(0, len(data), size)}
