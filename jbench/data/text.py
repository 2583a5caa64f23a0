"""Text as a track: a transformer learns to predict each next token."""

import math
from collections.abc import Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbench import losses, models
from jbench.data.corpus import MAX_VOCABULARY, Corpus, Tokens, of_documents, read_corpus
from jbench.errors import JbenchError, choose
from jbench.spec.axes import is_number, log_range
from jbench.spec.track import MAX_STEPS, Pair, Splits, Track
from jbench.training.adamw import adamw
from jbench.xla.autocast import is_mixed


class Size(NamedTuple):
    width: int
    depth: int
    context: int
    batch: int
    steps: int


# About 0.1, 0.8, 11 and 99 million parameters, with bytes as tokens.
PRESETS = {
    "tiny": Size(width=64, depth=2, context=32, batch=32, steps=300),
    "small": Size(width=128, depth=4, context=128, batch=32, steps=1000),
    "medium": Size(width=384, depth=6, context=256, batch=32, steps=2000),
    "large": Size(width=768, depth=14, context=512, batch=32, steps=2000),
}
_LARGEST = Size(width=8192, depth=128, context=16_384, batch=65_536, steps=MAX_STEPS)
# What benchmarks/language_baseline.py found for the `language` track at its default size.
SEARCHED_SIZE = PRESETS["tiny"]
SEARCHED = {
    "lr": 0.0084,
    "warmup_share": 0.045,
    "decay_share": 0.65,
    "b1": 0.57,
    "b2": 0.987,
    "weight_decay": 0.052,
    "clip_norm": 0.69,
}
_TEST_TOKENS = 65_536
_MIN_WINDOWS = 8
_MAX_PASSES = 4
_LEAK = 0.01  # In logits: far above rounding, and below what would move a score.


def text_track(
    text: str | PathLike[str] | Sequence[str],
    *,
    preset: str = "tiny",
    width: int | None = None,
    depth: int | None = None,
    context: int | None = None,
    batch: int | None = None,
    steps: int | None = None,
    vocabulary: int | None = None,
    test_tokens: int | None = None,
    searched: bool = False,
    remat: bool = False,
    scan: bool = False,
    fused: bool = True,
) -> Track:
    """A language-modelling track, scored by the cross-entropy of each next token, in nats.

    Every step draws windows at random places in the training text. The baseline is AdamW with the settings that were
    searched for the `language` track, and its rate is tuned in every experiment. A model whose predictions depend on
    later tokens scores NaN.

    Args:
        text: The path of a text file, of a token file in nanoGPT's or llm.c's format, or of a folder of either;
            or a list of documents. Token files are mapped, not loaded.
        preset: "tiny", "small", "medium" or "large", with about 0.1, 0.8, 11 and 99 million parameters. It sets the
            next five, unless they are given.
        width: The features of the transformer, a multiple of 8.
        depth: Its number of blocks.
        context: The tokens in a window.
        batch: The windows in a step.
        steps: The training budget.
        vocabulary: The model's number of outputs. By default it is just large enough for the tokens that occur.
        test_tokens: How many tokens each seed draws from the test text: by default 65,536, or 64 batches if that is
            more. It draws half as many for validation.
        searched: Whether this is the text on which the baseline was searched, as it is for `language` alone.
        remat: Whether the gradient computes each block again, which saves most of the memory.
        scan: Whether one block is compiled and run in a loop, which shortens a deep model's compilation.
        fused: Whether attention may use cuDNN's kernel. It does in bfloat16, on a GPU that has it.

    Returns:
        The track. Its `notes` say what was read and how it was split.

    Examples:
        >>> import jbench as jb
        >>> track = jb.text_track([f"Document {i} says the same thing again. " * 20 for i in range(20)], context=16)
        >>> track.steps, track.model.width
        (300, 64)
    """
    asked = {"width": width, "depth": depth, "context": context, "batch": batch, "steps": steps}
    given = {key: _whole(key, value, getattr(_LARGEST, key)) for key, value in asked.items() if value is not None}
    size = choose("preset", preset, PRESETS)._replace(**given)
    if size.width % 8:
        raise JbenchError(f"width must be a multiple of 8, to divide into heads, and {size.width} is not.")
    for option, value in {"remat": remat, "scan": scan, "fused": fused}.items():
        if value not in (True, False):
            raise JbenchError(f"{option} is True or False, not {value!r}.")
    if test_tokens is None:
        test_tokens = max(_TEST_TOKENS, 64 * size.batch * size.context)
    test_rows = max(2, _whole("test_tokens", test_tokens, 2**40) // size.context)

    name, corpus = _read(text)
    _check_length(name, corpus, size.context)
    vocabulary = corpus.vocabulary if vocabulary is None else _whole("vocabulary", vocabulary, MAX_VOCABULARY)
    if vocabulary < corpus.vocabulary:
        raise JbenchError(f"vocabulary is {vocabulary:,}, and the tokens of {name} need {corpus.vocabulary:,}.")

    def batch_at(key: Array, step: Array) -> Pair:
        return _windows(corpus.train, key, size.batch, size.context)

    def data(key: Array) -> Splits:
        validation_key, test_key = jax.random.split(key)
        validation = _windows(corpus.validation, validation_key, test_rows // 2, size.context)
        return Splits(batch_at, validation, _windows(corpus.test, test_key, test_rows, size.context))

    def predict(net: Any, x: Array) -> Array:
        return _without_looking_ahead(net, x, vocabulary)

    attention = models.Attention(head_size=math.gcd(size.width, 32), fused=fused)
    return Track(
        name,
        data,
        models.Transformer(vocabulary, size.width, size.depth, attention, remat=remat, scan=scan),
        losses.cross_entropy,
        batch_size=size.batch,
        steps=size.steps,
        predict=predict,
        fixed_rows=True,
        baseline=_baseline(size),
        protocol="lean",
        seeds=8,
        notes=tuple(corpus.notes),
        warnings=_warnings(corpus, size, searched),
    )


def _whole(name: str, value: Any, most: int) -> int:
    if not (is_number(value) and isinstance(value, Integral) and 1 <= int(value) <= most):
        raise JbenchError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
    return int(value)


def _read(text: Any) -> tuple[str, Corpus]:
    if isinstance(text, str | PathLike):
        if "\n" in str(text) or len(str(text)) > 1000:
            raise JbenchError("text_track takes a path, and this is the text itself. Put it in a list: [text].")
        path = Path(text).expanduser()
        return path.resolve().name if path.is_dir() else path.stem, read_corpus(path)
    if not isinstance(text, Sequence) or not all(isinstance(document, str) for document in text):
        raise JbenchError("text_track takes a path, or a list of documents that are each a str.")
    return "text", of_documents(text)


def _check_length(name: str, corpus: Corpus, context: int) -> None:
    needed = _MIN_WINDOWS * (context + 1)
    for split, streams in (("training", corpus.train), ("validation", corpus.validation), ("test", corpus.test)):
        if (longest := max(map(len, streams))) < needed:
            raise JbenchError(
                f"{name} leaves {longest:,} {split} tokens, and a context of {context:,} needs {needed:,}. "
                "Use more text, or a shorter context."
            )
    if corpus.vocabulary < 2:
        raise JbenchError(f"{name} has one token only, so there is nothing to learn.")


def _windows(streams: Sequence[Tokens], key: Array, rows: int, context: int) -> Pair:
    """Windows at random places, none across two streams, and the same windows one token later."""
    streams = [stream for stream in streams if len(stream) > context]
    edges = np.cumsum([0, *(len(stream) - context for stream in streams)]).tolist()
    places = jax.random.randint(key, (rows,), 0, edges[-1])
    read = jax.vmap(lambda stream, start: lax.dynamic_slice_in_dim(stream, start, context + 1), in_axes=(None, 0))
    tokens = jnp.zeros((rows, context + 1), jnp.int32)
    for stream, edge in zip(streams, edges, strict=False):
        tokens = jnp.where(places[:, None] >= edge, read(stream, places - edge).astype(jnp.int32), tokens)
    return tokens[:, :-1], tokens[:, 1:]


def _without_looking_ahead(net: Any, x: Array, vocabulary: int) -> Array:
    """The logits, or NaN if changing later tokens changes an earlier prediction: that would pass for a great idea."""
    rows, time = x.shape
    # The cut follows from the data, so that over a split's blocks it falls at many places.
    kept = jnp.arange(time) <= x[0].sum() % max(time - 1, 1)
    changed = jnp.where(kept, x[0], (x[0] + 1) % vocabulary)
    if is_mixed():  # In bfloat16 rounding moves a logit further than a small leak does.
        logits = net(x)
        with jax.default_matmul_precision("float32"):
            checked = net(jnp.stack([x[0], changed]))
    else:
        logits = checked = net(jnp.concatenate([x, changed[None]]))
    moved = jnp.where(kept[:, None], jnp.abs(checked[-1] - checked[0]), 0).max()
    return jnp.where(moved > _LEAK, jnp.nan, logits[:rows])


def _baseline(size: Size) -> Any:
    # Adam's best rate falls about as the width grows.
    rate = SEARCHED["lr"] * SEARCHED_SIZE.width / size.width
    fixed = {name: [value] for name, value in SEARCHED.items() if name != "lr"}
    return adamw.over(lr=log_range(rate / 3, rate * 3), **fixed)


def _warnings(corpus: Corpus, size: Size, searched: bool) -> tuple[str, ...]:
    warnings = []
    differences = [
        f"{name} {old}" for name, old, new in zip(Size._fields, SEARCHED_SIZE, size, strict=True) if old != new
    ]
    if differences or not searched:
        where = "on other text" if not searched else f"for {', '.join(differences)}"
        warnings.append(
            f"The baseline's schedule, betas, weight decay and clipping were searched {where}, so it may be weak "
            f"here. --strong --steps {size.steps} searches them again."
        )
    passes = size.steps * size.batch * size.context / sum(map(len, corpus.train))
    if passes > _MAX_PASSES:
        warnings.append(
            f"A run reads the training text {passes:,.0f} times over, so it rewards what prevents memorising, which "
            "pretraining does not. Use more text, or fewer --steps."
        )
    return tuple(warnings)
