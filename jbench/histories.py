"""A range of commits from end to end: its arms, its runs, and its folder."""

import hashlib
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from jbench.conducting import Filing
from jbench.errors import JbenchError
from jbench.execution.evaluator import Progress
from jbench.execution.resources import Resources, evaluator_for
from jbench.execution.scripts import git
from jbench.execution.scripts.evaluator import ScriptEvaluator
from jbench.experiment.design import Design
from jbench.experiment.history import History
from jbench.experiment.tries import count_try
from jbench.files import write_atomically
from jbench.plugins.revisions import Training
from jbench.reporting import folders
from jbench.reporting.history import SHORT, HistoryFindings, build
from jbench.reporting.rendering.history import page
from jbench.spec.script import Script

JSON, PAGE = "history.json", "history.html"


def conduct(
    training: Training,
    span: str,
    flags: Mapping[str, Any],
    resources: Resources,
    filing: Filing,
    progress: Progress | None = None,
    announce: Callable[[History], None] = lambda history: None,
) -> tuple[HistoryFindings, Path]:
    """What the commits of a range did, and the folder that says so. `flags` has `seeds`, `seed` and `protocol`."""
    began, commits = time.perf_counter(), git.line(training.root, span)
    by_tree: dict[str, Script] = {}
    for commit in commits:
        by_tree.setdefault(commit.tree, training.arm(commit.hash, commit.hash[:SHORT]))
    if len(by_tree) < 2:
        raise JbenchError(f"All commits of {span} have the same files, so there is nothing to compare.")
    arms = [by_tree[commit.tree] for commit in commits]
    # A pilot's error is common to a commit's seeds, and among many commits one would be taken for real.
    design = Design(
        flags["seeds"] or "auto", flags["seed"], flags["protocol"] or ("independent" if arms[0].tuned else "lean")
    )
    if design.tuner.is_biased:
        raise JbenchError(f"The {design.protocol} protocol treats one arm as the baseline. Here each commit is both.")
    with closing(evaluator_for(arms[0], training.track, resources, progress)) as evaluator:
        assert isinstance(evaluator, ScriptEvaluator)
        evaluator.cap = resources.cap()
        # A range that has grown since is the same experiment, and may take over its folder.
        asked = evaluator.fingerprint(arms[0]), commits[0].hash, training.set, training.higher_is_better
        experiment = hashlib.sha256(repr((asked, design)).encode()).hexdigest()
        name = f"history-{commits[0].hash[:SHORT]}-{commits[-1].hash[:SHORT]}-{experiment[:8]}"
        folder = filing.folder / name if filing.nested else filing.folder
        history = History(evaluator, arms, design)
        folders.claim_by_hash(folder / JSON, experiment, filing.force)
        announce(history)
        outcome = history.run()
    findings = build(
        outcome,
        commits,
        evaluator,
        design,
        count_try(resources.store(), (asked, commits[-1].tree), design.seed),
        tuned=arms[0].tuned,
        seconds=time.perf_counter() - began,
        how_to_run=training.command_line(
            "history", [f"{commits[0].hash}..{commits[-1].hash}"], {**flags, "time_limit": resources.time_limit}
        ),
        experiment=experiment,
    )
    filing.hide()
    write_atomically(folder / JSON, msgspec.json.format(msgspec.json.encode(findings)))
    write_atomically(folder / PAGE, page(findings))
    return findings, folder


def load(folder: Path) -> HistoryFindings:
    try:
        return msgspec.json.decode((folder / JSON).read_bytes(), type=HistoryFindings)
    except (OSError, msgspec.DecodeError) as error:
        raise JbenchError(f"{folder / JSON} cannot be read: {error}. Run the history again.") from None
