"""The result in what a command printed: its last JSON object, or the last values under the names that were given."""

import json
import math
import re
from dataclasses import replace
from typing import Any

from jbench.errors import JbenchError, listed
from jbench.execution.scripts.outcomes import SCORES, Outcome, returned

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
# A number as programs print it: bare, quoted, or as in tensor(0.5). Not one whose start would mislead, such as 1,5 or
# 3/4 or 2k or 2 -> 1 or tensor([2, 1]).
_VALUE = re.compile(
    rf"""(?:[\w.]+\((?:\[(?=[^\s,]+\]))?)?["']?(?:({_NUMBER})|null|none)(?!\w|[.,/:]\d| *(?:->|→|[x×*] *10))""", re.I
)
# With no colon, as in a table or in "val loss 1.5, lr 0.1". A whole number there is more likely a count.
_BEFORE_BARE_VALUE = r"[ \t│|]+(?=(?:[-+]?\d*\.\d+(?:e[-+]?\d+)?|nan|inf)[ \t]*(?:[,;│|\r\n]|$))"
# What joins the words of a name: a blank, or the step into a JSON object.
_JOINT = r"""(?: |["']: *\{[^{}]*?["'])"""
# A word before a name that makes it another name.
_OTHER_SCORE = re.compile(rf"\b(?:best|lowest|highest|min|max|ema|previous|target){_JOINT}$", re.I)
_SPLIT = re.compile(rf"\b(train(?:ing)?|val(?:id(?:ation)?)?|dev|eval|test){_JOINT}$", re.I)
_BEFORE_NAME, _AFTER_NAME = r"(?<![\w/.@-])", r"""["']?[ \t]*[:=][ \t]*"""
_AS_C_PRINTS = re.compile(r"(?<=[:,\[])\s*[-+]?(?:nan|inf)(?=\s*[,\]}])", re.I)


def result_in(output: str, score: str | None = None, select_by: str | None = None) -> Outcome:
    """The outcome of a command that ended well, having printed this."""
    output = _COLOUR.sub("", output)
    try:
        if score is None:
            return _from_json(output)
        found = {"validation": _named(select_by or score, output), "test": _named(score, output)}
    except JbenchError as error:
        return Outcome("no result", error=str(error))
    return returned(found if select_by else found["test"])


def _named(name: str, output: str) -> float:
    """The last value under a name, unless the output leaves open which that is."""
    pattern = _BEFORE_NAME + _JOINT.join(map(re.escape, name.split(" ")))
    every = list(re.finditer(f"{pattern}(?:({_AFTER_NAME})|{_BEFORE_BARE_VALUE})", output))
    own = [each for each in every if not _OTHER_SCORE.search(_before(each))] or every
    if not own:
        raise JbenchError(f"It never printed {name}. {_names_in(output)}")
    last = next((each for each in reversed(own) if each[1]), own[-1])
    splits = [(found[1] if (found := _SPLIT.search(_before(each))) else "") for each in (last, *own)]
    if splits[0] and len(set(map(str.lower, splits))) > 1:
        names = listed(dict.fromkeys(repr(f"{split} {name}") for split in splits if split))
        raise JbenchError(f"It printed more than one kind of {name}. Give the whole name, such as {names}.")
    value, later = _value(_after(last)), _value(_after(own[-1]))
    if value is None:
        raise JbenchError(f"The last {name} that it printed is no number: {_after(last)!r:.80}")
    _refuse_a_crash_in(output[own[-1].end() :])
    # A logger's summary may repeat the value, rounded.
    if repr(later) != repr(value) and not math.isclose(later or 0, value, rel_tol=1e-3, abs_tol=1e-4):
        raise JbenchError(f"After {name}: {value:g} it printed {name} {later}. End with the score, as {name}: VALUE.")
    return value


def _refuse_a_crash_in(rest: str) -> None:
    """A pipe into `tee`, or an `except`, hides a crash's exit code. The last score is then only an epoch's."""
    before, traceback, after = rest.partition("Traceback (most recent call last):")
    is_at_exit = re.search("Exception (ignored|in thread)|Error in atexit", before[-500:])
    if traceback and not is_at_exit:
        last_line = after.strip().rpartition("\n")[2]
        raise JbenchError(f"It printed a traceback after its last score: {last_line:.200}")


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 200, 0) : match.start()].rpartition("\n")[2]


def _after(match: re.Match[str]) -> str:
    return match.string[match.end() : match.end() + 200].partition("\n")[0]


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
    _refuse_a_crash_in(output[end:])
    # An epoch's line must not stand in for a last result that is no JSON.
    for name in filter(value.__contains__, (*SCORES, "score")):
        later = list(map(_after, re.finditer(f"""{_BEFORE_NAME}["']{name}(?=["']){_AFTER_NAME}""", output[end:])))
        if later and repr(_value(later[-1])) != repr(outcome.result.get(name, outcome.result["test"])):
            error = f'Its last "{name}" is not in valid JSON: {later[-1]!r:.80}. Use json.dumps.'
            return Outcome("no result", error=error)
    return outcome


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
