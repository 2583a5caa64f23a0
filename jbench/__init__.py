"""Does this idea really beat a tuned baseline, and for the reason its author claims?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jbench import losses, models, probes
    from jbench.api import benchmark, fit, sweep
    from jbench.axes import log_range, static
    from jbench.comparison import Comparison, compare
    from jbench.datasets import data_track
    from jbench.errors import InvalidExperiment, JbenchError, choose
    from jbench.loading import load_idea, load_track
    from jbench.measuring import Run
    from jbench.network import Net
    from jbench.optimizers import adam, averaged
    from jbench.permutation import permutation_test
    from jbench.plans import Plan
    from jbench.predictions import above, below, near, probe
    from jbench.report import Report
    from jbench.specs import Arm, Classic, Idea, Recipe, Splits, Track, arm

__version__ = "0.1.0"

# Each name loads on first use, so that `--help` and `compare` never import the trainer.
_HOMES = {
    "api": ("benchmark", "fit", "sweep"),
    "axes": ("log_range", "static"),
    "comparison": ("Comparison", "compare"),
    "datasets": ("data_track",),
    "errors": ("InvalidExperiment", "JbenchError", "choose"),
    "loading": ("load_idea", "load_track"),
    "measuring": ("Run",),
    "network": ("Net",),
    "optimizers": ("adam", "averaged"),
    "permutation": ("permutation_test",),
    "plans": ("Plan",),
    "predictions": ("above", "below", "near", "probe"),
    "report": ("Report",),
    "specs": ("Arm", "Classic", "Idea", "Recipe", "Splits", "Track", "arm"),
}

__all__ = [
    "Arm", "Classic", "Comparison", "Idea", "InvalidExperiment", "JbenchError", "Net", "Plan", "Recipe", "Report",
    "Run", "Splits", "Track", "above", "adam", "arm", "averaged", "below", "benchmark", "choose", "compare",
    "data_track", "fit", "load_idea", "load_track", "log_range", "losses", "models", "near", "permutation_test",
    "probe", "probes", "static", "sweep",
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
