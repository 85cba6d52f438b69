"""Runs the part of a sweep that has no results yet, and stores each result as it arrives."""

import contextlib
import functools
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
from sb3_lmc.experiments import executors, inputs
from sb3_lmc.experiments.reuse import Check, causes_in, find_reusable, outdated
from sb3_lmc.experiments.spec import read_sweep
from sb3_lmc.experiments.store import Record, Store
from sb3_lmc.experiments.watching import refresh
from sb3_lmc.zoo.user_code import own_files


@dataclass(frozen=True)
class SweepStatus:
    """What one call of `sweep` did.

    :param ran: How many runs it finished.
    :param reused: How many it skipped, because they had up-to-date results.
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

    # Where the user's modules and files lie: beside the sweep file, and in the current folder.
    folders = list(map(str, [Path.cwd() if isinstance(file, Mapping) else Path(file).absolute().parent, Path.cwd()]))
    store = Store(out)
    store.check_usable()
    refresh()
    with generators_kept(), contextlib.ExitStack() as cluster:
        manifest, tasks = plan(asked, folders)
        check: Check = functools.partial(inputs.changes, folders=folders)
        execute: Any = (
            functools.partial(executors.in_local_workers, jobs=jobs) if jobs > 1 else executors.in_this_process
        )
        if scheduler is not None:
            modules = own_files({name for task in tasks.values() for name in task["uploads"]}, folders)
            client = cluster.enter_context(executors.connected(scheduler, modules))
            # The libraries and files that count are those of the machines that do the runs.
            check = functools.partial(executors.on_a_worker, client, check)
            execute = functools.partial(executors.on_cluster, client=client)

        stored = find_reusable(store, tasks, check)
        for cell in manifest["cells"]:
            cell["runs"] = [stored.keys[key] for key in cell["runs"]]
        kept = store.write_manifest(manifest)
        if progress and stored.outdated:
            print(
                f"{len(stored.outdated):,} runs are made again, after a change to {causes_in(stored.outdated)}.",
                file=sys.stderr,
            )
        if progress and kept:
            print(f"The earlier results stay in this folder, and {kept.name} lists them.", file=sys.stderr)
        for key in stored.reusable:
            # A kill may have come between storing the result and deleting this.
            store.checkpoint_path(key).unlink(missing_ok=True)
        missing = {
            key: {**tasks[planned], "checkpoint": str(store.checkpoint_path(key).absolute())}
            for planned, key in stored.keys.items()
            if key not in stored.reusable
        }
        failed = _store_results(execute(missing), missing, _labels(manifest), store, progress)
        if missing and (late := outdated(store, stored.keys.values(), check)):
            message = (
                f"{causes_in(late)} changed during the sweep, so {len(late):,} results are out of date. Run it again."
            )
            warnings.warn(message, stacklevel=2)
    return SweepStatus(len(missing) - len(failed), len(stored.reusable), tuple(failed))


def _labels(manifest: Record) -> dict[str, str]:
    """Each run by its key, in the sweep file's own names."""
    labels = {}
    for cell in manifest["cells"]:
        agent = " ".join([cell["agent"], *(f"{name}={value}" for name, value in cell["setting"].items())])
        for seed, key in zip(manifest["seeds"], cell["runs"], strict=True):
            labels[key] = f"{agent} on {manifest['envs'][cell['env']]['label']}, seed {seed}"
    return labels


def _store_results(
    results: executors.Results, tasks: Mapping[str, Record], labels: Mapping[str, str], store: Store, progress: bool
) -> list[Path]:
    """Write each result as it arrives, and return the files of the runs that crashed."""
    failed = []
    # Agents differ in cost, so the time left comes from the mean over all runs so far.
    bar = tqdm(total=len(labels), initial=len(labels) - len(tasks), unit="run", smoothing=0, disable=not progress)
    with bar, contextlib.closing(results):
        for key, record in results:
            settings, stuck = tasks[key]["settings"], record.pop("stuck", ())
            store.write_run(key, {"settings": settings, **record})
            for message in stuck if progress else ():
                bar.write(f"Stuck: {labels[key]}: {message}", sys.stderr)
            if "traceback" in record:
                failed.append(store.failure_path(key))
                if progress:
                    what = f"{settings['algo']} on {settings['env']['id']}, seed {settings['seed']}"
                    bar.write(f"Crashed: {what}: {record['traceback'].strip().splitlines()[-1]}", sys.stderr)
            bar.update()
    return failed
