"""What a grid is made of: each idea in each condition, with its arms."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jbench.execution.evaluator import Evaluator
from jbench.experiment.design import Design
from jbench.spec.arm import Arm
from jbench.spec.axes import describe
from jbench.spec.idea import AnyTrack, Idea
from jbench.spec.predictions import Probe


def opponent_of(role: str) -> str:
    """Whom an arm is tuned against: the ranges that the two share are searched alike."""
    return "idea" if role == "baseline" else "baseline"


def without(part: str) -> str:
    """The role of the arm that lacks this part."""
    return f"without {part}"


class Task:
    """A track at one size, with one evaluator for each budget, which all ideas share."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluators = {1.0: evaluator}

    def at(self, budget: float) -> Evaluator:
        if budget not in self.evaluators:
            self.evaluators[budget] = self.evaluators[1.0].at_budget(budget)
            self.evaluators[budget].cap = self.evaluators[1.0].cap
        return self.evaluators[budget]

    def close(self) -> None:
        for evaluator in self.evaluators.values():
            evaluator.close()


@dataclass(frozen=True, kw_only=True, eq=False)
class Entry:
    """One idea in one condition. `at` holds the condition's values of `--over`.

    `default_baseline` is the track's own. The idea meets it unless it brings a baseline, which may inherit from it.
    `searched` says that `--strong` chose the baseline, and `notes` how, by role.
    For runs that were finished before, `finished_seeds` are their table's names for the seeds.
    """

    idea: Idea
    task: Task
    design: Design
    default_baseline: Arm
    at: Mapping[str, Any] = field(default_factory=dict)
    budget: float = 1.0
    custom_file: str | None = None
    custom: bool = False
    baseline_in_words: str = ""
    searched: bool = False
    finished_seeds: Sequence[int | str] | None = None
    paired: bool = True
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    warnings: Sequence[str] = ()

    @property
    def track(self) -> AnyTrack:
        assert not isinstance(self.idea.track, str), "an entry's track is loaded"
        return self.idea.track

    @property
    def protocol(self) -> str:
        return self.design.protocol if self.finished_seeds is None else "finished"

    @property
    def evaluator(self) -> Evaluator:
        return self.task.at(self.budget)

    @cached_property
    def arms(self) -> dict[str, Arm]:
        return arms_of(self.idea, self.default_baseline)

    @property
    def baseline_key(self) -> Hashable:
        """The same for the entries of one task that meet the same baseline."""
        baseline = self.arms["baseline"]
        return baseline.identity, repr((baseline.space, self.default_baseline.space))

    def probes(self, role: str) -> Sequence[Probe]:
        return self.idea.probes if role == "idea" else ()


def arms_of(idea: Idea, default_baseline: Arm) -> dict[str, Arm]:
    """The idea's arms by role: baseline, idea, off where it can be switched off, and one without each part."""
    baseline = idea.baseline.inheriting(default_baseline) if idea.baseline else default_baseline
    parent = default_baseline if idea.inherits_from_track else baseline
    arms = {"baseline": baseline, "idea": idea.candidate.inheriting(parent)}
    if off := idea.switched_off():
        arms["off"] = off.inheriting(parent)
    return arms | {without(part): arm.inheriting(parent) for part, arm in idea.without_each_part().items()}


def code_hash(entry: Entry) -> str:
    """A hash of all that a prepared entry computes."""
    parts: list[Any] = [[probe.bounds for probe in entry.idea.probes], entry.evaluator.lower_is_better]
    for role, arm in entry.arms.items():
        settings = [describe(setting) for setting in arm.combinations()]
        parts.append((arm.name, arm.ranges, settings, entry.evaluator.fingerprint(arm, entry.probes(role))))
    return hashlib.sha256(repr(parts).encode()).hexdigest()
