"""A run's folder: `train.json`, which holds all that is needed to start it again, and the files to go on from."""

import base64
import contextlib
import json
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import cloudpickle
import yaml
from huggingface_sb3 import EnvironmentName
from pydantic import BaseModel, ValidationError

from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn import latest_checkpoint
from sb3_lmc.persistence.files import atomic_write, check_format
from sb3_lmc.persistence.saving import DamagedFileError, is_whole_checkpoint, read_member

RUN_FORMAT = 2
RECORD = "train.json"


class _Stamp(BaseModel):
    format_version: int = RUN_FORMAT


class RunRecord(_Stamp):
    """The contents of `train.json`. Format 1 had only `argv` and `finished`.

    :param started_in: The folder that the run's relative paths start from, while the run is still in `folder`.
    :param settings: The run's settings, pickled, since YAML can't hold all that a Python config may.
    :param files: The text of the files in which rl-zoo describes the run, by their paths in `folder`.
    """

    argv: list[str]
    finished: bool = False
    started_in: str = ""
    folder: str = ""
    settings: str = ""
    files: dict[str, str] = {}

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        try:
            data = json.loads((folder / RECORD).read_bytes())
            check_format(folder / RECORD, _Stamp.model_validate(data).format_version, RUN_FORMAT)
            return cls.model_validate(data)
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeError, ValidationError) as error:
            raise InputError(
                f"{folder} is not a run of `sb3-lmc train`: it has no readable {RECORD}. Give the folder that "
                "`train` printed. A run that stopped before it wrote that file had done nothing, so start it anew."
            ) from error

    def write(self, folder: Path) -> None:
        """Write the record, and then each of its files that is missing or cut short."""
        texts = {RECORD: json.dumps(self.model_dump(), indent=1), **self.files}
        for name, text in texts.items():
            path, data = folder / name, text.encode(errors="surrogateescape")
            if name == RECORD or not path.is_file() or data[:-1].startswith(path.read_bytes()):
                with atomic_write(path) as file:
                    file.write(data)

    def keep_settings(self, settings: dict[str, Any]) -> None:
        self.settings = base64.b64encode(cloudpickle.dumps(settings)).decode()

    def kept_settings(self, described: Path) -> dict[str, Any]:
        """Like a checkpoint, these have to be trusted. Format 1 has them only in rl-zoo's files in `described`."""
        if self.settings:
            return pickle.loads(base64.b64decode(self.settings))
        config, args = (yaml.unsafe_load((described / name).read_bytes()) for name in ("config.yml", "args.yml"))
        # For its own algorithms, rl-zoo leaves `--env-kwargs` out of the config.
        return {"env_kwargs": args["env_kwargs"] or {}, **config}


def _numbered_runs(runs: Path, env_id: str) -> list[tuple[int, Path]]:
    pattern = re.compile(rf"{re.escape(EnvironmentName(env_id))}_(\d+)(_[0-9a-f-]{{36}})?")
    return [(int(match[1]), path) for path in runs.glob("*") if (match := pattern.fullmatch(path.name))]


def new_run(runs: Path, env_id: str) -> Path:
    """Create the next run's folder. rl-zoo only picks a name, which two runs that start together would share."""
    runs.mkdir(parents=True, exist_ok=True)
    number = max((number for number, _ in _numbered_runs(runs, env_id)), default=0)
    while True:
        number += 1
        with contextlib.suppress(FileExistsError):
            (folder := runs / f"{EnvironmentName(env_id)}_{number}").mkdir()
            return folder


def latest_run(runs: Path, env_id: str) -> Path:
    """The folder with the highest number. Runs with `--uuid` may share one, and then the last begun is meant."""
    if not (found := _numbered_runs(runs, env_id)):
        raise InputError(f"{runs} holds no run on {env_id} to resume. Give the run's folder after `--resume`.")
    # The folder of the config is made first, and nothing is added to it until a model is saved.
    return max(found, key=lambda pair: (pair[0], min(p.stat().st_mtime for p in [pair[1], *pair[1].glob("*/*")])))[1]


def run_at(path: Path) -> Path:
    """The folder that `--resume` means. A file in it will do, but not an earlier checkpoint than the one to be used."""
    if not path.is_file():
        return path
    if path.suffix == ".ckpt" and (last := latest_checkpoint(path.parent)) not in (None, path):
        raise InputError(f"A run resumes from its last checkpoint, {last}. To use {path.name}, move later ones away.")
    return path.parent


def set_aside(path: Path) -> None:
    print(f"{path} is damaged, and is kept as {path.name}.damaged.", file=sys.stderr)
    path.replace(f"{path}.damaged")


def whole_checkpoint(folder: Path) -> Path | None:
    """The last checkpoint that is not damaged."""
    while (path := latest_checkpoint(folder)) is not None and not is_whole_checkpoint(path):
        set_aside(path)
    return path


def statistics_of(model: Path) -> Path:
    """Where `--save-freq` puts the statistics of `normalize` that go with one of its models."""
    return model.with_name(model.name.replace("rl_model_", "rl_model_vecnormalize_")).with_suffix(".pkl")


def furthest_model(folder: Path, env_id: str, at_least: int) -> Path | None:
    """The whole model with the most steps, if it has `at_least`: the one from a stop, or the last of `--save-freq`."""
    periodic = sorted(folder.glob("rl_model_[0-9]*_steps.zip"), key=lambda path: -int(path.name.split("_")[2]))
    steps = {}
    for candidates in ([folder / f"{EnvironmentName(env_id)}.zip"], periodic):
        for path in filter(Path.is_file, candidates):
            with contextlib.suppress(DamagedFileError):
                steps[path] = read_member(path, "data", "")["num_timesteps"]
                break
    return max((path for path in steps if steps[path] >= at_least), key=steps.__getitem__, default=None)
