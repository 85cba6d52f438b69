"""The callback that keeps a run's last few checkpoints."""

import os
import re
import warnings
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.dqn.shell.base import BaseDQN
from sb3_lmc.dqn.shell.checkpoints import SUFFIX

_NAME = re.compile(rf"checkpoint_(\d+)_steps{re.escape(SUFFIX)}")


def _checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """The callback's files in a folder with their timesteps, the earliest first."""
    return sorted((int(match[1]), path) for path in folder.glob("*") if (match := _NAME.fullmatch(path.name)))


def latest_checkpoint(folder: str | os.PathLike[str]) -> Path | None:
    """The checkpoint with the most timesteps that `ExactCheckpointCallback` wrote into `folder`, if there is one.

    :param folder: The callback's `save_path`.
    """
    found = _checkpoints(Path(folder))
    return found[-1][1] if found else None


class ExactCheckpointCallback(BaseCallback):
    """Writes `checkpoint_<timesteps>_steps.ckpt` now and then, and deletes all but the last few.

    An old checkpoint is deleted only once the new one is complete. If a write fails, training continues with a
    warning. If the write was for `request(stop=True)`, `learn` raises an error instead.

    :param save_freq: Timesteps between checkpoints, over all envs together. With None, write only on `request`.
    :param save_path: A folder for this run alone.
    :param keep: How many checkpoints to keep. The disk needs room for one more.
    :param verbose: 1 prints each path that is written.
    :ivar last_path: The last checkpoint written, or None.
    :ivar stopped: Whether a request ended the last `learn` call early.
    """

    model: BaseDQN

    def __init__(
        self, save_freq: int | None, save_path: str | os.PathLike[str], keep: int = 2, verbose: int = 0
    ) -> None:
        super().__init__(verbose)
        self.save_freq = None if save_freq is None else integer("save_freq", save_freq, at_least=1)
        self.save_path = Path(save_path)
        self.keep = integer("keep", keep, at_least=1)
        self.last_path: Path | None = None
        self.stopped = False
        self._requested = self._stop_requested = False
        self._saved_at = 0

    def request(self, stop: bool = False) -> None:
        """Ask for a checkpoint soon, and with `stop` end `learn` there. A signal handler may call this.

        :param stop: Whether `learn` should return once it is written.
        """
        self._requested, self._stop_requested = True, stop or self._stop_requested

    def _init_callback(self) -> None:
        if not isinstance(self.model, BaseDQN):
            raise InputError(
                f"Exact checkpoints need one of sb3_lmc's DQN agents, not {type(self.model).__name__}. "
                "Use SB3's `CheckpointCallback`."
            )
        self.save_path.mkdir(parents=True, exist_ok=True)
        self._saved_at, self.stopped = self.model.num_timesteps, False
        if later := [path for steps, path in _checkpoints(self.save_path) if steps > self._saved_at]:
            raise InputError(
                f"{later[-1]} is ahead of this run, which is at step {self._saved_at:,}. Resume from it with "
                "`load_checkpoint` and `reset_num_timesteps=False`, move it away, or choose another folder."
            )
        # What a killed process left half written.
        for partial in self.save_path.glob(f".checkpoint_*_steps{SUFFIX}.*.partial"):
            partial.unlink()

    def _on_step(self) -> bool:
        # A run that has taken all its steps finishes instead: no timesteps would remain to resume it with.
        self.stopped = self._stop_requested and self.model.remaining_timesteps > 0
        return not self.stopped

    def _on_rollout_start(self) -> None:
        if not self._stop_requested:
            self._save_if_due()

    def _on_training_end(self) -> None:
        self._requested, self._stop_requested = self._requested or self._stop_requested, False
        self._save_if_due()

    def _write(self, path: Path) -> None:
        self.model.write_checkpoint(path)

    def _save_if_due(self) -> None:
        now = self.model.num_timesteps
        if not (self._requested or (self.save_freq and now // self.save_freq > self._saved_at // self.save_freq)):
            return
        self._requested, self._saved_at = False, now
        path = self.save_path / f"checkpoint_{now}_steps{SUFFIX}"
        try:
            self._write(path)
        except OSError as error:
            message = f"Could not write {path}: {error}. The last checkpoint is {latest_checkpoint(self.save_path)}."
            if self.stopped:
                raise OSError(message) from error
            warnings.warn(f"{message} Training goes on.", stacklevel=2)
            return
        self.last_path = path
        for _, old in _checkpoints(self.save_path)[: -self.keep]:
            old.unlink()
        if self.verbose >= 1:
            print(f"Saved a checkpoint to {path}")
