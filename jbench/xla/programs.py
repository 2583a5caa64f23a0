"""A function traced once, then hashed, vmapped, sharded and compiled without running its Python again."""

import hashlib
import platform
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbench.xla import constants
from jbench.xla.draws import drawing_together
from jbench.xla.jaxprs import calls_python, depends
from jbench.xla.rewrites import for_cpu
from jbench.xla.tracing import trace

_KEPT_EXECUTABLES = 64
_executables: OrderedDict[Any, Future[Any]] = OrderedDict()
_compilers = ThreadPoolExecutor(4, "jbench-compile")


class Chunking(NamedTuple):
    """One call's runs: `chunk` of them on each of the devices."""

    chunk: int
    devices: tuple[Any, ...]

    @property
    def width(self) -> int:
        return self.chunk * len(self.devices)

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    def sharding(self, per_run: bool) -> NamedSharding:
        mesh = Mesh(np.array(self.devices), ("runs",))
        return NamedSharding(mesh, PartitionSpec("runs") if per_run else PartitionSpec())


class Program:
    """`function(*arguments)` for one run. Arrays that it closes over become arguments, so they are held once."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.arguments = arguments
        self._traced = trace(function, *arguments)
        self.jaxpr, self.outputs = self._traced.jaxpr, self._traced.outputs
        self.constants = constants.placed(self._traced.constants)
        self._on_devices: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        """Replay the trace, as part of another program."""
        return self._evaluate(self.constants, *arguments)

    def uses(self, position: int) -> list[bool]:
        """For each leaf of the output, whether it may depend on this argument."""
        return depends(self.jaxpr, [i == position for i, a in enumerate(self.arguments) for _ in jax.tree.leaves(a)])

    def untouched(self, position: int) -> Any:
        """The closed-over array that is this leaf of the output, or None if that leaf is computed."""
        output = self.jaxpr.outvars[position]
        return next((a for var, a in zip(self.jaxpr.constvars, self.constants, strict=True) if var is output), None)

    @cached_property
    def digest(self) -> str | None:
        """A hash of all that the output depends on beside the arguments, or None where that cannot be known."""
        if calls_python(self.jaxpr):
            return None
        versions = (jax.__version__, jaxlib.__version__, platform.machine(), jax.local_devices()[0].device_kind)
        return hashlib.sha256(
            repr((self._code, versions, constants.digests(self._traced.constants))).encode()
        ).hexdigest()

    def varies_by_run(self, per_run: Sequence[bool]) -> Any:
        """For each leaf of the output, whether a vmap over the `per_run` arguments gives it an axis of runs."""
        found = []
        witness = custom_vmap(lambda outputs: outputs)

        @witness.def_vmap
        def _(size: int, batched: Any, outputs: Any) -> Any:
            found.append(batched[0])
            return outputs, batched[0]

        def with_runs(tree: Any, each: bool) -> Any:
            return jax.tree.map(lambda a: jax.ShapeDtypeStruct((2, *a.shape), a.dtype), tree) if each else tree

        mapped = jax.vmap(lambda *arguments: witness(self(*arguments)), [0 if each else None for each in per_run])
        jax.eval_shape(mapped, *map(with_runs, self.arguments, per_run))
        return found[0]

    def compile(
        self, chunking: Chunking, per_run: Sequence[bool], hasty: bool = False, used_up: tuple[int, ...] = ()
    ) -> "Compiled":
        """Start compiling for a call's runs. The `per_run` arguments, and all outputs, gain a leading axis.

        `hasty` is for programs that mostly draw random numbers: on a CPU it halves their compilation, at no cost.
        The outputs take over the memory of the arguments at the positions `used_up`.
        """
        code = self.jaxpr if calls_python(self.jaxpr) else self._code
        key = (code, jax.tree.structure((self.arguments, self.outputs)), chunking, tuple(per_run), hasty, used_up)
        if key not in _executables:
            lowered = self.lower(chunking, per_run, used_up)
            _executables[key] = _compilers.submit(_compile, lowered, _options(chunking, hasty))
        _executables.move_to_end(key)
        if len(_executables) > _KEPT_EXECUTABLES:
            _executables.popitem(last=False)
        if chunking.devices not in self._on_devices:
            self._on_devices[chunking.devices] = jax.device_put(self.constants, chunking.sharding(False))
        return Compiled(_executables[key], self._on_devices[chunking.devices])

    @cached_property
    def _code(self) -> str:
        # Without keep_unused, two programs that read different arguments of one shape would lower alike.
        lowered = jax.jit(self._evaluate, keep_unused=True).lower(self._constant_shapes(), *self.arguments)
        return hashlib.sha256(lowered.as_text().encode()).hexdigest()

    def _constant_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in self.jaxpr.constvars]

    def _evaluate(self, arrays: Any, *arguments: Any) -> Any:
        return self._traced.with_constants(arrays)(*arguments)

    def lower(self, chunking: Chunking, per_run: Sequence[bool], used_up: tuple[int, ...] = ()) -> Any:
        """What `compile` compiles. The devices need not exist."""
        mapped = (False, *per_run)

        def chunk(*arguments: Any) -> Any:
            if chunking.chunk > 1:
                return jax.vmap(self._evaluate, [0 if each else None for each in mapped])(*arguments)
            # A vmap of one would turn plain matmuls into slower batched ones.
            one = [jax.tree.map(lambda a: a[0], tree) if m else tree for tree, m in zip(arguments, mapped, strict=True)]
            return jax.tree.map(lambda a: a[None], self._evaluate(*one))

        def shapes(tree: Any, each: bool) -> Any:
            lead, sharding = (chunking.width,) if each else (), chunking.sharding(each)
            return jax.tree.map(lambda a: jax.ShapeDtypeStruct((*lead, *a.shape), a.dtype, sharding=sharding), tree)

        function = for_cpu(chunk) if chunking.platform == "cpu" else drawing_together(chunk)
        runs = chunking.sharding(True)
        if len(chunking.devices) > 1:
            specs = tuple(chunking.sharding(each).spec for each in mapped)
            function = jax.shard_map(function, mesh=runs.mesh, in_specs=specs, out_specs=runs.spec, check_vma=False)
        arguments = map(shapes, (self._constant_shapes(), *self.arguments), mapped)
        return jax.jit(function, out_shardings=runs, donate_argnums=[1 + i for i in used_up]).lower(*arguments)


@custom_vmap
def alike_in_all_runs(array: Any) -> Any:
    """The array, which a vmap then keeps without an axis of runs. A loop or branch on it stays a real one."""
    return array


@alike_in_all_runs.def_vmap
def _(size: int, batched: Any, array: Any) -> tuple[Any, bool]:
    return array[0], False


@cache
def compiler_digest() -> str:
    """A hash of the code that rewrites and compiles programs, which their own digests cannot see."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()


def _options(chunking: Chunking, hasty: bool) -> dict[str, Any]:
    if chunking.platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_backend_optimization_level": 1} if hasty else {}
    if hasty or chunking.chunk > 1:  # Every core has its own work, and sharing out such small operations costs a tenth.
        options |= {"xla_cpu_multi_thread_eigen": False, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    if platform.machine() in ("x86_64", "AMD64"):
        # Eigen's kernels train a GRU and a CNN 20 to 50% faster than YNNPACK's, but for JAX 0.10's convolution.
        kept = "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION" if jax.__version_info__ < (0, 11) else ""
        options["xla_cpu_experimental_ynn_fusion_type"] = kept
    return options


def _compile(lowered: Any, options: dict[str, Any]) -> Any:
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "option" not in str(error):
            raise
        return lowered.compile()  # XLA's options come and go, and these only buy speed.


class Compiled(NamedTuple):
    executable: Future[Any]
    constants: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.executable.result()(self.constants, *arguments)

    def memory(self) -> int:
        """The bytes that one call needs on each device, or 0 where the back end does not say."""
        return memory_of(self.executable.result())


def memory_of(executable: Any) -> int:
    if (need := executable.memory_analysis()) is None:
        return 0
    return need.argument_size_in_bytes + need.output_size_in_bytes + need.temp_size_in_bytes - need.alias_size_in_bytes
