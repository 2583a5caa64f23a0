"""Runs through a `concurrent.futures` executor, or through Dask's."""

import concurrent.futures
import importlib
import json
import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jbench.errors import JbenchError
from jbench.execution.children import POLL_SECONDS
from jbench.execution.scripts.outcomes import Order, Outcome
from jbench.execution.scripts.processes import Cancelled, Stopped
from jbench.execution.scripts.remote import perform
from jbench.execution.waiting import RESUME, Notices, Poll, out_of_patience, patience
from jbench.files import write_atomically

_ASK_SECONDS = 2.0, 10.0  # The first and the longest interval between questions to Dask's scheduler.
_UNANSWERED = 4  # A scheduler is dead after this many of Dask's time-outs for a connection, of 30 s by default.


class Futures:
    """An executor whose `submit` gives a `concurrent.futures.Future`."""

    def __init__(self, executor: Any, slots: int, folder: Path) -> None:
        self.slots = slots
        self._executor, self._folder = executor, folder
        self._one_gpu = slots > 1

    def run(self, order: Order, stopped: Stopped) -> Outcome:
        stop_file, began = self._folder / f"{uuid.uuid4().hex}.stop", time.monotonic()
        self._check(began)
        try:
            future = self._executor.submit(perform, order.to_json(), str(stop_file), self._one_gpu)
        except Exception as error:
            raise JbenchError(f"The executor takes no more runs: {error} {RESUME}") from None
        try:
            while not future.done():
                if stopped():
                    raise Cancelled
                self._check(began)
                concurrent.futures.wait([future], POLL_SECONDS)
        except BaseException:
            write_atomically(stop_file, "", durable=False)
            self._cancel(future)
            raise
        try:
            return Outcome(**json.loads(future.result()))
        except Exception as error:
            write_atomically(stop_file, "", durable=False)  # It may be running still, where nothing hears of it.
            return Outcome("lost", error=f"{type(error).__name__}: {error}")

    def close(self) -> None:
        """The executor is its caller's."""

    def _check(self, since: float) -> None:
        """Raises if a run that has waited since then will never end."""

    def _cancel(self, future: Any) -> None:
        future.cancel()


class Dask(Futures):
    """Dask keeps a task waiting for ever, also when it has no scheduler or no worker. So both are watched."""

    def __init__(self, client: Any, executor: Any, jobs: int | None, unknown_width: int, folder: Path) -> None:
        self.owned = ExitStack()
        self._client, self._patience, self._notices = client, patience(), Notices()
        timeout = importlib.import_module("dask.config").get("distributed.comm.timeouts.connect")
        self._timeout: float = importlib.import_module("dask.utils").parse_timedelta(timeout)
        self._answered = self._staffed = time.monotonic()
        self._threads: dict[str, int] = {}
        try:
            self._ask()
        except Exception as error:
            raise JbenchError(f"Dask's scheduler does not answer: {error or type(error).__name__}") from None
        self._poll = Poll(self._ask, *_ASK_SECONDS)
        # A cluster that has no workers yet may grow with the demand.
        super().__init__(executor, jobs or sum(self._threads.values()) or unknown_width, folder)
        # Decided once, so that all runs get the same however the cluster grows.
        self._one_gpu &= _share_hosts(self._threads)

    def close(self) -> None:
        with suppress(OSError):  # A dead scheduler says no goodbye.
            self.owned.close()

    def _ask(self) -> None:
        self._threads = self._client.nthreads(callback_timeout=self._timeout)
        self._answered = time.monotonic()
        if self._threads:
            self._staffed = self._answered

    def _check(self, since: float) -> None:
        self._poll.refresh()
        now = time.monotonic()
        silent = self._poll.failure and now - max(since, self._answered) > _UNANSWERED * self._timeout
        if silent or self._client.status in ("closing", "closed"):
            raise JbenchError(f"Dask's scheduler is gone, or does not answer. Start it again. {RESUME}")
        if self._poll.failure or self._client.status == "connecting":
            self._notices.say("scheduler", "Dask's scheduler does not answer. Waiting for it.")
        elif not self._threads and self._answered > since:
            if now - max(since, self._staffed) > self._patience:
                raise out_of_patience("Dask's scheduler has no workers.")
            self._notices.say("workers", "Dask's scheduler has no workers. Waiting for one.")

    def _cancel(self, future: Any) -> None:
        if self._client.status == "running" and not self._poll.failure:  # Cancelling waits for the scheduler's answer.
            future.cancel()


def _share_hosts(threads: dict[str, int]) -> bool:
    """Whether workers with these addresses and threads may put two runs on one host."""
    on_host = Counter[str | None]()
    for address, count in threads.items():
        on_host[urlsplit(address).hostname] += count
    return not on_host or max(on_host.values()) > 1
