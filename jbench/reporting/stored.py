"""Reading a report's JSON, of any version."""

from collections.abc import Mapping
from typing import Any

import msgspec

from jbench.errors import JbenchError
from jbench.experiment.entries import without
from jbench.reporting.findings import Findings, GridFindings, SingleFindings
from jbench.spec.axes import is_number

Json = Mapping[str, Any]


class Damaged(JbenchError):
    """A report that does not fit its schema."""


def typed(data: Json) -> Findings:
    bench = data["bench_report"]
    version = bench.get("bench_version", 1)
    if version == 1:
        from jbench.legacy.reports import from_version_1

        return from_version_1(data)
    kind = SingleFindings if version == 2 or "comparison" in bench else GridFindings
    try:
        found = msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise Damaged(f"The report does not fit its schema. {error}.") from error
    if version == 2 and isinstance(found, SingleFindings):
        from jbench.legacy.reports import from_version_2

        return from_version_2(found)
    whole_rows = all(result.details for result in found.results) if kind is GridFindings else len(found.results) == 1
    if not found.results or not whole_rows:
        raise Damaged("The report does not fit its schema. A row of its results is missing, or a row's details are.")
    return found


def stated_arms(bench: Json) -> dict[str, dict[str, Any]]:
    """Each arm's fields by role, with the baseline's `full` and a separate `idea_sweep` moved into place."""
    arms = {}
    parts = {without(part["part"]): part for part in bench.get("parts", ())} if bench.get("bench_version") == 3 else {}
    for role, arm in ({role: bench.get(role) for role in ("baseline", "idea", "off")} | parts).items():
        if isinstance(arm, dict):
            fields = {"sweep": bench.get(f"{role}_sweep"), **arm, **as_mapping(arm.get("full"))}
            sweep = fields["sweep"] if isinstance(fields["sweep"], list) else []
            arms[role] = fields | {"sweep": [tried for tried in sweep if isinstance(tried, dict)]}
    return arms


def stated_scores(arms: Mapping[str, Json], role: str) -> list[float]:
    scores = arms.get(role, {}).get("per_seed")
    if not isinstance(scores, list) or not all(map(is_number, scores)):
        raise JbenchError(f"The report has no list of numbers at {role}.per_seed, so there is nothing to go by.")
    return scores


def lower_is_better(bench: Json) -> bool:
    return not str(bench.get("metric_direction", "lower")).casefold().startswith("higher")


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
