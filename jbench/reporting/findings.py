"""The typed report. Its JSON, its schema, the summary, the page and the paper files are all views of these types.

What cannot be known, such as a script's FLOPs, is None. A field with a default is one that version 2 lacks.
"""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType

from jbench.experiment.design import PROTOCOLS
from jbench.experiment.entries import without
from jbench.experiment.outcomes import BaselineBudget
from jbench.experiment.protocol import Protocol
from jbench.spec.predictions import Bound
from jbench.stats.comparison import Comparison
from jbench.stats.overall import Overall, label
from jbench.stats.speedup import Speedup

VERSION = 3
MOST_RUNS = 500_000  # A report with more lists none, since it must stay small enough to open.

Count = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Numbers = list[float | None]
Setting = dict[str, Any]
Verdict = Literal["helps", "inconclusive", "harms"]


class Tried(Struct, frozen=True, kw_only=True):
    """A setting of the pilot, with its mean score over `n` seeds."""

    cfg: Setting
    mean: float | None
    n: Count
    diverged: Count


class Curve(Struct, frozen=True, kw_only=True):
    """The median over the seeds, and the band that holds the middle 80% of them.

    A point has an `epoch` under a budget in epochs, and a `step` wherever that is known. With neither, the points are
    those that a script gave.
    """

    epoch: list[int] | None
    step: list[int] | None = None
    low: Numbers
    median: Numbers
    high: Numbers


class SeedScores(Struct, frozen=True, kw_only=True):
    """An arm's test score on each seed. `std` is their standard deviation, with ddof 1."""

    mean: float
    std: float
    n: Count
    per_seed: Annotated[list[float], Meta(min_length=2)]


class RunTable(Struct, frozen=True, kw_only=True):
    """Every run of an arm, the pilot's too, as columns. `settings` has one for each axis."""

    seeds: list[int | str]
    settings: dict[str, list[Any]]
    validation: Numbers
    test: Numbers


class ArmRecord(Struct, frozen=True, kw_only=True):
    """How an arm was tuned, and what it cost.

    `best_cfg` is the median of the seeds' settings, and `centre` the pilot's. `space` is what was declared, and
    `searched` the lowest and highest value that was tried of each range. `trials` is the runs of one seed.
    `diverged_seeds` are positions. `inherits` names what the arm took from the baseline: its optimizer or schedule.
    `seconds` is the time of all its runs, and `seconds_a_run` the median of the chosen ones. The two rates follow
    from that, where jbench itself trained: they are those of a full chunk, without compilation.
    """

    name: str
    description: str = ""
    best_cfg: Setting
    centre: Setting
    space: dict[str, Any]
    searched: dict[str, tuple[float, float]] = {}
    tuned: list[str]
    inherits: list[str] = []
    notes: list[str] = []
    trials: Count | None
    diverged: Count
    diverged_seeds: list[Count]
    diverged_runs: Count
    parameters: Count | None
    flops: float | None
    seconds: float | None
    seconds_a_run: float | None = None
    runs_per_second: float | None = None
    flops_per_second: float | None = None
    sweep_split: Literal["validation", "test"]
    sweep: list[Tried]
    per_seed_validation: Numbers
    per_seed_cfg: list[Setting]
    curve: Curve | None
    validation_curve: Curve | None = None
    runs: RunTable | None = None

    @property
    def scores(self) -> SeedScores:
        raise NotImplementedError

    @property
    def ranges(self) -> list[str]:
        return [name for name, axis in self.space.items() if isinstance(axis, dict)]


class BaselineRecord(ArmRecord, frozen=True, kw_only=True):
    full: SeedScores

    @property
    def scores(self) -> SeedScores:
        return self.full


class IdeaRecord(ArmRecord, frozen=True, kw_only=True):
    mean: float
    std: float
    n: Count
    per_seed: Annotated[list[float], Meta(min_length=2)]

    @property
    def scores(self) -> SeedScores:
        return SeedScores(mean=self.mean, std=self.std, n=self.n, per_seed=self.per_seed)


class OffRecord(IdeaRecord, frozen=True, kw_only=True):
    """The ablation. `scaffolding` compares it with the baseline, and `effect` the idea with it."""

    scaffolding: Comparison
    effect: Comparison


class PartRecord(IdeaRecord, frozen=True, kw_only=True):
    """The idea without one part. `effect` compares the whole idea with it, so a part that matters helps.

    The verdict and `p_value` are corrected for all the report's parts, and `effect` is not.
    """

    part: str
    effect: Comparison
    practical_verdict: Verdict | None
    p_value: Share


class ProbeValue(Struct, frozen=True, kw_only=True):
    """One value of a probe on each seed. `along` is there where it was measured during training too."""

    bound: Bound | None
    untrained: Numbers
    trained: Numbers
    along: Curve | None = None


class ProbeRecord(Struct, frozen=True, kw_only=True):
    """A probe without a prediction has None for `confirmed`, and counts neither for nor against the mechanism."""

    name: str
    prediction: str
    confirmed: bool | None
    holds_untrained: bool | None
    seeds_holding: Count | None
    seeds_judged: Count
    values: dict[str, ProbeValue]


class Mechanism(Struct, frozen=True, kw_only=True):
    confirmed: bool | None
    probes: list[ProbeRecord]


class Look(Struct, frozen=True, kw_only=True):
    seeds: Count
    alpha: Share
    p_value: Share


class Constant(Struct, frozen=True, kw_only=True):
    """The test score of the best constant prediction."""

    mean: float | None
    per_seed: Numbers


class Budget(Struct, frozen=True, kw_only=True):
    """The size of one run, and the time and the runs of the whole command.

    `runs_checked` were trained besides, to see if a script's stored runs still hold. `reuse` says what they showed.
    """

    epochs: Count | None
    batch: Count | None
    steps: Count | None
    n_train: Count | None
    n_validation: Count | None
    n_test: Count | None
    seconds: float
    runs_trained: Count
    runs_reused: Count
    peak_memory_bytes: Count | None = None
    runs_checked: Count = 0
    reuse: str = ""


class CustomTrack(Struct, frozen=True, kw_only=True):
    name: str
    file: str | None


class Reproduce(Struct, frozen=True, kw_only=True):
    """`formulas` is the version of the statistics that made the report, by which it is audited."""

    versions: dict[str, str]
    device: str | None
    plan: str | None
    precision: str | None = None
    chunk: dict[str, int | None]
    seed: Count
    seeds: list[int | str]
    pilot_seeds: list[Count]
    code_hash: str
    experiment: str
    seeds_asked: Count | Literal["auto"]
    request: dict[str, Any] | None
    formulas: Literal[2, 3] = 2


class Details(Struct, frozen=True, kw_only=True):
    """All that is known of one idea in one condition. `baseline_budgets` are the runs behind a speed-up.

    With `one_score` the runs had no held-out data. `at_ceiling` says that both arms reach the best score that there is.
    """

    bench_version: Literal[1, 2, 3]
    idea_name: str
    description: str
    track: str
    model: str | None
    metric: str
    metric_direction: Literal["lower is better", "higher is better"]
    protocol: Literal["independent", "studies", "lean", "classic", "finished"]
    n_seeds: Count
    looks: Annotated[list[Look], Meta(min_length=1)]
    population: Literal["fresh", "resplit", "same", "unknown"]
    data_notes: list[str]
    invalid: str | None
    one_score: bool = False
    at_ceiling: bool = False
    baseline: BaselineRecord
    idea: IdeaRecord
    off: OffRecord | None
    parts: list[PartRecord] = []
    constant: Constant
    comparison: Comparison
    tuned_by_one_arm: dict[str, list[str]]
    same_initial_weights: bool | None
    mechanism_signature: Mechanism
    baseline_budgets: list[BaselineBudget] = []
    budget: Budget
    custom_track: CustomTrack | None
    reproduce: Reproduce

    @property
    def tuner(self) -> Protocol | None:
        """How the arms were tuned. None for runs that were finished before."""
        return PROTOCOLS.get(self.protocol)

    @property
    def lower_is_better(self) -> bool:
        return self.metric_direction == "lower is better"

    @property
    def compares_revisions(self) -> bool:
        return "diff" in (self.reproduce.request or {})

    @property
    def shared_lists(self) -> list[str]:
        """The lists of choices that both arms tune."""
        return [
            name
            for name in self.idea.tuned
            if name in self.baseline.tuned and name not in self.idea.ranges + self.baseline.ranges
        ]

    @property
    def arms(self) -> dict[str, ArmRecord]:
        arms: dict[str, ArmRecord] = {"baseline": self.baseline, "idea": self.idea}
        if self.off:
            arms["off"] = self.off
        return arms | {without(each.part): each for each in self.parts}


class Result(Struct, frozen=True, kw_only=True):
    """One idea in one condition. Its verdict is not corrected for the grid's other rows.

    `details` is None where this is the only row: they are then the report's `bench_report`.
    """

    idea: str
    track: str
    at: dict[str, Any]
    practical_verdict: Verdict | None
    comparison: Comparison
    speedup: Speedup | None
    warnings: list[str]
    serious_warnings: list[str] = []
    voiding_warnings: list[str] = []
    details: Details | None

    @property
    def condition(self) -> str:
        return label(self.track, self.at)


class Row(NamedTuple):
    result: Result
    details: Details


class Findings(Struct, frozen=True, kw_only=True):
    """What every report has. `best` is an idea that beats all the others.

    Of the `warnings`, the serious ones undermine the verdict. Of those, the voiding ones leave nothing of it.
    """

    verdict: str
    practical_verdict: Verdict | None
    worked: bool
    warnings: list[str]
    serious_warnings: list[str] = []
    voiding_warnings: list[str] = []
    limitations: str
    how_to_run: str
    files: list[str]
    results: list[Result] = []
    overall: list[Overall] = []
    best: str | None = None

    @property
    def rows(self) -> list[Row]:
        raise NotImplementedError

    @property
    def whole(self) -> "Details | GridDetails":
        """What holds for the whole command: its version, its cost and how to repeat it."""
        raise NotImplementedError


class SingleFindings(Findings, frozen=True, kw_only=True):
    """One idea in one condition. `as_reported` is what a version 1 report states beside its scores."""

    confidence: Annotated[float, Meta(ge=0, le=10)]
    system_verdict: Literal["worked", "partial", "failed"] | None
    mechanism_ok: Literal[0, 1] | None
    system_judged: bool
    metrics: dict[str, str]
    bench_report: Details
    as_reported: dict[str, Any] | UnsetType = UNSET

    @property
    def rows(self) -> list[Row]:
        return [Row(self.results[0], self.bench_report)]

    @property
    def whole(self) -> Details:
        return self.bench_report


class GridDetails(Struct, frozen=True, kw_only=True):
    bench_version: Literal[3]
    budget: Budget
    reproduce: Reproduce


class GridFindings(Findings, frozen=True, kw_only=True):
    """Several ideas or conditions. `practical_verdict` is the one that all ideas share, and else "inconclusive"."""

    bench_report: GridDetails

    @property
    def rows(self) -> list[Row]:
        return [Row(result, result.details) for result in self.results if result.details]

    @property
    def whole(self) -> GridDetails:
        return self.bench_report
