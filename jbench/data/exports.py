"""What trackers export and trainers log, as tables with a row for each run."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

from jbench.data import column_names
from jbench.data.columns import Reader
from jbench.data.notation import fold
from jbench.data.run_logs import EVENTS, NUMBER, SETTINGS, Curves, Run, has_settings, is_log, read_logs
from jbench.data.run_names import says_seed, split_name, without_loggers
from jbench.data.run_tables import LAST_STEP, NAME, Asked
from jbench.data.tables import Table, read_table, table_of_frame, unpacked_name
from jbench.errors import JbenchError, listed

MAX_FILES = 5_000
_HEADERS = ("seed", "seeds", "random seed", "seed id", "random state", "fold", "run", "run id", "trial")
_STEP_COLUMNS = ("step", "global step", "training iteration", "iteration", "iter", "epoch")  # The finest first.
_SCALAR_COLUMNS = ["wall time", "step", "value"]
_SCALAR_FILE = re.compile(r"run[-_](?P<run>.+?)[-_,]tag[-_](?P<tag>.+)")


def read_runs(paths: Sequence[Path], asked: Asked, sheet: str | None) -> list[Table]:
    """A table for each file. Files of curves together make one table, with each run's last values."""
    flags = filter(None, (asked.baseline, *asked.ideas, asked.by, asked.score, asked.select_by))
    expected = [*flags, *([asked.seed_column] if asked.seed_column else _HEADERS), "Wall time", "Step"]
    logs, files = _files(paths)
    files += [file for file in logs if file.suffix == ".csv" and file.stat().st_size]
    tables, runs, logged = [], dict[str, Run](), {}
    same_names = len({file.name for file in files}) < len(files)
    for path, name in zip(files, _distinct_names(files), strict=True):
        try:
            table = read_table(path, expected, sheet)
        except JbenchError as error:
            raise JbenchError(f"{path.parent}: {error}") if same_names else error from None
        table.name = str(path) if same_names else table.name
        if list(map(fold, table.cells)) == _SCALAR_COLUMNS:
            _add_scalars(runs, table, name, asked.decimal)
        elif any(title.endswith("__MIN") for title in table.cells):
            _add_chart(runs, table, asked.decimal)
        elif len(files) > 1 and (run := _as_log(table, path, name, asked)):
            logged[path] = run
            logs.setdefault(path, name)
        else:
            logs.pop(path, None)
            tables.append(_with_file(_unquoted(table), name if len(files) > 1 else None))
    if runs := runs | read_logs(logs, logged):
        tables.append(_table_of_ends(runs, paths[0].name if len(paths) == 1 else f"{len(paths)} files", asked.score))
    return tables


def _files(paths: Sequence[Path]) -> tuple[dict[Path, str], list[Path]]:
    """Trainers' logs with their folders' names, and other files. A folder without such logs stands for its CSVs."""
    logs: dict[Path, Path] = {}
    files: dict[Path, Path] = {}
    by_name = all(map(Path.is_dir, paths)) and len({path.name for path in paths}) == len(paths)
    for path in paths:
        inside = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        found = [file for file in inside if is_log(file) and file.exists()]
        if not find_spec("tensorboard"):
            found = [file for file in found if not file.match(EVENTS)] or found
        # A run that crashed at its start has left only its settings.
        like_runs = {(len(file.parts), name) for file in found for name in SETTINGS if file.with_name(name).exists()}
        found += [file for file in inside if (len(file.parts), file.name) in like_runs]
        # Or it has left only its folder, beside those of the other seeds.
        with_logs = {folder for file in found for folder in file.parents}
        of_seeds = {folder.parent for folder in with_logs if says_seed(folder.name) and path in folder.parents}
        beside = (each for folder in of_seeds for each in folder.iterdir() if each.is_dir() and says_seed(each.name))
        found += [folder / SETTINGS[0] for folder in beside if folder not in with_logs]
        base = os.path.dirname(os.path.abspath(path)) if by_name else path.absolute().anchor
        logs |= {file: Path(os.path.relpath(file.parent, base)) for file in found}
        others = [] if found else [file for file in inside if file.suffix == ".csv" or file == path]
        if not (found or others):
            raise JbenchError(
                f"The folder {path} holds no CSV file, and no log of TensorBoard, Lightning, Hugging Face's Trainer "
                "or Ray Tune. Export a table with a row for each run, and name that file."
            )
        files |= {file.resolve(): file for file in others}
    if len(files) > MAX_FILES:
        raise JbenchError(f"There are {len(files):,} files, and the limit is {MAX_FILES:,}. Join them into one table.")
    folders = _without_common_start([folder.parts for folder in logs.values()])
    return dict(zip(logs, map("/".join, folders), strict=True)), list(files.values())


def _without_common_start(paths: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    while len({parts[0] for parts in paths}) == 1 and min(map(len, paths)) > 1:
        paths = [parts[1:] for parts in paths]
    return paths


def _distinct_names(files: Sequence[Path]) -> list[str]:
    """Each file's path without its ending, and without the parts that all of them share."""
    paths = _without_common_start([unpacked_name(file.absolute()).with_suffix("").parts for file in files])
    return ["/".join(parts[::-1]) for parts in _without_common_start([parts[::-1] for parts in paths])]


def _with_file(table: Table, name: str | None) -> Table:
    """Of several files, each may be an arm, a track or a run, so its name is a column too."""
    return table if name is None or "file" in table.cells else replace(table, cells=table.cells.assign(file=name))


def _unquoted(table: Table) -> Table:
    """MLflow's page writes -0.5 as '-0.5, so that a spreadsheet does not take it for a formula."""
    cells = table.cells.copy()
    for title in cells.select_dtypes(["string", "object"]):
        cells[title] = cells[title].str.replace(r"^'(?=[-+][\d.])", "", regex=True)
    return replace(table, cells=cells)


def _points(table: Table, title: str, steps: np.ndarray, decimal: str | None) -> list[tuple[float, float]]:
    """An empty cell was not logged, and a NaN was."""
    values = Reader(table, decimal).column(title, numbers_only=True).values
    logged = (table.cells[title].astype("string").fillna("") != "").to_numpy()
    return list(zip(steps[logged].tolist(), values[logged].tolist(), strict=True))


def _as_log(table: Table, path: Path, name: str, asked: Asked) -> Run | None:
    """The table as one run's curves, if it has a row for each time that something was logged."""
    cells, titles = table.cells.astype("string").fillna(""), {fold(title): title for title in table.cells}
    step = next((titles[title] for title in _STEP_COLUMNS if title in titles), None)
    varying = [title for title in cells if cells[title][cells[title] != ""].nunique() > 1]
    seeded = split_name(without_loggers(name))[1] is not None
    of_trainer = has_settings(path) or path.parent.match("version_*")
    if not step or not (of_trainer or (step in varying and (seeded or path.stem in ("metrics", "progress")))):
        return None
    for title in varying:  # Its rows may be those of several seeds, tasks or arms.
        counts_runs = column_names.is_seed(title) or column_names.may_be_seed(title) or title == asked.by
        if counts_runs or column_names.kind(title) == "task" or fold(asked.baseline) in set(cells[title].map(fold)):
            return None
    # Where the steps have both scores, --select-by stops each run at its best step.
    scores = [titles[fold(flag)] for flag in (asked.score, asked.select_by) if flag and fold(flag) in titles]
    if asked.select_by and (seeded or not of_trainer) and (cells[scores] != "").all(axis=1).sum() > 1:
        return None
    run, steps = Run(), Reader(table, asked.decimal).column(step, numbers_only=True).values
    for title in cells:
        if title in scores or all(NUMBER.fullmatch(cell.replace(",", ".")) for cell in cells[title] if cell):
            run.curves[title] = _points(table, title, steps, asked.decimal)
        else:
            run.columns[title] = cells[title].iloc[-1]
    run.curves = {title: points for title, points in run.curves.items() if points}
    return run


def _add(runs: dict[str, Run], name: str, curves: Curves) -> None:
    run = runs.setdefault(name, Run())
    if twice := run.curves.keys() & curves.keys():
        raise JbenchError(f"Two runs are called {name!r}, with curves of {min(twice)!r}. Keep one, or rename them.")
    run.add([curves])


def _add_scalars(runs: dict[str, Run], table: Table, name: str, decimal: str | None) -> None:
    """TensorBoard's download of one curve, whose file name holds the run and perhaps the tag."""
    times, steps, values = (Reader(table, decimal).column(title, numbers_only=True).values for title in table.cells)
    points = [(steps[row], values[row]) for row in np.lexsort((steps, times))]
    named = _SCALAR_FILE.fullmatch(name)
    _add(runs, named["run"] if named else name, {named["tag"] if named else "Value": points})


def _add_chart(runs: dict[str, Run], table: Table, decimal: str | None) -> None:
    """W&B's chart: steps down the first column, and a column `RUN - METRIC` for each curve."""
    steps = Reader(table, decimal).column(table.cells.columns[0], numbers_only=True).values
    for title in table.cells.columns[1:]:
        run, _, metric = title.rpartition(" - ")
        if not run or metric.startswith("_step") or metric.endswith(("__MIN", "__MAX")):
            continue
        low, high = (table.cells.get(f"{title}__{end}") for end in ("MIN", "MAX"))
        if low is not None and high is not None and not low.equals(high):
            raise JbenchError(
                f"{table.name}: {title!r} is a mean over a group of runs or of steps, since its MIN and MAX differ. "
                "Switch off the chart's grouping and smoothing, or export the table of runs."
            )
        if points := _points(table, title, steps, decimal):
            _add(runs, run, {metric: sorted(points, key=lambda point: point[0])})


def _table_of_ends(runs: dict[str, Run], name: str, score: str | None) -> Table:
    rows, paths = [], _without_common_start([tuple(run.split("/")) for run in runs])
    # Where a learning rate ends is no setting of the run.
    moving = {tag for run in runs.values() for tag, points in run.curves.items() if points[0][1] != points[-1][1]}
    schedules = {"step", *filter(column_names.is_setting, moving - {score})}
    for path, run in zip(paths, runs.values(), strict=True):
        steps = {fold(metric): points[-1][0] for metric, points in run.curves.items()}
        # A final score is often logged with no step.
        last = steps.get(fold(score or "")) or max(steps.values(), default=0) or np.nan
        ends = {tag: points[-1][1] for tag, points in run.curves.items() if tag not in schedules}
        rows.append(run.columns | ends | {NAME: "/".join(path), LAST_STEP: last})
    if not any(run.curves for run in runs.values()):
        raise JbenchError(f"The logs in {name} hold no numbers.")
    table = table_of_frame(pd.DataFrame(rows), name)
    table.notes.append(f"Took the last value of the curves of {len(rows)} runs.")
    if again := listed((name for name, run in runs.items() if run.restarted), most=4):
        table.warnings.append(f"The steps go back, as after a rerun or restart, and the latest values count: {again}.")
    return table
