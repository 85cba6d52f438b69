import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest


class ProbeSweep:
    """A sweep file over the env of probe_env.py, which lies beside it as a user's module would."""

    def __init__(self, folder):
        self.control = folder / "control"
        self.control.mkdir()
        shutil.copy(Path(__file__).with_name("probe_env.py"), folder)
        self.file = folder / "sweep.yml"
        self.write()

    def write(self, **changes):
        params = {"learning_starts": 10, "train_freq": 10, "buffer_size": 100, "learning_rate": 0.01}
        self.contents = {
            "imports": ["probe_env"],
            "envs": [{"id": "Probe-v0", "kwargs": {"control": str(self.control)}}],
            "agents": {"DQN": {"algo": "dqn", "params": params}},
            "seeds": 4,
            "timesteps": 60,
            "eval_freq": 20,
            "n_eval_episodes": 2,
            **changes,
        }
        self.file.write_text(json.dumps(self.contents))

    def starts(self):
        """The seeds of the runs that have started since the last call of `forget`."""
        log = self.control / "starts"
        return sorted(map(int, log.read_text().split())) if log.exists() else []

    def forget(self):
        (self.control / "starts").unlink(missing_ok=True)

    @staticmethod
    def results(out):
        """Every stored run, but for what describes the process that made it."""
        blank = dict.fromkeys(("cpu_seconds", "versions", "inputs"))
        return {path.name: json.loads(path.read_text()) | blank for path in Path(out).glob("runs/*.json")}


@pytest.fixture
def probe(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "probe_env", raising=False)
    yield ProbeSweep(tmp_path)
    gym.registry.pop("Probe-v0", None)
