import dataclasses
import gc
import os

import gymnasium as gym
import pytest
import torch

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # With torch and numba loaded, each full collection walks a million objects.
if "Taxi-v4" not in gym.registry:  # in Gymnasium 1.2
    gym.registry["Taxi-v4"] = dataclasses.replace(gym.spec("Taxi-v3"), id="Taxi-v4")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
