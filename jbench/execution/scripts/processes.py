"""Runs on this machine: worker processes, each with a GPU of its own where there are several."""

import math
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from queue import SimpleQueue

from jbench.errors import JbenchError
from jbench.execution.children import IMPORT_SECONDS, POLL_SECONDS, Child, Died
from jbench.execution.scripts import outcomes
from jbench.execution.scripts.outcomes import Order, Outcome
from jbench.execution.scripts.worker import LOADED, SPENT

_DRIVER_SECONDS = 30.0
# Whether the run is no longer wanted.
Stopped = Callable[[], bool]


class Cancelled(BaseException):
    """The experiment was stopped. Like KeyboardInterrupt, it is not an error for anything to handle."""


class Worker(Child):
    """One worker process, which runs one script at a time. A function's imports are paid for once."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        super().__init__("jbench.execution.scripts.worker", own_session=True, environment=environment)

    def run(self, order: Order, stopped: Stopped) -> Outcome:
        """The time limit counts from when the script is loaded."""
        self.send(vars(order))
        sent, limit = time.perf_counter(), order.time_limit or math.inf
        loading = max(limit, IMPORT_SECONDS)
        deadline, late = sent + loading, Outcome("refused", error=f"Its imports did not end in {loading:g} s.")
        spent = False
        while not stopped():
            try:
                message = self.receive(POLL_SECONDS)
            except Died as death:
                return replace(_died(death.status, order), seconds=time.perf_counter() - sent)
            if isinstance(message, dict):
                outcome = Outcome(**message)
                if spent or outcome.kind not in ("finished", "no result"):
                    self.close()  # After an error a GPU may be unusable, or full, and children may be left.
                return outcome
            if message == LOADED:
                deadline = time.perf_counter() + limit
                late = Outcome("timed out", error=f"It ran past {limit:g} s.", seconds=limit)
            elif message == SPENT:
                deadline, spent = math.inf, True  # The run has ended, and its helpers get a moment to do so.
            elif time.perf_counter() > deadline:
                self.close()
                return late
        self.close()
        raise Cancelled


def _died(status: int, order: Order) -> Outcome:
    if status:
        return outcomes.exited(status, order.log)
    return Outcome("no result", error="It ended its process before it returned.")


class Processes:
    """Runs up to `slots` scripts at once. By default that is one, or one for each GPU."""

    def __init__(self, jobs: int | None) -> None:
        self._gpus = visible_gpus()
        self.slots = jobs or max(len(self._gpus), 1)
        # Each slot keeps a worker for each function, and one for all commands.
        self._workers: list[dict[str, Worker]] = [{} for _ in range(self.slots)]
        self._free: SimpleQueue[int] = SimpleQueue()
        for slot in range(self.slots):
            self._free.put(slot)

    def run(self, order: Order, stopped: Stopped) -> Outcome:
        slot = self._free.get()
        try:
            return self._worker(slot, order.digest).run(order, stopped)
        finally:
            self._free.put(slot)

    def close(self) -> None:
        for workers in self._workers:
            for worker in list(workers.values()):
                worker.close()

    def _worker(self, slot: int, digest: str) -> Worker:
        workers = self._workers[slot]
        if digest in workers and workers[digest].alive:
            return workers[digest]
        for other, worker in workers.items():
            if other == digest or self._gpus:  # An idle worker would keep its share of the GPU's memory.
                worker.close()
        environment = {}
        if self.slots > 1 and len(self._gpus) > 1:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpus[slot % len(self._gpus)]
        workers[digest] = Worker(environment)
        return workers[digest]


def visible_gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",")]
        return [name for name in names if name not in ("", "-1", "NoDevFiles")]
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_SECONDS)
    except subprocess.TimeoutExpired:
        raise JbenchError(
            f"nvidia-smi gave no answer in {_DRIVER_SECONDS:g} s. Name the GPUs to use in CUDA_VISIBLE_DEVICES."
        ) from None
    return listed.stdout.split() if listed.returncode == 0 else []
