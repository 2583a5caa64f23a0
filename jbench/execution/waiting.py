"""Waiting for a cluster: how long that may last, what is said meanwhile, and how often the cluster is asked."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from jbench.errors import JbenchError, printable

T = TypeVar("T")
RESUME = "The same command goes on from the runs that are stored."
PATIENCE_VARIABLE = "JBENCH_PATIENCE_MINUTES"


def patience() -> float:
    """The seconds for which a cluster may be of no use before the experiment stops."""
    written = os.environ.get(PATIENCE_VARIABLE) or "30"
    try:
        minutes = float(written)
    except ValueError:
        minutes = math.nan
    if not minutes > 0:
        raise JbenchError(f"{PATIENCE_VARIABLE} is a number of minutes above 0, not {written!r}.")
    return 60 * min(minutes, 525_600)  # A year stands for ever, which no timer takes.


def out_of_patience(cause: str) -> JbenchError:
    return JbenchError(
        f"{cause}\nThat has lasted {patience() / 60:g} minutes. To wait longer, set {PATIENCE_VARIABLE}. {RESUME}"
    )


class Notices:
    """Tells the user why nothing moves. Many runs meet the same trouble, so a topic rests for an hour."""

    def __init__(self) -> None:
        self._said: dict[str, float] = {}
        self._lock = threading.Lock()

    def say(self, topic: str, text: str) -> None:
        with self._lock:
            if time.monotonic() - self._said.get(topic, -math.inf) < 3600:
                return
            self._said[topic] = time.monotonic()
        logging.getLogger("jbench").warning("%s", printable(text))


class Poll(Generic[T]):
    """One question that all runs share. It is asked in the background, at intervals that double up to `longest`.

    `latest` is the last answer with the time of its question. `failure` says why the last question got none.
    """

    def __init__(self, ask: Callable[[], T], first: float, longest: float) -> None:
        self.latest: tuple[float, T] | None = None
        self.failure = ""
        self._ask, self._interval, self._longest = ask, first, longest
        self._due = time.monotonic() + first
        self._lock = threading.Lock()

    def refresh(self) -> None:
        with self._lock:
            if time.monotonic() < self._due:
                return
            self._due = math.inf
        threading.Thread(target=self._put_question, daemon=True).start()

    def _put_question(self) -> None:
        asked = time.monotonic()
        try:
            self.latest, self.failure = (asked, self._ask()), ""
        except Exception as error:
            self.failure = str(error).strip() or type(error).__name__
        self._interval = min(2 * self._interval, self._longest)
        self._due = time.monotonic() + self._interval
