"""The verdicts on a grid: several ideas in several conditions, with one error rate for each kind of claim."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jbench.errors import JbenchError, Serious
from jbench.stats import pooling
from jbench.stats.comparison import check_alpha, percent_of_log
from jbench.stats.pooling import Cell, Condition, label
from jbench.stats.terms import Contrast, Paired, gain
from jbench.stats.trends import trends
from jbench.stats.verdicts import ALPHA, BETTER, MIN_SEEDS, PRACTICAL, UNDECIDED, WORSE, finite

__all__ = ["AcrossTracks", "Cell", "GridVerdict", "Overall", "judge_each", "judge_grid", "label"]

MIN_TRACKS = MIN_SEEDS
Answer = tuple[str | None, float]  # A verdict and its corrected p.


@dataclass(frozen=True)
class AcrossTracks:
    """The claim "on tracks like these", for which each track counts as one observation.

    Attributes:
        practical_verdict: "helps", "inconclusive" or "harms".
        p_value: Corrected over the ideas.
    """

    practical_verdict: str | None
    p_value: float


@dataclass(frozen=True)
class Overall:
    """One idea over all its conditions: a row of a report's `overall`.

    Attributes:
        idea: The idea's name.
        practical_verdict: The claim "on these tracks": "helps", "inconclusive" or "harms". None with too few seeds.
        p_value: That claim's p, corrected over the ideas.
        delta_pct: The mean of the conditions' differences in percent, by `weights`. None if the scores of any lie
            round zero.
        ci_low_pct: The low end of its interval, which is not corrected over the ideas. None where it is open.
        ci_high_pct: The high end.
        helps_in: The conditions in which it helps, corrected over all ideas and conditions.
        harms_in: Those in which it harms.
        across_tracks: The claim "on tracks like these". None with fewer than six tracks.
        trend: For each `--over` name: "grows", "holds", "fades", "reverses" or "undecided".
        lower_is_better: Whether a negative `delta_pct` is a gain. True unless higher is better on every track.
        p_uncorrected: The p that the idea would have had alone. The interval goes with this one.
        weights: Each condition's part in `delta_pct`. They sum to 1, and are empty where that is None.
    """

    idea: str
    practical_verdict: str | None
    p_value: float
    delta_pct: float | None
    ci_low_pct: float | None
    ci_high_pct: float | None
    helps_in: list[str]
    harms_in: list[str]
    across_tracks: AcrossTracks | None
    trend: dict[str, str]
    lower_is_better: bool = True
    p_uncorrected: float | None = None
    weights: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class GridVerdict:
    """All that a grid shows.

    Attributes:
        overall: A row for each idea, in the order given.
        best: The idea that significantly beats the baseline and each other idea, if there are several and one does.
        warnings: Reasons for caution, as sentences.
    """

    overall: list[Overall]
    best: str | None
    warnings: list[str]


def judge_grid(cells: Mapping[str, Sequence[Cell]], alpha: float = ALPHA) -> GridVerdict:
    """Judge several ideas over several conditions.

    Args:
        cells: For each idea's name, its scores in each condition. A trend takes the values in this order.
        alpha: The chance of any false claim of one kind, which the ideas share.

    Returns:
        Each idea's overall verdict, and the best idea if there is one.

    Examples:
        >>> import numpy as np
        >>> baseline = np.linspace(1.0, 1.1, 8)
        >>> cells = [Cell("toy", {"budget": b}, baseline, f * baseline, True) for b, f in ((1, 0.9), (4, 1.02))]
        >>> row = judge_grid({"mine": cells}).overall[0]
        >>> row.practical_verdict, row.harms_in, row.trend
        ('helps', ['toy at budget=4'], {'budget': 'reverses'})
    """
    check_alpha(alpha)
    ideas = {idea: _conditions(idea, its_cells) for idea, its_cells in cells.items()}
    sums = {idea: pooling.pooled(conditions) for idea, conditions in ideas.items()}
    answers = dict(zip(ideas, pooling.verdicts(list(sums.values()), alpha), strict=True))
    singles = [(idea, each) for idea, conditions in ideas.items() for each in conditions]
    single_answers = pooling.verdicts([[each.term] for _, each in singles], alpha)
    found_in: dict[tuple[str, str | None], list[str]] = {}
    for (idea, each), (verdict, _) in zip(singles, single_answers, strict=True):
        found_in.setdefault((idea, verdict), []).append(each.name)
    across = _across_tracks(ideas, sums, answers, alpha)
    words = trends(ideas, alpha)

    rows = []
    for idea, conditions in ideas.items():
        verdict, p_value = answers[idea]
        row = Overall(
            idea=idea,
            practical_verdict=PRACTICAL[verdict],
            p_value=p_value,
            delta_pct=None,
            ci_low_pct=None,
            ci_high_pct=None,
            helps_in=found_in.get((idea, BETTER), []),
            harms_in=found_in.get((idea, WORSE), []),
            across_tracks=across.get(idea),
            trend=words[idea],
            lower_is_better=any(each.cell.lower_is_better for each in conditions),
        )
        rows.append(_with_percent(row, conditions, sums[idea], alpha))
    warnings = _warnings(ideas, sums, alpha)
    warnings += [warning for row in rows if (warning := _hangs_on_weights(row, ideas[row.idea]))]
    return GridVerdict(rows, _best(ideas, answers, alpha), warnings)


def judge_each(cells: Sequence[Cell], alpha: float = ALPHA) -> list[Answer]:
    """Each cell's practical verdict and its p, which are corrected so that all the cells share one error rate."""
    answers = pooling.verdicts([[pooling.condition(cell).term] for cell in cells], alpha)
    return [(PRACTICAL[verdict], p_value) for verdict, p_value in answers]


def _conditions(idea: str, cells: Sequence[Cell]) -> list[Condition]:
    conditions = [pooling.condition(cell) for cell in cells]
    names = [each.name for each in conditions]
    if not names:
        raise JbenchError(f"{idea} has no scores in any condition. Leave it out.")
    if len(set(names)) < len(names):
        raise JbenchError(f"{idea} has {max(names, key=names.count)} twice. Give each condition once.")
    return conditions


def _with_percent(row: Overall, conditions: Sequence[Condition], contrast: Contrast, alpha: float) -> Overall:
    alone = pooling.corrected([contrast])[0]
    if not all(each.has_percent for each in conditions):
        return replace(row, p_uncorrected=alone)
    size = sum(term.size for term in contrast)
    to_percent = -100 if row.lower_is_better else 100
    low, high = sorted(to_percent * end + 0.0 for end in pooling.share_interval(contrast, alone, alpha))
    are_logs = all(each.cell.scale == "log" for each in conditions)

    def shown(percent: float) -> float | None:
        return percent_of_log(percent / 100) if are_logs else finite(percent)

    return replace(
        row,
        p_uncorrected=alone,
        delta_pct=shown(to_percent * gain(contrast) / size + 0.0),  # Adding zero turns −0.0 into 0.0.
        ci_low_pct=shown(low),
        ci_high_pct=shown(high),
        weights={each.name: term.size / size for each, term in zip(conditions, contrast, strict=True)},
    )


def _across_tracks(
    ideas: Mapping[str, Sequence[Condition]], sums: Mapping[str, Contrast], on_these: Mapping[str, Answer], alpha: float
) -> dict[str, AcrossTracks]:
    """Wilcoxon's signed-rank test over the tracks, with flips that the ideas share."""
    by_track = {
        idea: pooling.by_track(conditions)
        for idea, conditions in ideas.items()
        if len({each.cell.track for each in conditions}) >= MIN_TRACKS
    }
    found = {}
    for idea, (verdict, p_value) in zip(by_track, pooling.verdicts(list(by_track.values()), alpha), strict=True):
        # Tracks that share their seeds can share their luck, so the wider claim needs the narrower one.
        narrower, narrower_p = on_these[idea]
        if narrower == UNDECIDED and pooling.reachable(sums[idea], alpha):
            verdict, p_value = UNDECIDED, max(p_value, narrower_p)
        elif {verdict, narrower} == {BETTER, WORSE}:
            verdict, p_value = UNDECIDED, 1.0
        found[idea] = AcrossTracks(PRACTICAL[verdict], p_value)
    return found


def _best(ideas: Mapping[str, Sequence[Condition]], answers: Mapping[str, Answer], alpha: float) -> str | None:
    """An idea must win every one of its duels, so they need no correction."""
    if len(ideas) < 2:
        return None
    for idea, conditions in ideas.items():
        rivals = (others for name, others in ideas.items() if name != idea)
        if answers[idea][0] == BETTER and all(_beats(conditions, rival, alpha) for rival in rivals):
            return idea
    return None


def _beats(conditions: Sequence[Condition], rival: Sequence[Condition], alpha: float) -> bool:
    """Whether it wins with the rival as its baseline, in all the rival's conditions and on the seeds that both have."""
    own = {each.name: each for each in conditions}
    duels = []
    for theirs in rival:
        if (ours := own.get(theirs.name)) is None:
            return False
        duel = replace(ours.cell, baseline=theirs.cell.idea, paired=False)
        if isinstance(ours.term, Paired) and isinstance(theirs.term, Paired):
            our_scores = dict(zip(ours.term.seeds, np.asarray(ours.cell.idea), strict=True))
            their_scores = dict(zip(theirs.term.seeds, np.asarray(theirs.cell.idea), strict=True))
            seeds = [seed for seed in our_scores if seed in their_scores]
            baseline, idea = (np.array([scores[seed] for seed in seeds]) for scores in (their_scores, our_scores))
            duel = replace(ours.cell, baseline=baseline, idea=idea, seeds=seeds)
        if min(len(duel.baseline), len(duel.idea)) < (1 if duel.paired else 2):
            return False
        duels.append(pooling.condition(duel))
    return pooling.verdicts([pooling.pooled(duels)], alpha)[0][0] == BETTER


def _hangs_on_weights(row: Overall, conditions: Sequence[Condition]) -> str | None:
    if row.practical_verdict not in ("helps", "harms") or row.delta_pct is None:
        return None
    on_track: dict[str, list[float]] = {}
    for each in conditions:
        on_track.setdefault(each.cell.track, []).append(each.term.gain / each.term.size)
    plain = float(np.mean([np.mean(gains) for gains in on_track.values()]))
    if (plain > 0) == (row.practical_verdict == "helps"):
        return None
    return Serious(
        f"{row.idea} {row.practical_verdict} overall only because noisy conditions count less. With all tracks "
        f"counting alike it is {100 * abs(plain):.2g}% {'ahead' if plain > 0 else 'behind'}: look at each track."
    )


def _warnings(ideas: Mapping[str, Sequence[Condition]], sums: Mapping[str, Contrast], alpha: float) -> list[str]:
    warnings = []
    if short := [idea for idea in ideas if not pooling.reachable(sums[idea], alpha)]:
        warnings.append(
            f"No verdict can be reached on these tracks for {', '.join(short)}: with so few seeds p cannot fall below "
            f"{alpha:g}. Add seeds."
        )
    thin = dict.fromkeys(
        each.name
        for idea, conditions in ideas.items()
        for each in conditions
        if idea not in short and not pooling.reachable([each.term], alpha)
    )
    if thin:
        warnings.append(f"Too few seeds for a verdict of their own, though they count overall: {'; '.join(thin)}.")
    if len({frozenset(each.name for each in conditions) for conditions in ideas.values()}) > 1:
        warnings.append("The ideas were not all run in the same conditions, so their overall figures do not compare.")
    return warnings
