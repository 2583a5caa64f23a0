"""Runs through submitit, a job for each. Arrays would submit faster, but SLURM does not say when it has lost a task."""

import math
import shutil
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jbench.errors import JbenchError
from jbench.execution.children import POLL_SECONDS
from jbench.execution.scripts.outcomes import Order, Outcome
from jbench.execution.scripts.processes import Cancelled, Stopped
from jbench.execution.scripts.remote import JobFolder, perform_as_job
from jbench.execution.waiting import out_of_patience, patience
from jbench.files import write_atomically

_FILE_SYSTEM_LAG = 30.0  # How long another machine's file may take to show here.
_AFTER_FAILURE = 5.0  # When one task has failed, how long the others get to say why. They may wait for it for ever.
_AFTER_RESULT = 60.0  # When task 0 has ended well, how long the others get to end.
# One task's failure brings the others down. Of these, the earlier is the likelier cause.
_FAILURES = ("refused", "lost", "killed", "timed out", "crashed")


class Queued:
    """Any submitit executor. SLURM's has a subclass."""

    def __init__(self, executor: Any, slots: int, folder: Path) -> None:
        self.slots = slots
        self._executor, self._folder, self._patience = executor, folder, patience()
        self._submitting = threading.Lock()
        self._jobs: set[str] = set()  # Those that were submitted and have not ended.

    def run(self, order: Order, stopped: Stopped) -> Outcome:
        folder = JobFolder(self._folder / uuid.uuid4().hex)
        with self._submitting:
            if stopped():
                raise Cancelled
            write_atomically(folder.pulse, "", durable=False)
            job = self._submit(order, folder, stopped)
            self._jobs.add(job.job_id)
        over = False
        try:
            reports, over = self._wait(job, folder, stopped)
        finally:
            self._jobs.discard(job.job_id)
            if over:
                shutil.rmtree(folder.path, ignore_errors=True)
            else:
                with suppress(JbenchError):
                    write_atomically(folder.stop, "", durable=False)
                self._cancel(job)
        outcome = _of_all_tasks(reports)
        if outcome.kind == "lost":
            return replace(outcome, error=f"{outcome.error}\n{_last_words(job)}".strip())
        return outcome

    def close(self) -> None:
        """Each run has cancelled its own job."""

    def _submit(self, order: Order, folder: JobFolder, stopped: Stopped) -> Any:
        try:
            return self._executor.submit(perform_as_job, order.to_json(), str(folder.path))
        except Exception as error:
            raise JbenchError(f"The cluster refused a job: {str(error).strip()}") from None

    def _cancel(self, job: Any) -> None:
        job.cancel(check=False)

    def _has_left(self, job: Any, submitted: float) -> bool:
        return bool(job.done())

    def _trouble(self, job: Any, submitted: float) -> str:
        """Why the job may never end, or nothing if all is well."""
        return ""

    def _tasks(self, reported: int) -> int:
        return reported

    def _wait(self, job: Any, folder: JobFolder, stopped: Stopped) -> tuple[dict[int, Outcome], bool]:
        """What the job's tasks reported, and whether the job is over without being cancelled."""
        submitted = well = time.monotonic()
        deadline, beat = math.inf, folder.last_beat()
        while True:
            reports, tasks = folder.reports()
            kinds, now = {outcome.kind for outcome in reports.values()}, time.monotonic()
            if len(reports) >= self._tasks(tasks):
                return reports, "lost" not in kinds  # SLURM may requeue a lost job, which is submitted anew.
            if now > deadline:
                return reports, False
            if kinds.intersection(_FAILURES) or folder.ended.exists():
                deadline = min(deadline, now + _AFTER_FAILURE)
            elif 0 in reports:
                deadline = min(deadline, now + _AFTER_RESULT)
            if self._has_left(job, submitted):
                deadline = min(deadline, now + _FILE_SYSTEM_LAG)
            trouble, last_beat = self._trouble(job, submitted), folder.last_beat()
            if not trouble or last_beat != beat:
                well, beat = now, last_beat
            elif now - well > self._patience:
                raise out_of_patience(trouble)
            pause(min(POLL_SECONDS + (now - submitted) / 50, 5.0), stopped)  # Shared file systems dislike polling.


def pause(seconds: float, stopped: Stopped) -> None:
    end = time.monotonic() + seconds
    while not stopped():
        if time.monotonic() >= end:
            return
        time.sleep(POLL_SECONDS)
    raise Cancelled


def _of_all_tasks(reports: dict[int, Outcome]) -> Outcome:
    """Task 0 gives the result, since the others see only their shards. A failure of any task is the run's."""
    for kind in _FAILURES:
        for task, outcome in sorted(reports.items()):
            if outcome.kind == kind:
                return replace(outcome, error=f"{outcome.error} That was task {task}.") if task else outcome
    return reports.get(0, Outcome("lost"))


def _last_words(job: Any) -> str:
    for path in (job.paths.stderr, job.paths.stdout):
        with suppress(OSError), path.open(errors="replace") as file:
            return f"{''.join(deque(file, 8)).strip()}\nSee {path}"
    return f"Job {job.job_id} wrote no log. It never started, or its node cannot write to {job.paths.folder}."
