"""Schedules inside a wrapper, which may step its inner optimizer more or less often than the run steps."""

from typing import Any, NamedTuple, get_type_hints

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jbench.errors import Serious
from jbench.spec.arm import Arm
from jbench.training.evaluation_weights import find_states, init_state, take_step

# The second is the state of a schedule in `inject_hyperparams`, for which optax has no public name.
_SCHEDULES = (optax.ScaleByScheduleState, get_type_hints(optax.schedules.WrappedSchedule.init)["return"])
_SLACK = 0.02  # A few steps may be skipped, as by `apply_if_finite`.


class OnScheduleState(NamedTuple):
    steps_taken: Array
    inner: Any


def on_schedule(inner: Any) -> optax.GradientTransformationExtraArgs:
    """`inner`, with every optax schedule in it read at the run's step, however often its own optimizer has stepped.

    Without this, `optax.MultiSteps(optimizer, 4)` ends a run a quarter of the way through the optimizer's schedule.
    Other counts, such as that of Adam's bias correction, stay the optimizer's own.

    Args:
        inner: Any optax transform.

    Returns:
        A transform that takes the steps of `inner`, at the rates of the run's step.

    Examples:
        >>> import optax, jbench as jb
        >>> @jb.arm(lr=jb.log_range(1e-3, 1e-1))
        ... def accumulated(model, optimizer):
        ...     return jb.Recipe(model, jb.on_schedule(optax.MultiSteps(optimizer, 4)))
    """
    wrapped = optax.with_extra_args_support(inner)

    def init(params: Any) -> OnScheduleState:
        return OnScheduleState(jnp.int32(0), init_state(wrapped, params))

    def update(grads: Any, state: OnScheduleState, params: Any, **extras: Any) -> tuple[Any, OnScheduleState]:
        def at_step(node: Any) -> Any:
            return node._replace(count=state.steps_taken) if _is_schedule(node) else node

        in_step = jax.tree.map(at_step, state.inner, is_leaf=_is_schedule)
        updates, inner_state = take_step(wrapped.update, grads, in_step, params, **extras)
        return updates, OnScheduleState(state.steps_taken + 1, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def steps_counted(arm: Arm, opt_state: Any) -> Array:
    """How far each schedule in an optimizer has come."""
    counts = [each.count for each in find_states(opt_state, *_SCHEDULES)]
    if not counts and "schedule" in arm.inherits:  # A transform that reads it keeps a count of its own.
        counts = [each.gradient_step for each in find_states(opt_state, optax.MultiStepsState)]
    return jnp.array([jnp.max(count) for count in counts], jnp.int32)


def out_of_step(arm: Arm, counted: list[int], steps: int) -> list[str]:
    """A warning if a schedule has not come as far as the run, or has come further."""
    reached = max(counted, key=lambda count: abs(count - steps), default=steps)
    if abs(reached - steps) <= max(1, _SLACK * steps):
        return []
    found = f"{arm.name} takes {steps:,} steps, and a schedule in its optimizer ends at step {reached:,}"
    way_out = "jbench.on_schedule(...) round the whole optimizer keeps it at the run's step."
    if "optimizer" in arm.inherits:
        return [Serious(f"{found}, so the verdict may be about the baseline's schedule and not the idea. {way_out}")]
    return [f"{found}. If that schedule was made for {steps:,} steps, {way_out}"]


def _is_schedule(node: Any) -> bool:
    return isinstance(node, _SCHEDULES)
