"""The arm, the settings and the seed in a run's name, such as `adam-lr0.01-seed3`."""

import re
from itertools import product
from typing import NamedTuple

from jbench.data.notation import fold

_MARKED = r"(?:^|[\W_]+|(?=seed))(?:{})[\W_]?(\d+)(?=$|[^\w.]|_)"
# In `vit-s16-seed3`, the plainest word has the seed.
_SEEDS_IN_NAME = [re.compile(_MARKED.format(words), re.IGNORECASE) for words in ("seed", "sd|s|run|fold|rep")]
_LAST_NUMBER = re.compile(r"[\W_]+(\d+)$")
_SETTING = re.compile(r"[\W_]+([a-z]+(?:\d(?=[=: -]\d))?)[=: -]?(\d*\.?\d+(?:e-?\d+)?)")
_CLEANRL = re.compile(r"(?P<env>.+)__(?P<arm>.+?)__(?P<seed>\d+)__\d{10}")  # It ends with the time.
# The folders that Lightning and Hugging Face's Trainer make inside a run's own.
_LOGGERS = re.compile(
    r"((^|[/_])(lightning_logs|version_\d+)|/(checkpoint-\d+|runs/\w{5}_\d\d-[^/]*|tensorboard|tb|csv|logs?))+$"
)


class Named(NamedTuple):
    arm: str
    seed: str | None
    settings: dict[str, str]


def without_loggers(name: str) -> str:
    return _LOGGERS.sub("", name)


def says_seed(name: str) -> bool:
    """Whether a word in the name marks its seed. A bare number at the end may be a counter, as in W&B's own names."""
    return any(pattern.search(name) for pattern in (*_SEEDS_IN_NAME, _CLEANRL))


def split_name(name: str) -> tuple[str, str | None]:
    """A run's name without its seed, and that seed."""
    found = next(filter(None, (pattern.search(name) for pattern in (*_SEEDS_IN_NAME, _LAST_NUMBER))), None)
    if not found or (found.re is _LAST_NUMBER and re.search(r"\d(\.|e-)\d+$", name)):
        return name, None
    return (name[: found.start()] + name[found.end() :]).strip(" _-/.,"), str(int(found[1]))


def read_name(name: str, named: set[str]) -> Named:
    """`adam-lr0.01-seed3` is a run of adam, and `adam-cautious-seed3` is not."""
    own = without_loggers(name)
    if found := _CLEANRL.fullmatch(own):
        return Named(fold(found["arm"]), str(int(found["seed"])), {"env": found["env"]})
    rest, seed = split_name(own)
    for text, its_seed in ((own, None), (rest, seed), (split_name(name)[0], seed)):
        if fold(text) in named:
            return Named(fold(text), its_seed, {})
    for (text, its_seed), arm in product(((rest, seed), (own, None)), sorted(named, key=len, reverse=True)):
        settings = fold(text).removeprefix(arm)
        if fold(text).startswith(arm) and not _SETTING.sub("", settings):
            return Named(arm, its_seed, dict(_SETTING.findall(settings)))
    return Named(fold(rest), seed, {})
