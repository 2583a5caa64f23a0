"""Many runs on the fast path: group them by program, look them up, and compute the rest in chunks."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from jbench import hosts
from jbench.errors import JbenchError
from jbench.jobs import Call, Job, Source, Trainer, size_of
from jbench.plans import Plan, chunk_for
from jbench.predictions import Probe
from jbench.programs import Layout
from jbench.specs import Arm, Track

Runs = Sequence[tuple[Mapping[str, Any], int]]
Records = NDArray[Any]
# Called with a stage's name, the runs done and the runs in all.
Progress = Callable[[str, int, int], None]


class Store(Protocol):
    def load(self, digest: str) -> Iterator[bytes]: ...
    def save(self, digest: str, chunk: bytes) -> None: ...


class Scores(NamedTuple):
    """Arrays that lead with an axis of runs, or with `[settings, seeds]` from `sweep`. A diverged score is NaN."""

    validation: NDArray[Any]
    test: NDArray[Any]
    train_curve: NDArray[Any]
    seconds: NDArray[Any]


class Runner:
    """Computes runs on one track. It traces each arm once, and counts what it trained and what it reused."""

    def __init__(
        self, track: Track, plan: Plan | None = None, store: Store | None = None, progress: Progress | None = None
    ) -> None:
        self.track, self.plan, self.store = track, plan or Plan(), store
        self.progress: Progress = progress or (lambda stage, done, total: None)
        self.source = Source(track)
        self.stage = "training"
        self.trained = self.reused = 0
        # A checksum of each array of the initial weights, for the lowest seed of each batch of runs.
        self.start_marks: dict[tuple[Trainer, int], NDArray[Any]] = {}
        self._trainers: dict[Any, Trainer] = {}
        self._jobs: dict[Any, Job] = {}
        self._stored: dict[str, dict[bytes, bytes]] = {}

    def train(self, arm: Arm, runs: Runs) -> Scores:
        """Train each `(setting, seed)`."""
        out, seconds = self._compute(arm, runs, "scores")
        return Scores(out["validation"], out["test"], out["curve"], seconds)

    def probe(self, arm: Arm, runs: Runs, probes: Sequence[Probe]) -> list[dict[str, NDArray[Any]]]:
        """Each probe's values as `[runs, (untrained, trained)]`. The runs are trained again: no weights are kept."""
        return self._compute(arm, runs, "probes", tuple(probes))[0]

    def weights(self, arm: Arm, runs: Runs) -> Any:
        """The scored variables of each run, stacked."""
        return self._compute(arm, runs, "weights")[0]

    def constant(self, arm: Arm, runs: Runs) -> NDArray[Any]:
        """The constant predictor's test score on each run's data."""
        return self._compute(arm, runs, "data")[0]["test"]

    def trainer(self, arm: Arm, setting: Mapping[str, Any]) -> Trainer:
        return self._trainer(arm, *arm.split(setting))

    def chunk(self, trainer: Trainer) -> int:
        return int(min(self._fixed_chunk(trainer) or trainer.widest, trainer.fits))

    def job(self, trainer: Trainer, kind: str, probes: tuple[Probe, ...] = ()) -> Job:
        if (trainer, kind, probes) not in self._jobs:
            last = trainer.probing(probes) if probes else trainer.constant() if kind == "data" else None
            self._jobs[trainer, kind, probes] = Job(trainer, kind, last)
        return self._jobs[trainer, kind, probes]

    def anticipate(self, job: Job) -> None:
        """Start compiling, in the background, a job that has never run."""
        if not self.plan.wide and not self._load(job)[1]:
            job.compile(Layout(self.chunk(job.trainer), self.plan.devices), wide=False)

    def _trainer(self, arm: Arm, floats: dict[str, Any], statics: dict[str, Any]) -> Trainer:
        key = (arm.build, tuple(floats), tuple((name, _identity(value)) for name, value in statics.items()))
        if key not in self._trainers:
            self._trainers[key] = Trainer(self.source, arm, floats, statics)
        return self._trainers[key]

    def _fixed_chunk(self, trainer: Trainer) -> int | None:
        return self.plan.fixed_chunk(trainer.flops / self.source.steps, size_of(self.source.own.outputs))

    def _compute(self, arm: Arm, runs: Runs, kind: str, probes: tuple[Probe, ...] = ()) -> tuple[Any, NDArray[Any]]:
        groups: dict[Trainer, list[tuple[int, int, list[float]]]] = defaultdict(list)
        splits = {id(setting): setting for setting, _ in runs}
        placed = {at: (self._trainer(arm, *split), split[0]) for at, s in splits.items() for split in [arm.split(s)]}
        for position, (setting, seed) in enumerate(runs):
            if not (isinstance(seed, Integral) and 0 <= seed < 2**63):
                raise JbenchError(f"A seed is a whole number from 0 to 2**63 - 1, not {seed!r}.")
            trainer, floats = placed[id(setting)]
            groups[trainer].append((seed, position, list(floats.values())))
        parts, positions, done = [], [], 0

        def advance(finished: int) -> None:
            nonlocal done
            done += finished
            self.progress(self.stage, done, len(runs))

        for trainer, group in groups.items():
            job = self.job(trainer, kind, probes)
            seeds, where, values = zip(*sorted(group), strict=True)
            records = np.zeros(len(group), _record_type(job))
            records["run"]["seed"], records["run"]["floats"] = seeds, values
            records = self._fill(job, records, advance)
            leaves = [records[name] for name in records.dtype.names or () if name.isdigit()]
            outputs = jax.tree.unflatten(jax.tree.structure(job.outputs), leaves)
            if kind == "scores":
                self.start_marks[trainer, seeds[0]] = outputs.pop("start")[0].copy()
            parts.append((outputs, records["seconds"]))
            positions += where
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[np.argsort(positions)], *parts)

    def _fill(self, job: Job, records: Records, advance: Callable[[int], None]) -> Records:
        """Complete each record, from the store or by computing it."""
        digest, stored = self._load(job)
        mine, missing = hosts.mine(records["run"]["seed"]), []
        for row in np.flatnonzero(mine):
            if found := stored.get(records["run"][row].tobytes()):
                records[row] = np.frombuffer(found, records.dtype)[0]
            else:
                missing.append(row)
        advance(len(records) - len(missing))
        records["fresh"] = False

        def finish(rows: NDArray[Any], chunk: Records) -> None:
            if digest and self.store:
                self.store.save(digest, chunk.tobytes())
                stored.update(_by_run(chunk))
            records[rows] = chunk
            records["fresh"][rows] = True

        todo = np.array(missing, int)
        while len(todo := todo[~records["fresh"][todo]]):
            try:
                self._dispatch(job, records, todo, finish, advance)
            except jax.errors.JaxRuntimeError as error:
                self._halve(job.trainer, error)
        records[~mine] = np.zeros(1, records.dtype)
        records = hosts.exchange(records)
        if job.trains:
            self.trained += int(records["fresh"].sum())
            self.reused += int((~records["fresh"]).sum())
        return records

    def _load(self, job: Job) -> tuple[str | None, dict[bytes, bytes]]:
        """Where the job's records are stored, if they are, and those that exist by their run."""
        if not self.store or job.kind == "weights" or not job.digest:
            return None, {}
        # Rounding differs between chunk sizes, so each size has its own results.
        digest, dtype = f"{job.digest[:40]}-{self._fixed_chunk(job.trainer) or 'wide'}", _record_type(job)
        if digest not in self._stored:
            whole = (chunk for chunk in self.store.load(digest) if len(chunk) % dtype.itemsize == 0)
            self._stored[digest] = _by_run(np.frombuffer(b"".join(whole), dtype))
        return digest, self._stored[digest]

    def _dispatch(
        self, job: Job, records: Records, todo: NDArray[Any], finish: Any, advance: Callable[[int], None]
    ) -> None:
        layout, call = self._compiled(job, len(todo))

        def compute(first: int) -> int:
            rows = todo[first : first + layout.width]
            runs = records["run"][np.pad(rows, (0, layout.width - len(rows)), "edge")]
            began, chunk = time.perf_counter(), records[rows]
            for i, leaf in enumerate(jax.tree.leaves(call(runs["seed"], np.ascontiguousarray(runs["floats"])))):
                chunk[str(i)] = np.asarray(leaf)[: len(rows)]
            chunk["seconds"] = (time.perf_counter() - began) / len(rows) / self.plan.workers
            finish(rows, chunk)
            return len(rows)

        pool = ThreadPoolExecutor(self.plan.workers, "jbench-run")
        try:
            # Every core has a chunk already. With threads of its own, LAPACK halves the speed of a Cayley map.
            with threadpool_limits(1, "blas"):
                for finished in pool.map(compute, range(0, len(todo), layout.width)):
                    advance(finished)
        finally:
            pool.shutdown(cancel_futures=True)

    def _compiled(self, job: Job, runs: int) -> tuple[Layout, Call]:
        trainer, plan = job.trainer, self.plan
        trainer.widest = max(trainer.widest, chunk_for(-(-runs // len(plan.devices))))
        while True:
            layout = Layout(self.chunk(trainer), plan.devices)
            call, programs = job.compile(layout, plan.wide)
            need = sum(program.memory() for program in programs)
            if self._fixed_chunk(trainer) or layout.chunk == 1 or need <= (room := plan.device_memory()):
                return layout, call
            trainer.fits = max(1, int(layout.chunk * min(0.9, room / need)))

    def _halve(self, trainer: Trainer, error: Exception) -> None:
        if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
            raise error
        if self.chunk(trainer) == 1:
            raise JbenchError("A single run does not fit in memory. Use a smaller model, batch or table.") from error
        trainer.fits = self.chunk(trainer) // 2


def sweep(runner: Runner, arm: Arm, settings: Sequence[Mapping[str, Any]], seeds: Sequence[int]) -> Scores:
    """Every setting on every seed."""
    if isinstance(settings, Mapping) or isinstance(seeds, Integral) or not len(settings) or not len(seeds):
        raise JbenchError("A sweep takes a list of settings (dicts) and a list of seeds (ints), neither empty.")
    seeds = np.asarray(seeds).tolist()
    scores = runner.train(arm, [(setting, seed) for setting in settings for seed in seeds])
    return Scores(*(array.reshape(len(settings), len(seeds), *array.shape[1:]) for array in scores))


def _record_type(job: Job) -> np.dtype[Any]:
    """One run's inputs and outputs as a flat record, which is also how the store and other hosts get them."""
    run = [("seed", "<i8"), ("floats", "<f4", (len(job.trainer.names),))]
    outputs = [(str(i), leaf.dtype, leaf.shape) for i, leaf in enumerate(jax.tree.leaves(job.outputs))]
    return np.dtype([("run", run), ("fresh", "?"), ("seconds", "<f4"), *outputs])


def _by_run(records: Records) -> dict[bytes, bytes]:
    data, size, run = records.tobytes(), records.dtype.itemsize, records.dtype["run"].itemsize
    return {data[at : at + run]: data[at : at + size] for at in range(0, len(data), size)}


def _identity(value: Any) -> Any:
    """Tells 1 from True, and lets a value that cannot be hashed stand for itself."""
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
