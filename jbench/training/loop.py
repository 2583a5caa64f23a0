"""One training run on a seed's data, as pure functions: `start` its weights, then `init`, `advance` and `finish`."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jbench.errors import JbenchError
from jbench.spec.arm import Arm, Recipe
from jbench.spec.track import Pair, Track, count, rows
from jbench.training import batches, precision
from jbench.training.batches import Drawn, Stream, at_step, budget_of
from jbench.training.model import Variables
from jbench.training.network import Net, initialise
from jbench.training.optimizers import Optimizer, adam, wants_per_example
from jbench.training.precision import P, T, stated
from jbench.training.scoring import batch_mean, scorer
from jbench.training.shapes import check_penalty, check_prediction
from jbench.xla.attention import unfused
from jbench.xla.jaxprs import repeats

_SHORT_CURVE = 256


class Fit(NamedTuple):
    """A finished run. The curves have a point for each epoch, or 20 to 39 under a budget in steps.

    Attributes:
        params: The weights that were scored.
        variables: Those, with the model's state.
        opt_state: The optimizer's last state.
        validation: The score on the validation split, or NaN if the run diverged.
        test: Likewise on the test split.
        train_curve: The mean training loss since the point before, without the penalty.
        validation_curve: The validation score at each point. Under a budget in steps it is that of a fixed subsample.

    Examples:
        >>> import jax, jbench as jb
        >>> fit = jax.eval_shape(lambda key: jb.fit("tabular", jb.adam, {"lr": 0.03}, key), jax.random.key(0))
        >>> fit.test.shape, fit.validation_curve.shape, list(fit.params)
        ((), (12,), ['Dense_0', 'Dense_1', 'Dense_2'])
    """

    params: Any
    variables: Variables
    opt_state: Any
    validation: Array
    test: Array
    train_curve: Array
    validation_curve: Array | None


class Learner(NamedTuple):
    """All that a step changes.

    Attributes:
        step: The steps taken.
        variables: The weights being trained, with the model's state.
        opt_state: The optimizer's state.
        statistics: BatchNorm's running statistics for the weights that are scored, where those are other weights.
        loss_sum: The weighted sum of the training loss since the curve's last point.
        weight: The weight in that sum.
    """

    step: Array
    variables: Variables
    opt_state: Any
    statistics: Any
    loss_sum: Array
    weight: Array


class Progress(NamedTuple):
    """A run between two steps. `order` is the current pass's, where the order was not drawn ahead."""

    learner: Learner
    order: Array | None
    train_curve: Array
    validation_curve: Array | None


class Loss(NamedTuple):
    """A batch's mean loss without the penalty, the weight of that mean, and the model's state after the batch."""

    mean: Array
    weight: Any
    model_state: Variables


def ancestors(track: Track, arm: Arm) -> list[Arm]:
    """The baselines that an arm inherits from on this track, the nearest first."""
    return arm.ancestors([track.baseline or adam, adam])


@stated
def build(track: Track, arm: Arm, setting: Mapping[str, Any], key: Array, drawn: Drawn) -> Recipe:
    given = {"steps": budget_of(track, drawn.splits).steps, "key": Stream.BUILDER.of(key)}
    return arm.recipe(track.model, setting, given, ancestors(track, arm), as_traced=_like_a_python_float)


def objective(
    track: Track, recipe: Recipe, net: Net, batch: Pair, step: Array, check: bool = True
) -> tuple[Array, Loss]:
    """The loss with its penalty, and the loss alone. `check` first refuses shapes that would be silently wrong."""
    x, y = batch
    prediction, model_state = net.advance(x)
    function = at_step(recipe.loss, step) or track.loss
    if check:
        check_prediction(track, function, prediction, y)
    loss = Loss(*batch_mean(function(prediction, y)), model_state)
    if (term := at_step(recipe.penalty, step)) is None:
        return loss.mean, loss
    term = unfused()(term)
    penalty = term(net, x, y)
    if penalty is None or jnp.shape(penalty) not in ((), (count(y),)):
        found = None if penalty is None else f"the shape {jnp.shape(penalty)}"
        raise JbenchError(f"A penalty returns a scalar, or one value an example, not {found}.")
    if check:
        check_penalty(lambda params, y: term(net.with_params(params), x, y), net.params, y)
    return loss.mean + jnp.mean(penalty), loss


def _at_its_precision(
    method: Callable[Concatenate["Training", P], T],
) -> Callable[Concatenate["Training", P], T]:
    @wraps(method)
    def traced(run: "Training", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with precision.at(run.track.precision):
            return method(run, *args, **kwargs)

    return traced


class Training:
    """A recipe on one seed's data. However its steps are divided among calls of `advance`, the run is the same.

    `jbench.trainer`, `fit` and the engine all run these methods. With `watches_all`, a run of epochs scores the whole
    validation split after each.
    """

    def __init__(self, track: Track, recipe: Recipe, key: Array, drawn: Drawn, watches_all: bool = False) -> None:
        self.track, self.recipe, self.splits = track, recipe, drawn.splits
        self.key = jax.random.fold_in(Stream.RESEED.of(key), recipe.reseed) if recipe.reseed else key
        self.budget = budget_of(track, drawn.splits)
        self.watched = count(self.splits.validation) if watches_all and not track.steps else self.budget.watched
        self.order = batches.draw_order(self.budget, self.key) if recipe.reseed else drawn.order
        self.optimizer = Optimizer(recipe)
        self.dropout_key = Stream.DROPOUT.of(self.key)
        self._checked = False

    @stated
    def start(self) -> Variables:
        """The model's first weights and state. They are made apart, since they serve all of a seed's trials."""
        if callable(self.splits.train):
            x, y = batches.batch_at(self.splits, self.key, 0)
        else:
            x, y = rows(self.splits.train, slice(self.track.batch_size))
        term = at_step(self.recipe.penalty, jnp.int32(0))
        return initialise(self.recipe.model, Stream.WEIGHTS.of(self.key), x, term and (lambda net: term(net, x, y)))

    @stated
    def init(self, variables: Variables) -> Progress:
        params, budget = variables["params"], self.budget
        opt_state = self.optimizer.init(params, Stream.OPTIMIZER.of(self.key))
        scores_other_weights = self.optimizer.eval_params(opt_state, params) is not params
        statistics = variables.get("batch_stats") if scores_other_weights else None
        learner = Learner(jnp.int32(0), variables, opt_state, statistics, loss_sum=jnp.zeros(()), weight=jnp.zeros(()))
        order = jnp.zeros(budget.n_train, int) if budget.n_train and self.order is None else None
        curve = jnp.full(len(budget.curve_steps), jnp.nan, float)
        state = Progress(learner, order, curve, validation_curve=curve if self.watched else None)
        if not any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(state)):
            return state
        after = jax.eval_shape(self.advance, state, batches.STEP)  # A Python number takes its type in the first step.
        return jax.tree.map(_in_type_of, state, after)

    @_at_its_precision
    def advance(self, state: Progress, steps: int | Array) -> Progress:
        """The state after this many more steps, or at the end of the run. `grad` needs a Python int."""
        if not isinstance(steps, int):
            stop = state.learner.step + jnp.minimum(steps, self.budget.steps - state.learner.step)
            return lax.while_loop(lambda state: state.learner.step < stop, partial(self._stretch, stop), state)

        @partial(jax.checkpoint, prevent_cse=False)  # A gradient then keeps only the state of each step.
        def one_step(_: Array, state: Progress) -> Progress:
            step = partial(self._stretch, state.learner.step + 1, repeat=_once)
            return _once(lambda state: state.learner.step < self.budget.steps, step, state)

        return lax.fori_loop(0, min(steps, self.budget.steps), one_step, state)

    @_at_its_precision
    def finish(self, state: Progress) -> Fit:
        net = self.scored(state.learner)
        score = scorer(self.track, net)
        return Fit(
            params=net.params,
            variables=net.variables,
            opt_state=state.learner.opt_state,
            validation=score(self.splits.validation),
            test=score(self.splits.test),
            train_curve=state.train_curve,
            validation_curve=state.validation_curve,
        )

    @stated
    def scored(self, learner: Learner) -> Net:
        """The model that is scored: with the optimizer's own evaluation weights, if it keeps any."""
        params = self.optimizer.eval_params(learner.opt_state, learner.variables["params"])
        variables = {**learner.variables, "params": params}
        if learner.statistics is not None:
            variables["batch_stats"] = learner.statistics
        return Net(self.recipe.model, variables, self.dropout_key)

    def step(self, learner: Learner, batch: Pair) -> Learner:
        """One update of the weights."""
        batch = batches.augmented(self.track.augment, Stream.TRACK_AUGMENT.of(self.key), learner.step, batch)
        batch = batches.augmented(self.recipe.augment, Stream.RECIPE_AUGMENT.of(self.key), learner.step, batch)
        params = learner.variables["params"]
        net = Net(self.recipe.model, learner.variables, jax.random.fold_in(self.dropout_key, learner.step), train=True)

        def at(params: Any, batch: Pair = batch) -> tuple[Array, Loss]:
            check, self._checked = not self._checked, True
            return objective(self.track, self.recipe, net.with_params(params), batch, learner.step, check)

        (value, loss), grads = jax.value_and_grad(at, has_aux=True)(params)
        if wants_per_example(learner.opt_state):
            grads = jax.vmap(lambda one: jax.grad(at, has_aux=True)(params, rows(one, None))[0])(batch)
        with unfused():
            updates, opt_state = self.optimizer.update(grads, learner.opt_state, params, value, lambda w: at(w)[0])
        return Learner(
            step=learner.step + 1,
            variables={**loss.model_state, "params": optax.apply_updates(params, updates)},
            opt_state=opt_state,
            statistics=self._next_statistics(learner, net.key, batch[0], loss.model_state),
            loss_sum=learner.loss_sum + loss.mean.astype(float) * loss.weight,
            weight=learner.weight + loss.weight,
        )

    def _stretch(self, stop: Array, state: Progress, repeat: Callable[..., Any] = lax.while_loop) -> Progress:
        """Train up to `stop`, the end of the pass or the curve's next point, whichever comes first."""
        budget, learner = self.budget, state.learner
        # A step is never negative, and lax spares the compiler the code that jnp has for that case.
        point, this_pass = (lax.div(learner.step, jnp.int32(n)) for n in (budget.point_every, budget.pass_steps))
        next_point = jnp.minimum((point + 1) * budget.point_every, budget.steps)
        pass_start = this_pass * budget.pass_steps
        end = jnp.minimum(jnp.minimum(stop, next_point), pass_start + budget.pass_steps)
        end_of_full_batches = jnp.minimum(end, pass_start + budget.full_batches)
        order = self._order_of_pass(state, this_pass, is_new=learner.step == pass_start)

        def full_step(learner: Learner) -> Learner:
            if order is None:
                return self.step(learner, batches.batch_at(self.splits, self.key, learner.step))
            first = (learner.step - pass_start) * budget.batch
            index = lax.dynamic_slice_in_dim(order, first, budget.batch, allow_negative_indices=False)
            return self.step(learner, batches.take(self.splits.train, index))

        ragged_steps = budget.steps // budget.pass_steps if budget.ragged else 0
        with repeats(budget.steps - ragged_steps):
            learner = repeat(lambda learner: learner.step < end_of_full_batches, full_step, learner)
        if ragged_steps and order is not None:  # A step of its own: padding it would corrupt BatchNorm.
            last = partial(self.step, batch=batches.take(self.splits.train, order[-budget.ragged :]))
            with repeats(ragged_steps):
                learner = repeat(lambda learner: learner.step < end, last, learner)
        state = state._replace(learner=learner, order=None if state.order is None else order)
        return self._recorded(state, point, is_due=learner.step == next_point)

    def _order_of_pass(self, state: Progress, index: Array, is_new: Array) -> Array | None:
        if self.order is not None:
            return lax.dynamic_index_in_dim(self.order, index, keepdims=False, allow_negative_indices=False)
        if state.order is None:
            return None
        key, n_train = batches.pass_keys(self.budget, self.key)[index], len(state.order)
        return lax.cond(is_new, lambda: jax.random.permutation(key, n_train), lambda: state.order)

    def _recorded(self, state: Progress, point: Array, is_due: Array) -> Progress:
        """The state with this point of the curves filled in. One that is not due yet is overwritten later."""
        learner, validation_curve = state.learner, state.validation_curve
        train_curve = _with_point(state.train_curve, point, learner.loss_sum / learner.weight)
        if validation_curve is not None:
            watched = batches.subsample(self.splits.validation, self.watched)

            def watch() -> Array:
                return scorer(self.track, self.scored(learner))(watched).astype(float)

            with repeats(0):  # Looking on is no part of what an arm costs.
                score = lax.cond(is_due, watch, lambda: jnp.full((), jnp.nan, float))
            validation_curve = _with_point(validation_curve, point, score)
        loss_sum, weight = jnp.where(is_due, 0, learner.loss_sum), jnp.where(is_due, 0, learner.weight)
        return Progress(learner._replace(loss_sum=loss_sum, weight=weight), state.order, train_curve, validation_curve)

    def _next_statistics(self, learner: Learner, key: Array, x: Any, model_state: Variables) -> Any:
        """The scored weights' running statistics after this batch, by the model's own rule."""
        if learner.statistics is None:
            return None
        variables = self.scored(learner).variables
        own = Net(self.recipe.model, variables, key, train=True).advance(x)[1]["batch_stats"]
        # Equal weights must score equally, though two passes may round differently. And a debiased average is 0 / 0
        # before the first step.
        pairs = zip(
            *(jax.tree.leaves((v["params"], v["batch_stats"])) for v in (variables, learner.variables)), strict=False
        )
        is_same = jnp.all(jnp.stack([jnp.array_equal(a, b) for a, b in pairs]))

        def chosen(own: Array, trained: Array) -> Array:
            return jnp.where(is_same | ~jnp.isfinite(own), trained, own)

        return jax.tree.map(chosen, own, model_state["batch_stats"])


def _once(goes_on: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
    """A `while_loop` that is known to run once at most, in a form that `grad` goes through."""
    return lax.cond(goes_on(carry), body, lambda same: same, carry)


def _in_type_of(leaf: Any, like: Any) -> Any:
    return leaf if jax.typeof(leaf).dtype == like.dtype else jnp.asarray(leaf, like.dtype)


def _with_point(curve: Array, point: Array, value: Array) -> Array:
    if len(curve) <= _SHORT_CURVE:  # Under a vmap an indexed write is a scatter, which is slow to compile.
        return jnp.where(jnp.arange(len(curve)) == point, value, curve)
    return lax.dynamic_update_index_in_dim(curve, value, point, 0, allow_negative_indices=False)


def _like_a_python_float(value: Any) -> Array:
    """Weakly typed, so that a float32 rate does not widen a bfloat16 optimizer."""
    return lax.full_like(1.0, value)
