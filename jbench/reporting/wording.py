"""The sentences of a report, generated from its numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jbench.stats.verdicts import BETTER, UNDECIDED, WORSE

if TYPE_CHECKING:  # Every command words its answer here, and `--help` must not wait for JAX.
    from jbench.reporting.findings import ArmRecord, Details, Findings, Mechanism, PartRecord, Result, Row
    from jbench.spec.predictions import Bound
    from jbench.stats.comparison import Comparison
    from jbench.stats.overall import Overall
    from jbench.stats.speedup import Speedup

Json = Mapping[str, Any]

UNTRUSTED = "untrusted"
WEIGHTING = (
    "The overall change is a weighted mean: a condition counts less if it is very noisy, or if the idea's score far "
    "exceeds the baseline's there."
)
FROM_A_SCREEN = "This idea was picked from a screen. Its verdict here is not corrected for that: go by screen.json."
POPULATIONS = {
    "fresh": "The data differ from seed to seed, so the verdict speaks for whatever the track draws them from. If "
    "that is a fixed set of rows, it speaks for those rows alone.",
    "resplit": "All seeds draw on the same rows, so the verdict speaks for random draws and initial weights on "
    "this data set. It does not speak for new data from the same source, however many seeds there are.",
    "same": "All seeds use the same split, so the verdict speaks for initial weights and batch orders on these "
    "very test rows. It does not speak for new data, however many seeds there are.",
    "unknown": "The verdict speaks for whatever the seed changes in the training code, which jbench cannot see.",
}


def number(value: Any) -> str:
    if value is None:
        return "n/a"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def listed(names: Sequence[str], most: int | None = None) -> str:
    """Such as "a, b and c", or "a, b and 3 more"."""
    if most and len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def few(names: Sequence[str]) -> bool:
    """Whether a headline has room for these names."""
    return len(names) <= 3 and len(listed(names)) <= 60


def named(names: Sequence[str], noun: str = "") -> str:
    """The names, or their count where they would take too long to read."""
    if few(names):
        return listed(names)
    return count(len(names), noun) if noun else f"{len(names):,}"


def setting(values: Json) -> str:
    shown = [f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items()]
    return ", ".join(shown) or "none"


def axis(values: Any) -> str:
    if isinstance(values, Mapping):
        return f"{values['low']:g} to {values['high']:g}"
    return ", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)


def score(split: str, metric: str) -> str:
    """Such as "test loss". A column of finished runs may name its split itself, as test_loss and val_acc do."""
    own_split = re.search(r"(?<![a-z])(test|val|valid|validation|eval|dev|train)(?![a-z])", metric, re.IGNORECASE)
    if not own_split:
        return f"{split} {metric}"
    if split == "test":
        return f"{metric} score" if own_split[0] == metric else metric
    rest = f"{metric[: own_split.start()]}{metric[own_split.end() :]}".strip(" _/.-")
    return f"{split} {rest or 'score'}"


def percent(value: float) -> str:
    return f"{value:+,.0f}%" if 100 <= abs(value) < 1e7 else f"{value:+.3g}%"


def p_value(p: float) -> str:
    """Two digits, or as many as keep a p from being rounded across 0.05."""
    return f"{p:.4g}" if f"{p:.2g}" == "0.05" else f"{p:.2g}"


def level(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


def in_percent(result: Comparison | Overall) -> tuple[str, str]:
    """The change and its interval. Either may be empty."""
    if result.delta_pct is None:
        return "", ""
    if result.ci_low_pct is None or result.ci_high_pct is None:
        return percent(result.delta_pct), ""
    return percent(result.delta_pct), f"{percent(result.ci_low_pct)} to {percent(result.ci_high_pct)}"


def effect(comparison: Comparison) -> tuple[str, str]:
    """The change and its interval: in percent of the baseline where that has a size, and else in the score's unit."""
    if comparison.delta_pct is not None:
        return in_percent(comparison)
    low, high = comparison.ci_low, comparison.ci_high
    return f"{comparison.delta_mean:+.3g}", "" if low is None or high is None else f"{low:+.3g} to {high:+.3g}"


def change(comparison: Comparison) -> str:
    middle, interval = effect(comparison)
    return f"{middle} ({level(comparison.alpha)} interval {interval})" if interval else middle


def evidence(comparison: Comparison) -> str:
    wins = f"better on {comparison.idea_wins} of {comparison.n_pairs} seeds" if comparison.paired else "unpaired"
    return f"{change(comparison)}, {wins}, p = {comparison.p_value:.2g}"


def headline(verdict: str | None, idea: str, track: str, baseline: str = "the tuned baseline") -> str:
    return {
        BETTER: f"{idea} beats {baseline} on {track}.",
        UNDECIDED: f"{idea} shows no significant difference from {baseline} on {track}.",
        WORSE: f"{idea} is worse than {baseline} on {track}.",
        None: f"There is no verdict for {idea} on {track}.",
    }[verdict]


def distrust(voiding: Sequence[str]) -> str:
    """Why a verdict cannot be trusted, in the first sentence of the first such warning. Empty where it can."""
    if not voiding:
        return ""
    return f"This verdict cannot be trusted. {voiding[0].split('. ')[0].removesuffix('.')}."


def doubted(answer: str, voiding: Sequence[str]) -> str:
    return f"{distrust(voiding)} At face value: {answer}" if voiding else answer


def in_a_word(record: Findings | Result) -> str | None:
    """The verdict in one word, which must not hide that it is void."""
    return UNTRUSTED if record.voiding_warnings else record.practical_verdict


def overall_word(overall: Overall, rows: Sequence[Row]) -> str | None:
    is_void = any(result.voiding_warnings for result, _ in rows if result.idea == overall.idea)
    return UNTRUSTED if is_void else overall.practical_verdict


def part_verdict(part: PartRecord, result: Result) -> str | None:
    return UNTRUSTED if result.voiding_warnings else part.practical_verdict


def of_parts(parts: Sequence[PartRecord]) -> str:
    """How to read an ablation of several parts."""
    sentences = [
        "Each change is that of the whole idea against the idea without that part, tuned again.",
        "Parts that stand in for each other each show no gain.",
        "The p is corrected for all the parts.",
    ]
    near = [
        each.part for each in parts if each.practical_verdict == "inconclusive" and each.effect.verdict != UNDECIDED
    ]
    return " ".join([*sentences, lost_to_correction(near)]).strip()


def lost_to_correction(names: Sequence[str]) -> str:
    """Follows a sentence which says that p is corrected."""
    if not names:
        return ""
    verb = "are" if names[1:] else "is"
    return f"The interval is not, so it can exclude zero though {listed(names, most=3)} {verb} inconclusive."


def opponent(details: Details) -> str:
    """What the idea met. Of finished runs, jbench cannot say that they were tuned."""
    return details.baseline.name if not details.tuner or details.compares_revisions else "the tuned baseline"


def opening(details: Details) -> str:
    return headline(details.comparison.verdict, details.idea_name, details.track, opponent(details))


def verdict(details: Details) -> str:
    return f"{opening(details)} {grounds(details)}"


def grounds(details: Details) -> str:
    comparison = details.comparison
    means = f"{number(comparison.idea_mean)} against {number(comparison.baseline_mean)}"
    scores = details.invalid or f"Its {score('test', details.metric)} is {means}: {evidence(comparison)}."
    return f"{scores} {mechanism(details.mechanism_signature)}"


def metrics(details: Details) -> dict[str, str]:
    def line(arm: ArmRecord) -> str:
        scores = f"{number(arm.scores.mean)}, std {number(arm.scores.std)}, {arm.scores.n} seeds"
        return f"{arm.name} ({setting(arm.best_cfg)}): {score('test', details.metric)} {scores}"

    return {
        "baseline": line(details.baseline),
        "idea": line(details.idea),
        "paired_delta": evidence(details.comparison),
    }


def baseline(details: Details) -> str:
    """The baseline in words, with what was tuned."""
    arm = details.baseline
    fixed = setting({name: value for name, value in arm.best_cfg.items() if name not in arm.tuned})
    name = arm.description or (arm.name if fixed == "none" else f"{arm.name} ({fixed})")
    return f"{name}, with {listed(arm.tuned) or 'nothing'} tuned"


def mechanism(signature: Mechanism) -> str:
    judged = [probe for probe in signature.probes if probe.confirmed is not None]
    if not judged:
        return (
            "The mechanism was measured, with no prediction." if signature.probes else "The mechanism was not probed."
        )
    held = [probe for probe in judged if probe.confirmed]
    trivial = sum(bool(probe.holds_untrained) for probe in held)
    return (
        f"The mechanism is {'confirmed' if signature.confirmed else 'not confirmed'}: {len(held)} of {len(judged)} "
        f"predictions held on every seed{f', {trivial} of them before training too' if trivial else ''}."
    )


def power(details: Details) -> str:
    """What the seeds could and could not show. At a ceiling, more of them are not the cure."""
    if details.at_ceiling:
        return ""
    comparison, margin = details.comparison, details.comparison.margin
    if margin and margin["status"] != "undecided":
        shown = "at least" if margin["status"] == "exceeded" else "less than"
        return f"A gain of {margin['percent']:g}% is {margin['status']}: any gain is {shown} that."
    if margin:
        more = f" About {margin['seeds_to_settle']:,} would settle it." if margin["seeds_to_settle"] else ""
        return f"Too few seeds to say whether the gain reaches {margin['percent']:g}%.{more}"
    if comparison.verdict != UNDECIDED:
        return ""
    if comparison.paired and not any(comparison.per_seed_diffs):
        lacking = details.baseline.diverged or details.idea.diverged
        return f"The arms scored exactly alike on every seed{' that has a score' if lacking else ''}."
    if comparison.mde_80 is None:
        return "These seeds are too few for any difference to be significant."
    needed = comparison.seeds_needed
    more = f" One of the size observed would take about {needed:,} seeds." if needed else ""
    in_logs = " in the logarithm" if comparison.scale == "log" else ""
    return f"These seeds have 80% power for a difference of {comparison.mde_80:.2g}{in_logs}.{more}"


def saving(speedup: Speedup | None) -> str:
    """A speed-up in steps, in a few characters."""
    if speedup is None:
        return ""
    low, high = speedup.ci_low, speedup.ci_high
    if low is not None and high is not None:
        interval = f"{low:.2f} to {high:.2f}"
    elif low is not None:
        interval = f"at least {low:.2f}"
    elif high is not None:
        interval = f"at most {high:.2f}"
    else:
        interval = "no bound"
    return interval if speedup.steps is None else f"{speedup.steps:.2f} ({interval})"


def speedup(found: Speedup) -> str:
    in_time = "" if found.seconds is None else f", and {found.seconds:.2f} in training time"
    meaning = found.note or "Above 1, the baseline needs more training to match the idea."
    return f"{saving(found)} in steps{in_time}. {meaning}"


def bound(limit: Bound | None) -> str:
    if limit is None:
        return ""
    within = f", within {limit.tolerance:g}" if limit.kind == "near" else ""
    return f"{limit.kind} {limit.value:g}{within}"


def share(rate: Json) -> str:
    return f"{rate['rate']:.1%} ({rate['low']:.1%} to {rate['high']:.1%})"


def training(details: Details) -> str:
    """The length of a run, where that is known."""
    budget = details.budget
    if budget.epochs is not None and budget.n_train is not None:
        return f"{count(budget.epochs, 'epoch')} on {budget.n_train:,} examples"
    return count(budget.steps, "step") if budget.steps is not None else ""


CANNOT_KNOW = "jbench cannot know whether the arms were tuned alike, trained alike, or picked from more runs."


def scoring(details: Details) -> str:
    """What is unusual about the scores."""
    sentences = []
    if details.one_score:
        sentences.append("Each run gave one score, so no held-out data were seen.")
        if any(arm.tuned for arm in details.arms.values()):
            sentences.append("Each seed picked by that score, and its pick was trained once more on a fresh seed.")
    if details.comparison.scale == "log":
        sentences.append("The means are geometric, and the test is of the scores' logarithms.")
    return " ".join(sentences)


def limitations(details: Details) -> str:
    model = f" and one model ({details.model}) were" if details.model else " was"
    length = f", for {training(details)}" if training(details) else ""
    parts = [
        f"One track ({details.track}){model} tested{length}.",
        POPULATIONS[details.population],
        scoring(details),
        CANNOT_KNOW if not details.tuner else "",
        power(details),
    ]
    for role, names in details.tuned_by_one_arm.items():
        if names:
            parts.append(f"Only the {role} tuned {', '.join(names)}, and a difference may come from that.")
    return " ".join(filter(None, parts))


def scope(rows: Sequence[Row]) -> str:
    """Where a grid ran, such as "on tabular, over 3 values of budget"."""
    tracks = list(dict.fromkeys(row.result.track for row in rows))
    parts = [f"on {listed(tracks) if len(tracks) < 3 else f'these {len(tracks)} tracks'}"]
    for name in rows[0].result.at:
        values = {repr(row.result.at[name]) for row in rows}
        parts.append(f"over {count(len(values), 'value')} of {name}")
    return ", ".join(parts)


def shared_verdict(overall: Sequence[Overall]) -> Any:
    """The verdict that all ideas have, and "inconclusive" where they differ."""
    verdicts = {each.practical_verdict for each in overall} or {None}
    return verdicts.pop() if len(verdicts) == 1 else "inconclusive"


def grid_limitations(rows: Sequence[Row]) -> str:
    sentences = [
        f"The overall verdict is about the mean effect {scope(rows)}, with seeds as the unit.",
        WEIGHTING if len({row.result.condition for row in rows}) > 1 else "",
        "A claim about other tracks needs the test across tracks, which takes at least six.",
        "Each row's own p and interval are not corrected for the other rows.",
    ]
    if not rows[0].details.tuner:
        sentences.append(CANNOT_KNOW)
    sentences += filter(None, dict.fromkeys(scoring(row.details) for row in rows))
    populations = dict.fromkeys(row.details.population for row in rows)
    for population in populations:
        tracks = list(dict.fromkeys(row.result.track for row in rows if row.details.population == population))
        where = f"On {listed(tracks, most=4)}: " if len(populations) > 1 else ""
        sentences.append(where + POPULATIONS[population])
    return " ".join(filter(None, sentences))


def screen_headline(screen: Json) -> str:
    rows = screen["results"]
    clauses = []
    for verdict, one, several in (("helps", "helps", "help"), ("harms", "harms", "harm")):
        names = [_screened_name(row, rows) for row in rows if row["practical_verdict"] == verdict]
        clauses.append(f"{named(names) if names else 'none'} {several if names[1:] else one}")
    failed = sum(row["practical_verdict"] is None for row in rows)
    rest = f" {failed} got no verdict." if failed else ""
    return f"Of {len(rows)} tested, {clauses[0]}, and {clauses[1]}, after Holm's correction.{rest}"


def _screened_name(row: Json, rows: Sequence[Json]) -> str:
    several_tracks = len({each["track"] for each in rows if not each["error"]}) > 1
    return f"{row['idea']} on {row['track']}" if several_tracks else row["idea"]


def screen_terms(screen: Json) -> list[str]:
    """For each track, the score that was compared and the baseline. An older screen records neither."""
    ideas_by_terms: dict[tuple[str, str, str], list[str]] = {}
    for row in screen["results"]:
        if not row["error"]:
            direction = "lower is better" if row["lower_is_better"] else "higher is better"
            metric = f"{score('test', row.get('metric') or 'score')} is compared, and {direction}"
            ideas_by_terms.setdefault((row["track"], metric, row.get("baseline") or ""), []).append(row["idea"])
    tracks = [track for track, _, _ in ideas_by_terms]
    sentences = []
    for (track, metric, against), ideas in ideas_by_terms.items():
        whose = f" of {listed(ideas, most=3)}" if tracks.count(track) > 1 else ""
        met = f" The baseline{whose} is {against}." if against else ""
        sentences.append(f"On {track} the {metric}.{met}")
    return sentences


def screen_warnings(screen: Json, kind: str) -> list[str]:
    """Each warning of this kind once, with the ideas that it is about. An older screen records no weights."""
    rows = [row for row in screen["results"] if not row["error"]]
    places: dict[str, list[str]] = {}
    for row in rows:
        for text in row.get(kind) or ():
            places.setdefault(text, []).append(_screened_name(row, rows))
    places.pop(FROM_A_SCREEN, None)
    return [text if len(own) == len(rows) else f"{listed(own, most=3)}: {text}" for text, own in places.items()]


def screened(row: Json) -> list[str]:
    """A screened idea's change, seeds, p and corrected p."""
    forms: Json = {"delta_pct": percent, "seeds": str, "p_value": p_value, "p_holm": p_value}
    return ["" if row.get(name) is None else form(row[name]) for name, form in forms.items()]
