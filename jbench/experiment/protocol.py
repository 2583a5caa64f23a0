"""What a protocol is: one object that proposes an arm's runs, is told their scores, and picks for each seed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jbench.execution.evaluator import Evaluator, Results, Runs
from jbench.experiment.studied import Studied
from jbench.spec.arm import Arm
from jbench.spec.axes import RATE_NAMES

_REHEARSED_SEEDS = 16
# Added to an evaluation seed, these give seeds that nothing else uses: to score a pick afresh, and to tune on the side.
FRESH_SEEDS, SPARE_SEEDS = 200_000, 300_000


@dataclass(frozen=True, kw_only=True)
class Search:
    """One arm's tuning, as a protocol is asked for it.

    Attributes:
        arm: The arm to tune.
        opponent: The arm that it is compared with.
        seeds: The evaluation seeds.
        pilot_seeds: Seeds that only tune.
        ranges: The ranges that its opponent tunes too, the rate first.
        lists: Likewise the lists of choices.
        is_baseline: Its role.
    """

    arm: Arm
    opponent: Arm
    seeds: Sequence[int]
    pilot_seeds: Sequence[int]
    ranges: Sequence[str]
    lists: Sequence[str]
    is_baseline: bool

    @property
    def equal_lists(self) -> list[str]:
        return equal_lists(self.arm, self.opponent)


class Protocol(ABC):
    """A way to give each seed one score. A new one is a subclass, listed in `design.PROTOCOLS`.

    Attributes:
        method: How it tunes, in sentences for a paper.
        seeds: The number of seeds of an experiment that names none.
        pilot_seeds: How many further seeds only tune.
        is_biased: Whether it chooses by test scores. A seed's score then depends on how many seeds there are.
        seeds_are_alike: Whether a later seed is tuned as an earlier one is, so that any block of them is an experiment.
        trials_differ: Whether an arm's own axes add trials by design.
    """

    method: str
    seeds = 8
    pilot_seeds = 0
    is_biased = False
    seeds_are_alike = True
    trials_differ = False

    @abstractmethod
    def tune(self, evaluator: Evaluator, search: Search, so_far: Studied | None) -> Studied:
        """Each seed's pick. It proposes runs to `evaluator.evaluate`, which tells it their scores.

        `so_far` is its result for fewer seeds, whose runs need not be trained again.
        """

    def describe(self, lists_in_both: bool) -> str:
        if lists_in_both and self.pilot_seeds:
            again = (
                "In a list that both arms tuned, each seed chose again among the values that were not clearly worse."
            )
            return f"{self.method} {again}"
        return self.method

    def cost(self, search: Search) -> int:
        """About how many runs `tune` takes, from a rehearsal on made-up scores."""
        bowl = _Bowl()
        studied = self.tune(bowl, replace(search, seeds=search.seeds[:_REHEARSED_SEEDS]), None)
        return bowl.trained + (len(search.seeds) - len(studied.seeds)) * studied.trials


class _Bowl(Evaluator):
    """Scores with their optimum near the middle of each range, on which no choice can be ruled out."""

    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        self.trained += len(runs)
        best = {name: 1.1 * arm.middle()[name] for name in arm.ranges}
        losses = [sum(math.log10(setting[name] / at) ** 2 for name, at in best.items()) for setting, _ in runs]
        return Results.without_curves(np.array(losses, float), np.array(losses, float))


def shared_ranges(arm: Arm, opponent: Arm) -> list[str]:
    """The ranges that both arms tune, the rate first. Without any, the arm's rate or its first range."""
    own, theirs = ({_common_name(name): name for name in each.ranges} for each in (arm, opponent))
    common = sorted(own.keys() & {*theirs, "lr"}, key=lambda name: (name != "lr", name))
    return [own[name] for name in common] or list(arm.ranges)[:1]


def shared_lists(arm: Arm, opponent: Arm) -> list[str]:
    """The lists of choices that both arms tune."""
    theirs = {_common_name(name) for name in opponent.tuned if name in opponent.choices}
    return [name for name in arm.tuned if name in arm.choices and _common_name(name) in theirs]


def equal_lists(arm: Arm, opponent: Arm) -> list[str]:
    """Those of them that are as long in both."""
    theirs = {_common_name(name): len(axis.values) for name, axis in opponent.choices.items()}
    return [name for name in shared_lists(arm, opponent) if theirs[_common_name(name)] == len(arm.choices[name].values)]


def _common_name(name: str) -> str:
    return "lr" if name in RATE_NAMES else name
