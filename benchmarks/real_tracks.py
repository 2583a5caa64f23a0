"""The baselines of the real tracks, and the figures in docs/guides/real-tracks.md. It resumes if it is stopped.

`search` finds each baseline's settings, which are then written into the track's file by hand. `peers` sets the
baselines beside a linear model and gradient boosting. Each takes about 10 minutes of one core.
"""

import argparse
from dataclasses import replace
from importlib import import_module
from typing import Any

import jax
import numpy as np
from common import publish, table
from sklearn import ensemble, linear_model, metrics

import jbench as jb
from jbench.execution.store import ResultStore
from jbench.execution.sweeps import JaxEvaluator
from jbench.experiment.search import FIRST_SEED, Trials, search
from jbench.training.batches import Stream, key_of

TABLES = ["protein", "power_plant", "housing", "bikes", "diamonds", "chess", "grid_stability", "page_blocks"]
ROUNDS = 4
SEEDS = range(2)


def evaluator_of(name: str) -> JaxEvaluator:
    return JaxEvaluator(jb.load_track(name), store=ResultStore())


def search_baseline(name: str) -> None:
    arm = jb.adamw.over(lr=jb.log_range(1e-3, 1e-1))
    found = search(evaluator_of(name), arm, rounds=ROUNDS)
    print(f"{name}: {found.start_score:.4g} -> {found.score:.4g} in {found.runs} runs: {found.setting}", flush=True)


def network(evaluator: Any, arm: jb.Arm) -> float:
    """The test loss at a rate that was picked on other seeds."""
    setting = Trials(evaluator, arm).with_best_rate(arm.middle(), [FIRST_SEED])
    return float(evaluator.evaluate(arm, [(setting, seed) for seed in SEEDS]).test.mean())


def classical(track: jb.Track, models: list[Any]) -> float:
    """The test loss, on the network's own splits, of whichever model has the best validation loss."""
    losses = []
    for seed in SEEDS:
        splits = jax.device_get(jax.jit(track.data)(Stream.DATA.of(key_of(seed))))
        train, *held_out = ((x.reshape(len(x), -1), y.ravel()) for x, y in splits)
        losses.append(min([loss(model.fit(*train), *each) for each in held_out] for model in models)[1])
    return float(np.mean(losses))


def loss(model: Any, x: Any, y: Any) -> float:
    if hasattr(model, "predict_proba"):
        return metrics.log_loss(y, model.predict_proba(x), labels=model.classes_)
    return metrics.mean_squared_error(y, model.predict(x))


def standardised(name: str) -> jb.Track:
    """The table with its inputs only shifted and scaled, which suits a linear model where the truth is linear."""
    other = replace(import_module(f"jbench.tracks.{name}").TABLE)
    vars(other)["arrays"] = other.encoded(lambda column: ((column - column.mean()) / column.std()).to_numpy())
    return other.make()


def peers(name: str) -> list[object]:
    evaluator = evaluator_of(name)
    track, facts = evaluator.track, evaluator.task_facts()
    if track.loss is jb.losses.cross_entropy:
        strengths = [0.01] if name == "images" else [1.0, 100.0]
        linear = [linear_model.LogisticRegression(C=each, max_iter=300) for each in strengths]
        trees = ensemble.HistGradientBoostingClassifier
    else:
        linear, trees = [linear_model.Ridge()], ensemble.HistGradientBoostingRegressor
    scores = [min(classical(each, linear) for each in ([track, standardised(name)] if name in TABLES else [track]))]
    if name in TABLES:
        options = {"max_iter": 500, "early_stopping": True, "l2_regularization": 1.0, "random_state": 0}
        scores.append(classical(track, [trees(**options)]))
    else:
        scores.append(np.nan)
    scores.append(network(evaluator, track.baseline))
    row = [f"`{name}`", f"{facts.n_train:,}", f"{facts.steps:,}", *(f"{x:.3g}" if x == x else "" for x in scores)]
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["search", "peers"])
    parser.add_argument("tracks", nargs="*", default=[*TABLES, "images"])
    arguments = parser.parse_args()
    if arguments.part == "search":
        for name in arguments.tracks:
            search_baseline(name)
    else:
        header = ["track", "training rows", "steps", "linear model", "gradient boosting", "the baseline"]
        publish("guides/real-tracks.md", "peers", table(header, [peers(name) for name in arguments.tracks]))


if __name__ == "__main__":
    main()
