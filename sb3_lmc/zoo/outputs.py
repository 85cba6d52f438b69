"""Finds a place for a command's output where it replaces nothing. This module needs no extra."""

import itertools
from collections.abc import Callable
from pathlib import Path


def free_folder(folder: Path, stem: str, is_taken: Callable[[Path], bool]) -> Path:
    """`folder` itself, or else the first of its subfolders STEM_2, STEM_3, ... that is not taken."""
    candidates = itertools.chain([folder], (folder / f"{stem}_{number}" for number in itertools.count(2)))
    return next(path for path in candidates if not is_taken(path))
