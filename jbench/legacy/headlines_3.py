"""A grid's headline as the first reports of version 3 word it. They keep it, and are audited against it."""

from collections.abc import Sequence

from jbench.reporting.findings import Row
from jbench.reporting.wording import headline, listed, opponent, scope
from jbench.stats.overall import Overall
from jbench.stats.verdicts import BETTER, UNDECIDED, WORSE

_TRENDS = {
    "grows": "grows with",
    "holds": "holds over",
    "fades": "fades with",
    "reverses": "reverses with",
}


def grid_headline(overall: Sequence[Overall], rows: Sequence[Row], best: str | None) -> str:
    ideas = list(dict.fromkeys(row.result.idea for row in rows))
    if not overall:
        return f"There is no verdict for {listed(ideas, most=3)} {scope(rows)}."
    against = opponent(rows[0].details)
    if len(ideas) == 1:
        (only,) = overall
        word = {"helps": BETTER, "harms": WORSE, "inconclusive": UNDECIDED, None: None}[only.practical_verdict]
        sentence = headline(word, only.idea, scope(rows).removeprefix("on "), against).removesuffix(".")
        if only.harms_in and word != WORSE:
            sentence += f", but harms on {listed(only.harms_in, most=2)}"
        if only.helps_in and word != BETTER:
            sentence += (
                f"{', and' if only.harms_in and word != WORSE else ', but'} helps on {listed(only.helps_in, most=2)}"
            )
        trends = [f" The effect {_TRENDS[trend]} {name}." for name, trend in only.trend.items() if trend != "undecided"]
        return f"{sentence}.{''.join(trends)}"
    helps, harms = ([each for each in overall if each.practical_verdict == word] for word in ("helps", "harms"))
    winners = listed([each.idea for each in helps], most=3) or "none"
    sentence = f"Of {len(ideas)} ideas, {winners} beat{'s' if len(helps) < 2 else ''} {against} {scope(rows)}"
    if harms:
        sentence += f", and {listed([each.idea for each in harms], most=2)} {'is' if len(harms) == 1 else 'are'} worse"
    mixed = [f" But {each.idea} harms on {listed(each.harms_in, most=2)}." for each in helps if each.harms_in]
    return f"{sentence}.{''.join(mixed)}{f' {best} beats all the others.' if best else ''}"
