"""The process that runs scripts. It answers each order with an outcome.

It leads a process group of its own, and takes that group with it when its parent goes, however that happens.
It imports the standard library alone, so that it starts quickly and leaves the choice of framework to the script.
"""

import base64
import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from jbench.execution.children import Parent, kill_tree
from jbench.execution.scripts import copies, leftovers, outcomes, printed, ranks
from jbench.execution.scripts.outcomes import Order, Outcome

# The messages that may come before an answer: the script is loaded, and this worker is not to be used again.
LOADED, SPENT = "loaded", "spent"
_KEPT_BYTES = 2**23  # The end of a command's output in which its result is looked for.
_called: set[int] = set()


def serve() -> None:
    parent = Parent(leave=lambda: kill_tree(os.getpid()))
    leftovers.adopt_orphans()
    for task in parent.tasks():
        parent.send(vars(_perform(Order(**task), tell=parent.send)))


def call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Outcome:
    """Run a function once. Its traceback goes to stderr."""
    began, is_first = time.perf_counter(), id(function) not in _called
    _called.add(id(function))
    try:
        outcome = outcomes.returned(function(**arguments))
    except (Exception, SystemExit) as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, frames)
        last_frame = traceback.format_tb(frames, limit=-1)
        message = "".join([*last_frame, *traceback.format_exception_only(error)]).strip()
        outcome = Outcome("crashed", error=message[:2000])
    return replace(outcome, seconds=time.perf_counter() - began, is_first=is_first)


def open_log(order: Order) -> IO[bytes]:
    """A new log, which starts with what was run."""
    if not os.path.isdir(folder := os.path.dirname(order.log)):
        os.makedirs(folder, exist_ok=True)
    log = open(order.log, "wb", buffering=0)  # noqa: SIM115
    log.write(f"# {order.heading}\n".encode(errors="replace"))
    return log


def named(module: str, name: str) -> Any:
    """The function behind a module's script. A pickled function calls this, and so leaves its globals behind."""
    found = getattr(sys.modules[module], name)
    return getattr(found, "build", found)


def _perform(order: Order, tell: Callable[[str], None]) -> Outcome:
    try:
        os.chdir(order.folder)
        log = open_log(order)
    except OSError as error:
        return Outcome("refused", error=f"Cannot use {error.filename}: {error.strerror}.")
    with log:
        try:
            run = functools.partial(_run_command, order, log) if order.words else _loaded(order, log)
        except (Exception, SystemExit):
            traceback.print_exc()
            return Outcome("refused", error=f"Another process cannot load it:\n{outcomes.end_of(order.log)}")
        if order.time_limit:
            tell(LOADED)
        imported = leftovers.descendants()  # What the top of a function's file started serves all its runs.
        outcome = ranks.reconsidered(run(), order.log)
        # The worker goes with them: that ends the stubborn ones, and no library in it misses one of them later.
        if helpers := leftovers.helpers(imported, spare_services=not order.words):
            tell(SPENT)
            leftovers.end(helpers)
        return outcome


def _loaded(order: Order, log: IO[bytes]) -> Callable[[], Outcome]:
    """The function's run, ready to start, with all that this process prints going to the log."""
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    sys.path[:] = order.path
    if order.home:
        _import_file(*order.home)
    return functools.partial(call, _unpickled(order.function), pickle.loads(base64.b64decode(order.arguments)))


@functools.cache
def _unpickled(function: str) -> Any:
    """The bytes come from the parent, through its pipe or its executor, and never from a stored file."""
    return pickle.loads(base64.b64decode(function))


@functools.cache
def _import_file(name: str, file: str) -> None:
    """Run the top of the function's file here too: it may set the threads, the precision or the environment."""
    if "." in name:
        importlib.import_module(name)
    elif spec := importlib.util.spec_from_file_location(name, file):
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))


def _run_command(order: Order, log: IO[bytes]) -> Outcome:
    if order.copy:
        return copies.run_in_copy(order, lambda moved: _run_command(replace(moved, copy={}), log))
    began, output, words = time.perf_counter(), bytearray(), order.words or []
    stderr = subprocess.STDOUT if order.score else log  # Python's logging prints there.
    in_order = {"PYTHONUNBUFFERED": "1"} if order.score else {}  # Or all of stdout would come after all of stderr.
    try:
        process = subprocess.Popen(
            words,
            stdout=subprocess.PIPE,
            stderr=stderr,
            bufsize=0,
            cwd=order.folder,
            env=os.environ | in_order | order.environment,
        )
    except (OSError, ValueError) as error:
        return Outcome("refused", error=f"{words[0]} cannot be started: {getattr(error, 'strerror', error)}.")

    def copy(stream: IO[bytes]) -> None:
        with stream:
            while chunk := stream.read(2**16):
                output.extend(chunk)
                del output[:-_KEPT_BYTES]
                with suppress(OSError, ValueError):  # A full disk must not block the command on its pipe.
                    log.write(chunk)

    copier = threading.Thread(target=copy, args=(process.stdout,), daemon=True)
    copier.start()
    status = leftovers.wait_for(process)
    seconds = time.perf_counter() - began
    copier.join(5)  # A helper that the command left running may hold the pipe open.
    if status:
        return replace(outcomes.exited(status, order.log), seconds=seconds)
    outcome = printed.result_in(bytes(output).decode(errors="replace"), order.score, order.select_by)
    return replace(outcome, seconds=seconds)
