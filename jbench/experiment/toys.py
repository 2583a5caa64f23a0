"""Warnings that a verdict is about a toy. They train nothing, and compute in NumPy, which has nothing to compile."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench import losses
from jbench.execution.evaluator import Evaluator
from jbench.experiment.studied import Studied
from jbench.spec.track import Splits, Track

MUCH_GAIN = 0.2
_SEEDS = 4
_MAX_ROWS = 4000
_MAX_INPUTS = 1024
_MAX_CLASSES = 100
_MUCH_WORK = 1e8  # Rows × inputs². One seed is enough for data that large.
_RIDGE = 1e-4
_NEWTON_STEPS = 30


def toy_warnings(evaluator: Evaluator, baseline: Studied) -> list[str]:
    """Sentences for the report, where the baseline is no better than a linear model or is still learning fast."""
    if not evaluator.trains_recipes:
        return []
    track, warnings = evaluator.track, []
    if pair := _against_linear(evaluator, track, baseline):
        own, linear = pair
        if own >= linear if track.lower_is_better else own <= linear:
            warnings.append(
                f"The baseline is no better than a linear model, which scores {linear:.4g} on the first seeds' data, "
                "so this may not hold for a well-trained network. Try --strong, and then another --track."
            )
    if (gain := _gain_from_more_training(track, baseline)) > MUCH_GAIN:
        warnings.append(
            f"The baseline is still in early training: at its last pace, twice the steps would cut its loss by about "
            f"{gain:.0%}. --strong trains until that gains little, and --over budget=1,4,16 shows whether the verdict "
            "lasts."
        )
    return warnings


def gain_from_doubling(curves: NDArray[Any]) -> float:
    """The share of the loss that twice the steps would remove, if the last half of `[seeds, points]` is a power law."""
    points = curves.shape[1]
    usable = curves[(np.isfinite(curves) & (curves > 0)).all(1)]
    if points < 4 or not len(usable):
        return 0.0
    # Each point is the mean over a stretch of steps, so it stands at that stretch's middle.
    times, curve = np.log(np.arange(points) + 0.5), np.median(np.log(usable), 0)
    last = slice(points // 2, None)
    slope = np.polyfit(times[last], curve[last], 1)[0]
    return float(1 - 2**slope)


def linear_score(track: Track, splits: Splits) -> float | None:
    """The test score of ridge or logistic regression, or None where a track has no such model."""
    (x, y), (x_test, y_test) = splits.train, splits.test
    metric = track.metric or track.loss
    if not all(isinstance(each, np.ndarray) for each in (x, y)) or x.dtype.kind != "f" or x[0].size > _MAX_INPUTS:
        return None
    x, y = x[:_MAX_ROWS], y[:_MAX_ROWS]
    inputs, test_inputs = _with_intercept(x, x), _with_intercept(x_test, x)
    if not np.isfinite(inputs).all():
        return None
    curvature = inputs.T @ inputs / len(x) + _RIDGE * np.eye(inputs.shape[1])
    # A target with a time axis could be read off the flattened inputs of later times.
    if metric in (losses.squared_error, losses.absolute_error) and y.ndim <= 2:
        errors = test_inputs @ np.linalg.solve(curvature, inputs.T @ y / len(x)) - y_test
        return float(np.mean(errors**2 if metric is losses.squared_error else np.abs(errors)))
    if metric in (losses.cross_entropy, losses.accuracy) and y.ndim == 1:
        classes = int(max(y.max(), y_test.max())) + 1
        if classes > _MAX_CLASSES:
            return None
        logits = _log_softmax(test_inputs @ _logistic(inputs, np.eye(classes)[y], curvature))
        if metric is losses.accuracy:
            return float(np.mean(logits.argmax(1) == y_test))
        return float(-logits[np.arange(len(y_test)), y_test].mean())
    return None


def _gain_from_more_training(track: Track, baseline: Studied) -> float:
    """The share of the held-out loss that twice the steps might remove, or 0 where the curves cannot tell."""
    curves, held_out = baseline.results.train_curve, baseline.results.validation
    # A decaying rate lowers the loss toward the end of any run, however long it is.
    decays = any(pick.get("decay_share") for pick in baseline.picks)
    if decays or track.predict or track.metric not in (None, track.loss) or not curves.shape[1]:
        return 0.0
    usable = np.isfinite(curves[:, -1]) & (held_out > 0)
    if not usable.any():
        return 0.0
    # Where the training loss lies far below the held-out one, lowering it further is only memorising.
    return gain_from_doubling(curves) * min(float(np.median(curves[usable, -1] / held_out[usable])), 1) ** 2


def _against_linear(evaluator: Evaluator, track: Track, baseline: Studied) -> tuple[float, float] | None:
    """The mean test scores of the baseline and of a linear model, on the first few seeds."""
    metric = track.metric or track.loss
    if track.predict or metric not in (
        losses.squared_error,
        losses.absolute_error,
        losses.cross_entropy,
        losses.accuracy,
    ):
        return None
    pairs = []
    for seed, own in zip(baseline.seeds[:_SEEDS], baseline.results.test, strict=False):
        splits = evaluator.splits(seed)
        linear = linear_score(track, splits) if splits else None
        if splits is None or linear is None:
            return None
        if math.isfinite(own) and math.isfinite(linear):
            pairs.append((own, linear))
        x = splits.train[0]
        if min(len(x), _MAX_ROWS) * x[0].size ** 2 > _MUCH_WORK:
            break
    if not pairs:
        return None
    own, linear = np.mean(pairs, 0).tolist()
    return own, linear


def _with_intercept(x: NDArray[Any], train: NDArray[Any]) -> NDArray[Any]:
    """Flat rows, standardised as the training rows are, and a column of ones."""
    x, train = (each.reshape(len(each), -1).astype(float) for each in (x, train))
    scale = train.std(0)
    return np.column_stack([(x - train.mean(0)) / np.where(scale > 0, scale, 1), np.ones(len(x))])


def _logistic(inputs: NDArray[Any], targets: NDArray[Any], curvature: NDArray[Any]) -> NDArray[Any]:
    """Newton's steps with Böhning's fixed bound on the Hessian, half of `curvature`, and Nesterov's momentum."""
    step = 2 * np.linalg.solve(curvature, inputs.T) / len(inputs)
    weights = last = np.zeros((inputs.shape[1], targets.shape[1]))
    for i in range(_NEWTON_STEPS):
        ahead = weights + i / (i + 3) * (weights - last)
        last, weights = weights, ahead - step @ (np.exp(_log_softmax(inputs @ ahead)) - targets)
    return weights


def _log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))
