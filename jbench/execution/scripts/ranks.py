"""Crashes that are no fault of a script's. A launcher such as torchrun exits with 1 whatever ended its ranks."""

import os
import re
from contextlib import suppress
from dataclasses import replace

from jbench.execution.scripts.outcomes import Outcome

_READ_BYTES = 2**14  # torchrun lists each rank that failed, in some 300 bytes.

# A launcher ends the other ranks itself when one has crashed, with SIGTERM. So SIGKILL counts for any rank,
_KILLED = re.compile(
    "|".join(
        [
            r"exitcode *: -9\b",  # torchrun, and accelerate with several GPUs
            r"died with <Signals\.SIGKILL",  # subprocess.run, and accelerate with one
            r"terminated with signal SIGKILL",  # torch.multiprocessing.spawn
            r"exits with return code = -9\b",  # DeepSpeed
            r"PID \d+ terminated with code -9\b",  # Lightning
            r"exited on signal 9\b|Killed \(signal 9\)",  # Open MPI and MPICH
            r"task \d+: (Killed|Out Of Memory)",  # srun
            r"is killed by signal: Killed",  # a DataLoader's worker
            r"SIGKILL\(-9\)",  # joblib
            r"\*\*\* \[.*\] (Killed|Error 137)",  # make
        ]
    )
)
# and SIGTERM, SIGINT and SIGHUP only where they are named as the cause.
_LOST = re.compile(
    r"Root Cause.*\n(.*\n){1,5}? *exitcode *: -(15|2|1)\b"
    r"|SignalException: Process \d+ got signal"
    r"|(died with <Signals\.|terminated with signal )SIG(TERM|INT|HUP)"
)
_PORT_TAKEN = re.compile(r"(DistNetworkError|RuntimeError): The server socket has failed to listen.*in use")


def reconsidered(outcome: Outcome, log: str) -> Outcome:
    """A crash as "killed" or "lost", which run again, if the end of its log shows that it came from outside."""
    if outcome.kind != "crashed":
        return outcome
    end = ""
    with suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - _READ_BYTES))
        end = file.read().decode(errors="replace")
    if _PORT_TAKEN.search(end):
        advice = "Its port is taken, probably by another run. Give each run its own, as torchrun --standalone does."
        return replace(outcome, kind="lost", error=f"{outcome.error}\n{advice}")
    if _KILLED.search(end):
        return replace(outcome, kind="killed", error=f"{outcome.error}\nOne of its processes was ended by SIGKILL.")
    if _LOST.search(end):
        return replace(outcome, kind="lost", error=f"{outcome.error}\nOne of its processes was stopped by a signal.")
    return outcome
