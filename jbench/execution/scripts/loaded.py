"""A script that is ready to run: its stored runs, and the order that starts a new one."""

import base64
import functools
import json
import math
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from jbench.errors import JbenchError
from jbench.execution import store
from jbench.execution.scripts import worker
from jbench.execution.scripts.copies import Checkout
from jbench.execution.scripts.outcomes import Order, Outcome
from jbench.execution.scripts.sources import Sources, function_module
from jbench.spec.axes import Setting, describe
from jbench.spec.script import Command, Script

Record = dict[str, Any]


@dataclass(frozen=True)
class ScriptRun:
    """One run of a script. Runs with the same `key` get the same arguments, and are run once.

    A run that only checks a stored one is not `kept`.
    """

    arm: Script
    key: str
    setting: Mapping[str, Any]
    seed: int
    arguments: Setting
    log: Path
    kept: bool = True

    def twin(self, tag: str, kept: bool = True) -> "ScriptRun":
        """The same run once more."""
        return replace(self, key=f"{self.key}-{tag}", log=self.log.with_stem(f"{self.log.stem}-{tag}"), kept=kept)


class Stored(NamedTuple):
    """A stored run, with how it would end today."""

    run: ScriptRun
    outcome: Outcome
    record: Record


class Loaded:
    """One script's sources and stored runs.

    Each stored run belongs to an era: the runs that one command trained, and those of the later commands that found
    them to hold. So one check speaks for an era, and a change that jbench cannot see starts a new one.
    """

    def __init__(
        self, script: Script, results: store.ResultStore | None, logs: Path, checkout: Checkout | None = None
    ) -> None:
        self.script, self.sources, self._checkout = script, Sources(script, checkout), checkout
        self.name = f"{self.sources.digest[:40]}-script"
        self.logs = logs / self.name
        self._store = results
        self.stored: dict[str, list[Record]] = defaultdict(list)
        self.repeats: dict[tuple[str, str], list[list[float]]] = {}  # The scores of one run, by its era and its key.
        self._inputs: set[str] = set()  # The files among the arguments that some run left alone.
        self._versions: dict[str, set[str]] = defaultdict(set)  # Their marks, in the runs that this command uses.
        records = [json.loads(chunk) for chunk in (results or store.ResultStore()).load(self.name)]
        self._retired = {record["retired"] for record in records if "retired" in record}
        # Without the store, its runs serve only to see whether they are outdated.
        self._unused: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            if "era" not in record or record["era"] in self._retired:
                continue
            if "repeats" in record:
                self.repeats[record["era"], record["key"]] = record["repeats"]
            elif results:
                self._add(record)
            else:
                self._unused[record["key"]].append(record)
        if isinstance(script.build, Command) and not script.build.folder.is_dir():
            raise JbenchError(f"The command's folder {script.build.folder} does not exist.")

    @property
    def revision(self) -> str | None:
        return getattr(self.script.build, "revision", None) if self._checkout else None

    @cached_property
    def home(self) -> list[str] | None:
        """The name and the file of the function's module, where another process can load that."""
        module = function_module(self.script)
        file = getattr(module, "__file__", None)
        return [module.__name__, file] if module and file and module.__name__ != "__main__" else None

    def look_up(self, runs: Iterable[ScriptRun], time_limit: float | None) -> dict[str, list[Stored]]:
        """Those of these runs that are stored, by their era, the newest first."""
        limit, eras = time_limit or math.inf, defaultdict(list)
        marks = functools.cache(self.sources.marks)
        for run in runs:
            for record in self.stored.get(run.key, ()):
                outcome = Outcome(**record["outcome"])
                if outcome.kind == "timed out" and limit > outcome.seconds:
                    continue
                # A file that changed during this run and not during another is no output: someone edited it.
                if self._inputs & set(record["changed"]) or marks(tuple(record["inputs"])) != record["inputs"]:
                    continue
                if outcome.seconds > limit:  # Or only the arm that is run anew could time out.
                    outcome = Outcome("timed out", error=f"It took {outcome.seconds:.3g} s when stored.", seconds=limit)
                eras[record["era"]].append(Stored(run, outcome, record))
        return dict(sorted(eras.items(), reverse=True))

    def record(self, run: ScriptRun, era: str, budget: float, named: Mapping[str, Any], outcome: Outcome) -> Record:
        """Store a run. `named` has the files among its arguments, as they were before it."""
        now = self.sources.named(["", *named])
        changed = [name for name, state in named.items() if now.get(name) != state]
        inputs = self.sources.marks(name for name in named if name not in changed)
        record = {"key": run.key, "budget": budget, "inputs": inputs, "changed": changed, "outcome": vars(outcome)}
        record["era"] = era
        if self._store:
            self._store.save(self.name, json.dumps(record).encode())
        return record

    def record_repeats(self, run: ScriptRun, era: str, scores: list[list[float]]) -> None:
        if self._store:
            self._store.save(self.name, json.dumps({"era": era, "key": run.key, "repeats": scores}).encode())

    def retire_what_differs(self, run: ScriptRun, outcome: Outcome) -> None:
        """What a command with --no-cache has found to be outdated must not come back with the next one."""
        for record in self._unused.get(run.key, ()):
            if (
                outcome.scored
                and record["era"] not in self._retired
                and not outcome.is_like(Outcome(**record["outcome"]))
            ):
                self._retired.add(record["era"])
                with suppress(JbenchError):  # The store may be read-only, and this command does not need it.
                    store.ResultStore().save(self.name, json.dumps({"retired": record["era"]}).encode())

    def remember(self, record: Record) -> None:
        self._add(record)
        self.note_inputs(record)

    @property
    def edited_inputs(self) -> list[str]:
        """The files among the arguments that were not the same in all of this command's runs."""
        return sorted(name for name, versions in self._versions.items() if len(versions) > 1)

    def _add(self, record: Record) -> None:
        self.stored[record["key"]].append(record)
        self._inputs.update(record["inputs"])

    def note_inputs(self, record: Record) -> None:
        for name, mark in record["inputs"].items():
            self._versions[name].add(mark)

    def order(self, run: ScriptRun, time_limit: float | None) -> Order:
        build = self.script.build
        if isinstance(build, Command):
            words = build.filled(run.arguments)
            return Order(
                log=str(run.log),
                heading=shlex.join(words),
                folder=str(build.folder),
                time_limit=time_limit,
                words=_with_python(words),
                score=build.score,
                select_by=build.select_by,
                copy=self._checkout.copy_of(build.revision) if self._checkout and build.revision else {},
            )
        return replace(
            self.bare_order(run),
            time_limit=time_limit,
            digest=self.sources.digest,
            function=self._function,
            arguments=self._pickled(run.arguments),
            home=self.home,
            path=self._path,
        )

    def bare_order(self, run: ScriptRun) -> Order:
        listed = ", ".join(f"{name}={value!r}" for name, value in describe(run.arguments).items())
        return Order(log=str(run.log), heading=f"{self.script.name}({listed})", folder=str(Path.cwd()))

    @cached_property
    def _path(self) -> list[str]:
        beside = [str(Path(self.home[1]).parent)] if self.home and "." not in self.home[0] else []
        return [*beside, *sys.path]

    @cached_property
    def _function(self) -> str:
        function, name = self.script.build, getattr(self.script.build, "__name__", "")
        if self.home and hasattr(sys.modules[self.home[0]], name) and worker.named(self.home[0], name) is function:
            return self._pickled(_Named(self.home[0], name))
        return self._pickled(function)

    def _pickled(self, value: Any) -> str:
        import cloudpickle

        try:
            return base64.b64encode(cloudpickle.dumps(value)).decode()
        except Exception as error:
            raise JbenchError(
                f"{self.script.name} cannot be sent to another process: {error}. "
                "Define it at the top level of a file, or make that object inside the function."
            ) from None


@dataclass(frozen=True)
class _Named:
    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return worker.named, (self.module, self.name)


def _with_python(words: list[str]) -> list[str]:
    """Where the PATH has no `python`, jbench's own stands in, also after `env NAME=VALUE`."""
    at = next((i for i, word in enumerate(words) if word != "env" and "=" not in word), 0)
    if words[at] in ("python", "python3") and not shutil.which(words[at]):
        return [*words[:at], sys.executable, *words[at + 1 :]]
    return words
