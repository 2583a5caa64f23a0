"""A report in a user's hands: a mapping of its JSON, which opens from a file of any version."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from jbench.errors import JbenchError, choose
from jbench.files import write_atomically
from jbench.reporting import frames, stored
from jbench.reporting.findings import VERSION, Findings, GridFindings, SingleFindings
from jbench.reporting.frames import Unsaved
from jbench.reporting.rendering.summary import summary
from jbench.reporting.rendering.text import printable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from jbench.spec.track import Splits

MAX_BYTES = 2**28
ROLES = ("baseline", "idea", "off")


class Report(Mapping[str, Any]):
    """The result of `benchmark`: the JSON of `report.json`, whose keys are also attributes.

    `practical_verdict` is "helps", "inconclusive", "harms" or None. `results` has a row for each idea in each
    condition, and `overall` one for each idea. The manual's page on the report explains every key.
    Printing a report gives the summary that the command line prints, and a notebook adds the main figure.

    Examples:
        >>> import jbench as jb
        >>> report = jb.benchmark("optax:sgd", seeds=8, track="tabular")
        >>> report.practical_verdict, len(report.scores("idea"))
        ('harms', 8)
    """

    def __init__(
        self, data: dict[str, Any], weights: Callable[[int, str], Any] | None = None, unsaved: Sequence[Unsaved] = ()
    ) -> None:
        self._data, self._weights, self._unsaved = data, weights, unsaved

    @classmethod
    def of(
        cls, findings: Findings, weights: Callable[[int, str], Any] | None = None, unsaved: Sequence[Unsaved] = ()
    ) -> "Report":
        """The report of these typed findings. `weights(row, role)` gives trained weights."""
        return cls(msgspec.json.decode(msgspec.json.encode(findings)), weights, unsaved)

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        """Open a report of any version.

        Args:
            path: A report file, or the run folder that holds one. Text around the JSON is passed over.

        Returns:
            The report, with its keys exactly as they were stored.
        """
        path = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
        if not path.is_file():
            if path.with_name("screen.json").is_file():
                raise JbenchError(f"{path.parent} holds a screen. Name the folder of one of its runs.")
            raise JbenchError(f"There is no report at {path}. Name a report file, or the folder of a run.")
        if path.stat().st_size > MAX_BYTES:
            raise JbenchError(f"{path} is larger than 256 MiB, the limit for a report.")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        opening = re.search(r'\{\s*"', text)
        try:
            data = json.JSONDecoder().raw_decode(text, opening.start() if opening else 0)[0]
        except (ValueError, RecursionError) as error:
            raise JbenchError(f"{path} is not a report: {error}. A report is JSON in UTF-8.") from error
        if isinstance(data, dict) and "bench_version" in data:
            data = {"bench_report": data}
        if not (isinstance(data, dict) and isinstance(data.get("bench_report"), dict)):
            raise JbenchError(f"{path} is not a report: it has no bench_report.")
        report = cls(data)
        if report.version not in range(1, VERSION + 1):
            raise JbenchError(
                f"{path} has the version {report.version!r}. This jbench reads 1 to {VERSION}: upgrade it."
            )
        return report

    @cached_property
    def findings(self) -> Findings:
        """The same report as typed records, in the form of the newest version."""
        return stored.typed(self._data)

    @property
    def version(self) -> int:
        """The version of the report's format."""
        return self.bench_report.get("bench_version", 1)

    @property
    def comparison(self) -> dict[str, Any]:
        """The fields of the `Comparison`, for one idea in one condition. In a grid, each row of `results` has one."""
        return self.bench_report.get("comparison") or {}

    @property
    def lower_is_better(self) -> bool:
        """The direction of the score, for one idea in one condition."""
        return stored.lower_is_better(self._details(None))

    def arms(self, row: int | None = None) -> dict[str, dict[str, Any]]:
        """Each arm's fields by role, with the baseline's `full` moved into place. A grid needs the `row`."""
        return stored.stated_arms(self._details(row))

    def scores(self, role: str, row: int | None = None) -> list[float]:
        """The test score of each seed.

        Args:
            role: "baseline", "idea", "off" or "without PART".
            row: In a grid, the position in `results`.
        """
        choose("arm", role, dict.fromkeys(ROLES) | self.arms(row))
        return stored.stated_scores(self.arms(row), role)

    def rows(self) -> list[dict[str, Any]]:
        """One row for each seed: the arms' scores, their difference, and the settings chosen.

        In a grid each row also has the idea's `name`, its `track` and the values of `over`.
        """
        return frames.of_each_row(self.findings, frames.seeds)

    def to_frame(self) -> "pd.DataFrame":
        """`rows()` as a pandas data frame."""
        return _frame(self.rows())

    def trials(self) -> "pd.DataFrame":
        """A data frame with every run, the pilot's too: `arm`, `seed`, a column for each axis, `validation` and `test`.

        A run that diverged has NaN. A grid's frame begins as that of `rows()` does, and lists a baseline's runs with
        each idea that met it. Choosing among these runs by `test` would undo what the protocol is for.
        """
        return _frame(frames.of_each_row(self.findings, frames.trials)).astype({"validation": float, "test": float})

    @property
    def parts(self) -> "pd.DataFrame":
        """A data frame of what each of `Idea(parts=...)` adds: the whole idea against the idea without that part.

        It has `part`, `delta_pct` with `ci_low_pct` and `ci_high_pct`, `p_value` and `practical_verdict`. The last two
        are corrected for all parts. One that matters "helps", but parts that stand in for each other each show no gain.
        """
        records = frames.of_each_row(self.findings, frames.parts)
        return _frame(records, None if records else frames.PART_COLUMNS)

    def curves(self, arm: str = "idea", row: int | None = None) -> "pd.DataFrame":
        """A data frame of each seed's chosen run along training: `seed`, `step`, `train` and `validation`.

        Args:
            arm: "baseline", "idea", "off" or "without PART".
            row: In a grid, the position in `results`.
        """
        unsaved = self._unsaved_row("each seed's curves", row)
        seeds = self._details(row)["reproduce"]["seeds"]
        records = frames.curves(choose("arm", arm, unsaved.chosen), seeds, unsaved.curve_steps)
        return _frame(list(records), ["seed", "step", "train", "validation"])

    def data(self, seed: int, row: int | None = None) -> "Splits":
        """The splits that a seed really had, as NumPy arrays. Training data that are drawn by step stay a function.

        Args:
            seed: As in the `seed` column of `to_frame()` or `trials()`.
            row: In a grid, the position in `results`.
        """
        data, reproduce = self._unsaved_row("the data", row).data, self._details(row)["reproduce"]
        seeds = reproduce["seeds"]
        if seed not in (*seeds, *reproduce["pilot_seeds"]):
            raise JbenchError(f"This experiment has no seed {seed!r}. Its seeds are {seeds[0]} to {seeds[-1]}.")
        if not data or (splits := data(int(seed))) is None:
            raise JbenchError("These arms load their own data, which jbench never sees.")
        return splits

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the figure that carries the result, on `ax` or on a new figure of pyplot's, and return the axes."""
        from jbench.reporting.rendering.pages import plots

        if not (found := plots(self.findings)):
            raise JbenchError("No row of this grid has a verdict, so there is nothing to draw.")
        return found[0].draw_on(ax)

    def to_dict(self) -> dict[str, Any]:
        """A copy of the JSON, as Python objects."""
        return json.loads(json.dumps(self._data))

    def to_json(self) -> str:
        """The JSON as text."""
        return json.dumps(self._data, indent=1, allow_nan=False)

    def save(self, path: str | Path) -> None:
        """Write the JSON to this file, whole or not at all."""
        write_atomically(Path(path), self.to_json() + "\n")

    def weights(self, role: str = "idea", row: int | None = None) -> Any:
        """The flax variables of each seed's chosen model, stacked along a first axis. It trains those runs again.

        Args:
            role: "baseline", "idea", "off" or "without PART".
            row: In a grid, the position in `results`.
        """
        if self._weights is None:
            raise JbenchError(
                "This report holds no weights or outputs: it was saved, or is not of JAX runs. "
                "For a JAX idea, call jbench.benchmark again: stored runs make it quick."
            )
        choose("arm", role, self.arms(row))
        return self._weights(row or 0, role)

    def outputs(self, role: str = "idea", row: int | None = None) -> Any:
        """All but the scores that a pure arm returned for each seed, stacked. It trains those runs again.

        Args:
            role: "baseline", "idea", "off" or "without PART".
            row: In a grid, the position in `results`.
        """
        return self.weights(role, row)

    @property
    def _is_grid(self) -> bool:
        return self.version > 2 and "comparison" not in self.bench_report

    def _details(self, row: int | None) -> dict[str, Any]:
        if not self._is_grid:
            return self.bench_report
        if row not in range(len(self.results)):
            raise JbenchError(f"This report is a grid. Say which of its results with row=0 to {len(self.results) - 1}.")
        return self.results[row]["details"]

    def _unsaved_row(self, what: str, row: int | None) -> Unsaved:
        self._details(row)
        if not self._unsaved:
            raise JbenchError(
                f"A saved report does not hold {what}. Call jbench.benchmark again: stored runs make it quick."
            )
        return self._unsaved[row or 0]

    def _repr_html_(self) -> str:
        from jbench.reporting.rendering.pages import notebook_cell

        return notebook_cell(repr(self), self.findings)

    def __getitem__(self, key: str) -> Any:
        return self._data[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._data:
            raise AttributeError(f"A report has no {name!r}.")
        return self._data[name]

    def __repr__(self) -> str:
        if self.version == 1:
            return printable(self.get("verdict", "A version 1 report."))
        if self._is_grid:
            return summary(self.findings, colour=False)
        return summary(self.findings, colour=False, opening=self.verdict)


def _frame(records: list[dict[str, Any]], columns: list[str] | None = None) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(records, columns=columns)


def schema() -> dict[str, Any]:
    """The JSON Schema of a report of version 2 or 3, drawn from its types."""
    choices, definitions = msgspec.json.schema_components([SingleFindings, GridFindings])
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"jbench report, version {VERSION}",
        "anyOf": list(choices),
        "$defs": definitions,
    }
