"""Experiments in a process of their own, so that an idea that crashes or hangs takes nothing with it."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from jbench.cli.shell import stop_scripts
from jbench.execution.children import IMPORT_SECONDS, Child, Died, Parent

_PROGRESS = "progress"
_SCRIPT = "script"  # A script shows no progress within a run, and --time-limit watches it.
_GRACE = 5  # Seconds.


class Worker:
    """`patience` is the seconds that an experiment may go without finishing a chunk, or a segment of a long run."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._child: Child | None = None

    def ask(self, **task: Any) -> dict[str, Any]:
        try:
            answer = self._answer(task)
        except Died as death:
            answer = {"error": f"The process died with the status {death.status}."}
        if not answer.pop("reusable", False):
            self.close()
        return answer

    def close(self) -> None:
        if self._child:
            self._child.close(_GRACE)  # It cancels its scripts' jobs, and leaves.
        self._child = None

    def _answer(self, task: dict[str, Any]) -> dict[str, Any]:
        if self._child is None:
            self._child = Child("jbench.cli.worker", own_session=False)
            self._child.receive(IMPORT_SECONDS)  # Its imports are not the idea's time.
        self._child.send(task)
        patience = self.patience
        while isinstance(message := self._child.receive(patience), str):
            if message == _SCRIPT:
                patience = math.inf
        if message is None:
            return {"error": f"It hung: no progress in {self.patience:g} s. If it is only slow, raise --timeout."}
        return message


def _leave() -> None:
    stop_scripts()
    os._exit(0)


def serve() -> None:
    parent = Parent(_leave)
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
            parent.send(_PROGRESS)
        last = progress

    def attempt(flags: dict[str, Any], preliminary: bool, out: str, machine: dict[str, Any]) -> dict[str, Any]:
        def adjust(entry: Entry) -> Entry:
            parent.send(_PROGRESS if entry.evaluator.shows_progress else _SCRIPT)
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
    for task in parent.tasks():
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
        parent.send(answer | {"reusable": answer.get("reusable", True) and unchanged})
