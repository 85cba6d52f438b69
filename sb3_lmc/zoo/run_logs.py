"""Keeps the logs of a resumed run as those of one run: each episode and evaluation once, and in order."""

import json
import pickle
import sys
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_lmc.dqn import ExactCheckpointCallback
from sb3_lmc.persistence.callback_state import RestoreCallbacks, save_callbacks
from sb3_lmc.persistence.evaluations import resume_evaluations

_EVALUATIONS = "evaluations.npz"


def _monitor_files(folder: Path, n_envs: int) -> list[Path]:
    return [folder / f"{index}.monitor.csv" for index in range(n_envs)]


class RunCheckpoints(ExactCheckpointCallback):
    """Checkpoints that also hold the run's logs and its other callbacks. A full disk may cut the logs' files short."""

    others: Sequence[BaseCallback] = ()

    def _write(self, path: Path) -> None:
        files = [*_monitor_files(self.save_path, self.model.n_envs), self.save_path / _EVALUATIONS]
        logs = {file.name: file.read_bytes() for file in files if file.is_file()}
        vars(self.model)["run_state"] = pickle.dumps({"logs": logs, "callbacks": save_callbacks(self.others)})
        try:
            super()._write(path)
        finally:
            del vars(self.model)["run_state"]

    def _on_training_end(self) -> None:
        try:
            super()._on_training_end()
        except OSError as error:
            # A disk that is too full for the replay may have room for the model, which is saved next.
            print(error, file=sys.stderr)


def restore_logs(model: Any, folder: Path, callbacks: Sequence[BaseCallback], columns: Sequence[str]) -> list[Any]:
    """Put the logs back to where `model` is, and return any callback that must be added for the others to go on.

    :param columns: What the monitors write beyond the usual.
    """
    state = pickle.loads(vars(model).pop("run_state")) if "run_state" in vars(model) else {"logs": {}}
    for name, data in state["logs"].items():
        # A whole log of evaluations may go on past the checkpoint, and then holds the best model's score.
        if not (name == _EVALUATIONS and zipfile.is_zipfile(folder / name)):
            # In place, since the monitors have their files open. The checkpoint keeps a copy.
            (folder / name).write_bytes(data)
    for kind, attributes in state.get("callbacks", ()):
        if kind == EvalCallback.__name__:
            del attributes["best_mean_reward"]
    # A checkpoint of the first release holds only the files' lengths.
    sizes = dict(enumerate(vars(model).pop("monitor_bytes", [])))
    for index, file in enumerate(_monitor_files(folder, model.n_envs)):
        if file.is_file():
            # `load_results` sorts by time, so a clock that started again would shuffle the learning curve.
            started = _mend_monitor(file, sizes.get(index), columns)
            model.env.env_method("set_wrapper_attr", "t_start", started, indices=index)
    for callback in callbacks:
        resume_evaluations(callback, model.num_timesteps)
        callback.n_calls = model.num_timesteps // model.n_envs
    return [RestoreCallbacks(callbacks, state["callbacks"])] if "callbacks" in state else []


def _mend_monitor(file: Path, size: int | None, columns: Sequence[str]) -> float:
    """Cut a monitor's file to its whole lines within `size` bytes, and return when its clock started."""
    with file.open("r+b") as stream:
        data = stream.read(size or -1)
        data = data[: data.rfind(b"\n") + 1]
        if data.count(b"\n") < 2:
            data = f"#{json.dumps({'t_start': time.time()})}\n{','.join(['r', 'l', 't', *columns])}\n".encode()
            stream.seek(0)
            stream.write(data)
        stream.truncate(len(data))
    return json.loads(data[1 : data.index(b"\n")])["t_start"]
