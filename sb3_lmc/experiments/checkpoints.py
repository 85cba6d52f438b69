"""The checkpoint of one run of a sweep, from which it goes on after a stop."""

import glob
import json
import pickle
import time
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sb3_lmc.experiments.inputs import Digests, changes
from sb3_lmc.experiments.store import Record
from sb3_lmc.persistence.saving import is_whole_checkpoint

# Seldom enough to cost a run little, and short runs nothing.
SECONDS = 300.0


class RunCheckpoint:
    """Holds a DQN agent with its replay and env, and what the sweep has recorded of the run.

    :param every: Steps between checkpoints. With None, they come every few minutes.
    :param footprint: Gives the versions and inputs of the run so far.
    :param add_inputs: Takes the inputs that the run had read before it was stopped.
    :ivar earlier_seconds: The CPU time that went into the checkpoint that was read.
    """

    def __init__(
        self, path: Path, every: int | None, footprint: Callable[[], Record], add_inputs: Callable[[Digests], None]
    ) -> None:
        self._path, self._every, self._footprint, self._add_inputs = path, every, footprint, add_inputs
        self._steps, self._time = 0, time.monotonic()
        self.earlier_seconds, self._started = 0.0, time.process_time()
        # What a killed process left half written.
        for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            partial.unlink(missing_ok=True)

    def _is_due(self, steps: int) -> bool:
        if self._every is None:
            return time.monotonic() - self._time >= SECONDS
        return steps // self._every > self._steps // self._every

    def write_if_due(self, model: Any, state: Callable[[], Record]) -> None:
        """Call this as a rollout begins. After a failure the run goes on, and its last checkpoint stays."""
        if not self._is_due(model.num_timesteps):
            return
        seconds = self.earlier_seconds + time.process_time() - self._started
        attributes = vars(model)
        attributes["run_state"] = pickle.dumps((state(), seconds))
        attributes["run_footprint"] = json.dumps(self._footprint())
        try:
            model.write_checkpoint(self._path)
        except (OSError, pickle.PicklingError, TypeError) as error:
            warnings.warn(f"Could not write {self._path}: {error}. The run goes on.", stacklevel=2)
        finally:
            del attributes["run_state"], attributes["run_footprint"]
        self._steps, self._time = model.num_timesteps, time.monotonic()

    def read(self, model: Any, device: str) -> tuple[Any, Record]:
        """The saved model in `model`'s env, and the saved state.

        Without a whole checkpoint, or if what the run had read has changed since, `model` and no state.
        """
        if not (self._path.is_file() and is_whole_checkpoint(self._path)):
            return model, {}
        # Loading puts the saved state into the env, so this is read by itself first.
        with zipfile.ZipFile(self._path) as archive, zipfile.ZipFile(archive.open("model.zip")) as packed:
            before = json.loads(json.loads(packed.read("data"))["run_footprint"])
        if changes([before], self._footprint()["folders"])[0]:
            return model, {}
        self._add_inputs(before["inputs"])
        saved = type(model).load_checkpoint(self._path, model.env, device)
        del vars(saved)["run_footprint"]
        saved.set_logger(model.logger)
        self._steps = saved.num_timesteps
        state, self.earlier_seconds = pickle.loads(vars(saved).pop("run_state"))
        return saved, state
