"""What a plain loop passes to a model by hand: whether it is training, and the random streams that it draws from."""

import dataclasses
import inspect
import re
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

import flax.linen as nn
import jax
from jax import Array

from jbench.errors import ModelWarning
from jbench.training.model import Static

T = TypeVar("T")
# The names under which modules ask whether they are training, each with its value while they are.
_MODE_FLAGS = dict.fromkeys(("train", "training", "is_train", "is_training"), True)
_MODE_FLAGS |= dict.fromkeys(("deterministic", "use_running_average"), False)
_KEY_NAME = re.compile(r"(\w+_)?(rng|key)")
# How flax marks a scope that lies inside a transform which can split streams.
_SPLITTING = re.compile(r"(scan|vmap|while_loop)\(")


def streams(key: Array, own: Iterable[str] = ()) -> dict[str, Array]:
    """The keys of one call. Linen falls back on `params` for a stream that is not among them, and NNX on `default`."""
    usual = {"params": key, "dropout": jax.random.fold_in(key, 1), "default": jax.random.fold_in(key, 2)}
    return {name: jax.random.fold_in(key, zlib.crc32(name.encode()) // 2) for name in own} | usual


class Call:
    """One pass through a model, in training or evaluation mode.

    The mode is told to the outermost modules that ask for it, and it is left to them to pass it on. An idea's wrapper
    knows nothing of the model in it. Unless that model is told here, the wrapper would switch off its dropout, and
    pass for an idea that works.

    Attributes:
        depends_on_mode: Whether some module asked for the mode, so that the other mode may use other variables.
        sown: The path of each value that was sown, from its collection to its name.
        trained: The collections besides `params` that hold trained weights: subclasses of `nnx.Param`.
    """

    def __init__(self, key: Array, train: bool, state: Collection[str] = ()) -> None:
        self._key, self._train, self._state = key, train, state
        self._own_streams: list[str] = []
        self._told = 0
        self.depends_on_mode = False
        self.sown: set[tuple[str, ...]] = set()
        self.trained: set[str] = set()

    def run(self, model: Any, call: Callable[[Any, dict[str, Array]], T]) -> T:
        """The result of `call(module, rngs)`. It starts again whenever the model names a stream that it lacks."""
        module = _in_mode(model, self._train)
        self.depends_on_mode = module is not model
        while True:
            try:
                with nn.intercept_methods(self._intercept):
                    return call(module, streams(self._key, self._own_streams))
            except _MissingStream as missing:
                self._own_streams.append(missing.name)

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is not None:
            # Flax does not intercept its own methods. A bound module lives for one call, so it can be given others.
            for watcher in (self._make_rng, self._has_rng, self._is_mutable_collection, self._sow):
                object.__setattr__(module, watcher.__name__.removeprefix("_"), partial(watcher, module))
        if context.method_name != "__call__":
            return method(*args, **kwargs)
        if "nnx_class" in vars(module):
            return self._call_nnx(method, module, args, kwargs)

        args = [each.value if isinstance(each, Static) else each for each in args]
        parameters = _call_parameters(module)
        unset = [each for each in parameters[len(args) :] if each.name not in kwargs]
        keys = {each.name: module.make_rng("default") for each in unset if _needs_a_key(each)}
        flags = self._flags_to_tell(each.name for each in unset if vars(module).get(each.name) is None)
        if not self._told and _has_modes(module):
            passed = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
            due = _flags(_MODE_FLAGS, self._train)
            if any(passed.get(name, vars(module).get(name)) is (not value) for name, value in due.items()):
                _warn_of_fixed_mode(type(module).__name__)
        asks = bool(_flags([*(each.name for each in parameters), *vars(module)], self._train))
        self.depends_on_mode |= asks
        self._told += asks
        try:
            return method(*args, **flags, **keys, **kwargs)
        finally:
            self._told -= asks

    def _flags_to_tell(self, names: Iterable[str]) -> dict[str, bool]:
        return {} if self._told else _flags(names, self._train)

    def _call_nnx(self, method: Callable[..., Any], bridge: Any, args: Any, kwargs: Any) -> Any:
        """The bridge builds its NNX module anew for each call, then loads the variables into it."""
        from jbench.training.linen import nnx_modules  # NNX is slow to import, and most models do without it.

        build, chosen = bridge.nnx_class, kwargs.get("nnx_method") or "__call__"

        def prepared(*arguments: Any, **options: Any) -> Any:
            module = nnx_modules.built(build, arguments, options, self._key)
            nnx_modules.hold_arrays(module)
            self.trained |= nnx_modules.register_collections(module)
            nnx_modules.set_mode(module, self._train)
            return module

        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            args = tuple(each.value if isinstance(each, Static) else each for each in args)
            call = getattr(module, chosen) if isinstance(chosen, str) else partial(chosen, module)
            parameters = list(inspect.signature(call).parameters.values())
            positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][: len(args)]
            unset = [each for each in parameters if each not in positional and each.name not in kwargs]
            given: dict[str, Any] = dict(self._flags_to_tell(each.name for each in unset))
            switches = [each for each in unset if isinstance(each.default, bool)]
            if (
                switches
                and not (given or self._told)
                and (layer := next(filter(_has_modes, nnx_modules.parts(module)), None))
            ):
                _warn_of_fixed_mode(type(layer).__name__)
            for each in unset:
                # Where `rngs` is optional, leaving it out is how a plain loop evaluates without noise.
                if each.name == "rngs" and (self._train or each.default is each.empty):
                    given["rngs"] = nnx_modules.rngs_of(bridge)
                elif _needs_a_key(each):
                    given[each.name] = bridge.make_rng("default")
            with nnx_modules.arrays_released(module):
                return call(*args, **given, **kwargs)

        object.__setattr__(bridge, "nnx_class", prepared)
        try:
            return method(*args, **{**kwargs, "nnx_method": forward})
        finally:
            object.__setattr__(bridge, "nnx_class", build)

    def _make_rng(self, module: Any, name: str = "params") -> Any:
        # Falling back on `params` is sound, except where a scan may split this stream and not that one.
        inside_a_loop = any(_SPLITTING.search(part) for part in module.scope.debug_path)
        if inside_a_loop or not module.scope.has_rng("params"):
            self._require(name)
        return type(module).make_rng(module, name)

    def _has_rng(self, module: Any, name: str) -> bool:
        """Some modules take a stream's presence for the sign of training."""
        self.depends_on_mode = True
        if self._train:
            self._require(name)
        return (self._train or name == "params") and bool(module.scope.has_rng(name))

    def _is_mutable_collection(self, module: Any, col: str) -> bool:
        """Others take it for the sign of training that they may write their state."""
        return (self._train or col not in self._state) and bool(module.scope.is_mutable_collection(col))

    def _sow(self, module: Any, col: str, name: str, *args: Any, **kwargs: Any) -> Any:
        self.sown.add((col, *module.scope.path, name))
        return type(module).sow(module, col, name, *args, **kwargs)

    def _require(self, stream: str) -> None:
        if stream not in ("params", "dropout", "default", *self._own_streams):
            raise _MissingStream(stream)


class _MissingStream(Exception):
    def __init__(self, name: str) -> None:
        self.name = name


def _flags(names: Iterable[str], train: bool) -> dict[str, bool]:
    return {name: _MODE_FLAGS[name] == train for name in names if name in _MODE_FLAGS}


def _has_modes(layer: Any) -> bool:
    """Whether it is a layer of flax's own that acts differently in training: BatchNorm, or any with dropout."""
    fields = vars(layer) if type(layer).__module__.startswith("flax.") else {}
    rate = fields.get("rate", fields.get("dropout_rate", 0))
    return "use_running_average" in fields or not (isinstance(rate, int | float) and rate == 0)


def _warn_of_fixed_mode(layer: str) -> None:
    warnings.warn(
        f"The model has {layer}, and no flag by which jbench can tell it whether it is training, so that layer may "
        "act alike in training and in scoring. Call the flag train or deterministic, or use jbench.Model(init, apply).",
        ModelWarning,
        stacklevel=1,
    )


def _needs_a_key(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and bool(_KEY_NAME.fullmatch(parameter.name))


def _call_parameters(module: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(vars(module).get("nnx_class", type(module)).__call__).parameters.values())[1:]


def _in_mode(node: Any, train: bool) -> Any:
    """A module, or a list or dict of them, with the mode set wherever intercepting a call would come too late."""
    if type(node) in (list, tuple):
        items = [_in_mode(each, train) for each in node]
        return node if all(new is old for new, old in zip(items, node, strict=True)) else type(node)(items)
    if isinstance(node, Mapping):
        changes = _changes(node, train)
        return {**node, **changes} if changes else node
    if not isinstance(node, nn.Module):
        return node
    fields = {each.name: getattr(node, each.name) for each in dataclasses.fields(node) if each.name != "parent"}
    if _flags((each.name for each in _call_parameters(node)), train):
        if not _is_lifted(node):
            return node
        arguments = {
            each.name: fields[each.name] for each in dataclasses.fields(node) if each.init and each.name in fields
        }
        lifted: Any = type(node)
        return _told_from_outside(lifted, train)(parent=None, **arguments)
    changes = _flags(fields, train) or _changes(fields, train)
    return node.clone(**changes) if changes else node


def _changes(fields: Mapping[str, Any], train: bool) -> dict[str, Any]:
    in_mode = {name: _in_mode(each, train) for name, each in fields.items()}
    return {name: each for name, each in in_mode.items() if each is not fields[name]}


def _is_lifted(module: Any) -> bool:
    """Whether `__call__` is wrapped by `nn.remat`, `nn.jit` or the like, which runs before any interceptor."""
    return getattr(type(module).__call__, "__globals__", {}).get("__name__") == nn.remat.__module__


@cache
def _told_from_outside(lifted: type, train: bool) -> type:
    """A subclass that passes the mode by position, as `static_argnums` and `in_axes` expect."""
    parameters = list(inspect.signature(lifted.__call__).parameters.values())[1:]
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    flags = _flags((each.name for each in positional), train)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        added: list[Static] = []
        skipped: list[Static] = []
        for each in positional[len(args) :]:
            if each.name in kwargs or (each.name not in flags and each.default is each.empty):
                break
            if each.name in flags and vars(self).get(each.name) is None:
                added, skipped = [*added, *skipped, Static(flags[each.name])], []
            else:
                skipped.append(Static(each.default))
        return lifted.__call__(self, *args, *added, **kwargs)

    call.__signature__ = inspect.signature(lifted.__call__)  # type: ignore[attr-defined]
    return type(lifted.__name__, (lifted,), {"__call__": nn.nowrap(call)})
