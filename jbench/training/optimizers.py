"""Any optax optimizer, behind one calling convention."""

import inspect
import re
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jbench.errors import JbenchError, listed
from jbench.spec.arm import Recipe, arm
from jbench.spec.axes import log_range
from jbench.training import evaluation_weights
from jbench.training.evaluation_weights import averaged as averaged
from jbench.training.evaluation_weights import find_states

# How an `update`, a line search or a `jax.jit` round either turns an argument down. Other TypeErrors are the user's.
_REFUSAL = re.compile(
    r"update\w*\(\) got an unexpected keyword argument"
    r"|Unexpected keyword arguments passed to"
    r"|Error interpreting argument to"
)
_NAMES_IN_A_NOTE = 6


@arm(lr=log_range(1e-4, 1e-1))
def adam(model: Any, lr: float) -> Recipe:
    """The default baseline: the track's model under Adam, with its learning rate tuned.

    Args:
        model: The track's model.
        lr: The learning rate, which is constant.

    Returns:
        A recipe.

    Examples:
        >>> import jbench as jb
        >>> jb.adam.tuned
        ['lr']
    """
    return Recipe(model, optax.adam(lr))


class Optimizer:
    """A recipe's optimizer, given the extra arguments that it accepts and random keys of the seed's own."""

    def __init__(self, recipe: Recipe) -> None:
        transform = recipe.optimizer
        if not (hasattr(transform, "init") and hasattr(transform, "update")):
            raise JbenchError(f"A recipe's optimizer is an optax transform, such as optax.adam(lr), not {transform!r}.")
        self._transform = transform
        self._eval_params = recipe.eval_params
        self._parameters = inspect.signature(transform.update).parameters
        self._refused: set[str] = set()

    def init(self, params: Any, key: Array) -> Any:
        """The first state. Every random key in it is made the seed's own, by folding `key` in."""

        def reseed(path: Any, leaf: Any) -> Any:
            dtype = getattr(leaf, "dtype", float)
            raw_key = dtype == jnp.uint32 and leaf.shape == (2,) and re.search("key|rng", jax.tree_util.keystr(path))
            if raw_key or (jnp.issubdtype(dtype, jax.dtypes.prng_key) and leaf.shape == ()):
                return jax.random.fold_in(leaf, jax.random.bits(key, dtype=jnp.uint32))
            return leaf

        state = jax.tree.map_with_path(reseed, evaluation_weights.init_state(self._transform, params))
        return self._with_settled_types(state, params)

    def update(
        self, grads: Any, state: Any, params: Any, value: Array, objective: Callable[[Any], Array]
    ) -> tuple[Any, Any]:
        """The steps to add to `params`, and the next state. `value` is `objective(params)`, the batch's loss."""
        extras = evaluation_weights.extra_arguments(grads, value, objective)
        return evaluation_weights.take_step(self._call, grads, state, params, **extras)

    def eval_params(self, state: Any, params: Any) -> Any:
        """The weights to score: `params` itself, unless the optimizer keeps better ones."""
        if self._eval_params:
            return self._eval_params(state, params)
        return evaluation_weights.weights_to_score(state, params)

    def _call(self, grads: Any, state: Any, params: Any, **offered: Any) -> Any:
        kinds = [each.kind for each in self._parameters.values()]
        takes_no_params = kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2
        arguments = (grads, state) if takes_no_params else (grads, state, params)
        while True:
            extras = {name: each for name, each in offered.items() if self._accepts(name)}
            try:
                return self._transform.update(*arguments, **extras)
            except (TypeError, ValueError) as error:
                if _is_bad_return(error):
                    raise JbenchError(f"{error}. Each transform's update must return (updates, state).") from error
                refused = {name for name in extras if f"'{name}'" in str(error)}
                if not (refused and _REFUSAL.search(str(error))):
                    raise
                self._refused |= refused

    def _accepts(self, name: str) -> bool:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        return (takes_any or name in self._parameters) and name not in self._refused

    def _with_settled_types(self, state: Any, params: Any) -> Any:
        """The state in the types that it has after a step. A plain loop lets them widen, and a scan does not."""
        if all(w.dtype == jnp.result_type(float) for w in jax.tree.leaves(params)) or wants_per_example(state):
            return state
        while True:
            after = evaluation_weights.trial_step(self._call, state, params)
            if len(jax.tree.leaves(after)) != len(jax.tree.leaves(state)):
                return state
            widened = jax.tree.map(widened_to, state, after)
            if all(jax.tree.leaves(jax.tree.map(lambda old, new: old is new, state, widened))):
                return state
            state = widened


def widened_to(array: Any, like: Any) -> Any:
    """The array in the type of `like` where that is wider, and otherwise the array itself."""
    dtype = jnp.result_type(array)
    if dtype == like.dtype or jnp.promote_types(dtype, like.dtype) != like.dtype:
        return array
    return jnp.asarray(array, like.dtype)


def wants_per_example(state: Any) -> bool:
    """Whether the optimizer clips each example's gradient, as DP-SGD does."""
    return bool(find_states(state, optax.contrib.DifferentiallyPrivateAggregateState))


def notes(recipe: Recipe, params: Any) -> list[str]:
    """What a reader of the report should know about how the optimizer treats this model, in whole sentences.

    Args:
        recipe: The arm's recipe.
        params: The model's parameters, or only their shapes.

    Returns:
        For Muon, which parameters it updates and which it leaves to another optimizer. For most optimizers, nothing.
    """
    state = jax.eval_shape(lambda params: evaluation_weights.init_state(recipe.optimizer, params), params)
    muon_states = find_states(state, optax.contrib.MuonState)
    if not muon_states:
        return []
    sizes = _sizes(params)
    by_muon = {name for each in muon_states for name in _sizes(each.mu)}
    by_adam = {name for each in find_states(state, optax.ScaleByAdamState) for name in _sizes(each.mu)}
    reached, rest = [name for name in sizes if name in by_muon], [name for name in sizes if name not in by_muon]
    if not rest:
        return ["Muon updates all of the model's parameters."]
    other = "Adam" if by_adam.issuperset(rest) else "other transforms"
    if not reached:
        return [f"Muon updates none of the model's parameters: all go to {other}. By default it takes only matrices."]
    share = sum(sizes[name] for name in reached) / sum(sizes.values())
    largest_first = sorted(rest, key=lambda name: -sizes[name])
    return [
        f"Muon updates {share:.1%} of the model's weights: {listed(reached, _NAMES_IN_A_NOTE)}. "
        f"The rest go to {other}: {listed(largest_first, _NAMES_IN_A_NOTE)}."
    ]


def _sizes(params: Any) -> dict[str, int]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf.size for path, leaf in leaves}


def _is_bad_return(error: Exception) -> bool:
    """Whether one of optax's wrappers failed to unpack what the transform in it returned."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return "unpack" in str(error) and innermost.f_globals.get("__name__", "").startswith("optax.")
