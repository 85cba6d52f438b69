"""Where runs execute: in this process, in local worker processes, or on a Dask cluster.

Each executor yields (key, record) as runs end, and the caller alone writes to disk. Importing this module imports no
torch, because a Dask scheduler imports it too.
"""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path
from typing import Any

import psutil
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from sb3_lmc.common.checks import InputError
from sb3_lmc.common.memory import process_limit
from sb3_lmc.experiments.store import Record
from sb3_lmc.experiments.watching import refresh

Tasks = Mapping[str, Record]
Results = Generator[tuple[str, Record], None, None]

ATTEMPTS = 3
_LOST = "Lost the Dask scheduler. Run the sweep again to go on."
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# SB3 seeds the global generators, so two runs in one process would change each other's results.
_one_at_a_time = threading.Lock()


def attempt(task: Record) -> Record:
    """Do one run. Whatever it raises becomes a record with a traceback."""
    try:
        from sb3_lmc.experiments.training import run

        with _one_at_a_time:
            return run(task)
    except (Exception, SystemExit):
        return {"traceback": traceback.format_exc()}


def attempt_on_dask(task: Record) -> Record:
    """Dask kills a worker that nears its memory limit, so a run that would is refused with the cause instead."""
    import distributed

    # A worker outlives a sweep, and may have been sent an edited module since.
    refresh()
    with process_limit(distributed.get_worker().memory_manager.memory_limit):
        return attempt(task)


def in_this_process(tasks: Tasks) -> Results:
    for key, task in tasks.items():
        yield key, attempt(task)


def _exit_with(parent_id: int) -> None:
    """End this worker when the sweep's process is gone, even if that was killed outright."""

    def watch(parent: psutil.Process) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, args=(psutil.Process(parent_id),), daemon=True).start()


def _gpus_to_share(tasks: Tasks) -> list[str]:
    """This process's GPUs as CUDA_VISIBLE_DEVICES names them. Empty if a run names one by its number."""
    import torch

    if any(":" in str(task.get("settings", {}).get("params", {}).get("device")) for task in tasks.values()):
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(count)))
    return names[:count] if count > 1 else []


def in_local_workers(tasks: Tasks, jobs: int) -> Results:
    """Use joblib's process pool. Each worker is a pool of one, so that its death costs only its own run.

    Where there are several GPUs, a new worker sees only the one that has the fewest workers.
    """
    waiting, gpus = deque(tasks), _gpus_to_share(tasks)
    deaths: Counter[str] = Counter()
    idle: list[Any] = []
    running: dict[Any, tuple[str, Any]] = {}
    gpu_of: dict[Any, str] = {}

    def new_pool() -> Any:
        taken = [gpu_of[pool] for _, pool in running.values()]
        gpu = min(gpus, key=taken.count, default="")
        env = _ONE_THREAD | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        pool = ProcessPoolExecutor(1, initializer=_exit_with, initargs=(os.getpid(),), env=env)
        gpu_of[pool] = gpu
        return pool

    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                key, pool = waiting.popleft(), idle.pop() if idle else new_pool()
                try:
                    running[pool.submit(attempt, tasks[key])] = key, pool
                except BrokenProcessPool:
                    waiting.appendleft(key)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                key, pool = running.pop(future)
                if future.exception() is None:
                    idle.append(pool)
                    yield key, future.result()
                    continue
                pool.shutdown(kill_workers=True)
                deaths[key] += 1
                if deaths[key] < ATTEMPTS:
                    waiting.appendleft(key)
                else:
                    yield key, {"traceback": "".join(traceback.format_exception(future.exception()))}
    finally:
        for pool in idle + [pool for _, pool in running.values()]:
            pool.shutdown(kill_workers=True)


@contextlib.contextmanager
def connected(address: str, modules: Sequence[Path]) -> Iterator[Any]:
    """A client of a Dask scheduler. `modules` are sent to every worker."""
    import distributed
    from distributed.diagnostics.plugin import UploadFile

    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r} ({error}). Give the address that `dask scheduler` prints."
        ) from error
    with client:
        for path in modules:
            client.register_plugin(UploadFile(str(path), load=False), name=f"sb3-lmc-{path.name}")
        if not client.nthreads():
            print(f"Waiting for a worker to join {address}.", file=sys.stderr)
        yield client


def on_a_worker(client: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function on one of a cluster's workers."""
    import distributed

    try:
        # Dask would search plain arguments for its own keys and tasks.
        return client.submit(functools.partial(function, *arguments), key=f"check-{uuid.uuid4()}").result()
    except distributed.CancelledError as error:
        raise ConnectionError(_LOST) from error


def on_cluster(tasks: Tasks, client: Any) -> Results:
    """Use a Dask scheduler, which moves a lost worker's run to another."""
    import distributed

    waiting = deque(tasks)
    running: dict[Any, str] = {}
    while waiting or running:
        # One run per worker at a time: Dask blames a worker's death on every task that was queued there.
        workers = len(client.nthreads())
        while waiting and len(running) < max(workers, 1):
            key = waiting.popleft()
            running[client.submit(attempt_on_dask, tasks[key], pure=False)] = key
        # Waking now and then lets new workers be noticed.
        with client.as_current(), contextlib.suppress(TimeoutError, distributed.CancelledError):
            distributed.wait(list(running), timeout=1, return_when="FIRST_COMPLETED")
        for future in [future for future in running if future.done()]:
            try:
                record = future.result()
            except distributed.KilledWorker:
                record = {"traceback": traceback.format_exc()}
            except distributed.CancelledError as error:
                raise ConnectionError(_LOST) from error
            key = running.pop(future)
            # Dask would compute a result that is still held again, if its worker died.
            future.release()
            yield key, record
