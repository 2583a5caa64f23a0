"""A training command in a git repository, as the arms that its revisions make."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jbench.errors import JbenchError
from jbench.execution.resources import Resources
from jbench.execution.scripts import git
from jbench.execution.scripts.copies import WORKING_TREE
from jbench.plugins import command_lines, loading
from jbench.plugins.experiments import Experiment
from jbench.spec.idea import Idea
from jbench.spec.script import Script, ScriptTrack, command


@dataclass(frozen=True, kw_only=True)
class Training:
    """The command, the folder that it runs in, and the flags that say how to run and read it."""

    words: Sequence[str]
    folder: str
    score: str | None = None
    select_by: str | None = None
    higher_is_better: bool = False
    lower_is_better: bool = False
    seed_env: str | None = None
    set: Sequence[str] = ()
    without: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.words:
            raise JbenchError("Give the command after --, as in: -- python train.py --seed {seed}")
        if self.seed_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", self.seed_env):
            raise JbenchError(f"--seed-env takes the name of a variable, such as SEED, not {self.seed_env!r}.")
        if not self.seed_env and not any(re.search(r"\{seed[:}]", word) for word in self.words):
            raise JbenchError(
                "The command takes no seed. Add {seed} to it, as in --seed {seed}, or name a variable with --seed-env."
            )
        self._check_direction()

    def _check_direction(self) -> None:
        """Taken the wrong way round, a score turns harm into help, or picks each seed's worst setting."""
        from jbench.data import column_names  # It brings pandas, which `benchmark` does without.

        of_score, of_picks = (column_names.lower_is_better(name or "") for name in (self.score, self.select_by))
        if self.higher_is_better and self.lower_is_better:
            raise JbenchError("Pass --higher-is-better or --lower-is-better, and not both.")
        if of_score is False and not (self.higher_is_better or self.lower_is_better):
            raise JbenchError(f"Is a higher {self.score} better? Pass --higher-is-better or --lower-is-better.")
        if of_picks not in (None, of_score, not self.higher_is_better):
            best = "highest" if self.higher_is_better else "lowest"
            raise JbenchError(
                f"Each seed would pick the setting with the {best} {self.select_by}. Give --select-by a score that "
                f"improves in the same direction as {self.score}."
            )

    @property
    def root(self) -> Path:
        return git.root_of(Path(self.folder))

    @property
    def track(self) -> ScriptTrack:
        name = self.arm(None, "").name
        return ScriptTrack(name, lower_is_better=not self.higher_is_better, metric=self.score or "score")

    def arm(self, revision: str | None, name: str) -> Script:
        axes: dict[str, Any] = {}
        for axis, text in map(loading.assignment, self.set):
            if axes.setdefault(axis, command_lines.axis(text)) != command_lines.axis(text):
                raise JbenchError(f"--set gives {axis} twice. To try several values, write {axis}=V,V.")
        # One quoted string is the whole command, as hyperfine takes it.
        template: Any = self.words[0] if len(self.words) == 1 else self.words
        if self.seed_env:
            before = ["env", f"{self.seed_env}={{seed}}"]
            template = " ".join([*before, template]) if len(self.words) == 1 else [*before, *template]
        for axis in {"name", "files", "folder"} & set(axes):
            raise JbenchError(f"An axis cannot be called {axis}. Rename it in the command and in --set.")
        arm = command(template, name=name, folder=self.folder, **axes)
        without = tuple(Path(os.path.normpath(Path(self.folder, each))) for each in self.without if revision)
        return replace(
            arm,
            build=replace(arm.build, score=self.score, select_by=self.select_by, revision=revision, without=without),
        )

    def command_line(self, action: str, revisions: Sequence[str], flags: Mapping[str, Any]) -> str:
        """The shell command that asks for this, with these further flags."""
        own = {name: value for name, value in vars(self).items() if name not in ("words", "folder")}
        given = {name: value for name, value in (own | dict(flags)).items() if value}
        return shlex.join(["jbench", action, *revisions, *command_lines.as_words(given), "--", *self.words])


def difference(
    training: Training, revisions: Sequence[str], flags: Mapping[str, Any], resources: Resources
) -> tuple[Experiment, dict[str, Any]]:
    """The experiment of `jbench diff`, and what a report needs to ask for it again, whatever the branches do."""
    hashes = [git.commit(training.root, each).hash for each in revisions]
    if len(set(hashes)) < len(hashes):
        raise JbenchError(f"{' and '.join(revisions)} have the same files: they are one commit.")
    baseline, candidate, *_ = map(training.arm, [*hashes, WORKING_TREE], [*map(_shown, revisions), WORKING_TREE])
    idea = Idea(training.track, candidate, baseline=baseline, name=candidate.name)
    request = {"diff": vars(training), "revisions": hashes, "time_limit": resources.time_limit, **flags}
    return Experiment(ideas=[idea], resources=resources, **flags), request


def asked_again(request: Mapping[str, Any]) -> Experiment:
    flags = dict(request)
    training, revisions = Training(**flags.pop("diff")), flags.pop("revisions", None)
    resources = Resources(time_limit=flags.pop("time_limit", None))
    return difference(training, revisions, flags, resources)[0]


def _shown(revision: str) -> str:
    return revision[:8] if re.fullmatch(r"[0-9a-f]{40,64}", revision) else revision
