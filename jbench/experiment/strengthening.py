"""`--strong` on a grid: each baseline is searched once, and all the ideas that meet it share the result."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from jbench.errors import JbenchError
from jbench.experiment.entries import Entry
from jbench.experiment.strong import Strong, search_idea, strengthen
from jbench.training.adamw import adamw


def check(entries: Sequence[Entry]) -> None:
    if not all(entry.evaluator.trains_recipes for entry in entries):
        raise JbenchError("--strong searches a JAX baseline's AdamW. For a script, give its settings as axes instead.")


def strengthened(entries: Sequence[Entry], *, fixed_budget: bool, ideas_too: bool) -> list[Entry]:
    """The search is at the track's own size. Values of `--over budget` are multiples of the budget that it finds."""
    baselines: dict[Hashable, Strong] = {}
    ideas: dict[Hashable, Strong] = {}
    found = []
    for entry in entries:
        baseline, candidate = entry.arms["baseline"], entry.idea.candidate
        from_adamw = entry.idea.inherits_from_track and entry.idea.baseline is not None
        key = (entry.task, entry.baseline_key)
        if key not in baselines:
            baselines[key] = strengthen(entry.task.at(1), baseline, fixed_budget=fixed_budget)
        strong = baselines[key]
        if held := [name for names in entry.at for name in names.split(",") if name in strong.searched]:
            raise JbenchError(f"--strong searches {held[0]}, and --over sets it. Leave out one of them.")
        if ideas_too:
            own = (key, entry.idea.name, repr(candidate.space))
            if own not in ideas:
                ideas[own] = search_idea(entry.task.at(strong.budget), candidate, strong, from_adamw=from_adamw)
            strong = ideas[own]
        notes = {"baseline": strong.notes}
        if not ideas_too:
            took = " and ".join(candidate.inherits)
            inherits = f"takes the baseline's {took}" if took else "takes nothing from the baseline"
            notes["idea"] = [f"The idea {inherits}, and had no such search: --strong-idea gives it one."]
        found.append(
            replace(
                entry,
                idea=replace(
                    entry.idea, baseline=strong.baseline if from_adamw else None, candidate=strong.idea or candidate
                ),
                default_baseline=adamw.over(**strong.searched) if from_adamw else strong.baseline,
                budget=entry.budget * strong.budget,
                baseline_in_words="AdamW with searched settings" if entry.idea.baseline is None else "",
                searched=True,
                notes=notes,
                warnings=[*entry.warnings, *strong.warnings],
            )
        )
    return found
