"""Tune, pair and test, as pure functions over pytrees. It needs JAX, chex and NumPy, and nothing else.

`search` lays out a seed's trials, `tuning` trains them, `sign_flips` is the test, and `experiments` joins them.
"""

from jbench.core.experiments import Difference, Experiment, compare, experiment
from jbench.core.tuning import Tuned, tune
from jbench.ranges import log_range

__all__ = ["Difference", "Experiment", "Tuned", "compare", "experiment", "log_range", "tune"]
