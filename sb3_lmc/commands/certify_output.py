"""The folder that `sb3-lmc certify` writes to, in which nothing is ever replaced."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from sb3_lmc.common.checks import InputError

CERTIFICATE = "certificate.json"


def _new_folder(parent: Path, name: str) -> Path:
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"{name}_{number}").mkdir()
            break
    return folder


class Output:
    """Where one run's files go. A folder that already has one of them is refused before any work is done.

    :param folder: The user's choice, or None for a new one under `certificates/`.
    :param subject: What to name a new folder after.
    :param files: All that the run may write, besides its certificate.
    """

    def __init__(self, folder: Path | None, subject: str, files: Sequence[str]) -> None:
        self._folder, self._name, self._files = folder, re.sub(r"[^\w-]", "_", subject), (CERTIFICATE, *files)
        self._parent = folder or Path("certificates")
        if taken := self._taken():
            raise InputError(f"{taken} exists, and would be overwritten. Give --out another folder, or leave it out.")

    def _taken(self) -> Path | None:
        paths = [self._folder / name for name in self._files] if self._folder else []
        return next(filter(os.path.lexists, paths), None)

    def prepare(self) -> None:
        """Make sure that there is a place to write to, so that a bad path costs no work."""
        self._parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self._parent, os.W_OK):
            raise InputError(f"{self._parent} can't be written to. Give --out another folder.")

    def claim(self) -> Path:
        """The folder to write to now. If another run has taken the user's meanwhile, it is a new one inside that."""
        self.prepare()
        if self._folder and not self._taken():
            with contextlib.suppress(FileExistsError):
                (self._folder / CERTIFICATE).touch(exist_ok=False)
                return self._folder
        return _new_folder(self._parent, self._name)
