"""Compile the engine's programs with XLA's real GPU compiler, on a machine that has no GPU, and print their memory.

    pip install --no-deps jax-cuda13-pjrt==V jax-cuda13-plugin==V   # V is JAX's version; use a spare environment
    python benchmarks/compile_for_h100.py sizes --publish            # the transformer's presets, beside gpu_lm.py
    python benchmarks/compile_for_h100.py built-in --publish         # every built-in idea and track
    python benchmarks/compile_for_h100.py muon language:preset=small --runs 56

It needs CUDA's ptxas on the PATH. Nothing runs, so this shows that a program compiles, its memory and its kernels, and
nothing about its speed. cuDNN's attention needs a real device, so all figures are for plain attention.
"""

import argparse
import os
import re
import sys
import time
from dataclasses import replace
from typing import Any

os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"

import gpu_lm
import jax
import jax.numpy as jnp
from common import publish, table
from jax.experimental import topologies

import jbench as jb
from jbench.execution.jobs import Call
from jbench.execution.sweeps import JaxEvaluator
from jbench.execution.traced_arms import PER_RUN
from jbench.plugins.loading import built_in
from jbench.xla.jaxprs import equations
from jbench.xla.programs import Chunking, memory_of

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  core_count: 132  fpus_per_core: 128  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  clock_rate_ghz: 1.98  device_memory_size: 84978434048
  cuda_compute_capability { major: 9 minor: 0 }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "H100"
"""
DEVICE = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]
HEADER = ["MiB", "seconds to compile", "fusions", "loops", "scatters", "calls to the host", "float32 matmuls"]
ROUND = 56  # The runs of 8 seeds in one round of `independent`.
SIZES = [
    ("language:preset=medium", "bfloat16"),
    ("language:preset=large", "float32"),
    ("language:preset=large,remat=True,scan=True", "bfloat16"),
    ("language:preset=large,remat=True,scan=True,vocabulary=50000", "bfloat16"),
]


def processor_seconds() -> float:
    """With those of ptxas, which is a child process."""
    return sum(os.times()[:4])


def counts(training: Any, jaxpr: Any) -> list[object]:
    """What a GPU is bad at, in the program that trains."""
    text = training.as_text()
    on_host = len(re.findall(r'custom_call_target="[^"]*(?:callback|lapack)| (?:infeed|outfeed|send|recv)\(', text))
    products = [eqn for eqn in equations(jaxpr.eqns) if eqn.primitive.name in ("dot_general", "conv_general_dilated")]
    wide = sum(any(var.aval.dtype == jnp.float32 for var in eqn.invars) for eqn in products)
    return [
        *(text.count(f" {name}(") for name in ("fusion", "while", "scatter")),
        on_host,
        f"{wide} of {len(products)}",
    ]


def of_engine(idea: str | None, track_name: str, precision: str, runs: int) -> list[object]:
    """The programs that give a chunk's scores, for an idea or else for the track's baseline."""
    track = replace(jb.load_track(track_name), precision=precision)
    arm = jb.load_idea(idea).candidate if idea else track.baseline or jb.adam
    evaluator, began = JaxEvaluator(track, jb.Plan("accelerator")), processor_seconds()
    traced = evaluator.traced(arm, arm.middle())
    job: Any = evaluator.job(traced, "scores")
    calls = job.calls(runs) | {"start": Call(traced.start, PER_RUN), "draw": Call(traced.source.own, (True,))}
    chunking = Chunking(runs, (DEVICE,))
    compiled = {name: call.program.lower(chunking, *call[1:]).compile() for name, call in calls.items()}
    seconds, memory = processor_seconds() - began, job.memory(runs, map(memory_of, compiled.values()))
    training = "advance" if job.is_segmented else "whole"
    return [f"{memory / 2**20:,.0f}", f"{seconds:.0f}", *counts(compiled[training], calls[training].program.jaxpr)]


def of_peer(size: str) -> list[object]:
    there, inputs = jax.sharding.SingleDeviceSharding(DEVICE), (gpu_lm.corpus(), jnp.arange(1), jnp.ones(1))
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=there), inputs)
    began = processor_seconds()
    traced = gpu_lm.program(gpu_lm.SIZES[size]).trace(*shapes)
    compiled = traced.lower().compile()
    return [
        f"{memory_of(compiled) / 2**20:,.0f}",
        f"{processor_seconds() - began:.0f}",
        *counts(compiled, traced.jaxpr),
    ]


def shown(*row: object) -> tuple[object, ...]:
    print(time.strftime("%X"), *row, sep=" | ", file=sys.stderr)
    return row


def sizes() -> str:
    rows = [shown("`gpu_lm.py`, medium", "bfloat16", *of_peer("medium"))]
    rows += [shown(f"`{track}`", precision, *of_engine(None, track, precision, 1)) for track, precision in SIZES]
    return table(["one run of", "precision", *HEADER], rows)


def all_built_in() -> str:
    own_tracks: dict[str, Any] = {name: jb.load_idea(name).track for name in built_in("ideas")}
    rows = []
    for idea, track in [*own_tracks.items(), *((None, name) for name in built_in("tracks"))]:
        try:
            cells = of_engine(idea, track, "bfloat16", ROUND)
        except (jb.JbenchError, jax.errors.JaxRuntimeError) as error:
            cells = [f"not compiled: {str(error).splitlines()[0][:80]}", *[""] * (len(HEADER) - 1)]
        rows.append(shown(f"`{idea}`" if idea else "the baseline", f"`{track}`", *cells))
    return table([f"{ROUND} runs of", "on", *HEADER], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", help="sizes, built-in, baseline, or an idea")
    parser.add_argument("track", nargs="?", default="language")
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--publish", action="store_true")
    asked = parser.parse_args()
    if not (study := {"sizes": sizes, "built-in": all_built_in}.get(asked.what)):
        idea = None if asked.what == "baseline" else asked.what
        print(table(HEADER, [of_engine(idea, asked.track, asked.precision, asked.runs)]))
    elif asked.publish:
        publish("performance.md", f"h100-{asked.what}", study())
    else:
        print(study())


if __name__ == "__main__":
    main()
