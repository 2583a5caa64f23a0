"""Running an idea's probes on one model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbench.errors import JbenchError, unknown
from jbench.spec.arm import Recipe
from jbench.spec.predictions import Probe
from jbench.spec.track import Pair, Track, count, rows
from jbench.training.batches import Budget, Drawn, Stream, training_rows
from jbench.training.loop import objective
from jbench.training.model import Variables
from jbench.training.network import Net
from jbench.training.scoring import block_rows, in_blocks, scorer
from jbench.xla.jaxprs import all_arrays
from jbench.xla.tracing import trace

_TIMES_ALONG = 10
_STREAM_BATCHES = 8
# An objective whose gradient could keep more elements than the first is computed in blocks that keep the second.
_TOO_LARGE, _GOOD_SIZE = 2**26, 2**24


@dataclass(frozen=True)
class Run:
    """What a probe sees of one run, at one time.

    Attributes:
        net: The model that would be scored now, ready to call.
        params: Its weights.
        opt_state: The optimizer's state.
        hp: The run's setting, by axis.
        key: A random key of the seed's, the same at all times.
        x: The test split's inputs.
        y: Its targets.
        objective: `objective(params)` is the loss with its penalty over the training split, or over the first 8
            batches of one that is drawn by step. A large split is taken in blocks, also in derivatives.
        optimizer: The recipe's optax transform.
        test_loss: `test_loss(net)` is any net's loss on the test split.

    Examples:
        >>> import jax, jbench as jb
        >>> @jb.probe("Training ends near a stationary point", gradient=jb.below(0.5))
        ... def settles(run: jb.Run):
        ...     return {"gradient": jb.probes.norm(jax.grad(run.objective)(run.params))}
    """

    net: Net
    params: Any
    opt_state: Any
    hp: Mapping[str, Any]
    key: Array
    x: Any
    y: Any
    objective: Callable[[Any], Array]
    optimizer: Any
    test_loss: Callable[[Net], Array]


def probe_steps(probe: Probe, budget: Budget) -> list[int]:
    """The steps at which a probe is measured."""
    times = _TIMES_ALONG if probe.along else 1
    return sorted({budget.steps * time // times for time in range(times + 1)})


def measure_at(
    probes: Sequence[Probe],
    track: Track,
    recipe: Recipe,
    setting: Mapping[str, Any],
    key: Array,
    drawn: Drawn,
    variables: Variables,
    opt_state: Any,
    step: Array,
) -> list[dict[str, Array]]:
    """Each probe's values by name, for these weights."""
    net, test = Net(recipe.model, variables, Stream.DROPOUT.of(key)), drawn.splits.test
    train = training_rows(drawn.splits, key, _STREAM_BATCHES)
    x, y = rows(test, slice(None))
    run = Run(
        net=net,
        params=net.params,
        opt_state=opt_state,
        hp=setting,
        key=Stream.PROBE.of(key),
        x=x,
        y=y,
        objective=lambda params: _whole_objective(track, recipe, net, train, step, params),
        optimizer=recipe.optimizer,
        test_loss=lambda net: scorer(track, net, track.loss)(test),
    )
    return measure(probes, run)


def measure(probes: Sequence[Probe], run: Any) -> list[dict[str, Array]]:
    """Each probe's values by name, for what it sees of a run."""
    # GPUs multiply float32 at reduced precision by default, which would spoil an exact signature.
    with jax.default_matmul_precision("highest"):
        return [_scalars(probe, probe(run)) for probe in probes]


def _whole_objective(track: Track, recipe: Recipe, net: Net, train: Pair, step: Array, params: Any) -> Array:
    def of_block(params: Any, block: Pair) -> Array:
        """One row: the block's summed loss, the weight of that sum, and its penalty times its rows."""
        value, loss = objective(track, recipe, net.with_params(params), block, step, check=False)
        return jnp.stack([loss.mean * loss.weight, loss.weight, (value - loss.mean) * count(block)])[None]

    def at_once(params: Any) -> Array:
        return objective(track, recipe, net.with_params(params), rows(train, slice(None)), step, check=False)[0]

    n, kept = count(train), all_arrays(trace(at_once, net.params).jaxpr)
    if kept <= _TOO_LARGE:
        return at_once(params)
    size = block_rows(n, max(n * _GOOD_SIZE // kept, track.batch_size))
    # Each derivative uses up one checkpoint. With only one, a Hessian would keep every block's forward pass.
    recomputed = jax.checkpoint(jax.checkpoint(of_block))
    loss_sum, weight, penalty_sum = in_blocks(partial(recomputed, params), train, size).sum(0)
    return loss_sum / weight + penalty_sum / n


def _scalars(probe: Probe, values: Any) -> dict[str, Array]:
    if not isinstance(values, Mapping):
        raise JbenchError(f"The probe {probe.name} must return a dict of scalars, not {type(values).__name__}.")
    for name in probe.bounds.keys() - values.keys():
        raise unknown(f"value of the probe {probe.name}:", name, values)
    for name, value in values.items():
        if jnp.size(value) != 1 or jnp.iscomplexobj(value):
            raise JbenchError(
                f"The probe {probe.name} must give one real number for {name!r}, not {jax.typeof(value)}."
            )
    return {name: jnp.asarray(value, float).reshape(()) for name, value in values.items()}
