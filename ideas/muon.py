"""Muon: step along the orthogonalised momentum of each hidden matrix, and leave the rest to the baseline's optimizer.

    M = U·S·Vᵀ,    step = −lr·0.2·√max(rows, columns)·U·Vᵀ

M is the gradient with Nesterov momentum (Jordan et al., 2024). The factor gives the step the size of AdamW's, so that
the two share one rate and one weight decay (Liu et al., 2025). A convolution kernel counts as a matrix with one column
for each output channel. Embeddings, the first and the last layer, biases and gains are not hidden matrices.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import keystr

import jbench as jb

_NOT_A_LAYER = re.compile(r"(bias|scale|embed|pos|cls|token)[^/]*$", re.IGNORECASE)
_SPLIT_INTO_HEADS = re.compile(r"(query|key|value)/kernel$")


class MuonState(NamedTuple):
    step: Array
    momentum: Any
    direction: Any  # The last U·Vᵀ, kept for inspection.
    rest: Any


def orthogonalise(matrix: Array) -> Array:
    """Nearly U·Vᵀ: five Newton-Schulz steps take all but the smallest singular values to between 0.7 and 1.2."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T

    def step(_: int, x: Array) -> Array:
        gram = x @ x.T
        return 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x

    return jax.lax.fori_loop(0, 5, step, matrix / (jnp.linalg.norm(matrix) + 1e-12))


def orthogonalise_each(matrices: dict[str, Array]) -> dict[str, Array]:
    """A GPU is slow at many small matmuls in a row, so there all matrices of one shape take their steps together."""

    def together() -> dict[str, Array]:
        found: dict[str, Array] = {}
        for shape in dict.fromkeys(matrix.shape for matrix in matrices.values()):
            names = [name for name, matrix in matrices.items() if matrix.shape == shape]
            found |= zip(names, jax.vmap(orthogonalise)(jnp.stack([matrices[name] for name in names])), strict=True)
        return found

    return jax.lax.platform_dependent(cpu=lambda: jax.tree.map(orthogonalise, matrices), default=together)


def by_name(tree: Any) -> dict[str, Array]:
    return {keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def as_matrix(name: str, weights: Array) -> Array:
    """`[inputs, outputs]`. Flax's own attention keeps the outputs of three kernels on two axes."""
    if weights.ndim == 3 and _SPLIT_INTO_HEADS.search(name):
        return weights.reshape(len(weights), -1)
    return weights.reshape(-1, weights.shape[-1])


def hidden_matrices(loss: Callable[[Any], Array], params: Any) -> list[str]:
    """The names of the hidden matrices. Names do not say which layer is first or last, but the order of use does."""
    program, weights = jax.make_jaxpr(loss)(params).jaxpr, by_name(params)
    names = {id(variable): name for variable, name in zip(program.invars, weights, strict=True)}
    used = [names[id(each)] for step in program.eqns for each in step.invars if id(each) in names]
    matrices = [name for name in used if weights[name].ndim > 1 and not name.endswith("bias")]
    ends = matrices[:1] + matrices[-1:]
    hidden = [name for name in dict.fromkeys(matrices) if name not in ends and not _NOT_A_LAYER.search(name)]
    if not hidden:
        raise jb.JbenchError("Muon needs a hidden matrix, and this model has none between its first and last layer.")
    return hidden


def muon(rate: Callable[[Array], Array], rest: Any, momentum: float = 0.95) -> optax.GradientTransformationExtraArgs:
    """Muon at `rate(step)` on the hidden matrices, and `rest` on the other weights. `update` needs `value_fn`.

    `rest` sees a gradient of zero for the hidden matrices, so all that it does to them is its weight decay.
    """
    nesterov = optax.trace(momentum, nesterov=True)

    def init(params: Any) -> MuonState:
        return MuonState(jnp.int32(0), nesterov.init(params), optax.tree.zeros_like(params), rest.init(params))

    def update(grads: Any, state: MuonState, params: Any, *, value_fn: Any, **_: Any) -> tuple[Any, MuonState]:
        hidden = hidden_matrices(value_fn, params)
        smoothed, momentum_state = nesterov.update(grads, state.momentum)
        means = by_name(smoothed)
        matrices = orthogonalise_each({name: as_matrix(name, means[name]) for name in hidden})
        directions, steps, others = [], [], []
        for name, gradient in by_name(grads).items():
            zero = jnp.zeros_like(gradient)
            if name in hidden:
                direction = matrices[name].reshape(gradient.shape)
                directions.append(direction)
                steps.append(-rate(state.step) * 0.2 * max(matrices[name].shape) ** 0.5 * direction)
                others.append(zero)
            else:
                directions.append(zero)
                steps.append(zero)
                others.append(gradient)
        as_tree = partial(jax.tree.unflatten, jax.tree.structure(grads))
        other_steps, rest_state = rest.update(as_tree(others), state.rest, params)
        new_state = MuonState(state.step + 1, momentum_state, as_tree(directions), rest_state)
        return optax.tree.add(as_tree(steps), other_steps), new_state

    return optax.GradientTransformationExtraArgs(init, update)


@jb.arm(lr=jb.log_range(1e-3, 3e-2), momentum=[0.95])
def candidate(model: Any, optimizer: Any, schedule: Any, lr: float, momentum: float) -> jb.Recipe:
    return jb.Recipe(model, muon(lambda step: lr * schedule(step), optimizer, momentum))


@jb.probe(
    "Each update's singular values are at most about 1, and far more even than its gradient's",
    largest_singular_value=jb.near(1, 0.25),
    stable_rank_gain=jb.above(2),
)
def updates_are_orthogonal(run: jb.Run) -> dict[str, Array]:
    """The stable rank, Σσ² / max σ², counts the directions that matter. Its gain is the least of any matrix."""
    grads = jax.grad(run.objective)(run.params)
    _, state = run.optimizer.update(grads, run.opt_state, run.params, value_fn=run.objective)
    hidden = hidden_matrices(run.objective, run.params)

    def singular_values(tree: Any) -> list[Array]:
        return [jnp.linalg.svdvals(as_matrix(name, by_name(tree)[name])) for name in hidden]

    def stable_ranks(spectra: list[Array]) -> Array:
        return jnp.stack([jnp.sum(values**2) / values[0] ** 2 for values in spectra])

    of_update, of_gradient = singular_values(state.direction), singular_values(grads)
    every = jnp.concatenate(of_update)
    return {
        "largest_singular_value": every.max(),
        "median_singular_value": jnp.median(every),
        "stable_rank_gain": jnp.min(stable_ranks(of_update) / stable_ranks(of_gradient)),
    }


idea = jb.Idea(track="language", candidate=candidate, probes=[updates_are_orthogonal])
