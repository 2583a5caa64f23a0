"""Does this idea really beat a tuned baseline, and for the reason its author claims?"""

import ast
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jbench import core, losses, models, probes
    from jbench.api import benchmark
    from jbench.data.datasets import data_track
    from jbench.data.text import text_track
    from jbench.errors import InvalidExperiment, JbenchError, choose
    from jbench.execution.plans import Plan
    from jbench.execution.pure import Pure, pure
    from jbench.execution.sweeps import Scores
    from jbench.plugins.loading import load_idea, load_track
    from jbench.reporting.report import Report
    from jbench.runs import fit, sweep, trainer
    from jbench.spec.arm import Arm, Recipe, arm
    from jbench.spec.axes import log_range, static
    from jbench.spec.idea import Classic, Idea
    from jbench.spec.predictions import Bound, Probe, above, below, near, probe
    from jbench.spec.script import Script, ScriptTrack, command, script
    from jbench.spec.track import Splits, Track
    from jbench.stats.comparison import Comparison, compare
    from jbench.stats.permutation import permutation_test
    from jbench.stats.unpaired import compare_unpaired
    from jbench.training.adamw import adamw
    from jbench.training.loop import Fit
    from jbench.training.measuring import Run
    from jbench.training.model import Model
    from jbench.training.network import Net
    from jbench.training.optimizers import adam, averaged
    from jbench.training.schedules import on_schedule
    from jbench.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "Arm", "Bound", "Classic", "Comparison", "Fit", "Idea", "InvalidExperiment", "JbenchError", "Model", "Net", "Plan",
    "Probe", "Pure", "Recipe", "Report", "Run", "Scores", "Script", "ScriptTrack", "Splits", "Track", "Trainer",
    "above", "adam", "adamw", "arm", "averaged", "below", "benchmark", "choose", "command", "compare",
    "compare_unpaired", "core", "data_track", "fit", "load_idea", "load_track", "log_range", "losses", "models", "near",
    "on_schedule", "permutation_test", "probe", "probes", "pure", "script", "static", "sweep", "text_track", "trainer",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """A name loads on first use, by the import above, so that `--help` and `compare` never import the trainer."""
        if name not in __all__:
            raise AttributeError(f"module 'jbench' has no attribute {name!r}")
        if (home := _homes()[name]) == "jbench":
            return import_module(f"jbench.{name}")
        return getattr(import_module(home), name)

    @cache
    def _homes() -> dict[str, str]:
        nodes = ast.walk(ast.parse(Path(__file__).read_bytes()))
        return {each.name: node.module for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names}
