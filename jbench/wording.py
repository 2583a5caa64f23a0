"""The sentences of a report, generated from its numbers."""

from collections.abc import Mapping
from typing import Any

from jbench.verdicts import BETTER, UNDECIDED, WORSE

Json = Mapping[str, Any]


def number(value: Any) -> str:
    return "n/a" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def setting(values: Json) -> str:
    return ", ".join(f"{name}={f'{v:.3g}' if isinstance(v, float) else v}" for name, v in values.items()) or "none"


def level(comparison: Json) -> str:
    return f"{100 * (1 - comparison['alpha']):g}%"


def change(comparison: Json) -> str:
    """The difference with its interval, in percent of the baseline where that has a size."""
    suffix, form = ("_pct", "{:+.3g}%") if comparison["delta_pct"] is not None else ("", "{:+.3g}")
    middle = form.format(comparison["delta_pct" if suffix else "delta_mean"])
    ends = [comparison[f"ci_{end}{suffix}"] for end in ("low", "high")]
    return middle if None in ends else f"{middle} ({level(comparison)} interval {' to '.join(map(form.format, ends))})"


def evidence(comparison: Json) -> str:
    wins = f"better on {comparison['idea_wins']} of {comparison['n_pairs']} seeds"
    return f"{change(comparison)}, {wins}, p = {comparison['p_value']:.2g}"


def headline(verdict: str | None, idea: str, track: str) -> str:
    return {
        BETTER: f"{idea} beats the tuned baseline on {track}.",
        UNDECIDED: f"{idea} shows no significant difference from the tuned baseline on {track}.",
        WORSE: f"{idea} is worse than the tuned baseline on {track}.",
        None: f"There is no verdict for {idea} on {track}.",
    }[verdict]


def mechanism(signature: Json) -> str:
    probes = signature.get("probes", [])
    if not probes:
        return "The mechanism was not probed."
    held = [probe for probe in probes if probe["confirmed"]]
    trivial = sum(probe["holds_untrained"] for probe in held)
    return (
        f"The mechanism is {'confirmed' if signature['confirmed'] else 'not confirmed'}: {len(held)} of {len(probes)} "
        f"predictions held on every seed{f', {trivial} of them before training too' if trivial else ''}."
    )


def power(comparison: Json) -> str:
    """What the seeds could and could not show."""
    margin = comparison["margin"]
    if margin and margin["status"] != "undecided":
        shown = "at least" if margin["status"] == "exceeded" else "less than"
        return f"A gain of {margin['percent']:g}% is {margin['status']}: any gain is {shown} that."
    if margin:
        more = f" About {margin['seeds_to_settle']:,} would settle it." if margin["seeds_to_settle"] else ""
        return f"Too few seeds to say whether the gain reaches {margin['percent']:g}%.{more}"
    if comparison["verdict"] != UNDECIDED:
        return ""
    if not any(comparison["per_seed_diffs"]):
        return "The arms scored exactly alike on every seed."
    needed = comparison["seeds_needed"]
    more = f" One of the size observed would take about {needed:,} seeds." if needed else ""
    return f"These seeds find a difference of {comparison['mde_80']:.2g} four times in five.{more}"


def population(bench: Json) -> str:
    """What the seeds sample, and so what the verdict speaks for."""
    return {
        "fresh": "Each seed draws new data, so the verdict speaks for the process that generates them.",
        "resplit": "All seeds split the same rows, so the verdict speaks for random splits and initial weights on "
        "this data set. It does not speak for new data from the same source, however many seeds there are.",
        "same": "All seeds use the same split, so the verdict speaks for initial weights and batch orders on these "
        "very test rows. It does not speak for new data, however many seeds there are.",
    }[bench["population"]]


def cost(arm: Json) -> str:
    return f"{arm['parameters']:,} parameters, {arm['flops'] / 1e9:.3g} GFLOP a run, {arm['seconds']:.1f} s in all"


def limitations(bench: Json) -> str:
    budget = bench["budget"]
    parts = [
        f"One track ({bench['track']}) and one model ({bench['model']}) were tested, for {budget['epochs']} epochs on "
        f"{budget['n_train']:,} examples.",
        population(bench),
        power(bench["comparison"]),
    ]
    for role, names in bench["tuned_by_one_arm"].items():
        parts += [f"Only the {role} tuned {', '.join(names)}, and a difference may come from that."] * bool(names)
    return " ".join(filter(None, parts))
