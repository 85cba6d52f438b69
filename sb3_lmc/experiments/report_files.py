"""Writes a report's files. It replaces only what an earlier report wrote and nobody has edited since."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from sb3_lmc.persistence.files import atomic_write
from sb3_lmc.zoo.outputs import free_folder

# One line for each file that a report wrote here: the SHA-256 of its contents, and its name.
_CHECKSUMS = ".report.sha256"


def _line(name: str, contents: bytes) -> bytes:
    return f"{hashlib.sha256(contents).hexdigest()}  {name}".encode()


def _as_written(folder: Path) -> dict[str, bytes]:
    """The files in a folder that are still as a report wrote them, each with its line."""
    lines = (folder / _CHECKSUMS).read_bytes().splitlines() if (folder / _CHECKSUMS).is_file() else []
    paths = [path for path in folder.glob("*") if any(line.endswith(f"  {path.name}".encode()) for line in lines)]
    return {path.name: line for path in paths if (line := _line(path.name, path.read_bytes())) in lines}


def _write(path: Path, contents: bytes) -> None:
    with atomic_write(path) as file:
        file.write(contents)


def write_report(folder: Path, files: Mapping[str, bytes], plot_format: str) -> tuple[Path, list[str]]:
    """Write `files` by their names. Returns the folder that got them, and the files that kept them out of `folder`."""

    def in_the_way(place: Path) -> list[str]:
        ours = _as_written(place)
        return [name for name in files if (place / name).exists() and name not in ours]

    blocking, place = in_the_way(folder), free_folder(folder, "report", lambda place: bool(in_the_way(place)))
    earlier, lines = _as_written(place), {name: _line(name, contents) for name, contents in files.items()}
    # Both are listed first, so that a report which is killed halfway still knows its own files.
    _write(place / _CHECKSUMS, b"\n".join(sorted({*earlier.values(), *lines.values()})) + b"\n")
    for name, contents in files.items():
        _write(place / name, contents)
    for name in earlier.keys() - files.keys():
        # A figure from an earlier version of the sweep would pass for a current one.
        if name.endswith(f".{plot_format}"):
            (place / name).unlink()
    return place, blocking
