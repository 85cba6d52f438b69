"""`sb3-lmc train`, `enjoy` and `record-video`: rl-zoo's own programs, with our algorithms and earlier errors."""

import argparse
import contextlib
import functools
import importlib
import itertools
import runpy
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sb3_lmc.common.checks import require_extra
from sb3_lmc.zoo.outputs import free_folder
from sb3_lmc.zoo.patches import around, swapped


@contextlib.contextmanager
def _in_rl_zoo() -> Iterator[None]:
    """rl-zoo knows our algorithms for as long as this lasts."""
    require_extra("zoo", "rl_zoo3", "requests")
    from sb3_lmc.persistence.generators import generators_kept
    from sb3_lmc.zoo.hooks import installed

    with installed(), generators_kept():
        yield


def train(argv: Sequence[str]) -> int:
    """Run rl-zoo's `train`. After a signal, the exit status is 128 plus its number."""
    with _in_rl_zoo():
        from sb3_lmc.zoo.command_line import parsed_by
        from sb3_lmc.zoo.resuming import ResumableManager
        from sb3_lmc.zoo.session import RunHasFinished, Session

        session, program = Session(argv), importlib.import_module("rl_zoo3.train")
        manager = functools.partial(ResumableManager, session)
        try:
            with parsed_by("train", session.parse), swapped(program, ExperimentManager=manager), session.cleanup:
                program.train()
        except RunHasFinished as folder:
            print(f"{folder} has finished. To train it further, use `--trained-agent`.")
    return session.exit_status


def enjoy(argv: Sequence[str]) -> int:
    """Run rl-zoo's `enjoy` on a model under `logs`, or under `--folder`."""
    with _in_rl_zoo():
        return _play("enjoy", argv)


def record_video(argv: Sequence[str]) -> int:
    """Run rl-zoo's `record_video` in the same way."""
    with _in_rl_zoo():
        return _play("record-video", argv)


def _play(command: str, argv: Sequence[str]) -> int:
    from rl_zoo3 import utils

    from sb3_lmc.zoo.command_line import check_names, parsed_by
    from sb3_lmc.zoo.hooks import play_deterministically
    from sb3_lmc.zoo.masks import with_masks
    from sb3_lmc.zoo.unused_flags import check_playing_flags, given_flags

    envs, parsed = [], []

    def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
        parser.set_defaults(folder="logs")
        if command != "enjoy":
            parser.add_argument("--gym-packages", nargs="+", action="extend", default=[], help="modules with envs")
        check_names(args := parser.parse_args(argv))
        check_playing_flags(given_flags(parser, argv))
        if getattr(args, "reward_log", ""):
            args.reward_log = str(free_folder(Path(args.reward_log), "enjoy", lambda f: any(f.glob("*monitor.csv"))))
            print(f"Logging the episodes in {args.reward_log}")
        parsed.append(args)
        return play_deterministically(args)

    def find_model(original: Callable[..., Any], *args: Any) -> tuple[str, str, str]:
        prefix, model, run = _find_model(original, *args)
        if command == "record-video":
            prefix = _free_prefix(prefix, Path(parsed[0].output_folder or Path(run, "videos")), parsed[0].n_timesteps)
        return prefix, model, run

    def keep_env(original: Callable[..., Any], env_id: str, *args: Any, **kwargs: Any) -> Any:
        envs.append(original(env_id, *args, **kwargs))
        return envs[-1]

    def load(algorithm: Any, *args: Any, **kwargs: Any) -> Any:
        return with_masks(algorithm.load(*args, **kwargs), envs[-1])

    hooks: dict[str, Any] = {
        "ALGOS": {name: types.SimpleNamespace(load=functools.partial(load, cls)) for name, cls in utils.ALGOS.items()},
        "create_test_env": around(utils.create_test_env, keep_env),
        "get_model_path": around(utils.get_model_path, find_model),
    }
    # `enjoy` has imported these names already, and `record_video` is a script that imports them as it runs.
    owner = importlib.import_module("rl_zoo3.enjoy") if command == "enjoy" else utils
    with parsed_by(command, parse), swapped(owner, **hooks):
        if command == "enjoy":
            owner.enjoy()
        else:
            runpy.run_module("rl_zoo3.record_video", run_name="__main__")
    return 0


def _free_prefix(prefix: str, folder: Path, steps: int) -> str:
    """The start of a video's name, numbered if SB3's recorder would otherwise replace an earlier video."""
    prefixes = itertools.chain([prefix], (f"{prefix}-{number}" for number in itertools.count(2)))
    return next(name for name in prefixes if not (folder / f"{name}-step-0-to-step-{steps}.mp4").exists())


def _find_model(original: Callable[..., Any], exp_id: int, folder: str, algo: str, env_name: Any, *which: Any) -> Any:
    try:
        return original(exp_id, folder, algo, env_name, *which)
    except (AssertionError, ValueError) as error:
        advice = (
            f"Train one with `sb3-lmc train --algo {algo} --env {env_name.gym_id}`, "
            f"or give `--folder` if it is not in {folder!r}."
        )
        # The latest run may still be going, or have failed.
        runs = (path.parent.name.removeprefix(f"{env_name}_") for path in Path(folder, algo).glob(f"*/{env_name}.zip"))
        if numbers := [int(run) for run in runs if run.isdigit()]:
            advice = f"The latest final model is at `--exp-id {max(numbers)}`."
        # rl-zoo tries to download a model after either of those two errors, but not after this one.
        raise FileNotFoundError(f"There is no trained model: {error}. {advice}") from error
