import re
from pathlib import Path

import gymnasium as gym
from matplotlib.image import imread
from PIL import Image
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_lmc import ULMCDQN
from sb3_lmc.cli import main


def test_the_demo_saves_a_model_that_beats_its_controls(capsys, monkeypatch):
    monkeypatch.setattr("sb3_lmc.commands.demo.EPISODES", 80)
    assert main(["demo", "--n", "20"]) == 0
    scores = [float(score) for score in re.findall(r"(\d+\.\d\d) +│$", capsys.readouterr().out, re.MULTILINE)]
    assert len(scores) == 5
    assert scores[0] == 10
    assert max(scores[1:]) < 0.1
    env = Monitor(gym.make("sb3_lmc/ShuffledChain-v0", n=20))
    assert evaluate_policy(ULMCDQN.load("sb3_lmc_demo/model.zip"), env, 1)[0] == 10
    assert imread("sb3_lmc_demo/returns.png").std() > 0


def test_a_second_demo_gets_a_folder_of_its_own(monkeypatch):
    monkeypatch.setattr("sb3_lmc.commands.demo.EPISODES", 1)
    Path("model.zip").write_text("mine")
    assert main(["demo", "--n", "2", "--out", "."]) == 0
    assert Path("model.zip").read_text() == "mine"
    assert sorted(path.name for path in Path("run_2").iterdir()) == ["model.zip", "returns.png"]


def test_a_bad_option_is_one_line(capsys):
    assert main(["demo", "--n", "1000"]) == 2
    assert "--n" in capsys.readouterr().err


def test_the_control_demo_writes_a_film(capsys, monkeypatch):
    monkeypatch.setattr("sb3_lmc.commands.filmed_demo._LONGEST_FILM", 5)
    monkeypatch.setattr("sb3_lmc.commands.filmed_demo._EPISODES", 1)
    assert main(["demo", "--control", "Pendulum-v1", "--steps", "64"]) == 0
    assert ULMCDQN.load("sb3_lmc_demo/model.zip").action_bins == 3
    with Image.open("sb3_lmc_demo/episodes.gif") as film:
        assert film.n_frames == 5
    assert main(["demo", "--control", "Pendulun-v1"]) == 2 and "Pendulum-v1" in capsys.readouterr().err


def test_the_minigrid_demo_writes_a_film(capsys, monkeypatch):
    monkeypatch.setattr("sb3_lmc.commands.filmed_demo._LONGEST_FILM", 12)
    assert main(["demo", "--minigrid", "MiniGrid-Empty-5x5-v0", "--steps", "4000"]) == 0
    before, after = map(float, re.findall(r"(\d\.\d\d) +│$", capsys.readouterr().out, re.MULTILINE))
    assert after > 0.8 > before
    with Image.open("sb3_lmc_demo/episodes.gif") as film:
        assert film.n_frames > 4
    assert main(["demo", "--minigrid", "DoorKey"]) == main(["demo", "--steps", "5"]) == 2
