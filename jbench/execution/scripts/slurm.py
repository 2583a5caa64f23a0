"""Runs as SLURM jobs: what to ask for, when to submit again, and what the queue says of a job."""

import copy
import getpass
import math
import os
import re
import shlex
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from jbench.errors import JbenchError
from jbench.execution.scripts.outcomes import Order
from jbench.execution.scripts.processes import Stopped
from jbench.execution.scripts.queued import Queued, pause
from jbench.execution.scripts.remote import JobFolder, perform_as_job
from jbench.execution.waiting import RESUME, Notices, Poll, out_of_patience

_SQUEUE_SECONDS = 5.0, 120.0  # The first and the longest interval between two calls.
_RETRY_SECONDS = 0.5, 60.0  # The same for sbatch, when it refuses.
_COMMAND_SECONDS = 30.0
_SBATCH_SECONDS = 180.0  # sbatch itself tries again for two minutes when the controller is full.
_QUIET_SECONDS = 10.0  # A longer wait in the queue is announced.
_TRIES = 3  # For a refusal that is not known to pass.
_SPARE_MINUTES = 10  # For a job's start and the script's imports.

# What sbatch says when the controller is busy or away, or when the user has as many jobs as are allowed.
_PASSING = re.compile(
    r"timed out|unable to contact|temporarily|try again|connect|zero bytes|standby|communicat|submit\w*limit|maxsubmit",
    re.IGNORECASE,
)
# Why a job is pending, where it will never start, and where it starts only if somebody steps in.
_NEVER = re.compile(r"PartitionTimeLimit|PartitionConfig|NeverSatisfied|PerJob|QOSMin|NotAllowed")
_STUCK = re.compile(r"JobHeld|Partition|BadConstraints|Invalid")
# What a job that jbench runs in leaves for its children. The rest of SLURM_* would shape the srun of each new job.
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE")


class Slurm(Queued):
    def __init__(self, executor: Any, slots: int, folder: Path) -> None:
        super().__init__(copy.copy(executor), slots, folder)
        parameters = self._executor.parameters = dict(executor.parameters)
        flags = {
            name.replace("-", "_"): value for name, value in (parameters.get("additional_parameters") or {}).items()
        }
        given = {name: value for name, value in (parameters | flags).items() if value is not None}
        self._time, self._use_srun = given.get("time"), given.get("use_srun", True)
        self._clusters = [f"--clusters={given[name]}" for name in ("cluster", "clusters") if name in given]
        # submitit always asks for a warning before the end, which SLURM sends to every process, and which kills them.
        # This one goes to the batch shell alone, and is ignored.
        parameters["additional_parameters"] = {"signal": "B:URG@1"} | flags
        if "cpus_per_task" in given:  # In SLURM 22.05 and 23.02, srun does not inherit it.
            inherited = f"--cpus-per-task={given['cpus_per_task']}"
            parameters["srun_args"] = [inherited, *(parameters.get("srun_args") or ())]
        self._setup, self._sbatch = list(parameters.get("setup") or ()), executor._make_submission_command
        self._overriding = _overriding(given)
        self._executor._make_submission_command = self._call_sbatch
        self._queue = Poll(self._list_jobs, *_SQUEUE_SECONDS)
        self._notices = Notices()
        self._refused_since: float | None = None

    def _submit(self, order: Order, folder: JobFolder, stopped: Stopped) -> Any:
        """A refusal is final only when none of the experiment's jobs is left, since each that ends makes room."""
        self._ask_for_time(order)
        # So jbench hears at once of a job that ends without a report, as when its Python does not start.
        farewell = f"touch {shlex.quote(str(folder.ended))} 2>/dev/null"
        self._executor.parameters["setup"] = [f"trap {shlex.quote(farewell)} EXIT", *self._setup]
        delay, tries = _RETRY_SECONDS[0], 0
        while True:
            try:
                job = self._executor.submit(perform_as_job, order.to_json(), str(folder.path))
            except Exception as error:
                refusal, tries = str(error).strip(), tries + 1
            else:
                self._refused_since = None
                return job
            cause, queued = f"The cluster refused a job: {refusal}", len(self._jobs)
            if queued or self._refused_since is None:
                self._refused_since = time.monotonic()
            if queued:
                self._notices.say("full", f"{cause}\nTrying again as the experiment's other jobs end.")
                tries = 0
            elif _may_pass(refusal):
                if time.monotonic() - self._refused_since > self._patience:
                    raise out_of_patience(cause)
                self._notices.say("busy", f"{cause}\nTrying again for up to {self._patience / 60:g} minutes.")
            elif tries >= _TRIES or time.monotonic() - self._refused_since > _RETRY_SECONDS[0] * (2**_TRIES - 1):
                raise JbenchError(cause)
            end = time.monotonic() + delay
            while time.monotonic() < end and len(self._jobs) == queued:
                pause(_RETRY_SECONDS[0], stopped)
            delay = min(2 * delay, _RETRY_SECONDS[1]) if len(self._jobs) == queued else _RETRY_SECONDS[0]

    def _call_sbatch(self, script: Path) -> list[str]:
        """submitit would call it with no time limit, and print each refusal. It is left to read the answer."""
        return ["echo", _call(self._sbatch(script), self._overriding, _SBATCH_SECONDS)]

    def _ask_for_time(self, order: Order) -> None:
        if self._time is None:
            # submitit would ask for 5 minutes. With None, the partition's default holds.
            needed = math.ceil(order.time_limit / 60) + _SPARE_MINUTES if order.time_limit else None
            self._executor.parameters["time"] = needed
        elif order.time_limit and order.time_limit / 60 > _minutes(str(self._time)):
            self._notices.say(
                "time",
                f"A run may take {order.time_limit / 60:g} minutes under --time-limit, and SLURM ends its job after "
                f"time={self._time}. Leave time out, and it follows the limit at each budget.",
            )
        elif not order.time_limit and order.budget > 1:
            self._notices.say(
                "time",
                f"SLURM's time={self._time} holds at every budget, also at {order.budget:g}. If that is too short, "
                "give --time-limit in its place, which grows with the budget.",
            )

    def _cancel(self, job: Any) -> None:
        try:
            _call(["scancel", *self._clusters, job.job_id], self._overriding, _COMMAND_SECONDS)
        except OSError as error:
            self._notices.say("scancel", f"Job {job.job_id} was not cancelled, and ends when it next runs. {error}")

    def _has_left(self, job: Any, submitted: float) -> bool:
        """Asks squeue. submitit asks sacct, and waits for ever where there is no accounting."""
        state, reason = self._standing(job, submitted)
        # A job is held if its node failed to launch it, and it can be completing for days on a node that hangs.
        left = state in ("gone", "CG") or "requeued" in reason
        if left:
            self._notices.say("left", f"Job {job.job_id} is over, by squeue. Waiting a moment for its result to show.")
        return left

    def _trouble(self, job: Any, submitted: float) -> str:
        if self._queue.failure:
            trouble = (
                f"squeue fails, so jbench cannot tell a job that waits from one that was lost. {self._queue.failure}"
            )
            self._notices.say("squeue", trouble)
            return trouble
        state, reason = self._standing(job, submitted)
        if state != "PD":
            return ""
        pending = f"Job {job.job_id} waits in SLURM's queue, for the reason {reason}."
        if _NEVER.search(reason):
            raise JbenchError(
                f"{pending} It will never start: change the options after slurm:, such as time or partition. {RESUME}"
            )
        stuck = _STUCK.search(reason)
        if stuck or (self._queue.latest and self._queue.latest[0] - submitted > _QUIET_SECONDS):
            self._notices.say(reason, pending)
        return pending if stuck else ""

    def _tasks(self, reported: int) -> int:
        return reported if self._use_srun else 1

    def _standing(self, job: Any, submitted: float) -> tuple[str, str]:
        """The job's state and its reason. Both are empty until squeue has answered since it was submitted."""
        self._queue.refresh()
        asked, jobs = self._queue.latest or (-math.inf, {})
        return jobs.get(job.job_id, ("gone", "")) if asked > submitted else ("", "")

    def _list_jobs(self) -> dict[str, tuple[str, str]]:
        flags = [f"--user={getpass.getuser()}", "--all", "--noheader", "--format=%i|%t|%r", *self._clusters]
        jobs = {}
        for line in _call(["squeue", *flags], self._overriding, _COMMAND_SECONDS).splitlines():
            number, _, rest = line.strip().partition("|")
            state, _, reason = rest.partition("|")
            jobs[number] = state, reason
        return jobs


def _call(words: list[str], without: list[str], seconds: float) -> str:
    """In a session of its own, so that Ctrl-C does not come between a job and its number."""
    environment = {name: value for name, value in os.environ.items() if name not in without}
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=seconds,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{words[0]} timed out after {seconds:g} s.") from None
    if done.returncode:
        raise OSError(done.stderr.strip() or f"{words[0]} exited with the status {done.returncode}.")
    return done.stdout


def _may_pass(refusal: str) -> bool:
    """A full queue and a job that is too large break the same "policy". Only newer versions name the limit."""
    unnamed_limit = "job submit limit" in refusal and not re.search(r"(QOS|Assoc)[A-Z]", refusal)
    return unnamed_limit or bool(_PASSING.search(refusal))


def _overriding(given: dict[str, Any]) -> list[str]:
    """The environment variables that would override what a job asks for, or hide it from squeue and scancel."""
    aliases = {"time": "timelimit", "mem": "mem_per_node"}
    flags = {f"SBATCH_{aliases.get(name, name).upper()}" for name in (*given, "signal", "wait", "array_inx")}
    prefixes = ("SQUEUE_", "SCANCEL_", *(("SLURM_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()))
    return [name for name in os.environ if name in flags or (name.startswith(prefixes) and name not in _SETTINGS)]


def _minutes(written: str) -> float:
    """Of sbatch's forms M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Zero and "unlimited" are no limit."""
    days, _, clock = written.rpartition("-")
    with suppress(ValueError):
        parts = [float(part) for part in clock.split(":")]
        units = (60, 1, 1 / 60) if days or len(parts) == 3 else (1, 1 / 60)
        return 1440 * float(days or 0) + sum(unit * part for unit, part in zip(units, parts, strict=False)) or math.inf
    return math.inf
