"""Runs on this machine: worker processes, each with a GPU of its own where there are several."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

from jbench.errors import JbenchError
from jbench.execution.scripts import outcomes
from jbench.execution.scripts.leftovers import kill_tree
from jbench.execution.scripts.outcomes import Order, Outcome
from jbench.execution.scripts.worker import LOADED, SPENT

POLL_SECONDS = 0.1
_LOADING_SECONDS = 600.0  # Under a time limit, the least that a script's imports are given.
_DRIVER_SECONDS = 30.0  # A GPU's driver that hangs holds nvidia-smi, and a killed process too.
# Whether the run is no longer wanted.
Stopped = Callable[[], bool]

# The worker takes its parent's path, so that it finds this same jbench, and no module in the current folder.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from jbench.execution.scripts.worker import serve; serve()"
)


class Cancelled(BaseException):
    """The experiment was stopped. Like KeyboardInterrupt, it is not an error for anything to handle."""


class Worker:
    """One worker process, which runs one script at a time. A function's imports are paid for once."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        path = [*filter(None, sys.path), str(Path(__file__).parents[3])]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
            text=True,
            start_new_session=True,
        )
        self._answers: SimpleQueue[str] = SimpleQueue()
        self._closed = False
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    @property
    def alive(self) -> bool:
        return not self._closed and self._process.poll() is None

    def run(self, order: Order, stopped: Stopped) -> Outcome:
        """The time limit counts from when the script is loaded."""
        with suppress(BrokenPipeError):
            print(order.to_json(), file=self._process.stdin, flush=True)
        sent, began, spent = time.perf_counter(), None, False
        answer: str | None
        while True:
            try:
                answer = self._answers.get(timeout=POLL_SECONDS)
            except Empty:
                # A forked data loader may hold the pipe open after the worker has died.
                answer = None if self.alive else ""
            seconds = 0.0 if began is None else time.perf_counter() - began
            if stopped():
                self.close()
                raise Cancelled
            if answer == f"{LOADED}\n":
                began = time.perf_counter()
            elif answer == f"{SPENT}\n":
                spent = True
            elif answer and answer.endswith("\n"):
                outcome = Outcome(**json.loads(answer))
                if spent or outcome.kind not in ("finished", "no result"):
                    self.close()  # After an error a GPU may be unusable, or full, and children may be left.
                return outcome
            elif answer is not None:
                return replace(self._died(order), seconds=time.perf_counter() - sent)
            elif order.time_limit and seconds > order.time_limit:
                self.close()
                return Outcome("timed out", error=f"It ran past {order.time_limit:g} s.", seconds=order.time_limit)
            elif (
                order.time_limit and not began and time.perf_counter() - sent > max(order.time_limit, _LOADING_SECONDS)
            ):
                self.close()
                return Outcome("refused", error=f"Its imports did not end in {time.perf_counter() - sent:.0f} s.")

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        kill_tree(self._process.pid)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DRIVER_SECONDS)
        if self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.close()

    def _died(self, order: Order) -> Outcome:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.close()
        if self._process.returncode:
            return outcomes.exited(self._process.returncode, order.log)
        return Outcome("no result", error="It ended its process before it returned.")

    def _listen(self, stream: IO[str]) -> None:
        with stream:
            for line in stream:
                self._answers.put(line)
        self._answers.put("")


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
