"""One run of an idea's candidate, looked at closely."""

from typing import Any

import jax
import numpy as np

from jbench import loading, training
from jbench.axes import describe
from jbench.findings import as_json, signature
from jbench.plans import Plan
from jbench.sources import key_of
from jbench.specs import Idea
from jbench.sweeps import Runner


def train_once(idea: Idea, seed: int) -> dict[str, Any]:
    track, arm, setting = loading.load_track(idea.track), idea.candidate, idea.candidate.middle()
    runner = Runner(track, Plan(chunk=1))
    runner.trainer(arm, setting)  # The same complaints as a full run would make.
    fit = jax.jit(lambda key: training.fit(track, arm, setting, key))(key_of(seed))
    measured = runner.probe(arm, [(setting, seed)], idea.probes) if idea.probes else []
    return {
        "idea": idea.name,
        "track": track.name,
        "metric": track.metric_name,
        "seed": seed,
        "setting": describe(setting),
        **{name: as_json(getattr(fit, name)) for name in ("validation", "test", "train_curve", "validation_curve")},
        "probes": signature(idea.probes, measured, np.isfinite([fit.test]))["probes"],
    }
