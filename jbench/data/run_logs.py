"""The logs that TensorBoard, Lightning, Hugging Face's Trainer and Ray Tune leave in a run's folder."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from jbench.data import column_names
from jbench.data.run_names import says_seed, without_loggers
from jbench.data.tables import read_text
from jbench.errors import JbenchError

EVENTS = "events.out.tfevents*"
SETTINGS = ("hparams.yaml", "params.json")
NUMBER = re.compile(r"[-+]?(\d*\.?\d+(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_STATE = "trainer_state.json"
_RESULTS = ("result.json", "all_results.json", "eval_results.json", "test_results.json")
_SAVING = 120  # Seconds.
_KERAS_FOLDER = re.compile(r"(?<=.)/(train|validation)$")
# For each metric, its steps and values in the order in which they were logged.
Curves = dict[str, list[tuple[float, float]]]


@dataclass
class Run:
    """`columns` has what is no curve. `restarted` says that later values replaced some that were logged earlier."""

    curves: Curves = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)
    restarted: bool = False

    def add(self, logs: Iterable[Curves]) -> None:
        """One logger's files, oldest first. One that starts afresh replaces the others, and any other goes on."""
        curves: Curves = {}
        for log in logs:
            again = [name for name in log.keys() & curves.keys() if log[name][0][0] <= curves[name][0][0]]
            # A test in a new process logs a single epoch again, and is no new run.
            if any(len(log[name]) > 1 or re.fullmatch("train(ing)?.loss.*", name) for name in again):
                curves, self.restarted = {}, True
            for name, points in log.items():
                curves.setdefault(name, []).extend(points)
        scores = [points for name, points in curves.items() if not column_names.is_step(name)]
        self.restarted |= any(points[-1][0] < max(points)[0] for points in scores)
        self.curves |= curves


def has_settings(file: Path) -> bool:
    return any(file.with_name(name).is_file() for name in SETTINGS)


def is_log(file: Path) -> bool:
    """Some names are too common to tell, unless the trainer's file of settings is beside them."""
    if file.name in ("metrics.csv", "result.json"):
        return has_settings(file)
    return file.match(EVENTS) or file.name in (_STATE, *_RESULTS)


def read_logs(names: dict[Path, str], tables: dict[Path, Run]) -> dict[str, Run]:
    """The runs that these files belong to. Each file has its folder's name, and `tables` are read already."""
    groups: dict[tuple[str, str], list[Path]] = {}
    settings = {file: _settings(file) for file in names}
    seeds = {repr([own[key] for key in own if column_names.is_seed(key)]) for own in settings.values()}
    for file in sorted(names, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file))):
        name = _KERAS_FOLDER.sub("", names[file])
        # Lightning counts a new version for a rerun as for another run, so only a seed shows that two are one.
        seeded = says_seed(name) or re.search(r"/\d+/", name) or len(seeds - {"[]"}) > 1
        own = name if "version_" in name and not seeded else without_loggers(name)
        groups.setdefault((own, repr(settings[file])), []).append(file)
    runs = {}
    for files in groups.values():
        run = Run(columns=settings[files[0]])
        for table in (tables[file] for file in files if file in tables):
            run.columns |= table.columns
        if all(files[0].with_name(name).exists() for name in ("params.json", "error.txt")):
            run.columns["State"] = "failed"
        run.add(tables[file].curves for file in files if file in tables)
        run.add(_histories([file for file in files if file.name == _STATE]))
        events = [_events(file, _KERAS_FOLDER.search(names[file])) for file in files if file.match(EVENTS)]
        run.add(curves for _, curves in sorted(events, key=lambda timed: timed[0]))
        # The Trainer saves its results after its state, or just before. Older ones are those of an earlier run.
        state_saved = max((file.stat().st_mtime for file in files if file.name == _STATE), default=0)
        results = {file: file.stat().st_mtime >= state_saved - _SAVING for file in files if file.name in _RESULTS}
        run.add(_curves(_load(file)) for file, is_current in results.items() if is_current)
        run.restarted |= not all(results.values())
        runs[_KERAS_FOLDER.sub("", min((names[file] for file in files), key=len))] = run
    return runs


def _load(file: Path) -> list[dict[str, Any]]:
    """The one mapping in a file, or that on each of its lines."""
    text = read_text(file)
    try:
        if file.suffix == ".yaml":  # This loader makes only text, whatever Python objects the file's tags ask for.
            records = [yaml.load(text, yaml.BaseLoader) or {}]
        else:
            records = list(map(json.loads, filter(str.strip, re.split(r"\n(?=\{)", text))))
        return [dict(record) for record in records]
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise JbenchError(f"{file} cannot be read: {error}. Mend it, or move its run out of the folder.") from error


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat |= _flat(value, f"{prefix}{key}/") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _settings(file: Path) -> dict[str, str]:
    records = [record for own in map(file.with_name, SETTINGS) if own.is_file() for record in _load(own)]
    return {name: str(value) for record in records for name, value in _flat(record, "hparams.").items()}


def _curves(records: Sequence[dict[str, Any]]) -> Curves:
    curves: Curves = {}
    for record in records:
        step = next((float(record[key]) for key in ("training_iteration", "step") if record.get(key)), 0)
        for name, value in _flat(record).items():
            is_number = bool(NUMBER.fullmatch(str(value)))
            if (is_number or name in curves) and not name.startswith("config/"):  # A NaN may be saved as null.
                curves.setdefault(name, []).append((step, float(value) if is_number else np.nan))
    return curves


def _histories(states: Sequence[Path]) -> list[Curves]:
    """Each checkpoint has the Trainer's whole history so far, and those of an earlier run may still lie there."""
    oldest_first = sorted(states, key=lambda file: file.stat().st_mtime)
    histories = [record.get("log_history", []) for file in oldest_first for record in _load(file)]
    runs = [list(same) for _, same in groupby(filter(None, histories), key=lambda history: repr(history[0]))]
    return [_curves(max(same, key=len)) for same in runs]


def _events(file: Path, keras: re.Match[str] | None) -> tuple[float, Curves]:
    """The time of the file's last event, and its scalars."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise JbenchError('Event files need TensorBoard. In the clone: pip install ".[tensorboard]"') from None

    time, curves, prefix = 0.0, Curves(), f"{keras[1]}/" if keras else ""
    for event in EventFileLoader(str(file)).Load():
        for value in event.summary.value:
            # Only a tag's first event has to say that it is a scalar.
            if prefix + value.tag in curves or value.metadata.plugin_data.plugin_name == "scalars":
                curves.setdefault(prefix + value.tag, []).append((event.step, make_ndarray(value.tensor).item()))
                time = event.wall_time
    return time, curves
