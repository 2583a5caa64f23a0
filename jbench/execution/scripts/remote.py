"""What runs where an executor put it: `perform` watches the script from a process beside it.

So a crash or a time limit is the script's own outcome, and an executor's error always means that the job was lost.
"""

import getpass
import itertools
import json
import signal
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from filelock import BaseFileLock, FileLock, Timeout

from jbench.execution.scripts.outcomes import Order, Outcome
from jbench.execution.scripts.processes import Cancelled, Stopped, Worker, visible_gpus
from jbench.files import write_atomically

_IDLE_SECONDS = 2.0
_BEAT_SECONDS = 20.0


class JobFolder(NamedTuple):
    """The files through which a job and jbench speak, so that submitit's result is never waited for, or unpickled."""

    path: Path

    @property
    def stop(self) -> Path:
        return self.path / "stop"

    @property
    def pulse(self) -> Path:
        return self.path / "pulse"

    @property
    def ended(self) -> Path:
        return self.path / "ended"

    def report(self, task: int, tasks: int, outcome: Outcome) -> None:
        write_atomically(self.path / f"{task}-{tasks}.outcome", outcome.to_json())

    def reports(self) -> tuple[dict[int, Outcome], int]:
        """The outcome of each task that has ended, and the number of tasks."""
        found, tasks = {}, 1
        for file in self.path.glob("*.outcome"):
            task, tasks = map(int, file.stem.split("-"))
            found[task] = Outcome(**json.loads(file.read_bytes()))
        return found, tasks

    def last_beat(self) -> float | None:
        """By the file system's clock, so only a change means anything."""
        try:
            return self.pulse.stat().st_mtime
        except OSError:
            return None


class _Hired(Worker):
    """A worker for one `digest`. If it is given `gpus`, it holds the least used of them for as long as it lives."""

    def __init__(self, digest: str, gpus: list[str]) -> None:
        self.digest = digest
        self._claim: BaseFileLock | None = None
        environment: dict[str, str] = {}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"], self._claim = _claim_gpu(gpus)
        super().__init__(environment)

    def close(self, grace: float = 0) -> None:
        super().close(grace)
        if self._claim:
            self._claim.release()


_idle: set[_Hired] = set()  # The workers that wait for a next run.
_hiring = threading.Lock()


def perform(order_json: str, stop_file: str, one_gpu: bool) -> str:
    """Run one order, unless `stop_file` appears: no executor can stop a running task."""
    return _perform(Order(**json.loads(order_json)), Path(stop_file).exists, one_gpu).to_json()


def perform_as_job(order_json: str, path: str) -> None:
    """Run one order as one task of a submitit job."""
    from submitit import JobEnvironment

    order, folder, job = Order(**json.loads(order_json)), JobFolder(Path(path)), JobEnvironment()
    if job.global_rank:
        order = replace(order, log=str(Path(order.log).with_suffix(f".task{job.global_rank}.log")))
    terminated, next_beat = False, 0.0

    def terminate(*_: object) -> None:
        nonlocal terminated
        terminated = True

    def stopped() -> bool:
        nonlocal next_beat
        if time.monotonic() > next_beat:
            next_beat = time.monotonic() + _BEAT_SECONDS
            with suppress(OSError):
                folder.pulse.touch()
        return terminated or folder.stop.exists()

    if threading.current_thread() is threading.main_thread():
        # submitit ignores SIGTERM. A script that ends early on it would then pass a half-trained score for a result.
        signal.signal(signal.SIGTERM, terminate)
        for warning in (signal.SIGUSR1, signal.SIGUSR2):  # The run may still end in time.
            signal.signal(warning, lambda *_: None)
    outcome = _perform(order, stopped, one_gpu=False)
    if terminated:
        outcome = Outcome("lost", error="Its job was ended by SIGTERM.")
    folder.report(job.global_rank, job.num_tasks, outcome)


def _perform(order: Order, stopped: Stopped, one_gpu: bool) -> Outcome:
    if stopped():
        return Outcome("lost")
    worker = _hire(order.digest, one_gpu)
    try:
        outcome = worker.run(order, stopped)
    except BaseException as error:
        worker.close()
        if isinstance(error, Cancelled):
            return Outcome("lost")
        raise
    with _hiring:
        _idle.add(worker)
    timer = threading.Timer(_IDLE_SECONDS, _retire, [worker])
    timer.daemon = True
    timer.start()
    return outcome


def _hire(digest: str, one_gpu: bool) -> _Hired:
    with _hiring:
        for worker in _idle:
            if worker.digest == digest and worker.alive:
                _idle.remove(worker)
                return worker
        gpus = visible_gpus()
        while gpus and _idle:  # An idle worker would keep its GPU, and its share of the memory.
            _idle.pop().close()
        return _Hired(digest, gpus if one_gpu and len(gpus) > 1 else [])


def _retire(worker: _Hired) -> None:
    with _hiring:
        if worker in _idle:
            _idle.remove(worker)
            worker.close()


def _claim_gpu(gpus: list[str]) -> tuple[str, BaseFileLock]:
    """The executor's processes on a host know nothing of each other, so they share its GPUs out by file locks."""
    folder = Path(tempfile.gettempdir()) / f"jbench-gpus-{getpass.getuser()}"
    for others in itertools.count():
        for gpu in gpus:
            claim = FileLock(folder / f"{quote(gpu, safe='')}.{others}", thread_local=False)
            with suppress(Timeout):
                claim.acquire(blocking=False)
                return gpu, claim
    raise AssertionError
