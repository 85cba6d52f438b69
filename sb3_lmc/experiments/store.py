"""A sweep's folder: `sweep.json` lists what was asked for, and each result has a file that is never replaced."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_lmc.common.checks import InputError
from sb3_lmc.persistence.files import atomic_write, check_format

SWEEP_FORMAT = 2
MANIFEST = "sweep.json"
Record = dict[str, Any]


class Store:
    """Reads and writes one sweep's files. Each is JSON, stamped with its format, and either whole or absent."""

    def __init__(self, folder: str | os.PathLike[str]):
        self.folder = Path(folder)

    def check_usable(self) -> None:
        """Refuse a folder in which a sweep would replace something that is not its own."""
        if self.folder.is_file():
            raise InputError(f"{self.folder} is a file. Give a folder for the results.")
        if (path := self.folder / MANIFEST).exists() and "cells" not in (_read(path) or ()):
            raise InputError(f"{path} is not a sweep's list of runs, or is damaged. Move it, or give another folder.")

    def write_manifest(self, manifest: Record) -> Path | None:
        """If the earlier list has results that this one lacks, it is kept. Its new path is then returned."""
        path, kept = self.folder / MANIFEST, None
        if (earlier := _read(path)) is not None and any(map(self.result, _keys(earlier) - _keys(manifest))):
            kept = next(p for n in itertools.count(1) if not (p := self.folder / f"earlier_sweep_{n}.json").exists())
            _write(kept, earlier)
        _write(path, manifest)
        return kept

    def manifest(self) -> Record:
        manifest = _read(self.folder / MANIFEST)
        if manifest is None or "cells" not in manifest:
            raise InputError(f"{self.folder} has no readable {MANIFEST}. Give the folder that `sweep --out` wrote.")
        return manifest

    def write_run(self, key: str, record: Record) -> None:
        """Store a result, or a failure if the record has a traceback."""
        if "traceback" in record:
            _write(self.failure_path(key), record)
        else:
            _write(self.folder / "runs" / f"{key}.json", record)
            self.failure_path(key).unlink(missing_ok=True)
            self.checkpoint_path(key).unlink(missing_ok=True)

    def result(self, key: str) -> Record | None:
        """A finished run. A damaged file counts as missing, so the next sweep replaces it."""
        return _read(self.folder / "runs" / f"{key}.json")

    def results_under(self, key: str) -> Iterator[tuple[str, Record | None]]:
        """The results with these settings, one for each state of their inputs, and last a free key with None."""
        for number in itertools.count(1):
            name = key if number == 1 else f"{key}_{number}"
            yield name, (record := self.result(name))
            if record is None:
                return

    def checkpoint_path(self, key: str) -> Path:
        return self.folder / "checkpoints" / f"{key}.ckpt"

    def failure_path(self, key: str) -> Path:
        return self.folder / "failures" / f"{key}.json"


def _keys(manifest: Record) -> set[str]:
    return {key for cell in manifest["cells"] for key in cell["runs"]}


def _write(path: Path, record: Record) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps({"format_version": SWEEP_FORMAT, **record}).encode())


def _read(path: Path) -> Record | None:
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    check_format(path, version, SWEEP_FORMAT)
    return record
