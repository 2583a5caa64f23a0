"""Sharing runs between the processes of a `jax.distributed` job. With one process, all the runs are its own."""

import atexit
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from jbench.errors import JbenchError
from jbench.execution.scripts.processes import visible_gpus
from jbench.execution.waiting import RESUME, Notices, out_of_patience, patience

T = TypeVar("T")
_ERROR_KEY = "jbench/error"
_POLL_SECONDS = 0.25
_QUIET_SECONDS = 15.0  # A longer wait for the job's start is announced.
_leaving = threading.Event()
_notices = Notices()
_index: int | None = None  # This process's, once it has joined. To ask JAX before that would wait for the others.


def mine(seeds: NDArray[Any]) -> NDArray[np.bool_]:
    """Which runs this process computes. A seed's runs stay together, since they share their data."""
    return np.unique(seeds, return_inverse=True)[1] % jax.process_count() == jax.process_index()


def exchange(records: NDArray[Any]) -> NDArray[Any]:
    """Every process's records, where each has left the others' rows zero."""
    if jax.process_count() == 1:
        return records
    gathering = _in_background(lambda: _gathered(records.view(np.uint8)))
    # This lasts as long as the slowest share of the runs. JAX's heartbeats end it if a process has died.
    if not wait([gathering], patience()).done:
        _notices.say("exchange", f"Process {jax.process_index()} has ended its runs, and waits for the others' scores.")
    try:
        return np.bitwise_or.reduce(gathering.result(), axis=0).view(records.dtype)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise JbenchError(f"Another process of the job is gone. {RESUME}\n{error}") from None


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> bool:
    """Start `jax.distributed`, which finds what is None from the cluster. Returns whether this is process 0."""
    global _index
    if coordinator is None:
        coordinator = os.environ.get("JAX_COORDINATOR_ADDRESS") or None
    _check(coordinator, processes, process_id)
    # That service takes over SIGTERM, for programs that save a checkpoint and go on.
    jax.config.update("jax_enable_preemption_service", False)
    seconds, place = patience(), _place_on_node()
    # With nothing left to find, JAX would still ask a cloud's metadata server.
    complete = None not in (coordinator, processes, process_id) and place is None
    devices = own_gpus(*place) if place else None

    def start() -> None:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            local_device_ids=devices,
            cluster_detection_method="deactivate" if complete else None,
            initialization_timeout=round(seconds) + 60,  # At its own time-out, JAX aborts the process.
            coordinator_bind_address=_bind(coordinator),
        )

    starting = _in_background(start)
    absent = f"Not all processes have reached the coordinator{f' at {coordinator}' if coordinator else ''}."
    advice = "Each needs the same --coordinator and --processes, and a --process-id of its own."
    if not wait([starting], min(_QUIET_SECONDS, seconds)).done:
        _notices.say("join", f"{absent} Waiting for up to {seconds / 60:g} minutes.")
        if not wait([starting], max(0, seconds - _QUIET_SECONDS)).done:
            raise out_of_patience(f"{absent} {advice}")
    try:
        starting.result()
    except ValueError as error:
        raise JbenchError(f"Cannot join a job: {error} Give --coordinator, --processes and --process-id.") from error
    except RuntimeError as error:
        raise JbenchError(f"Cannot join a job: {error}\n{advice}") from error
    _index = _in_background(jax.process_index).result()
    exchange(np.zeros(1, np.uint8))  # The hosts connect now, while none of them is busy enough to time out.
    watcher = threading.Thread(target=_watch_for_errors, name="jbench-hosts", daemon=True)
    watcher.start()
    atexit.register(watcher.join)
    atexit.register(_leaving.set)
    return _index == 0


def own_gpus(rank: int, tasks: int) -> list[int] | None:
    """The share of the visible GPUs for one of a node's tasks. JAX would take the one with the number `rank`."""
    visible = len(visible_gpus())
    if not visible or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    binding = os.environ.get("SLURM_GPU_BIND", "per_task" if "SLURM_GPUS_PER_TASK" in os.environ else "none")
    # SLURM may show a task only its own.
    if binding.endswith("none") and visible >= int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
        share = max(visible // tasks, 1)
        return [(rank * share + each) % visible for each in range(share)]
    if "closest" in binding:  # The tasks on a socket see the same GPUs.
        return [rank % visible]
    return list(range(visible))


def abandon(message: str, exit_code: int) -> None:
    """End every process of the job with this error, which the caller has printed. Outside a job it does nothing.

    Otherwise the others would wait for this one's scores, and then abort without a cause.
    """
    if not jax.distributed.is_initialized():
        return
    _leaving.set()
    if _index is not None and (client := _client()):
        tell = f"{exit_code} Error on process {_index}: {message}"
        # The coordinator may be gone.
        wait([_in_background(lambda: client.key_value_set(_ERROR_KEY, tell, True))], 2)
    _leave(exit_code)


def _watch_for_errors() -> None:
    while not _leaving.wait(_POLL_SECONDS) and (client := _client()):
        with suppress(jax.errors.JaxRuntimeError):  # While there is no error.
            exit_code, message = client.key_value_try_get(_ERROR_KEY).split(" ", 1)
            if not _leaving.is_set():
                print(message, file=sys.stderr)
                _leave(int(exit_code))


def _leave(exit_code: int) -> None:
    """Exit without JAX's farewell, which waits for all processes."""
    with suppress(OSError, RuntimeError):  # A signal may have come in the middle of a write, or with a hang-up.
        sys.stdout.flush()
        sys.stderr.flush()
    # The others must read the message before they lose a peer, and the coordinator, process 0, holds it.
    time.sleep(_POLL_SECONDS * (12 if _index == 0 else 6))
    os._exit(exit_code)


def _client() -> Any:
    """JAX has no public way to its key-value store. Without it, the others learn only that a process is gone."""
    try:
        from jax._src.distributed import global_state

        client = global_state.client
    except (ImportError, AttributeError):
        return None
    return client if hasattr(client, "key_value_set") and hasattr(client, "key_value_try_get") else None


def _in_background(call: Callable[[], T]) -> Future[T]:
    """Python handles a signal only in the main thread, and not while that waits inside JAX."""
    future: Future[T] = Future()

    def settle() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=settle, daemon=True).start()
    return future


def _gathered(own: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A row for each process. JAX's `process_allgather` needs as many devices in each."""
    first_devices = {device.process_index: device for device in reversed(jax.devices())}
    mesh = Mesh(np.array([first_devices[index] for index in sorted(first_devices)]), ("processes",))
    rows = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("processes")), own[None])
    return np.asarray(jax.jit(_same, out_shardings=NamedSharding(mesh, PartitionSpec()))(rows).addressable_data(0))


def _same(rows: jax.Array) -> jax.Array:
    return rows


def _check(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """JAX answers these mistakes with a traceback, a crash or minutes of silence."""
    if processes is not None and not 1 <= processes < 2**31:
        raise JbenchError(f"--processes is a whole number from 1, not {processes}.")
    if process_id is not None and not 0 <= process_id < (processes or 2**31):
        raise JbenchError(f"--process-id counts from 0 and stays below --processes, so it cannot be {process_id}.")
    if coordinator is None:
        return
    address = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", coordinator)
    if not address or not 0 < int(address[2]) < 2**16:
        raise JbenchError(
            "--coordinator is the host of process 0 and a free port from 1 to 65535, as in node1:12355 or "
            f"[::1]:12355, and not {coordinator!r}."
        )
    if process_id == 0 and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ:
        host = address[1].strip("[]") if _bind(coordinator) else ""
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, int(address[2])), family=family).close()
        except OSError as error:
            raise JbenchError(f"Process 0 cannot listen at {coordinator}: {error.strerror}. Choose another.") from None


def _place_on_node() -> tuple[int, int] | None:
    """Under mpirun or srun: this task's number on its node, and how many tasks a node has at most."""
    for rank, tasks in (
        ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),  # Such as 4(x3),2.
    ):
        if rank in os.environ and tasks in os.environ:
            return int(os.environ[rank]), max(int(each.partition("(")[0]) for each in os.environ[tasks].split(","))
    return None


def _bind(coordinator: str | None) -> str | None:
    """A job on loopback listens there alone, where JAX would listen on every interface."""
    return coordinator if coordinator and coordinator.startswith(("127.", "localhost:", "[::1]")) else None
