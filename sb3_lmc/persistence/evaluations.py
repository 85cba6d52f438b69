"""Keeps the best model and the log of SB3's `EvalCallback` when a run goes on in the same folder."""

import contextlib
import filecmp
import itertools
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, EventCallback

from sb3_lmc.persistence.files import atomic_write
from sb3_lmc.persistence.saving import DamagedFileError, read_member


def resume_evaluations(callback: BaseCallback | None, timesteps: int) -> None:
    """Let each new `EvalCallback` within `callback` take up the files of a run that is at `timesteps`.

    By itself it would start an empty log, and save the first model that it evaluates as the best.
    """
    if isinstance(callback, EvalCallback):
        if not callback.n_calls:
            _keep_best_model(callback, timesteps, _restore_log(callback, timesteps))
    elif isinstance(callback, CallbackList | EventCallback):
        for inner in callback.callbacks if isinstance(callback, CallbackList) else [callback.callback]:
            resume_evaluations(inner, timesteps)


def _restore_log(callback: EvalCallback, timesteps: int) -> dict[int, float]:
    """Take up the evaluations until `timesteps`, and return the score at each step of the whole log."""
    path = Path(f"{callback.log_path}.npz")
    if callback.log_path is None or not path.is_file():
        return {}
    if not zipfile.is_zipfile(path):
        print(f"{path} was cut short, and starts again at step {timesteps:,}.", file=sys.stderr)
        path.unlink()
        return {}
    with np.load(path) as log:
        if log["results"].shape[1] != callback.n_eval_episodes:
            # SB3 could not write rows of two lengths into one array.
            _keep_copy(path, f"evaluations_{log['timesteps'][-1]}_steps")
            return {}
        kept = int((log["timesteps"] <= timesteps).sum())
        callback.evaluations_timesteps = log["timesteps"][:kept].tolist()
        callback.evaluations_results = log["results"][:kept].tolist()
        callback.evaluations_length = log["ep_lengths"][:kept].tolist()
        callback.evaluations_successes = log["successes"][:kept].tolist() if "successes" in log else []
        callback.best_mean_reward = float(log["results"][:kept].mean(axis=1).max(initial=-np.inf))
        return dict(zip(log["timesteps"].tolist(), log["results"].mean(axis=1).tolist(), strict=True))


def _keep_best_model(callback: EvalCallback, timesteps: int, scores: dict[int, float]) -> None:
    """Only a better model may replace the best one. It is also backed up, unless the resumed log has its score."""
    path = Path(callback.best_model_save_path or "", "best_model.zip")
    if callback.best_model_save_path is not None and path.is_file():
        with contextlib.suppress(DamagedFileError):
            steps = (read_member(path, "data", "") or {}).get("num_timesteps", 0)
            callback.best_mean_reward = max(callback.best_mean_reward, scores.get(steps, -np.inf))
            if steps not in scores or steps > timesteps:
                _keep_copy(path, f"best_model_{steps}_steps")


def _keep_copy(path: Path, stem: str) -> None:
    for ending in itertools.chain([""], (f"_{number}" for number in itertools.count(2))):
        copy = path.parent / "before_resuming" / f"{stem}{ending}{path.suffix}"
        if not copy.exists():
            with path.open("rb") as source, atomic_write(copy) as file:
                shutil.copyfileobj(source, file)
            print(f"The resumed run may replace {path}, so a copy is kept as {copy}.", file=sys.stderr)
        if filecmp.cmp(path, copy, shallow=False):
            return
