"""Finished runs from the files that any framework wrote, checked for all that would make a verdict false."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammainc

from jbench.data import column_names
from jbench.data.exports import read_runs
from jbench.data.run_tables import Asked, Reading, runs_of
from jbench.errors import JbenchError, Serious, choose, listed
from jbench.execution.evaluator import TaskFacts
from jbench.execution.finished import FinishedRun, TableEvaluator
from jbench.experiment.comparability import BySeed, differences, placeholders
from jbench.stats.comparison import std
from jbench.stats.verdicts import MIN_SEEDS

MAX_COMPARISONS = 2_000


@dataclass(frozen=True)
class Finished:
    """An evaluator for each track, and the arms' names with the baseline's first."""

    tracks: list[TableEvaluator]
    arms: list[str]
    select_lowest: bool


def read_finished(
    paths: Sequence[Path],
    asked: Asked,
    *,
    lower_is_better: bool = True,
    diverged: str = "refuse",
    sheet: str | None = None,
) -> Finished:
    """`diverged` says what becomes of a seed with no score: "refuse", or count it as the "worst"."""
    as_worst = choose("value of --diverged", diverged, {"refuse": False, "worst": True})
    tables = read_runs(paths, asked, sheet)
    reading = runs_of(tables, asked)
    by_track: dict[str, list[FinishedRun]] = defaultdict(list)
    for run in reading.runs:
        by_track[run.track].append(run)
    if len(by_track) * (len(reading.arms) - 1) > MAX_COMPARISONS:
        raise JbenchError(f"That is more than {MAX_COMPARISONS:,} comparisons, the limit. Check --by and --idea.")
    implied = column_names.lower_is_better(reading.select_by or "")
    select_lowest = lower_is_better if implied is None else implied
    notes = list(_notes(reading, asked))
    if reading.select_by:
        best = "lowest" if select_lowest else "highest"
        notes.append(f"Each seed's run is the finished one with the {best} {reading.select_by!r}.")
    warnings = [*reading.warnings, *_of_flags(reading, lower_is_better)]
    source, tracks = tables[0].name if len(tables) == 1 else f"{len(tables)} files", []
    for track, runs in by_track.items():
        place = f"{source}, on {track}" if track else source
        check = _Check(place, reading, asked, runs, select_lowest=select_lowest, lower_is_better=lower_is_better)
        facts = TaskFacts(
            name=track or (Path(source).stem if len(paths) == 1 else "these runs"),
            metric=reading.score,
            notes=notes,
            warnings=[*warnings, *check.missing_scores(as_worst), *check.doubts()],
        )
        tracks.append(TableEvaluator(runs, facts, lower_is_better))
    return Finished(tracks, reading.arms, select_lowest)


def _notes(reading: Reading, asked: Asked) -> Iterator[str]:
    yield from reading.notes
    unpaired = "The runs were not paired: the test is an unpaired one."
    yield unpaired if asked.unpaired else f"Paired by {reading.paired_by}."
    if left := [
        f"{run.arm}, seed {run.seed} ({run.unfinished}, {run.place})" for run in reading.runs if run.unfinished
    ]:
        yield f"Not finished, so without a score: {listed(left, most=8, separator='; ')}."


def _of_flags(reading: Reading, lower_is_better: bool) -> Iterator[str]:
    titles = reading.arms if reading.score == "score" else [reading.score]
    for title in titles:
        if column_names.lower_is_better(title) == (not lower_is_better):
            taken, other, do = ("Lower", "higher", "pass") if lower_is_better else ("Higher", "lower", "leave out")
            yield Serious(f"{taken} was taken as better. If {other} is better for {title!r}, {do} --higher-is-better.")
            break
    if reading.select_by and column_names.bare(reading.select_by) == reading.score:
        yield Serious("Each seed chose its run by the score that is compared, which favours the arm with more runs.")


@dataclass
class _Check:
    """One track's runs. What would make the test meaningless is an error, and what may be a slip is a warning."""

    name: str
    reading: Reading
    asked: Asked
    runs: Sequence[FinishedRun]
    select_lowest: bool
    lower_is_better: bool

    def __post_init__(self) -> None:
        self.seeded = self.reading.paired_by != "row"
        self.arms: dict[str, BySeed] = {}
        for run in self.runs:
            self.arms.setdefault(run.arm, {}).setdefault(run.seed, []).append(run)
        self.baseline = self.reading.arms[0]
        if self.baseline not in self.arms or len(self.arms) == 1:
            lacking = "an idea" if self.baseline in self.arms else repr(self.baseline)
            raise self._error(f"there is no run of {lacking}. Add its runs, or remove the others.")
        for arm, by_seed in self.arms.items():
            self._one_run_a_seed(arm, by_seed)
            if not self.asked.unpaired:
                self._same_seeds(arm, self.baseline)
                self._same_seeds(self.baseline, arm)

    def missing_scores(self, as_worst: bool) -> Iterator[str]:
        for arm, by_seed in self.arms.items():
            if lost := [seed for seed, runs in by_seed.items() if not np.isfinite(self._score(runs))]:
                where = f"seed {listed(lost)}" if self.seeded else listed(lost)
                what = f"{arm!r} has no finished run, or an empty, NaN or infinite score at {where}"
                if not as_worst:
                    raise self._error(f"{what}. Fill it in or, for a diverged run, pass --diverged worst.")
                yield Serious(f"{what}: counted as the worst score of both arms.")

    def doubts(self) -> Iterator[str]:
        yield from (f"{arm} has no runs here." for arm in self.reading.arms if arm not in self.arms)
        sizes = {arm: sum(map(len, by_seed.values())) / len(by_seed) for arm, by_seed in self.arms.items()}
        if self.reading.select_by:
            for arm, size in sizes.items():
                if abs(size / sizes[self.baseline] - 1) > 0.1:
                    theirs = sizes[self.baseline]
                    yield Serious(f"{arm} chose among {size:.3g} runs a seed, the baseline among {theirs:.3g}.")
            yield from self._of_selection()
        else:
            yield from self._of_settings()
        for arm in (arm for arm in self.arms if arm != self.baseline):
            picks, paired = list(map(self._pick, self.arms[arm].values())), not self.asked.unpaired
            yield from differences(self.arms[self.baseline], self.arms[arm], picks, paired, column_names.kind)
        yield from placeholders(self.runs, "test", self.lower_is_better)
        yield from placeholders(self.runs, "validation", self.select_lowest)
        scores = {arm: self._scores(arm) for arm in self.arms}
        for arm in list(self.arms):
            first, second = scores[self.baseline], scores[arm]
            if self.asked.unpaired:
                first, second = first[np.isfinite(first)], second[np.isfinite(second)]
                yield from self._of_copies(arm, second)
            else:
                both = np.isfinite(first) & np.isfinite(second)
                first, second = first[both], second[both]
            if arm == self.baseline or min(len(first), len(second)) < 2:
                continue
            yield from _of_units(first, second)
            if not self.asked.unpaired:
                yield from self._of_repeats(first, second)
                if not self.seeded:
                    yield from _of_order(first, second)

    def _scores(self, arm: str) -> NDArray[Any]:
        """In the order of the baseline's rows."""
        order = self.arms[arm if self.asked.unpaired else self.baseline]
        return np.array([self._score(self.arms[arm][seed]) for seed in order])

    def _score(self, runs: Sequence[FinishedRun]) -> float:
        pick = self._pick(runs)
        return np.nan if pick.unfinished else pick.test

    def _pick(self, runs: Sequence[FinishedRun]) -> FinishedRun:
        finished = [run for run in runs if not run.unfinished]
        if ranked := [run for run in finished if np.isfinite(run.validation)]:
            best = (min if self.select_lowest else max)(ranked, key=lambda run: run.validation)
            if np.isnan(best.test) and any(np.isfinite(run.test) and np.isnan(run.validation) for run in finished):
                raise self._error(
                    f"{best.place} has a {self.reading.select_by!r}, and the score stands on another row, as in a log "
                    "of curves. Give each run one row with its last values, or a file of its own."
                )
            return best
        if len(finished) > 1 and any(np.isfinite(run.test) for run in finished):
            raise self._error(f"{finished[0].place} has no {self.reading.select_by!r} to choose by. Fill it in.")
        return (finished or runs)[0]

    def _one_run_a_seed(self, arm: str, by_seed: BySeed) -> None:
        finished = {seed: [run for run in runs if not run.unfinished] for seed, runs in by_seed.items()}
        repeated = {seed: runs for seed, runs in finished.items() if len(runs) > 1}
        if self.reading.select_by or not repeated:
            return
        runs = next(iter(repeated.values()))
        differing = [name for name in runs[0].setting if len({repr(run.setting.get(name)) for run in runs}) > 1]
        how = f", in rows that differ in {listed(differing)}" if differing else ""
        raise self._error(
            f"the seeds {listed(repeated)} are repeated for {arm!r}{how}. Keep one row for each, name the tasks with "
            "--by, or let each seed choose by its validation score with --select-by COLUMN."
        )

    def _same_seeds(self, arm: str, other: str) -> None:
        if missing := [seed for seed in self.arms[other] if seed not in self.arms[arm]]:
            raise self._error(
                f"{arm!r} has no row for the seeds {listed(missing)}. Add them, or remove the pairs. If the arms "
                "were not meant to share seeds, pass --unpaired."
            )

    def _of_settings(self) -> Iterator[str]:
        for arm, by_seed in self.arms.items():
            settings = [run.setting for runs in by_seed.values() for run in runs if not run.unfinished]
            names = dict.fromkeys(name for setting in settings for name in setting if name != "last_step")
            if varying := [name for name in names if len({repr(setting.get(name)) for setting in settings}) > 1]:
                yield f"The seeds of {arm} differ in {listed(varying)}. A choice by this score would flatter it."

    def _of_selection(self) -> Iterator[str]:
        """A name can mislead about its direction. The runs show it, since validation and test scores go together."""
        gains = []
        for runs in (runs for by_seed in self.arms.values() for runs in by_seed.values()):
            scored = [run for run in runs if not run.unfinished and np.isfinite([run.validation, run.test]).all()]
            if len(scored) > 1:
                lowest, *_, highest = sorted(scored, key=lambda run: run.validation)
                gains.append(lowest.test - highest.test)
        sign = 1 if self.select_lowest == self.lower_is_better else -1
        if len(gains) >= MIN_SEEDS and np.mean(sign * np.array(gains) > 0) > 0.9:
            yield Serious(
                f"By {self.reading.select_by!r}, the seeds pick their worse runs, so a direction is wrong. Check "
                "--higher-is-better, or put loss or accuracy into that column's name."
            )

    def _of_copies(self, arm: str, scores: NDArray[Any]) -> Iterator[str]:
        """As `_of_repeats`, for one arm's runs that have no partners."""
        repeats = len(scores) - len(np.unique(scores))
        expected = len(scores) * (len(scores) - 1) / 2 * _tie_chance(scores)
        if repeats and (repeats == len(scores) - 1 or gammainc(repeats, expected) < 0.02):
            yield Serious(
                f"{repeats} of the {len(scores)} scores of {arm} repeat another exactly. If rows were copied, or the "
                "code ignores its seed, the verdict is overstated."
            )

    def _of_repeats(self, first: NDArray[Any], second: NDArray[Any]) -> Iterator[str]:
        """Rows that were pasted twice, told from the ties that coarse scores have by chance."""
        pairs = Counter(zip(first.tolist(), second.tolist(), strict=True))
        repeats = len(first) - len(pairs)
        if not repeats or np.array_equal(first, second):
            return
        expected = len(first) * (len(first) - 1) / 2 * _tie_chance(first) * _tie_chance(second - first)
        chance = float(gammainc(repeats, expected)) if len(pairs) > 1 else 0.0  # Of so many, by Poisson's law.
        what = f"{repeats} of the {len(first)} pairs of scores repeat another pair exactly"
        if chance < 1e-3 and repeats > 1 and not self.seeded:
            raise self._error(f"{what}, as if rows were pasted twice. Remove the repeats, or add a column 'seed'.")
        if chance < 0.02:
            yield Serious(f"{what}. If rows were copied, or the code ignores its seed, the verdict is overstated.")

    def _error(self, problem: str) -> JbenchError:
        return JbenchError(f"{self.name}: {problem}")


def _tie_chance(values: NDArray[Any]) -> float:
    """Roughly the chance that two values are equal, from their spread and the finest step between them."""
    different = np.unique(np.round(values, 12))
    return min(1.0, np.diff(different).min() / (3.5 * std(different))) if len(different) > 1 else 1.0


def _of_order(first: NDArray[Any], second: NDArray[Any]) -> Iterator[str]:
    """Without seeds, only the scores can show that the rows are something else."""

    def summarises(scores: NDArray[Any], row: int) -> bool:
        above = scores[:row]
        return bool(min(abs(scores[row] - above.mean()), abs(scores[row] - above.sum())) < 0.1 * std(above))

    def trend(scores: NDArray[Any]) -> float:
        ranks = scores.argsort(kind="stable").argsort()
        return abs(float(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1])) if std(scores) else 0.0

    n = len(first)
    if any(summarises(first, row) and summarises(second, row) for row in range(max(3, n - 2), n)):
        yield Serious("One of the last two rows looks like the mean or sum of those above. If it is, remove it.")
    if n >= 6 and min(trend(first), trend(second)) > min(0.95, 3 / np.sqrt(n - 1)):
        yield Serious(
            "Both arms' scores run in order down the rows. If these are the points of two curves, or each column was "
            "sorted by itself, they are not pairs and the verdict is void."
        )


def _of_units(first: NDArray[Any], second: NDArray[Any]) -> Iterator[str]:
    small, large = sorted((first, second), key=np.max)
    if small.min() >= 0 and small.max() <= 1 < large.min() and 70 * small.mean() < large.mean() < 140 * small.mean():
        yield Serious("One arm's scores are about 100 times the other's. If they are percentages, write both alike.")
