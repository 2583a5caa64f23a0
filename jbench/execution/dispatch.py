"""Computing a job's runs in chunks, as the plan lays them out."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from jbench.errors import JbenchError
from jbench.execution.plans import MAX_CHUNK, Plan, chunk_for
from jbench.execution.segments import Segments
from jbench.execution.store import Checkpoint
from jbench.spec.arm import Arm
from jbench.xla.programs import Chunking

Records = NDArray[Any]
_PROGRESS_SECONDS = 0.25
_PACE_SECONDS = 8  # Until then, a run's time has gone mostly into its data and first weights, and not into steps.
# A grid's arms compile and plan their waves together. They take turns on an accelerator, so that each is timed alone.
_ACCELERATOR = threading.Lock()


class Traceable(Protocol):
    """An arm at one choice of its static values. Its runs differ in their seed and in the floats of these names."""

    arm: Arm
    float_names: list[str]
    steps: int
    owns_devices: bool  # Its runs then go one at a time, and are not spread over the devices.

    def fixed_chunk(self, plan: Plan) -> int | None:
        """Its chunk size under this plan, or None where that follows the number of runs and the memory."""


class AnyJob(Protocol):
    """A pytree of `outputs` for each run. `digest` hashes the code and data behind them, where that can be done."""

    kind: str
    trains: bool
    is_segmented: bool
    arm: Any

    @property
    def outputs(self) -> Any: ...

    @property
    def digest(self) -> str | None: ...

    def compile(self, chunking: Chunking, wide: bool) -> "AnyCompiledJob":
        """Start compiling in the background."""


class AnyCompiledJob(Protocol):
    job: Any
    chunking: Chunking

    def __call__(self, seeds: NDArray[Any], floats: NDArray[Any], segments: Segments) -> Any:
        """The outputs of one chunk of runs."""

    def memory(self) -> int:
        """The bytes that one call needs on each device. This waits for the compiler."""


class Hooks(NamedTuple):
    """How a dispatcher reports back.

    Attributes:
        save: Takes the records of a finished chunk.
        progress: Takes the number of these runs that are done. A run in progress counts as a fraction.
        checkpoint: Gives the checkpoint of the chunk with this name, or None where none is kept.
    """

    save: Callable[[Records], None]
    progress: Callable[[float], None]
    checkpoint: Callable[[str], Checkpoint | None]


def record_type(job: AnyJob) -> np.dtype[Any]:
    """One run's inputs and outputs as a flat record, which is also how the store and other hosts get them."""
    run = [("seed", "<i8"), ("floats", "<f4", (len(job.arm.float_names),))]
    outputs = [(str(i), leaf.dtype, leaf.shape) for i, leaf in enumerate(jax.tree.leaves(job.outputs))]
    return np.dtype([("run", run), ("fresh", "?"), ("seconds", "<f4"), ("width", "<i4"), *outputs])


def outputs_of(job: AnyJob, records: Records) -> Any:
    tree: Any = jax.tree.structure(job.outputs)
    return jax.tree.unflatten(tree, [records[str(i)] for i in range(tree.num_leaves)])


class Dispatcher:
    """Chooses each arm's chunk size, and keeps the devices busy. `checkpoint` is in seconds."""

    def __init__(self, plan: Plan, checkpoint: float) -> None:
        self.plan, self.checkpoint = plan, checkpoint
        # From the runs in progress, the time that one of each arm adds.
        self.seconds_a_run: dict[Traceable, float] = {}
        self._chunks: dict[Traceable, list[int]] = defaultdict(list)
        self._fitting: dict[Traceable, int] = {}

    def fixed_chunk(self, arm: Traceable) -> int | None:
        return arm.fixed_chunk(self.plan)

    def chunking(self, arm: Traceable, chunk: int | None = None) -> Chunking:
        """The plan's own chunk size, or else this one or the largest so far, as far as memory allows."""
        wanted = self.fixed_chunk(arm) or chunk or max(self._chunks[arm], default=1)
        return Chunking(
            min(wanted, self._fitting.get(arm, MAX_CHUNK)), self.plan.devices[: 1 if arm.owns_devices else None]
        )

    def compute(self, job: AnyJob, records: Records, todo: NDArray[Any], hooks: Hooks) -> None:
        """Fill in the `todo` rows, and mark them fresh. Running out of memory halves the chunk."""
        while len(left := todo[~records["fresh"][todo]]):
            try:
                compiled = self._compiled(job, len(left))
                with _ACCELERATOR if self.plan.wide else nullcontext():
                    self._in_chunks(compiled, records, left, hooks, done=len(todo) - len(left))
            except (jax.errors.JaxRuntimeError, ValueError) as error:  # A program's later calls raise the second.
                if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
                    raise
                if (chunk := self._chunking_for(job.arm, len(left)).chunk) == 1:
                    raise JbenchError(
                        "One run does not fit in memory. Use a smaller model, batch or table, or --precision bfloat16. "
                        "A transformer needs far less with --set track.remat=True."
                    ) from error
                self._fitting[job.arm] = chunk // 2

    def _in_chunks(
        self, compiled: AnyCompiledJob, records: Records, todo: NDArray[Any], hooks: Hooks, done: int
    ) -> None:
        hooks.progress(done)  # It raises if the experiment has ended meanwhile.
        job, width = compiled.job, compiled.chunking.width
        chunks = [todo[first : first + width] for first in range(0, len(todo), width)]
        in_flight = 1 if job.arm.owns_devices else min(self.plan.workers_for(compiled.memory()), len(chunks))
        x64, stop = jax.config.values["jax_enable_x64"], threading.Event()
        running: dict[Segments, int] = {}

        def compute(rows: NDArray[Any]) -> int:
            runs, chunk = records["run"][np.pad(rows, (0, width - len(rows)), "edge")], records[rows]
            checkpoint = hooks.checkpoint(hashlib.sha256(runs.tobytes()).hexdigest()[:32]) if job.is_segmented else None
            segments = Segments(checkpoint, self.checkpoint, stop)
            running[segments] = len(rows)
            with jax.enable_x64(x64):  # The caller's setting belongs to the caller's thread.
                outputs = compiled(runs["seed"], np.ascontiguousarray(runs["floats"]), segments)
            for i, leaf in enumerate(jax.tree.leaves(outputs)):
                chunk[str(i)] = np.asarray(leaf)[: len(rows)]
            # The rows that pad a chunk take their time too, so a run's seconds do not depend on how full it was.
            chunk["seconds"], chunk["width"] = segments.seconds / width / in_flight, width
            chunk["fresh"] = True
            hooks.save(chunk)
            if checkpoint:
                checkpoint.remove()
            records[rows] = chunk
            del running[segments]
            return len(rows)

        pool = ThreadPoolExecutor(in_flight, "jbench-run")
        waiting, pending, shown = iter(chunks), set[Any](), 0.0
        try:
            # Every core has a chunk already. With threads of its own, LAPACK halves the speed of a Cayley map.
            with threadpool_limits(1, "blas"):
                while True:
                    pending |= {pool.submit(compute, rows) for rows in islice(waiting, 2 * in_flight - len(pending))}
                    if not pending:
                        break
                    finished, pending = wait(pending, _PROGRESS_SECONDS, FIRST_COMPLETED)
                    done += sum(future.result() for future in finished)
                    shown = max(shown, done + self._in_progress(job.arm, running.copy()))
                    hooks.progress(shown)
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)

    def _in_progress(self, arm: Traceable, running: dict[Segments, int]) -> float:
        """How many runs the steps of these unfinished chunks add up to."""
        runs = sum(n * segments.step / arm.steps for segments, n in running.items())
        if runs and (seconds := max(segments.seconds for segments in running)) > _PACE_SECONDS:
            self.seconds_a_run[arm] = seconds / runs
        return runs

    def _chunking_for(self, arm: Traceable, runs: int) -> Chunking:
        chunk = chunk_for(-(-runs // len(self.plan.devices)), self._chunks[arm], self._fitting.get(arm, MAX_CHUNK))
        return self.chunking(arm, chunk)

    def _compiled(self, job: AnyJob, runs: int) -> AnyCompiledJob:
        arm, plan = job.arm, self.plan
        while True:
            chunking = self._chunking_for(arm, runs)
            compiled = job.compile(chunking, plan.wide)
            need = compiled.memory()
            if self.fixed_chunk(arm) or chunking.chunk == 1 or need <= (room := plan.device_memory()):
                if chunking.chunk not in self._chunks[arm]:
                    self._chunks[arm].append(chunking.chunk)
                return compiled
            self._fitting[arm] = max(1, int(chunking.chunk * min(0.9, room / need)))
