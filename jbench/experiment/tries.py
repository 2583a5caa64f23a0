"""The sets of seeds on which an experiment was run before. Of 20 tries of a placebo, one is significant."""

import hashlib
import json

from jbench.errors import Serious, listed
from jbench.execution.store import ResultStore


def count_try(store: ResultStore | None, experiment: object, seed: int) -> list[str]:
    """Note that an experiment has a verdict on this `--seed`, and warn of those that had one before it."""
    if store is None:
        return []
    name = f"{hashlib.sha256(repr(experiment).encode()).hexdigest()[:40]}-tries"
    seeds = [each for _, each in sorted(map(json.loads, store.load(name)))]
    if seed not in seeds:
        store.save(name, json.dumps([len(seeds), int(seed)]).encode())
        seeds.append(seed)
    earlier = seeds[: seeds.index(seed)]
    if not earlier:
        return []
    return [
        Serious(
            f"This is not the first try: the same experiment ran before with --seed {listed(map(str, earlier), 5)}. "
            f"The p-value does not count that. Report all {len(earlier) + 1} tries, or run one with more --seeds."
        )
    ]
