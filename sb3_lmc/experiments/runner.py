"""Runs what a sweep still lacks, and stores each result as it arrives."""

import contextlib
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
from tqdm import tqdm

from sb3_lmc.common.checks import InputError, integer, require_extra
from sb3_lmc.experiments import executors
from sb3_lmc.experiments.spec import read_sweep
from sb3_lmc.experiments.store import Record, Store
from sb3_lmc.zoo.user_code import own_files, refresh


@dataclass(frozen=True)
class SweepStatus:
    """What one call of `sweep` did.

    :param ran: How many runs it finished.
    :param reused: How many it found finished.
    :param failed: For each run that crashed, the file that holds its settings and traceback.
    """

    ran: int
    reused: int
    failed: tuple[Path, ...]


def sweep(
    file: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> SweepStatus:
    """Run envs × agents × grid × seeds, skipping the runs that `out` already holds.

    :param file: A sweep file, or a dict of the same shape.
    :param out: The folder for the results.
    :param jobs: Runs at a time on this machine: -1 for one per core, and by default 1, in this process.
    :param scheduler: The address of a Dask scheduler, to run there instead.
    :param progress: Show a progress bar, and a line for each run that crashes or is stuck.
    """
    if scheduler is not None:
        if jobs is not None:
            raise InputError("Give `jobs` or `scheduler`, not both: a cluster's workers set its size.")
        require_extra("cluster", "distributed")
    jobs = joblib.cpu_count() if jobs == -1 else integer("jobs", 1 if jobs is None else jobs, at_least=1)
    asked = read_sweep(file)
    # These import torch, which a mistake in the file should not have to wait for.
    from sb3_lmc.experiments.plan import plan
    from sb3_lmc.persistence.generators import generators_kept

    beside = [] if isinstance(file, Mapping) else [Path(file).absolute().parent]
    folders, store = list(map(str, [*beside, Path.cwd()])), Store(out)
    refresh()
    with generators_kept():
        manifest, tasks = plan(asked, folders, store)
        store.write_manifest(manifest)
        return _run_missing(tasks, _labels(manifest), store, jobs, scheduler, progress)


def _labels(manifest: Record) -> dict[str, str]:
    """Each run by its key, in the sweep file's own names."""
    labels = {}
    for cell in manifest["cells"]:
        agent = " ".join([cell["agent"], *(f"{name}={value}" for name, value in cell["setting"].items())])
        for seed, key in zip(manifest["seeds"], cell["runs"], strict=True):
            labels[key] = f"{agent} on {manifest['envs'][cell['env']]['label']}, seed {seed}"
    return labels


def _own_modules(tasks: Mapping[str, Record]) -> list[Path]:
    """The files of the user's modules that some runs need."""
    files: dict[Path, None] = {}
    for task in tasks.values():
        names = [label.removeprefix("module ") for label in task["settings"].get("made_from", ())]
        files |= dict.fromkeys(own_files([*task["imports"], *names], task["folders"]))
    return list(files)


def _run_missing(
    tasks: Mapping[str, Record],
    labels: Mapping[str, str],
    store: Store,
    jobs: int,
    scheduler: str | None,
    progress: bool,
) -> SweepStatus:
    missing = {key: task for key, task in tasks.items() if not store.is_reusable(key)}
    for key in tasks.keys() - missing.keys():
        # A kill may have come between storing the result and deleting this.
        store.checkpoint_path(key).unlink(missing_ok=True)
    if scheduler is not None and missing:
        results = executors.on_cluster(missing, scheduler, _own_modules(missing))
    elif jobs > 1:
        results = executors.in_local_workers(missing, jobs)
    else:
        results = executors.in_this_process(missing)

    reused, failed = len(tasks) - len(missing), []
    # Agents differ in cost, so the time left comes from the mean over all runs so far.
    bar = tqdm(total=len(tasks), initial=reused, unit="run", smoothing=0, disable=not progress)
    with bar, contextlib.closing(results):
        for key, record in results:
            settings, stuck = tasks[key]["settings"], record.pop("stuck", ())
            store.write_run(key, {"settings": settings, **record})
            for message in stuck if progress else ():
                bar.write(f"Stuck: {labels[key]}: {message}", sys.stderr)
            if changed := record.get("changed"):
                message = (
                    f"Some runs found {', '.join(changed)} changed since the sweep began. They will not be reused."
                )
                warnings.warn(message, stacklevel=3)
            if "traceback" in record:
                failed.append(store.failure_path(key))
                if progress:
                    what = f"{settings['algo']} on {settings['env']['id']}, seed {settings['seed']}"
                    bar.write(f"Crashed: {what}: {record['traceback'].strip().splitlines()[-1]}", sys.stderr)
            bar.update()
    return SweepStatus(len(missing) - len(failed), reused, tuple(failed))
