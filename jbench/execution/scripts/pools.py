"""The threads that wait for runs. All evaluators with the same `jobs` and `executor` share them, and so keep to both.

Importing this module is cheap, so that a signal handler may call `stop_everything`.
"""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from jbench.errors import JbenchError
from jbench.execution.children import POLL_SECONDS
from jbench.execution.scripts.clusters import Launcher
from jbench.execution.scripts.outcomes import Order, Outcome
from jbench.execution.scripts.processes import Cancelled, Stopped
from jbench.execution.waiting import RESUME, Notices

ATTEMPTS = 3
_STOPPING_SECONDS = 20.0

_pools: dict[Hashable, "Pool"] = {}
_lock = threading.RLock()


class Pool:
    def __init__(self, key: Hashable, launcher: Launcher) -> None:
        self.key, self.launcher = key, launcher
        self.users = 0
        self._threads = ThreadPoolExecutor(launcher.slots, "jbench-run")
        self._running: set[int] = set()
        self._attempting: set[int] = set()
        self._gate = threading.Lock()  # Held to keep new runs from starting.
        self._stopping = False
        self._notices = Notices()

    def submit(self, order: Order, stopped: Stopped, keep: Callable[[Outcome], None]) -> Future[None]:
        """Run an order when a slot is free. `keep` gets its outcome at once, whether or not anything waits for it."""

        def task() -> None:
            self._running.add(threading.get_ident())
            try:
                keep(self._attempt_or_wind_down(order, lambda: self._stopping or stopped()))
            finally:
                self._running.discard(threading.get_ident())

        return self._threads.submit(task)

    def release(self) -> None:
        with _lock:
            self.users -= 1
            if self.users:
                return
            _pools.pop(self.key, None)
        self.stop()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def stop(self) -> None:
        """Takes no lock, since a signal handler may have interrupted its holder."""
        self._stopping, deadline = True, time.monotonic() + _STOPPING_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(0.01)
        self.launcher.close()

    def _attempt_or_wind_down(self, order: Order, stopped: Stopped) -> Outcome:
        """An error ends the experiment and all its runs. So it is held back until those in flight have ended."""
        thread = threading.get_ident()
        with self._gate:
            self._attempting.add(thread)
        try:
            return self._attempt(order, stopped)
        except JbenchError as error:
            self._attempting.discard(thread)
            with self._gate:
                failed = time.monotonic()
                while self._attempting and not stopped():
                    if time.monotonic() - failed > 2:
                        self._notices.say("end", f"{error}\nThe runs in flight finish first. Ctrl-C stops them too.")
                    time.sleep(POLL_SECONDS)
            raise
        finally:
            self._attempting.discard(thread)

    def _attempt(self, order: Order, stopped: Stopped) -> Outcome:
        """A run that was ended from outside runs again. One that is always killed has failed: it lacks memory."""
        for attempt in range(1, ATTEMPTS + 1):
            if stopped():
                raise Cancelled
            outcome = self.launcher.run(order, stopped)
            if outcome.kind not in ("lost", "killed"):
                return outcome
            if attempt < ATTEMPTS and not stopped():
                again = f"A run was {outcome.kind}, and runs again: {order.heading}\n{outcome.brief_error}"
                self._notices.say(outcome.kind, again.strip())
        if outcome.kind == "lost":
            raise JbenchError(
                f"A run was stopped from outside {ATTEMPTS} times. If the cluster's time or memory limit did that, "
                f"raise it. {RESUME}\n{order.heading}\n{outcome.error}"
            )
        return replace(outcome, error=f"{outcome.error} That happened {ATTEMPTS} times: it may lack memory.")


def acquire(jobs: int | None, executor: Any, make: Callable[[], Launcher]) -> Pool:
    """The pool for these resources. Each caller releases it once."""
    key = jobs, executor if isinstance(executor, str) else id(executor)
    with _lock:
        if key not in _pools:
            _pools[key] = Pool(key, make())
        _pools[key].users += 1
        return _pools[key]


def stop_everything() -> None:
    """Kill every script that this process started, and cancel every job that it queued."""
    for pool in list(_pools.values()):
        pool.stop()
