"""`sb3-lmc demo --minigrid` and `--control`: the explore preset, with a GIF of what it has learned."""

import importlib
from pathlib import Path
from typing import Any

import gymnasium as gym
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_lmc.common.checks import known_names, require_extra
from sb3_lmc.dqn import ULMCDQN
from sb3_lmc.persistence.files import atomic_write

_EPISODES, _LONGEST_FILM = 16, 240


def _write_gif(model: ULMCDQN, env: gym.Env, seed: int, path: Path) -> None:
    from PIL import Image

    frames: list[Any] = []
    observation, _ = env.reset(seed=seed)
    for _ in range(_LONGEST_FILM):
        frames.append(env.render())
        observation, _, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
        if terminated or truncated:
            frames.append(env.render())
            observation, _ = env.reset()
    first, *rest = map(Image.fromarray, frames)
    with atomic_write(path) as file:
        first.save(
            file, "GIF", save_all=True, append_images=rest, duration=1000 // env.metadata.get("render_fps", 30), loop=0
        )


def minigrid(env_id: str, steps: int, seed: int, out: Path) -> None:
    require_extra("minigrid", "minigrid", "PIL")
    from minigrid.wrappers import ImgObsWrapper

    known_names("MiniGrid env", [env_id], (name for name in gym.registry if name.startswith("MiniGrid-")))
    _run(env_id, ImgObsWrapper, steps, seed, out)


def control(env_id: str, steps: int, seed: int, out: Path) -> None:
    if env_id.startswith("dm_control/"):
        require_extra("control", "shimmy", "dm_control")
        importlib.import_module("shimmy")
    known_names("env", [env_id], gym.registry)
    require_extra("control", "pygame", *["mujoco"] * ("mujoco" in str(gym.spec(env_id).entry_point)))
    _run(env_id, gym.wrappers.FlattenObservation, steps, seed, out)


def _run(env_id: str, wrapper: Any, steps: int, seed: int, out: Path) -> None:
    filmed = wrapper(gym.make(env_id, render_mode="rgb_array"))
    filmed.reset(seed=seed)
    filmed.render()  # A machine that can't draw says so now, and not after training.
    out.mkdir(parents=True, exist_ok=True)
    fresh = seed + 2**20  # layouts that training has not seen

    def make_envs(first_seed: int) -> Any:
        return make_vec_env(env_id, 8, seed=first_seed, wrapper_class=wrapper)

    def score() -> str:
        return f"{evaluate_policy(model, make_envs(fresh), _EPISODES)[0]:.2f}"

    model, console = ULMCDQN("MlpPolicy", make_envs(seed), preset="explore", seed=seed), Console()
    table = Table("Agent", "Mean return", title=env_id)
    table.add_row("Untrained network", score())
    with Progress(console=console) as progress:
        task = progress.add_task('preset="explore"', total=steps)
        model.learn(steps, lambda *_: progress.update(task, completed=model.num_timesteps) or True)  # type: ignore[func-returns-value]
    table.add_row(f"After {steps:,} steps", score())
    model.save(out / "model.zip")
    _write_gif(model, filmed, fresh, out / "episodes.gif")
    console.print(table)
    print(f"Saved {out / 'model.zip'} and {out / 'episodes.gif'}")
