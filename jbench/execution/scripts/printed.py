"""The result in what a command printed: its last JSON object, or the last values under the names that were given."""

import json
import math
import re
from dataclasses import replace
from typing import Any

from jbench.errors import listed
from jbench.execution.scripts.outcomes import SCORES, Outcome, returned

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
# A number as programs print it: bare, quoted, or as in tensor(0.5). Not 1,5 or 3/4 or 2k, whose start would mislead.
_VALUE = re.compile(rf"""(?:[\w.]+\(\[?)?["']?(?:({_NUMBER})|null|none)(?!\w|[.,/:]\d)""", re.I)
_BEFORE_NAME, _AFTER_NAME = r"(?<![\w/.@-])", r"""["']?[ \t]*[:=][ \t]*"""
_AS_C_PRINTS = re.compile(r"(?<=[:,\[])\s*[-+]?(?:nan|inf)(?=\s*[,\]}])", re.I)


def result_in(output: str, score: str | None = None, select_by: str | None = None) -> Outcome:
    """The outcome of a command that ended well, having printed this."""
    output = _COLOUR.sub("", output)
    if score is None:
        return _from_json(output)
    found = {}
    for role, name in zip(SCORES, (select_by or score, score), strict=True):
        text = _after_last(re.escape(name), output)
        if text is None:
            return Outcome("no result", error=f"It never printed {name}. {_names_in(output)}")
        found[role] = _value(text)
        if found[role] is None:
            return Outcome("no result", error=f"The last {name} that it printed is no number: {text!r:.80}")
    return returned(found if select_by else found["test"])


def _from_json(output: str) -> Outcome:
    if re.fullmatch(_NUMBER, output.strip(), re.I):
        return returned(float(output))
    output = _AS_C_PRINTS.sub("NaN", output)
    value, start, end = _last_object(output)
    if value is None:
        way_out = 'Name its score with --score, or end it with print(json.dumps({"validation": ..., "test": ...}))'
        return Outcome("no result", error=f"It printed no JSON object to stdout. {way_out}. {_names_in(output)}")
    if re.search(r"""["']\s*:\s*$""", output[max(start - 80, 0) : start]):
        return Outcome("no result", error="Its last result is not valid JSON, though a part of it is. Use json.dumps.")
    outcome = returned(value)
    if outcome.kind != "finished":
        return replace(outcome, error=f"{outcome.error} To take another, name it with --score.")
    # An epoch's line must not stand in for a last result that is no JSON.
    for name in filter(value.__contains__, (*SCORES, "score")):
        later = _after_last(f"""["']{name}(?=["'])""", output[end:])
        if later is not None and repr(_value(later)) != repr(outcome.result.get(name, outcome.result["test"])):
            return Outcome("no result", error=f'Its last "{name}" is not in valid JSON: {later!r:.80}. Use json.dumps.')
    return outcome


def _after_last(name: str, output: str) -> str | None:
    """What follows the last `NAME:` or `NAME=` on its line."""
    ends = [match.end() for match in re.finditer(f"{_BEFORE_NAME}{name}{_AFTER_NAME}", output)]
    return output[ends[-1] : ends[-1] + 200].partition("\n")[0] if ends else None


def _value(text: str) -> float | None:
    match = _VALUE.match(text)
    return float(match[1] or math.nan) if match else None


def _names_in(output: str) -> str:
    """The names that have a number after them, the last one first."""
    output = output[-(2**18) :]
    pairs = re.finditer(rf"{_BEFORE_NAME}([^\W\d][\w/.@-]{{0,80}}){_AFTER_NAME}", output)
    names = [pair[1] for pair in pairs if _VALUE.match(output, pair.end())]
    if not names:
        return "It printed no number as NAME: 1.23 or NAME=1.23."
    return f"The names that it printed: {listed(dict.fromkeys(reversed(names)), 20)}."


def _last_object(text: str) -> tuple[Any, int, int]:
    """The outermost JSON object that ends last, with its start and its end. It may span lines, among other text."""
    decoder, last = json.JSONDecoder(), (None, 0, 0)
    for start in reversed([match.start() for match in re.finditer(r'\{\s*"', text)]):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        if end > last[2]:
            last = value, start, end
        elif text[start - 1 : start] == "\n":
            break
    return last
