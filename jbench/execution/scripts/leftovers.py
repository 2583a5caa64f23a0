"""The processes that a run starts and leaves behind. psutil is imported only when there are any."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import Any

_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2.0
# What a library starts once in a process, and counts on in the function's next run.
_SERVICES = re.compile(r"resource_tracker|forkserver|loky|compile_worker|torch_shm_manager|wandb-core")


def adopt_orphans() -> None:
    """On Linux, a process whose parent has ended becomes this one's child, so even a daemon can be found."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wait_for(process: subprocess.Popen[bytes]) -> int:
    """A command's status. Meanwhile the adopted orphans that end are reaped, or they would seem to live on."""
    while sys.platform == "linux":
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        if ended is None or ended.si_pid == process.pid:
            break
        os.waitpid(ended.si_pid, 0)
    return process.wait()


def descendants() -> set[Any]:
    """Those of this process. Most runs leave none, and then this costs one system call."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return set()
    import psutil

    return set(psutil.Process().children(recursive=True))


def helpers(before: set[Any], spare_services: bool) -> list[Any]:
    """The descendants that are running, and were not there `before`."""
    found = []
    for process in descendants() - before:
        import psutil

        with suppress(psutil.Error):
            is_service = spare_services and _SERVICES.search(" ".join(process.cmdline()))
            if not is_service and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def end(processes: list[Any]) -> None:
    """Ask them to end, and give them a moment for it."""
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    psutil.wait_procs(processes, _GRACE_SECONDS)
