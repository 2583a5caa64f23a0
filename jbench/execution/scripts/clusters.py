"""From `--executor`, or an executor that Python passes in, to what launches the runs."""

import ast
import concurrent.futures
import importlib
import re
import shlex
import shutil
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from jbench.errors import JbenchError, unknown
from jbench.execution.scripts.futures import Dask, Futures
from jbench.execution.scripts.processes import Processes
from jbench.execution.scripts.queued import Queued
from jbench.execution.scripts.slurm import Slurm

QUEUED_JOBS = 64  # How many jobs a cluster's queue gets at once, unless --jobs says otherwise.

# A comma ends a piece, unless it stands in a value that is quoted as a whole.
_PIECE = re.compile(r"""\s*([\w-]+\s*=\s*(?:"[^"]*"|'[^']*')\s*(?=,|$)|[^,]+)""")
_REPEATABLE = ("setup", "teardown", "srun_args")
# The flags of sbatch under which a run is not one job, or its number is not printed at once.
_UNUSABLE = ("array", "wait", "wrap", "parsable", "quiet", "test_only", "additional_parameters")
_SWITCHES = (
    *("contiguous", "exclusive", "get_user_env", "hold", "ignore_pbs", "nice", "no_kill", "no_requeue", "overcommit"),
    *("oversubscribe", "parsable", "quiet", "reboot", "requeue", "spread_job", "stderr_to_stdout", "test_only"),
    *("use_min_nodes", "use_srun", "verbose", "wait"),
)

Launcher = Processes | Futures | Queued


def launcher_for(executor: Any, jobs: int | None, folder: Path) -> Launcher:
    """`executor` is None for this machine, an executor, or "slurm" or "dask" with options after a colon."""
    if executor is None:
        return Processes(jobs)
    if isinstance(executor, str):
        name, _, written = executor.partition(":")
        name = name.strip().lower()
        if name == "slurm":
            return Slurm(_slurm_executor(_options(written), folder), jobs or QUEUED_JOBS, folder)
        if name == "dask":
            with ExitStack() as owned:
                client = _dask_client(_options(written), jobs, owned)
                launcher = Dask(client, client.get_executor(pure=False), jobs, QUEUED_JOBS, folder)
                launcher.owned = owned.pop_all()
                return launcher
        raise unknown("executor", name, ["slurm", "dask"])
    if hasattr(executor, "get_executor"):
        return Dask(executor, executor.get_executor(pure=False), jobs, QUEUED_JOBS, folder)
    if hasattr(client := getattr(executor, "_client", None), "get_executor"):
        return Dask(client, executor, jobs, QUEUED_JOBS, folder)
    if isinstance(executor, concurrent.futures.Executor):
        return Futures(executor, jobs or getattr(executor, "_max_workers", QUEUED_JOBS), folder)
    if hasattr(executor, "update_parameters"):
        chosen = getattr(executor, "_executor", executor)  # An AutoExecutor holds the one that it chose.
        if isinstance(chosen, sys.modules["submitit"].SlurmExecutor):
            return Slurm(chosen, jobs or QUEUED_JOBS, folder)
        return Queued(executor, jobs or QUEUED_JOBS, folder)
    raise JbenchError(
        "executor is a concurrent.futures executor, a submitit executor, a Dask client, 'slurm' or 'dask', "
        f"and not {executor!r:.80}."
    )


def _slurm_executor(options: dict[str, str], folder: Path) -> Any:
    """submitit gets the options that are its own. All others are flags of sbatch, which arrive as they were typed."""
    submitit = _extra("submitit", "slurm")
    for program in ("sbatch", "srun"):
        if not shutil.which(program):
            raise JbenchError(f"--executor slurm needs {program}, and it is not on the PATH. Start on a login node.")
    made: dict[str, Any] = {"folder": folder / "slurm"}
    own: dict[str, Any] = {}
    flags: dict[str, Any] = {"job_name": "jbench"}
    for name, text in options.items():
        switch = {"true": True, "false": False}.get(text.lower())
        try:
            if name in _UNUSABLE:
                raise ValueError("jbench submits one plain job for each run")
            if name in ("setup", "teardown"):
                own[name] = text.splitlines()
            elif name == "srun_args":
                own[name] = shlex.split(text)
            elif "\n" in text:
                raise ValueError("its value has a line break")
            elif name in ("folder", "python"):
                made[name] = Path(text).expanduser() if name == "folder" else text
            elif name in ("max_num_timeout", "max_pickle_size_gb"):
                made[name] = float(text)
            elif name in ("signal_delay_s", "array_parallelism", "num_gpus"):
                own[name] = int(text)
            elif name in ("use_srun", "stderr_to_stdout"):
                own[name] = bool(int(text)) if switch is None else switch
            elif name not in _SWITCHES or switch is None:
                flags[name] = text
            elif switch or name == "requeue":
                flags[name if switch else "no_requeue"] = True
        except ValueError as error:
            raise JbenchError(f"--executor slurm cannot take {name}={text}: {error}.") from None
    executor = submitit.SlurmExecutor(**made)
    try:
        executor.update_parameters(**own, additional_parameters=flags)
    except ValueError as error:  # An older submitit lacks some of its options.
        raise JbenchError(f"submitit refuses an option: {str(error).splitlines()[0]}") from None
    return executor


def _dask_client(texts: dict[str, str], jobs: int | None, owned: ExitStack) -> Any:
    distributed = _extra("distributed", "dask")
    options: dict[str, Any] = dict(texts)
    for name, text in texts.items():
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text.capitalize())
            options[name] = value if isinstance(value, int | float) else text
    configured = importlib.import_module("dask.config").get("scheduler-address", None)
    if "scheduler_file" in options and not Path(texts["scheduler_file"]).exists():  # Dask would wait for it for ever.
        raise JbenchError(f"There is no scheduler_file {texts['scheduler_file']}. Start Dask's scheduler first.")
    try:
        if not (configured or options.keys() & {"address", "scheduler_file"}):
            # Threads will do, since each run has a process of its own. Dask's processes would set OMP_NUM_THREADS.
            local: dict[str, Any] = {"n_workers": jobs or 1, "threads_per_worker": 1, "processes": False}
            local |= dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
            options = {"address": owned.enter_context(distributed.LocalCluster(**local | options))}
        return owned.enter_context(distributed.Client(**options, set_as_default=False))
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise JbenchError(f"Dask does not start with these options: {error}") from None


def _extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise JbenchError(f'--executor {extra} needs {module}. In the clone, run: pip install ".[{extra}]"') from None


def _options(written: str) -> dict[str, str]:
    """`partition=gpu,long,exclusive,time=60` as a dict. A piece that names no option belongs to the one before."""
    texts: dict[str, str] = {}
    last = ""
    for piece in filter(None, map(str.strip, _PIECE.findall(written))):
        head, equals, text = map(str.strip, piece.partition("="))
        name = head.lstrip("-").replace("-", "_")
        if last == "srun_args" and piece.startswith("-"):
            texts[last] += f" {piece}"
            continue
        # In export=ALL,NAME=VALUE and the like, the name in capitals is no option's.
        is_option = re.fullmatch(r"[a-z][a-z0-9_]*", name) and (equals or name in _SWITCHES or piece.startswith("--"))
        if not is_option:
            if not last or (equals and last not in ("export", *_REPEATABLE)):
                raise JbenchError(f"An executor's options have the form name=VALUE, and {piece!r} has not.")
            texts[last] += f",{piece}"
            continue
        if quoted := re.fullmatch(r""""([^"]*)"|'([^']*)'""", text):
            text = quoted[1] or quoted[2] or ""
        if not equals and name in _SWITCHES:
            text = "true"
        if not text:
            raise JbenchError(f"The executor's option {name} has no value. Write {name}=VALUE, or leave it out.")
        if name in texts and name in _REPEATABLE:
            text = f"{texts[name]}\n{text}"
        elif texts.get(name, text) != text:
            raise JbenchError(f"The executor's option {name} is given twice. Keep one.")
        texts[name], last = text, name if equals else ""
    return texts
