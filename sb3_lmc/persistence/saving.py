"""SB3's `save` and `load`, made atomic, versioned and checked."""

import inspect
import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_lmc.common.checks import InputError, known_names
from sb3_lmc.common.memory import require_memory
from sb3_lmc.persistence.files import atomic_write, check_format

MODEL_FORMAT = 3
PathOrFile = str | os.PathLike[str] | io.BufferedIOBase


class DamagedFileError(InputError):
    """An archive is cut short, or fails its checksums."""


@contextmanager
def open_for_saving(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Open `path` for an atomic write, adding `suffix` to a bare name as SB3 does. An open file passes through."""
    if isinstance(path, str | os.PathLike):
        with atomic_write(path if Path(path).suffix else f"{path}{suffix}") as file:
            yield file
    else:
        yield path


def find_saved(path: PathOrFile, suffix: str) -> Any:
    """The file that `open_for_saving` wrote for this `path`."""
    if not isinstance(path, str | os.PathLike):
        return path
    for candidate in (Path(path), Path(f"{path}{suffix}")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no file {path} or {path}{suffix}. Give the path that it was saved to.")


def setting_names(algorithm: type[BaseAlgorithm]) -> set[str]:
    """The keyword arguments of an algorithm, with those that its `**kwargs` pass on to a base class."""
    names: set[str] = set()
    for base in algorithm.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
            # A constructor that only collects `**unknown` to refuse them passes nothing on.
            if all(p.kind is not p.VAR_KEYWORD or p.name == "unknown" for p in parameters):
                break
    return {name for name in names if not name.startswith("_")}


def stamp_of(model: BaseAlgorithm) -> dict[str, Any]:
    """What a file says of itself: its format, and the model's class with its bases."""
    bases = [base for base in type(model).__mro__ if issubclass(base, BaseAlgorithm)]
    names = [base.__name__ for base in bases if not base.__module__.startswith("stable_baselines3.")]
    return {"format_version": MODEL_FORMAT, "classes": names}


def check_stamp(algorithm: type, source: Any, stamp: dict[str, Any], supported: int, loader: str = "load") -> None:
    """Refuse a file from a later release, or of another agent. A subclass may load what its sb3_lmc base saved."""
    check_format(source, stamp["format_version"], supported)
    ours = next(base for base in algorithm.__mro__ if base.__module__.startswith("sb3_lmc."))
    if ours.__name__ not in stamp["classes"]:
        saved, verb = stamp["classes"][0], "Load it with" if loader == "load" else "Use"
        raise InputError(f"{source} holds a {saved}, not a {algorithm.__name__}. {verb} `{saved}.{loader}`.")


def read_member(source: Any, name: str, problem: str) -> Any:
    """A zip archive's JSON member, or None if it has none, once every member has matched its checksum.

    :param problem: The message for a damaged archive, which must never reach the unpickler.
    """
    try:
        with zipfile.ZipFile(source) as archive:
            # Parsed JSON takes a few times the room of its text.
            unpacked = sum(member.file_size * (4 if member.filename == name else 1) for member in archive.infolist())
            require_memory(unpacked, f"Loading {source}", "Free some, or load it on a larger machine")
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            return json.loads(archive.read(name)) if name in archive.namelist() else None
    except (PermissionError, InputError):
        raise
    except Exception as error:  # Damage to the archive's directory can raise almost anything.
        raise DamagedFileError(problem) from error


def is_whole_checkpoint(path: Path) -> bool:
    """A checkpoint that is cut short can pass for the model inside it, which has no header."""
    try:
        return read_member(path, "checkpoint.json", "") is not None
    except DamagedFileError:
        return False


def checked_model(algorithm: type[BaseAlgorithm], path: PathOrFile, settings: Iterable[str] = ()) -> Any:
    """The file at `path`, if it is whole and `algorithm` can load it with these settings."""
    known_names(f"{algorithm.__name__} setting", settings, setting_names(algorithm))
    source = find_saved(path, ".zip")
    problem = (
        f"{source} is not an sb3_lmc model, or is damaged. Give the .zip file that `model.save` wrote. A model of "
        "SB3's own loads with its own class, and a DQN agent takes the weights of SB3's DQN by `set_parameters`."
    )
    data = read_member(source, "data", problem)
    if not isinstance(data, dict) or "sb3_lmc_stamp" not in data:
        raise InputError(problem)
    check_stamp(algorithm, source, data["sb3_lmc_stamp"], MODEL_FORMAT)
    return source


def saved_parameters(path: PathOrFile, device: Any) -> dict[str, Any]:
    """The state dicts in a whole model file, of ours or of SB3's."""
    source = find_saved(path, ".zip")
    data = read_member(source, "data", f"{source} is not a saved model, or is damaged.")
    if isinstance(data, dict) and "sb3_lmc_stamp" in data:
        check_format(source, data["sb3_lmc_stamp"]["format_version"], MODEL_FORMAT)
    return load_from_zip_file(source, device=device, load_data=False)[1]


class SavedAlgorithm(BaseAlgorithm):
    """A base for agents whose files survive a failed save, and say which agent and format they hold."""

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model as SB3 does. If that fails, an earlier file at `path` stays whole.

        :param path: A path, to which ".zip" is added if it has no suffix, or an open file.
        :param exclude: Attributes to leave out, besides the usual ones.
        :param include: Attributes to store that are usually left out.
        """
        self.sb3_lmc_stamp = stamp_of(self)
        with open_for_saving(path, ".zip") as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: Any = None,
        device: Any = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model as SB3 does. This unpickles, so load only files that you trust.

        :param path: What `save` was given.
        :param env: The env to go on training in. Predicting needs none.
        :param device: The torch device.
        :param custom_objects: Values to use in place of saved attributes, which are then not unpickled.
        :param print_system_info: Print the versions that saved the model, and the present ones.
        :param force_reset: Reset `env` before training goes on.
        :param kwargs: Settings that replace the saved ones.
        """
        source = checked_model(cls, path, kwargs)
        try:
            return super().load(source, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        except KeyError as error:
            # SB3 takes any ValueError from `set_parameters` for an old DQN file, and fails in trying to mend it.
            if isinstance(error.__context__, InputError):
                raise error.__context__ from None
            raise
