"""A child process that speaks JSON lines with its parent, and leaves when the parent goes, however that happens.

The parent sends a task as an object. The child may send strings while it works, and then answers with an object.
This imports the standard library alone, so that a child starts quickly and chooses its own framework.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

POLL_SECONDS = 0.1
IMPORT_SECONDS = 600.0  # The least that a child's imports are given. A cluster's file system can be that slow.
_DYING_SECONDS = 30.0  # A GPU's driver that hangs holds even a killed process.
Message = str | dict[str, Any]


class Child:
    """The parent's end. The child runs `serve()` of `module`. In a session of its own, Ctrl-C does not reach it."""

    def __init__(self, module: str, own_session: bool, environment: Mapping[str, str] | None = None) -> None:
        # It takes its parent's path, so that it finds this same jbench, and no module in the current folder.
        start = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {module} import serve; serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, *filter(None, sys.path), str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
            text=True,
            start_new_session=own_session,
        )
        self._lines = _queued(self._process.stdout, at_end=lambda: None)
        self._closed = False

    @property
    def alive(self) -> bool:
        return not self._closed and self._process.poll() is None

    def send(self, task: Mapping[str, Any]) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(task), file=self._process.stdin, flush=True)

    def receive(self, seconds: float) -> Message | None:
        """The next message, or None after that long a silence. Raises `Died` if there will be none."""
        deadline = time.monotonic() + seconds
        line: str | None
        while True:
            alive = self.alive  # A forked data loader may hold the pipe open after the child has died.
            try:
                line = self._lines.get(timeout=POLL_SECONDS)
            except Empty:
                line = None if alive else ""
            if line and line.endswith("\n"):
                return json.loads(line)
            if line is not None:
                self._wait(5)
                self.close()
                raise Died(self._process.returncode)
            if time.monotonic() >= deadline:
                return None

    def close(self, grace: float = 0) -> None:
        """Kill the child with all that it started. With a `grace` in seconds, it may first leave by itself."""
        if self._closed:
            return
        self._closed = True
        if grace:
            self._hang_up()
            self._wait(grace)
        kill_tree(self._process.pid)
        self._process.kill()
        self._wait(_DYING_SECONDS)
        self._hang_up()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _hang_up(self) -> None:
        if self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.close()


class Died(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Parent:
    """The child's end. `leave` must end the process. It is called when the parent has gone, even during a task."""

    def __init__(self, leave: Callable[[], None]) -> None:
        self._answers, tasks = os.fdopen(os.dup(1), "w", buffering=1), os.fdopen(os.dup(0))
        os.dup2(2, 1)  # What a user's code prints must not pass for an answer,
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # nor what it reads be a task.
        self._lines, self._leave = _queued(tasks, at_end=leave), leave

    def tasks(self) -> Iterator[dict[str, Any]]:
        while True:
            if line := self._lines.get():  # After the last one, `leave` is at work.
                yield json.loads(line)

    def send(self, message: Message) -> None:
        try:
            self._answers.write(f"{json.dumps(message)}\n")
        except BrokenPipeError:
            self._leave()


def kill_tree(pid: int) -> None:
    """Kill a process group, and what its leader started that has left the group, as torchrun's children do."""
    import psutil

    children = []
    with suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGTERM)


def _queued(stream: IO[str] | None, at_end: Callable[[], None]) -> SimpleQueue[str]:
    """A stream's lines, then an empty string."""
    lines: SimpleQueue[str] = SimpleQueue()

    def read() -> None:
        assert stream
        with stream:
            for line in stream:
                lines.put(line)
        lines.put("")
        at_end()

    threading.Thread(target=read, daemon=True).start()
    return lines
