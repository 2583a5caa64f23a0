"""A task to train on: its data, its model, its loss and its budget."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

from jbench.errors import JbenchError, choose
from jbench.spec.arm import Arm, Augment
from jbench.spec.axes import is_number

SCALES = dict.fromkeys(("linear", "log"))
PRECISIONS = dict.fromkeys(("float32", "tensorfloat32", "bfloat16"))
MAX_EPOCHS = 100_000
MAX_STEPS = 1_000_000_000

Pair = tuple[Any, Any]
Score = Callable[[Any, Any], Any]


class Splits(NamedTuple):
    """One seed's data. Each split is an `(x, y)` pair of arrays, or of pytrees of arrays, with one row an example.

    Attributes:
        train: The pair to train on, or a function `train(key, step) -> (x, y)` that draws one batch. Its key is new
            at each step, and the same in all arms.
        validation: The pair by which a setting is picked.
        test: The pair on which the pick is scored.

    Examples:
        >>> import numpy as np, jbench as jb
        >>> splits = jb.Splits.cut(np.ones((100, 3)), np.ones(100), n_train=60, n_validation=15)
        >>> [len(x) for x, y in splits]
        [60, 15, 25]
    """

    train: Any
    validation: Pair
    test: Pair

    @classmethod
    def cut(cls, x: Any, y: Any, n_train: int, n_validation: int) -> "Splits":
        """The first rows train, the next validate, and the rest test."""
        edges = (0, n_train, n_train + n_validation, None)
        return cls(*(rows((x, y), slice(start, stop)) for start, stop in pairwise(edges)))


def row_arrays(examples: Any) -> list[Any]:
    """The arrays in a pytree that have one row an example."""
    import jax  # A script's worker imports this file, and should not wait for JAX.

    from jbench.spec.lookup import is_lookup

    return [node.index if is_lookup(node) else node for node in jax.tree.leaves(examples, is_leaf=is_lookup)]


def count(examples: Any) -> int:
    """The number of rows in a pytree of arrays."""
    return row_arrays(examples)[0].shape[0]


def rows(examples: Any, index: Any, take: Callable[[Any, Any], Any] = operator.getitem) -> Any:
    """`take(array, index)` of every array in a pytree. The rows of a `Lookup` come decoded."""
    import jax

    from jbench.spec.lookup import is_lookup

    def of(node: Any) -> Any:
        return node.decode(node.source, take(node.index, index)) if is_lookup(node) else take(node, index)

    return jax.tree.map(of, examples, is_leaf=is_lookup)


def check_precision(precision: Any) -> None:
    if precision is not None:
        choose("precision", str(precision), PRECISIONS)


@dataclass(frozen=True, eq=False)
class Track:
    """A task: its data, its model, its loss and its training budget.

    Attributes:
        name: What reports call it.
        data: `data(key) -> Splits`, a pure function. Its key is derived from the seed's, and is not that key itself:
            `Trainer.data` and `Report.data` give the splits that a seed really has.
        model: The flax module, or the `Model`, that each arm's builder is given.
        loss: `loss(prediction, target)` gives one value an example. For padding it gives `(values, weights)`, two
            arrays of one shape that lead with the examples: see `losses.weighted`.
        epochs: The budget, in passes over the training split.
        batch_size: The examples in a step.
        metric: The score, in the form of a loss. Without it the score is the loss.
        lower_is_better: The direction of the metric.
        model_name: What reports call the model.
        predict: `predict(net, x)` replaces `net(x)` where a model is scored, such as by a closed-loop rollout.
        fixed_rows: Whether all seeds draw on the same rows, which narrows what a verdict speaks for.
        drop_last: Whether to skip the ragged last batch of each pass.
        notes: Sentences that pass into the report.
        warnings: Likewise, shown as warnings.
        steps: The budget in steps, which overrides the epochs. Rows are shuffled anew for each pass.
        augment: `augment(key, x, y) -> (x, y)` changes each training batch, alike in all arms. It may name `step` too.
        baseline: The arm that an idea with no baseline of its own is up against. By default that is Adam.
        protocol: The protocol of an experiment that names none.
        seeds: The number of seeds of an experiment that names none.
        scale: "log" compares geometric means, for errors that span decades. Every score must then be above zero.
        precision: "float32", "tensorfloat32" or "bfloat16", which is mixed precision. `--precision` sets it.

    Examples:
        >>> import jax, jax.numpy as jnp, jbench as jb
        >>> def data(key):
        ...     x = jax.random.normal(key, (600, 1))
        ...     return jb.Splits.cut(x, jnp.sin(3 * x), n_train=400, n_validation=100)
        >>> jb.Track("sine", data, jb.models.MLP(), jb.losses.squared_error, steps=500, batch_size=32).metric_name
        'squared error'
    """

    name: str
    data: Callable[[Any], Splits]
    model: Any
    loss: Score
    epochs: int | None = None
    batch_size: int = 0
    metric: Score | None = None
    lower_is_better: bool = True
    _: KW_ONLY
    model_name: str = ""
    predict: Callable[[Any, Any], Any] | None = None
    fixed_rows: bool = False
    drop_last: bool = False
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    steps: int | None = None
    augment: Augment | None = None
    baseline: Arm | None = None
    protocol: str = "studies"
    seeds: int | None = None
    scale: str = "linear"
    precision: str | None = None

    def __post_init__(self) -> None:
        choose("scale", self.scale, SCALES)
        if self.epochs is None and self.steps is None:
            raise JbenchError("A track needs a budget. Give epochs= or steps=.")
        for name, most in (("epochs", MAX_EPOCHS), ("steps", MAX_STEPS), ("batch_size", 2**31), ("seeds", 2**31)):
            value = getattr(self, name)
            if value is None and name != "batch_size":
                continue
            if not (is_number(value) and isinstance(value, Integral) and 1 <= int(value) <= most):
                raise JbenchError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
        check_precision(self.precision)
        if not callable(self.data):
            raise JbenchError("A track's data is a function: data(key) -> Splits(train, validation, test).")
        if not (self.augment is None or callable(self.augment)):
            raise JbenchError("A track's augment is a function: augment(key, x, y) -> (x, y).")
        if not isinstance(self.baseline, Arm | None):
            raise JbenchError("A track's baseline is an arm. Put @jbench.arm(...) above its function.")
        if self.metric is None and not self.lower_is_better:
            raise JbenchError("Without a metric the score is the loss, where lower is better. Give a metric.")

    @property
    def metric_name(self) -> str:
        name = getattr(self.metric or self.loss, "__name__", "")
        return name.strip("_").replace("_", " ") if name.isidentifier() else "score"

    def with_budget(self, epochs: int | None, steps: int | None) -> "Track":
        """The track with one of these as its budget."""
        if epochs is not None and steps is not None:
            raise JbenchError("--epochs and --steps each set the budget. Give one of them.")
        return replace(self, steps=steps) if epochs is None else replace(self, epochs=epochs, steps=None)
