"""A grid's answer in a sentence or two, however many ideas and conditions it has."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from jbench.reporting import wording
from jbench.reporting.findings import Row
from jbench.reporting.wording import count, few, listed, named
from jbench.stats.overall import Overall, label
from jbench.stats.verdicts import PRACTICAL

# A stored trend speaks of the signed gain, so a harm that shrinks "grows". The second word is what is significant.
_TRENDS = {
    ("grows", "gain"): "gain grows",
    ("grows", "harm"): "harm shrinks",
    ("grows", None): "idea does better",
    ("fades", "gain"): "gain fades",
    ("fades", "harm"): "harm grows",
    ("fades", None): "idea does worse",
    ("holds", "gain"): "gain holds",
}


def of_grid(overall: Sequence[Overall], rows: Sequence[Row], best: str | None) -> str:
    """An idea that helps overall and harms somewhere gets both said."""
    ideas = list(dict.fromkeys(row.result.idea for row in rows))
    if not overall:
        return f"There is no verdict for {named(ideas, 'idea')} {wording.scope(rows)}."
    if len(ideas) == 1:
        return _of_one(overall[0], rows)
    return _of_several(len(ideas), ranked(overall), rows, best)


def ranked(overall: Sequence[Overall]) -> list[Overall]:
    """The ideas that help, then the undecided, then those that harm, each by falling gain."""

    def place(each: Overall) -> tuple[int, float]:
        change = each.delta_pct or 0
        group = {"helps": 0, "harms": 2}.get(each.practical_verdict or "", 1)
        return group, change if each.lower_is_better else -change

    return sorted(overall, key=place)


def trend(overall: Overall, rows: Sequence[Row], name: str) -> str:
    """What happens to the gain or the harm along a name of `--over`, such as "harm shrinks". Empty if unclear."""
    courses = _courses(overall, rows, name)
    turning = [course for course in courses if len(course) > 1]
    if len(courses) == 1 and turning:
        first, second, *more = turning[0]
        return f"{first} turns into a {second}{' and back' if more else ''}"
    if turning or overall.trend[name] == "reverses":
        return "effect changes sign"
    if overall.trend[name] == "holds" and not _ahead_throughout(overall, rows, name):
        return ""  # The test saw only the two ends.
    pooled = {"helps": "gain", "harms": "harm"}.get(overall.practical_verdict or "")
    significant: set[str | None] = {course[0] for course in courses} or {pooled}
    return _TRENDS.get((overall.trend[name], significant.pop() if len(significant) == 1 else None), "")


def _ahead_throughout(overall: Overall, rows: Sequence[Row], name: str) -> bool:
    """Whether at each value of the name the idea is ahead in at least half of its conditions."""
    votes: Counter[str] = Counter()
    for result, details in rows:
        if result.idea == overall.idea and not details.invalid:
            votes[repr(result.at[name])] += 1 if (result.comparison.delta_mean < 0) == details.lower_is_better else -1
    return min(votes.values()) >= 0


def _courses(overall: Overall, rows: Sequence[Row], name: str) -> set[tuple[str, ...]]:
    """The significant gains and harms in their order along the name, with all else held fixed."""
    found = dict.fromkeys(overall.helps_in, "gain") | dict.fromkeys(overall.harms_in, "harm")
    lines: dict[str, list[str]] = {}
    for result, _ in rows:
        if result.idea == overall.idea and result.condition in found:
            rest = {other: value for other, value in result.at.items() if other != name}
            lines.setdefault(label(result.track, rest), []).append(found[result.condition])
    return {tuple(kind for kind, _ in groupby(line)) for line in lines.values()}


def _of_one(only: Overall, rows: Sequence[Row]) -> str:
    verdict = next(verdict for verdict, word in PRACTICAL.items() if word == only.practical_verdict)
    where, against = wording.scope(rows).removeprefix("on "), wording.opponent(rows[0].details)
    answer = wording.headline(verdict, only.idea, where, against).removesuffix(".")
    exceptions = [
        f"{word} {_where(conditions)}"
        for word, conditions in (("harms", only.harms_in), ("helps", only.helps_in))
        if conditions and word != only.practical_verdict
    ]
    if exceptions:
        answer += f", but {', and '.join(exceptions)}"
    trends = [f"the {words} with {name}" for name in only.trend if (words := trend(only, rows, name))]
    return f"{answer}. T{listed(trends)[1:]}." if trends else f"{answer}."


def _of_several(ideas: int, overall: Sequence[Overall], rows: Sequence[Row], best: str | None) -> str:
    helps, harms = ([each for each in overall if each.practical_verdict == word] for word in ("helps", "harms"))
    winners = named([each.idea for each in helps]) if helps else "none"
    beat = "beats" if len(helps) < 2 else "beat"
    answer = f"Of {ideas:,} ideas, {winners} {beat} {wording.opponent(rows[0].details)} {wording.scope(rows)}"
    if harms:
        answer += f", and {named([each.idea for each in harms])} {'is' if len(harms) == 1 else 'are'} worse"
    lead = f"{best} beats all the others" if best else ""
    if not best and not few([each.idea for each in helps]) and helps[0].delta_pct is not None:
        lead = f"{helps[0].idea} gains the most"
    mixed, harm = [each for each in helps if each.harms_in], ""
    names = ["it" if lead and each.idea == (best or helps[0].idea) else each.idea for each in mixed]
    if len(mixed) == 1:
        harm = f"{names[0]} harms {_where(mixed[0].harms_in)}"
    elif mixed:
        harm = f"{named(names, 'winner')} each harm somewhere"
    if lead and harm:
        return f"{answer}. {lead}, but {harm}."
    if harm:
        return f"{answer}. But {harm}."
    return f"{answer}. {lead}." if lead else f"{answer}."


def _where(conditions: Sequence[str]) -> str:
    return f"on {listed(conditions)}" if few(conditions) else f"in {count(len(conditions), 'condition')}"
