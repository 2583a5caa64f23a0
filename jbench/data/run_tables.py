"""Tables of scores as a list of runs: which arm, track and seed each belongs to, and what it scored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jbench.data import column_names as names
from jbench.data.columns import Reader
from jbench.data.notation import fold
from jbench.data.run_names import read_name, says_seed, split_name, without_loggers
from jbench.data.tables import Table
from jbench.errors import JbenchError, Serious, listed, unknown
from jbench.execution.finished import FinishedRun

NAME, LAST_STEP = "Name", "last step"  # The columns that a table made of curves has.
_RUN_NAMES = ("name", "run name", "runname", "run", "file")
_SIZES = ("rank", "r", "k", "n", "dim", "size", "heads", "bits", "shots")
_FINISHED = "finished|completed?|success(ful)?|succeeded|done|ok|converged|early stop(ped|ping)?|keep|kept|discard(ed)?"
_UNFINISHED = (
    "fail(ed|ure)?|pruned|crash(ed)?|killed|running|waiting|scheduled|queued|pending|preempted|error(ed)?|timed? ?out"
    "|cancell?ed|aborted|interrupted|diverged|oom|out of memory|node fail|incomplete|unfinished"
)
# MLflow stores an infinite loss as the largest float64, and `nan_to_num` as the largest float32.
_INFINITE = 3.4e38


@dataclass(frozen=True, kw_only=True)
class Asked:
    """The flags of `jbench compare` that say where things are in the tables."""

    baseline: str
    ideas: Sequence[str] = ()
    by: str | None = None
    score: str | None = None
    select_by: str | None = None
    seed_column: str | None = None
    unpaired: bool = False
    decimal: str | None = None


@dataclass
class Reading:
    """`paired_by` says where the seeds were found, and is "row" if there are none."""

    runs: list[FinishedRun]
    arms: list[str]
    score: str
    select_by: str | None
    paired_by: str
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Cells:
    """The rows of all the tables, as text, and a column of them as numbers on demand."""

    def __init__(self, tables: Sequence[Table], decimal: str | None) -> None:
        self._tables, self._decimal = tables, decimal
        self.name = tables[0].name if len(tables) == 1 else f"{len(tables)} files"
        self._spelling: dict[str, str] = {}  # Files may differ in their letter case.
        frames = [table.cells.rename(columns=self._own) for table in tables]
        self.text = pd.concat([frame.astype("string") for frame in frames], ignore_index=True).fillna("")
        self.columns = [title for title in self.text if not re.fullmatch(r"unnamed:? \d+", title, re.IGNORECASE)]
        lines = [(table.name, line) for table in tables for line in table.cells.index]
        self.places = [f"{file}, line {line}" if len(tables) > 1 else f"line {line}" for file, line in lines]
        if len(tables) == 1 and {NAME, LAST_STEP} <= set(self.columns):
            self.places = list(self.text[NAME])

    def find(self, asked: str) -> str:
        """A column by its name, with or without a tool's prefix."""
        for same in (str.__eq__, lambda a, b: fold(a) == fold(b), lambda a, b: names.bare(a) == fold(b)):
            if len(matches := [title for title in self.text if same(title, asked)]) == 1:
                return matches[0]
        raise JbenchError(f"{self.name}: {unknown('column', asked, self.text)}")

    def has(self, asked: str) -> bool:
        return any(fold(title) == fold(asked) for title in self.text)

    def folded(self, column: str) -> pd.Series:
        cells = self.text[column]
        return cells.map({cell: fold(cell) for cell in cells.unique()})

    def numbers(self, column: str) -> np.ndarray:
        parts = []
        for table in self._tables:
            own = [title for title in table.cells if self._own(title) == column]
            read = Reader(table, self._decimal).column(own[0], numbers_only=True) if own else None
            parts.append(read.values if read else np.full(len(table.cells), np.nan))
        numbers = np.concatenate(parts)
        return np.where(np.abs(numbers) >= _INFINITE, np.copysign(np.inf, numbers), numbers)

    def is_numeric(self, column: str) -> bool:
        return bool(self.text[column].str.match(r"[-+−<>~$ ]*[.,]?\d").mean() > 0.25)

    def error(self, problem: str) -> JbenchError:
        return JbenchError(f"{self.name}: {problem}")

    def _own(self, title: str) -> str:
        return self._spelling.setdefault(fold(title), title) if len(self._tables) > 1 else title


def runs_of(tables: Sequence[Table], asked: Asked) -> Reading:
    cells = Cells(tables, asked.decimal)
    named = [asked.baseline, *asked.ideas]
    if len(set(map(fold, named))) < len(named):
        raise JbenchError("--baseline and --idea name the same thing twice. Name each arm once.")
    reading = _wide(cells, asked) if any(map(cells.has, named)) else _long(cells, asked)
    reading.notes[:0] = dict.fromkeys(note for table in tables for note in table.notes)
    reading.warnings[:0] = dict.fromkeys(warning for table in tables for warning in table.warnings)
    return reading


def _wide(cells: Cells, asked: Asked) -> Reading:
    """A column for each arm."""
    if asked.select_by:
        raise cells.error("--select-by needs a row for each run, and here each arm has a column. Melt the table.")
    by = asked.by and cells.find(asked.by)
    arms = [cells.find(name) for name in (asked.baseline, *asked.ideas)]
    if not asked.ideas:
        others = [title for title in _score_columns(cells, [*arms, by]) if cells.is_numeric(title)]
        others = [title for title in others if not names.is_about_scores(title)]
        arms += [cells.find("idea")] if cells.has("idea") or not others else others
    if len({cells.text[arm].str.endswith("%").any() for arm in arms}) > 1:
        raise cells.error(f"only some of {listed(arms)} are in percent. Write all alike.")
    rest = [title for title in cells.columns if title not in (*arms, by)]
    seed_columns = {arm: _seed_column(cells, asked, rest, arm) for arm in arms}
    seeded = all(seed_columns.values())
    if not seeded:
        _refuse_rows_that_are_no_seeds(cells, rest, by)
    tracks, unfinished, runs = _tracks(cells, by), _states(cells), []
    for arm, column in seed_columns.items():
        present = (cells.text[arm] != "") | (not asked.unpaired)  # Unpaired arms may differ in length.
        seeds = _seeds(cells, column, present) if column else pd.Series(cells.places)
        scores = cells.numbers(arm)
        settings = _settings(cells, [title for title in rest if title != column and names.is_knob(title)], present)
        runs += [
            FinishedRun(arm, tracks[i], seeds[i], settings[i], np.nan, scores[i], unfinished[i], cells.places[i])
            for i in np.flatnonzero(present).tolist()
        ]
    used = list(dict.fromkeys(filter(None, seed_columns.values())))
    paired_by = f"the column {listed(map(repr, used))}" if seeded else "row"
    reading = Reading(runs, arms, "score", None, paired_by, [f"Compared the columns {listed(map(repr, arms))}."])
    if not asked.ideas and (left := [title for title in rest if title not in used and cells.is_numeric(title)]):
        reading.notes.append(f"Left out {listed(map(repr, left))}. If one is an idea, name it with --idea.")
    _refuse_false_seeds(cells, used, rest, asked)
    return reading


def _long(cells: Cells, asked: Asked) -> Reading:
    """A row for each run."""
    by = asked.by and cells.find(asked.by)
    holder, arm_of, from_names = _arms(cells, asked, by)
    arms = _chosen_arms(cells, asked, arm_of)
    wanted = arm_of.isin(map(fold, arms))
    rest = [title for title in cells.columns if title not in (holder, by)]
    column, seeds, paired_by = _pairing(cells, asked, rest, by, arm_of[wanted], holder if from_names else None)
    select_by = asked.select_by and cells.find(asked.select_by)
    score = cells.find(asked.score) if asked.score else _score_column(cells, [holder, by, column, select_by])
    tests = cells.numbers(score)
    validations = cells.numbers(select_by) if select_by else np.full(len(tests), np.nan)
    rest = [title for title in rest if title not in (score, select_by, column)]
    tracks, ends = _tracks(cells, by, wanted), _states(cells, wanted)
    settings = _settings(cells, _conditions(cells, rest, arm_of[wanted]), wanted)
    for row in settings if from_names else ():
        in_name = read_name(cells.text[holder][row], {arm_of[row]}).settings
        settings[row] = {name: _value(value) for name, value in in_name.items()} | settings[row]
    spelled = {fold(arm): arm for arm in arms}
    runs = [
        FinishedRun(spelled[arm], tracks[i], seeds[i], settings[i], validations[i], tests[i], ends[i], cells.places[i])
        for i, arm in arm_of[wanted].items()
    ]
    where = f"the names in {holder!r}" if from_names else f"the column {holder!r}"
    notes = [f"Compared the column {score!r}, with the arms from {where}."]
    if others := [repr(arm) for arm in arm_of[~wanted].unique()]:
        notes.append(f"Left out the runs of {listed(others, most=3)}.")
    reading = Reading(runs, arms, names.bare(score), select_by, paired_by, notes)
    _refuse_false_seeds(cells, [column] if column else [], rest, asked)
    if select_by:
        _refuse_choice_of_task(cells, rest, [arm_of[wanted], tracks[wanted], seeds])
    if LAST_STEP in cells.columns:
        steps = pd.Series(cells.numbers(LAST_STEP))[wanted & np.isfinite(tests)]
        longest = steps.groupby(tracks).transform("max")
        if short := listed((cells.places[row] for row in steps.index[steps < 0.98 * longest]), most=4):
            stop = f"These runs stop before step {longest[steps < 0.98 * longest].iloc[0]:g}"
            reading.warnings.append(Serious(f"{stop}, and are compared as they ended: {short}."))
    if cells.has("hparams.seed") and not column and cells.is_numeric(saved := cells.find("hparams.seed")):
        reading.warnings.append(Serious(f"All runs have the same {saved!r}, so they may not be independent."))
    if from_names and not column and paired_by != "row" and not all(map(says_seed, cells.text[holder][wanted])):
        reading.warnings += _of_bare_numbers(cells, rest, cells.text[holder][wanted], seeds)
    return reading


def _of_bare_numbers(cells: Cells, rest: Sequence[str], run_names: pd.Series, seeds: pd.Series) -> list[str]:
    """The number that ends `adam_3` is a seed, and that of `lora_rank_8` is not."""
    numbers, example = list(map(float, seeds)), run_names.iloc[-1]
    words = {re.split(r"[\W_]", split_name(without_loggers(name))[0])[-1] for name in run_names}
    same = [title for title in rest if list(map(_value, cells.text[title][seeds.index])) == numbers]
    same = [title for title in same if not (names.may_be_seed(title) or names.bare(title) in ("id", "index", "number"))]
    way_out = f"If it is a seed, write it as seed{seeds.iloc[-1]} or put it in a column 'seed'."
    if setting := same or [word for word in words if len(words) == 1 and (names.is_knob(word) or word in _SIZES)]:
        raise cells.error(
            f"the number in {example!r} is the setting {setting[0]!r}, and settings of one seed give no verdict. Run "
            f"several seeds, and let each choose with --select-by. {way_out}"
        )
    if 2 * (np.diff(np.unique(numbers)) > 1).sum() >= len(set(numbers)):
        return [Serious(f"The number in {example!r} was taken for a seed, and may be a setting. {way_out}")]
    return []


def _pairing(
    cells: Cells, asked: Asked, rest: Sequence[str], by: str | None, arm_of: pd.Series, arms_from: str | None
) -> tuple[str | None, pd.Series, str]:
    """The column of seeds if one is used, each row's seed, and words for that. `arm_of` has just the wanted rows."""
    wanted = cells.text.index.to_series().isin(arm_of.index)
    column = _seed_column(cells, asked, rest, None, rows=wanted)
    run_names = arms_from or next((title for title in rest if names.bare(title) in _RUN_NAMES), None)
    if column and LAST_STEP in rest and cells.text[column][wanted].nunique() == 1 and not asked.seed_column:
        column = None  # A trainer's setting that is the same in all runs, such as the data's seed, pairs nothing.
    if run_names and not (asked.seed_column or names.is_seed(column or "")):
        texts = cells.text[run_names][wanted]
        seeds = texts.combine(arm_of, lambda name, arm: read_name(name, {arm}).seed)
        if seeds.notna().all() and (arms_from or all(map(says_seed, texts))):
            return None, seeds, f"the seed in {run_names!r}"
    if column:
        return column, _seeds(cells, column, wanted), f"the column {column!r}"
    if (arm_of == fold(asked.baseline)).sum() == 1:
        raise cells.error("each arm has one row. Transpose the table if its columns are seeds, or add more runs.")
    if not asked.unpaired:
        raise cells.error(
            "there is no column 'seed' to pair by, and no seed in the runs' names, as in adam/seed3. Name the column "
            "with --seed-column or, if the runs share no seeds, pass --unpaired."
        )
    _refuse_rows_that_are_no_seeds(cells, rest, by, within=arm_of)
    return None, pd.Series(cells.places)[wanted], "row"


def _refuse_choice_of_task(cells: Cells, rest: Sequence[str], same_seed: list[pd.Series]) -> None:
    for title in rest:
        is_task = names.kind(title) == "task" or names.bare(title) == "fold"
        if is_task and cells.folded(title).groupby(same_seed).nunique().max() > 1:
            raise cells.error(
                f"a seed's runs differ in {title!r}, so it would pick the easiest task. Pass --by {title!r} or, if "
                "that is a setting, rename the column."
            )


def _arms(cells: Cells, asked: Asked, by: str | None) -> tuple[str, pd.Series, bool]:
    """The column that says each run's arm, that arm folded, and whether it was cut out of the run's name."""
    named = {fold(name) for name in (asked.baseline, *asked.ideas)}
    columns = {title: cells.folded(title) for title in cells.columns if title != by}
    holders = [title for title, values in columns.items() if named <= set(values)]
    run_names = [title for title in columns if names.bare(title) in _RUN_NAMES]
    in_names = {title: cells.text[title].map(lambda name: read_name(name, named).arm) for title in run_names}
    # A folder's name tells two arms apart that have one optimizer among their settings.
    for title, arms in in_names.items():
        if named <= set(arms) and (not holders or (LAST_STEP in columns and NAME not in holders)):
            return title, arms, True
    if holders:
        # Two columns, such as W&B's Name and Group, may say the same.
        marks = [columns[title].where(columns[title].isin(named) | (not asked.ideas), "") for title in holders]
        if not all(mark.equals(marks[0]) for mark in marks):
            raise cells.error(
                f"the columns {listed(holders)} each hold these arms, on different rows. Remove all but one."
            )
        return holders[0], columns[holders[0]], False
    known = {*cells.columns}
    for values in (columns | in_names).values():
        if values.nunique() <= len(values) / 2:
            known.update(values)
    if absent := [name for name in (asked.baseline, *asked.ideas) if fold(name) not in set(map(fold, known))]:
        called = f" The runs have names such as {cells.text[run_names[0]][0]!r}." if run_names else ""
        raise JbenchError(
            f"{unknown('column or arm', absent[0], known - {''})}{called} An arm is a column, a value of one, or the "
            "start of the name of a run or its folder, as in adam/seed3."
        )
    raise cells.error("the arms must be columns, or values of one column.")


def _chosen_arms(cells: Cells, asked: Asked, arm_of: pd.Series) -> list[str]:
    """With no `--idea`, the arm called idea, or else all the others."""
    others = [arm for arm in arm_of.unique() if arm and arm != fold(asked.baseline)]
    if not others:
        raise cells.error(f"all its runs are of {asked.baseline!r}. Add those of an idea.")
    if asked.ideas or "idea" in others:
        return [asked.baseline, *(asked.ideas or ["idea"])]
    spelled = {fold(cell): cell for title in cells.columns for cell in cells.text[title].unique()}
    return [asked.baseline, *(spelled.get(arm, arm) for arm in others)]


def _seed_column(
    cells: Cells, asked: Asked, rest: Sequence[str], arm: str | None, rows: Any = slice(None)
) -> str | None:
    """Where each arm of a wide table has a column of seeds of its own, that of `arm`."""
    found = [title for title in rest if names.is_seed(title)]
    own = [title for title in found if arm and re.search(rf"\b{re.escape(fold(arm))}\b", fold(title))]
    if len(own) == 1:
        return own[0]
    if asked.seed_column and not (arm and len(found) > 1):
        return cells.find(asked.seed_column)
    varying = [title for title in found if cells.text[title][rows].nunique() > 1] or found
    if any(not cells.text[title][rows].equals(cells.text[varying[0]][rows]) for title in varying):
        way_out = (
            "Put each arm's name into its seeds' header." if arm else "Name the one to pair by with --seed-column."
        )
        raise cells.error(f"the columns {listed(varying)} hold different seeds. {way_out}")
    if varying:
        return varying[0]
    # A tool's own ID for a run is different in every row, and pairs nothing.
    weak = [title for title in rest if names.may_be_seed(title) and (arm or not cells.text[title][rows].is_unique)]
    return weak[0] if weak else None


def _seeds(cells: Cells, column: str, rows: pd.Series) -> pd.Series:
    labels = cells.text[column][rows].str.replace(r"[.,]0+$", "", regex=True)
    if (labels == "").any():
        raise cells.error(f"{cells.places[(labels == '').idxmax()]}: {column!r} is empty. Give every row its seed.")
    for odd in (~labels.str.contains(r"\d"), ~labels.str.fullmatch(r"(?i)(seed|run|fold|trial|s)?[ _#-]*\d+")):
        if 0 < odd.mean() < 0.5:
            row = odd.idxmax()
            raise cells.error(f"{cells.places[row]}: {labels[row]!r} is not a seed like the others. Remove that row.")
    return labels.str.replace(r"^0+(\d)", r"\1", regex=True).map(fold)


def _refuse_rows_that_are_no_seeds(
    cells: Cells, rest: Sequence[str], by: str | None, within: pd.Series | None = None
) -> None:
    groups = [each for each in (within, cells.text[by] if by else None) if each is not None]
    # A tracker's rows are whole runs, which may stop at different steps.
    tracked = any(names.bare(title) in (LAST_STEP, "run id", "trial id", "state") for title in rest)
    for title in rest:
        column = cells.text[title] if within is None else cells.text[title][within.index]
        if (column.groupby(groups).nunique().max() if groups else column.nunique()) > 1:
            if names.is_step(title) and not tracked:
                raise cells.error(
                    f"its rows differ in {title!r}, so they are points of curves and not seeds: one run an arm gives "
                    "no verdict. Give each seed's final score a row, with a column 'seed'."
                )
            if names.is_setting(title) and not (tracked and _is_label(column)):
                raise cells.error(
                    f"its rows differ in {title!r}, so they are settings and not seeds. Give each run a row with its "
                    "seed, and let each seed choose by validation with --select-by."
                )


def _refuse_false_seeds(cells: Cells, used: Sequence[str], rest: Sequence[str], asked: Asked) -> None:
    for column in used:
        if not names.may_be_seed(column) and names.is_knob(column):
            raise cells.error(f"{column!r} counts steps or settings, and not independent runs. Name a column of seeds.")
        others = [title for title in rest if title != column and names.is_knob(title)]
        follows = [title for title in others if cells.text[title].nunique() > max(2, cells.text[column].nunique() / 2)]
        if follows and not (asked.seed_column or names.is_seed(column) or asked.select_by):
            raise cells.error(
                f"{follows[0]!r} changes with {column!r}, so the rows look like steps or settings and not seeds. "
                f"If they are independent repeats, say so with --seed-column {column!r}."
            )


def _score_columns(cells: Cells, taken: Sequence[str | None]) -> list[str]:
    """The columns that could hold scores, be their cells plain numbers or not."""
    no_scores = (names.is_seed, names.may_be_seed, names.is_knob)
    free = [title for title in cells.columns if title not in taken and not any(test(title) for test in no_scores)]
    return [
        title
        for title in free
        if names.lower_is_better(title) is not None
        or names.bare(title) in ("score", "value", "result", "metric")
        or (cells.is_numeric(title) and names.bare(title) not in _RUN_NAMES)
    ]


def _score_column(cells: Cells, taken: Sequence[str | None]) -> str:
    found = _score_columns(cells, taken)
    found = [title for title in found if fold(title) == "score"] or found
    if len(found) != 1:
        raise cells.error(f"the score could be any of {listed(found) or 'no columns'}. Name it with --score.")
    return found[0]


def _tracks(cells: Cells, by: str | None, rows: Any = slice(None)) -> pd.Series:
    if not by:
        return pd.Series("", index=cells.text.index)
    if (empty := cells.text[by][rows] == "").any():
        raise cells.error(f"{cells.places[empty.idxmax()]}: {by!r} is empty. Give every row its task.")
    return cells.text[by].groupby(cells.folded(by)).transform("first")


def _states(cells: Cells, rows: Any = slice(None)) -> list[str | None]:
    """For each row, how its run ended if it did not finish."""
    found: list[str | None] = [None] * len(cells.text)
    for title in cells.columns:
        if (states := _state_words(cells, title)) is None:
            continue
        unfinished = states.str.fullmatch(_UNFINISHED)
        finished = states.str.fullmatch(_FINISHED)
        known = unfinished | (finished if finished.any() else states == "terminated")  # Ray's word for finished.
        # A column in which no word is known is about something else.
        if known.any() and (odd := (~known & (states != ""))[rows]).any():
            row = odd.idxmax()
            raise cells.error(
                f"{cells.places[row]}: {cells.text[title][row]!r} in {title!r} does not say whether the run finished. "
                "Write finished or failed."
            )
        for row in np.flatnonzero(unfinished):
            found[row] = "failed" if states[row] == "fail" else states[row]
    return found


def _state_words(cells: Cells, title: str) -> pd.Series | None:
    """A column's words for how each run ended, also where it has exit codes or says yes and no."""
    name = names.bare(title).removeprefix("is ")
    if re.fullmatch("(exit|return) ?(code|status)", name):
        return cells.text[title].str.fullmatch(r"[0:.]*").map({True: "", False: "failed"})
    if re.fullmatch(f"finished|completed?|{_UNFINISHED}", name) and not name.startswith("error"):
        answers = cells.folded(title).replace({"1": "true", "yes": "true", "0": "false", "no": "false"})
        words = {"false": "unfinished"} if re.fullmatch(_FINISHED, name) else {"true": name}
        return answers.map(words).fillna("") if answers.isin(["true", "false", ""]).all() else None
    if re.fullmatch("((run|job|trial|final) )?(state|status|outcome)", name):
        return cells.folded(title).str.removeprefix("trialstate.").str.replace(r"[\W_]+", " ", regex=True).str.strip()
    return None


def _is_label(column: pd.Series) -> bool:
    """Text that differs in every run, such as the path of its checkpoints."""
    return bool(column.is_unique and column.str.contains(r"[a-df-zA-DF-Z/]").all())


def _conditions(cells: Cells, rest: Sequence[str], arm_of: pd.Series) -> list[str]:
    """The columns that say how a run was made: by their names, or since each arm has one value of its own there."""
    found = []
    for title in rest:
        column = cells.text[title][arm_of.index]
        if kind := names.kind(title):
            is_condition = kind == "task" or not _is_label(column)
        else:
            pairs = set(zip(arm_of, column, strict=True))
            is_condition = len(pairs) == arm_of.nunique() and not all(arm in fold(cell) for arm, cell in pairs)
        if is_condition and names.bare(title) not in (*_RUN_NAMES, "state", "status"):
            found.append(title)
    return found


def _settings(cells: Cells, titles: Sequence[str], rows: pd.Series) -> dict[int, dict[str, Any]]:
    """For each row, its values in those of the columns that are not the same in all."""
    varying = cells.text.loc[rows, [title for title in titles if cells.text[title][rows].nunique() > 1]]
    return {
        row: {
            names.bare(title).replace(" ", "_"): _value(cell) for title, cell in zip(varying, line, strict=True) if cell
        }
        for row, line in zip(varying.index, varying.to_numpy(), strict=True)
    }


def _value(cell: str) -> float | str:
    number = pd.to_numeric(cell, errors="coerce")
    return float(number) if np.isfinite(number) else cell
