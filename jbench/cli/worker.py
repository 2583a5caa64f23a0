"""Experiments in a process of their own, so that an idea that crashes or hangs takes nothing with it.

The parent writes one JSON line for each experiment. The child answers with empty lines while it makes progress, and
then one JSON line.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from jbench.cli.shell import stop_scripts

_SCRIPT = "script\n"  # A script shows no progress within a run, and --time-limit watches it.
_GRACE = 5  # Seconds.
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from jbench.cli.worker import serve; serve()"


class Worker:
    """`patience` is the seconds that an experiment may go without finishing a chunk, or a segment of a long run."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._process: subprocess.Popen[str] | None = None

    def ask(self, **task: Any) -> dict[str, Any]:
        if self._process is None:
            command = [sys.executable, "-c", _START, json.dumps(sys.path)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self._lines = _queued(self._process.stdout)
            self._lines.get()  # Its imports are not the idea's time.
        with suppress(BrokenPipeError):
            print(json.dumps(task), file=self._process.stdin, flush=True)
        try:
            patience: float | None = self.patience
            while (line := self._lines.get(timeout=patience)) in ("\n", _SCRIPT):
                if line == _SCRIPT:
                    patience = None
            answer = (
                json.loads(line) if line else {"error": f"The process died with the status {self._process.wait()}."}
            )
        except Empty:
            answer = {"error": f"It hung: no progress in {self.patience:g} s. If it is only slow, raise --timeout."}
        if not answer.pop("reusable", False):
            self.close()
        return answer

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                assert self._process.stdin
                self._process.stdin.close()  # It cancels its scripts' jobs, and leaves.
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_GRACE)
                self._process.kill()
        self._process = None


def _queued(stream: IO[str] | None, at_end: Any = lambda: None) -> SimpleQueue[str]:
    """A stream's lines, then an empty string."""
    lines: SimpleQueue[str] = SimpleQueue()

    def read() -> None:
        with suppress(ValueError):
            for line in stream or ():
                lines.put(line)
        lines.put("")
        at_end()

    threading.Thread(target=read, daemon=True).start()
    return lines


def _leave() -> None:
    stop_scripts()
    os._exit(0)


def serve() -> None:
    answers, asked = os.fdopen(os.dup(1), "w", buffering=1), os.fdopen(os.dup(0))
    os.dup2(2, 1)  # What an idea prints must not pass for an answer,
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # nor what it reads be a task.
    tasks = _queued(asked, at_end=_leave)  # Leave with the parent, even from inside a hang.
    import jax

    from jbench.cli.flags import Machine
    from jbench.conducting import Filing, conduct
    from jbench.errors import JbenchError, Serious
    from jbench.experiment.entries import Entry
    from jbench.plugins.command_lines import parse
    from jbench.plugins.loading import NoIdea
    from jbench.reporting import wording
    from jbench.tracebacks import explain

    last: tuple[Any, ...] | None = None

    def beat(*progress: Any) -> None:
        nonlocal last
        if progress != last:  # A chunk that hangs is still asked how far it is.
            print(file=answers)
        last = progress

    def attempt(flags: dict[str, Any], preliminary: bool, out: str, machine: dict[str, Any]) -> dict[str, Any]:
        def adjust(entry: Entry) -> Entry:
            print("\n" if entry.evaluator.shows_progress else _SCRIPT, end="", file=answers)
            return replace(
                entry,
                idea=replace(entry.idea, probes=(), off=None, parts=None) if preliminary else entry.idea,
                design=replace(entry.design, preliminary=preliminary),
                warnings=(Serious(wording.FROM_A_SCREEN), *entry.warnings),
            )

        filing = None if preliminary else Filing(Path(out), nested=True)
        report, folder = conduct(Machine(**machine).experiment(flags), filing, beat, adjust=adjust)
        bench = report.bench_report
        return {
            "track": bench["track"],
            "error": bench["invalid"] or wording.distrust(report.voiding_warnings) or None,
            "metric": bench["metric"],
            "baseline": wording.baseline(report.findings.rows[0].details),
            "comparison": report.comparison,
            "mechanism_ok": report.mechanism_ok,
            "warnings": report.warnings,
            "serious_warnings": report.serious_warnings,
            "report": folder and folder.name,
        }

    settings = dict(jax.config.values)
    beat()
    for line in iter(tasks.get, ""):
        task = json.loads(line)
        answer: dict[str, Any]
        try:
            if "only_track" in task:
                only = parse(task["flags"] | {"track": task["only_track"] or None})
                answer = {"track": only.build_track(task["only_track"], {}).name}
            else:
                answer = attempt(**task)
        except Exception as error:
            answer = {
                "error": explain(error),
                "no_idea": isinstance(error, NoIdea),
                "reusable": isinstance(error, JbenchError),
            }
        unchanged = all(jax.config.values[name] == value for name, value in settings.items())
        print(json.dumps(answer | {"reusable": answer.get("reusable", True) and unchanged}), file=answers)
