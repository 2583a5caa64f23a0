from dataclasses import replace

import numpy as np
import pytest
from sklearn import linear_model, metrics
from support import TINY

import jbench as jb
from jbench.execution.evaluator import Evaluator, Results
from jbench.experiment import toys
from jbench.experiment.pilot import Tuning
from jbench.experiment.studied import Studied


def splits(seed, classes=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(900, 5)) * [1, 10, 0.1, 1, 0] + 3
    logits = (x - 3) / [1, 10, 0.1, 1, 1] @ rng.normal(size=(5, classes or 1))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1) if classes else logits + rng.normal(size=logits.shape)
    return jb.Splits.cut(x, y, 500, 200)


def test_the_linear_models_score_as_scikit_learns_do():
    data = splits(0)
    fitted = linear_model.LinearRegression().fit(*data.train)
    expected = metrics.mean_squared_error(data.test[1], fitted.predict(data.test[0]))
    assert toys.linear_score(TINY, data) == pytest.approx(expected, rel=1e-3)
    data, track = splits(0, classes=4), replace(TINY, loss=jb.losses.cross_entropy)
    fitted = linear_model.LogisticRegression(C=1e6, tol=1e-8, max_iter=2000).fit(*data.train)
    expected = metrics.log_loss(data.test[1], fitted.predict_proba(data.test[0]))
    assert toys.linear_score(track, data) == pytest.approx(expected, rel=0.01)
    track = replace(track, metric=jb.losses.accuracy, lower_is_better=False)
    assert toys.linear_score(track, data) == pytest.approx(fitted.score(*data.test), abs=0.011)


class Known(Evaluator):
    track, trains_recipes = TINY, True

    def evaluate(self, arm, runs):
        raise AssertionError("The warnings train nothing.")

    def splits(self, seed):
        return splits(seed)


def warnings(score, power, train_share=1.0, evaluator=None, **pick):
    """For a baseline whose training loss is a power of the step. The linear model scores about 1."""
    curves = np.tile(train_share * score * ((np.arange(12) + 0.5) / 11.5) ** -power, (6, 1))
    results = Results(np.full(6, score), np.full(6, score), np.zeros(6), curves, np.empty((6, 0)))
    counts = {"tried": [], "trials": 1, "diverged_runs": 0, "seconds": 0.0}
    baseline = Studied(arm=jb.adam, tuning=Tuning({}), seeds=[*range(6)], picks=[pick] * 6, results=results, **counts)
    return " ".join(toys.toy_warnings(evaluator or Known(), baseline))


def test_each_warning_comes_when_it_should_and_names_its_flag():
    assert warnings(0.7, power=0.05) == ""
    assert "linear model" in warnings(1.3, power=0.05) and "--strong" in warnings(1.3, power=0.05)
    assert "about 50%" in warnings(0.7, power=1) and "--strong" in warnings(0.7, power=1)
    assert warnings(0.7, power=1, train_share=0.3) == warnings(0.7, power=1, decay_share=0.5) == ""
    script = Known()
    script.track, script.trains_recipes = jb.ScriptTrack("script"), False
    assert warnings(1.3, power=1, evaluator=script) == ""
