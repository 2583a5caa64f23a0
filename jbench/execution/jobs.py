"""What can be computed for a run, and the compiled programs that compute it for a chunk of runs."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jbench.execution.segments import Segments
from jbench.execution.sources import is_key, size_of, to_host
from jbench.execution.traced_arms import PER_RUN, TracedArm
from jbench.spec.predictions import Probe
from jbench.training.batches import words_of
from jbench.training.measuring import probe_steps
from jbench.xla.programs import Chunking, Compiled, Program

_KEPT_SEEDS, _KEPT_BYTES = 8, 2**27
_OF_WEIGHTS, _OF_STATE = (*PER_RUN, True), (*PER_RUN, True, True)


class Call(NamedTuple):
    """A program, with the arguments that differ between runs, and the positions of those that nothing reads again."""

    program: Program
    per_run: tuple[bool, ...]
    used_up: tuple[int, ...] = ()


class _Look(NamedTuple):
    """The probes at these `positions` of a job's list, which one program measures at these `steps`."""

    positions: list[int]
    steps: list[int]
    program: Program


class Job:
    """A pytree of small arrays for each run of an arm.

    `kind` is "scores", "weights", "probes", or "constant", which trains nothing.
    """

    def __init__(self, arm: TracedArm, kind: str, probes: Sequence[Probe] = ()) -> None:
        self.arm, self.kind = arm, kind
        self.trains = kind != "constant"
        self.is_segmented = self.trains and (arm.is_long or any(probe.along for probe in probes))
        self.constant = None if self.trains else arm.constant()
        self.looks = []
        for along in sorted({probe.along for probe in probes}):
            positions = [i for i, probe in enumerate(probes) if probe.along == along]
            steps = probe_steps(probes[positions[0]], arm.source.budget)
            self.looks.append(_Look(positions, steps, arm.measuring([probes[i] for i in positions])))

    @cached_property
    def outputs(self) -> Any:
        if self.constant:
            return self.constant.outputs
        if self.kind != "probes":
            return self.arm.weights.outputs if self.kind == "weights" else self.arm.whole.outputs[0]
        shapes = {
            position: {name: jax.ShapeDtypeStruct((len(look.steps),), value.dtype) for name, value in values.items()}
            for look in self.looks
            for position, values in zip(look.positions, look.program.outputs, strict=True)
        }
        return [shapes[position] for position in sorted(shapes)]

    @cached_property
    def digest(self) -> str | None:
        """A hash of the code and data behind the outputs, or None where that cannot be known."""
        programs = [self.constant] if self.constant else [self.arm.start, self.arm.whole]
        programs += [look.program for look in self.looks]
        digests = [self.arm.source.digest, *(program.digest for program in programs)]
        times = [(look.positions, look.steps) for look in self.looks]
        return None if None in digests else hashlib.sha256(repr((self.kind, digests, times)).encode()).hexdigest()

    def calls(self, chunk: int) -> dict[str, Call]:
        """The programs that lead from a chunk's data and first weights to the outputs, apart from the probes'."""
        arm = self.arm
        if self.constant:
            return {"constant": Call(self.constant, PER_RUN)}
        if self.is_segmented:
            advance = arm.advance_together if chunk > 1 else arm.advance
            calls = {"advance": Call(advance, (*_OF_STATE, False), used_up=(len(_OF_WEIGHTS),))}
        else:
            calls = {"whole": Call(arm.whole, _OF_WEIGHTS)}
        if self.is_segmented or self.looks:
            calls["init"] = Call(arm.init, _OF_WEIGHTS)
        if self.kind == "weights" or (self.kind == "scores" and self.is_segmented):
            calls["finish"] = Call(arm.weights if self.kind == "weights" else arm.finish, _OF_STATE)
        return calls

    def memory(self, chunk: int, of_programs: Iterable[int]) -> int:
        """The bytes that a chunk needs. Its programs run in turn, and its data and first weights outlast them all."""
        return max(of_programs) + chunk * size_of((self.arm.source.own.outputs, self.arm.start.outputs))

    def compile(self, chunking: Chunking, wide: bool) -> "CompiledJob":
        """Start compiling in the background. `wide` draws each run's data on the device, beside the others'."""
        return CompiledJob(self, chunking, wide)


class CompiledJob:
    """Computes a job for one chunk of runs at each call."""

    def __init__(self, job: Job, chunking: Chunking, wide: bool) -> None:
        self.job, self.chunking, self._programs = job, chunking, list[Compiled]()
        arm, source = job.arm, job.arm.source
        self._calls = {
            name: self._compile(call.program, call.per_run, used_up=call.used_up if wide else ())
            for name, call in job.calls(chunking.chunk).items()
        }
        self._looks = [(look, self._compile(look.program, _OF_STATE)) for look in job.looks]

        # On a CPU a seed's data, order and weights serve all its trials: they cost a fifth of a small run to make.
        one = Chunking(1, chunking.devices[:1])
        starts_by_seed = job.trains and arm.has_weights_per_seed and not wide
        self._wide = wide
        self._start = self._compile(arm.start, PER_RUN) if job.trains and not starts_by_seed else None
        self._seed_start = self._compile(arm.seed_start, (True, True, False), one) if starts_by_seed else None
        self._draw = self._compile(source.own, [True], None if wide else one)
        self._shared, self._shared_on_one = source.data.shared(chunking), None if wide else source.data.shared(one)
        seed_bytes = size_of((source.own.outputs, arm.start.outputs))
        self._of_seed = lru_cache(min(_KEPT_SEEDS, _KEPT_BYTES // seed_bytes))(self._draw_and_start)

    def __call__(self, seeds: NDArray[Any], floats: NDArray[Any], segments: Segments) -> Any:
        job, words = self.job, words_of(seeds)
        if self._wide:
            own, variables = self._draw(words), None
        else:
            by_seed = {seed: self._of_seed(seed) for seed in set(seeds.tolist())}
            own, variables = jax.tree.map(_joined, *(by_seed[seed] for seed in seeds.tolist()))
        inputs: tuple[Any, ...] = (words, floats, own, self._shared)
        if not job.trains:
            return self._calls["constant"](*inputs)
        inputs += (self._start(*inputs) if self._start else variables,)
        if job.is_segmented:
            return self._in_segments(inputs, segments)
        scores, state = self._calls["whole"](*inputs)
        if job.kind != "probes":
            return scores if job.kind == "scores" else self._calls["finish"](*inputs, state)
        measured = self._nothing_measured()
        self._measure(inputs, self._calls["init"](*inputs), 0, measured)
        self._measure(inputs, state, job.arm.source.budget.steps, measured)
        return measured

    def memory(self) -> int:
        """The bytes that one call needs on each device. This waits for the compiler."""
        return self.job.memory(self.chunking.chunk, (program.memory() for program in self._programs))

    def _in_segments(self, inputs: tuple[Any, ...], segments: Segments) -> Any:
        state, measured = segments.resume(self._calls["init"](*inputs), self._nothing_measured())
        stops = {self.job.arm.source.budget.steps, *(step for look in self.job.looks for step in look.steps)}
        for stop in sorted(stops):
            if stop >= segments.step:
                state = segments.advance(
                    lambda *more: self._calls["advance"](*inputs, *more), state, measured, until=stop
                )
                self._measure(inputs, state, stop, measured)
        return measured if self.job.kind == "probes" else self._calls["finish"](*inputs, state)

    def _nothing_measured(self) -> Any:
        shapes = self.job.outputs if self.job.looks else []
        return jax.tree.map(lambda leaf: np.zeros((self.chunking.width, *leaf.shape), leaf.dtype), shapes)

    def _measure(self, inputs: tuple[Any, ...], state: Any, step: int, measured: Any) -> None:
        """Write into `measured` the values of each probe that is due at this step."""
        for look, program in self._looks:
            if step in look.steps:
                for position, values in zip(look.positions, program(*inputs, state), strict=True):
                    for name, value in values.items():
                        measured[position][name][:, look.steps.index(step)] = value

    def _compile(
        self,
        program: Program,
        per_run: Sequence[bool],
        for_one_seed: Chunking | None = None,
        used_up: tuple[int, ...] = (),
    ) -> Compiled:
        chunking, hasty = for_one_seed or self.chunking, for_one_seed is not None
        self._programs.append(program.compile(chunking, per_run, hasty, used_up))
        return self._programs[-1]

    def _draw_and_start(self, seed: int) -> Any:
        words = words_of(np.array([seed]))
        own = self._draw(words)
        variables = self._seed_start(words, own, self._shared_on_one) if self._seed_start else None
        return jax.tree.map(to_host, (own, variables))


def _joined(*arrays: Any) -> Any:
    if is_key(arrays[0]):
        data = np.concatenate([jax.random.key_data(array) for array in arrays])
        return jax.random.wrap_key_data(jnp.asarray(data), impl=jax.random.key_impl(arrays[0]))
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
