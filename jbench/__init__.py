"""Does this idea really beat a tuned baseline, and for the reason its author claims?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jbench import losses, models, probes
    from jbench.api import benchmark
    from jbench.data.datasets import data_track
    from jbench.data.text import text_track
    from jbench.errors import InvalidExperiment, JbenchError, choose
    from jbench.execution.plans import Plan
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
    from jbench.training.trainer import Trainer

__version__ = "0.1.0"

# Each name loads on first use, so that `--help` and `compare` never import the trainer.
_HOMES = {
    "api": ("benchmark",),
    "data.datasets": ("data_track",),
    "data.text": ("text_track",),
    "errors": ("InvalidExperiment", "JbenchError", "choose"),
    "execution.plans": ("Plan",),
    "execution.sweeps": ("Scores",),
    "plugins.loading": ("load_idea", "load_track"),
    "reporting.report": ("Report",),
    "runs": ("fit", "sweep", "trainer"),
    "spec.arm": ("Arm", "Recipe", "arm"),
    "spec.axes": ("log_range", "static"),
    "spec.idea": ("Classic", "Idea"),
    "spec.predictions": ("Bound", "Probe", "above", "below", "near", "probe"),
    "spec.script": ("Script", "ScriptTrack", "command", "script"),
    "spec.track": ("Splits", "Track"),
    "stats.comparison": ("Comparison", "compare"),
    "stats.permutation": ("permutation_test",),
    "stats.unpaired": ("compare_unpaired",),
    "training.adamw": ("adamw",),
    "training.loop": ("Fit",),
    "training.measuring": ("Run",),
    "training.model": ("Model",),
    "training.network": ("Net",),
    "training.optimizers": ("adam", "averaged"),
    "training.trainer": ("Trainer",),
}

__all__ = [
    "Arm", "Bound", "Classic", "Comparison", "Fit", "Idea", "InvalidExperiment", "JbenchError", "Model", "Net", "Plan",
    "Probe", "Recipe", "Report", "Run", "Scores", "Script", "ScriptTrack", "Splits", "Track", "Trainer", "above",
    "adam", "adamw", "arm", "averaged", "below", "benchmark", "choose", "command", "compare", "compare_unpaired",
    "data_track", "fit", "load_idea", "load_track", "log_range", "losses", "models", "near", "permutation_test",
    "probe", "probes", "script", "static", "sweep", "text_track", "trainer",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'jbench' has no attribute {name!r}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"jbench.{home}"), name)
        return import_module(f"jbench.{name}")
