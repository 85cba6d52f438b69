"""One call of `sb3-lmc train`: its flags, the run that it resumes, and the signal that stopped it."""

import argparse
import contextlib
import secrets
from collections.abc import Sequence
from pathlib import Path

from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.zoo import configs
from sb3_lmc.zoo.command_line import check_names
from sb3_lmc.zoo.run_record import RunRecord, furthest_model, latest_run, run_at, whole_checkpoint
from sb3_lmc.zoo.unused_flags import check_training_flags, given_flags
from sb3_lmc.zoo.values import plain

# These are fixed when a run starts, and resuming it cannot change them.
_SETTLED = (
    *("algo", "env", "seed", "n_timesteps", "hyperparams", "env_kwargs", "conf_file"),
    *("optimize_hyperparameters", "eval_episodes", "trained_agent", "trial_id"),
)


class RunHasFinished(Exception):
    """Ends rl-zoo's program when there is nothing left to resume."""


class Session:
    """What `train` knows beyond rl-zoo's own arguments.

    :ivar folder: The run that is resumed, or None for a new one.
    :ivar checkpoint: The exact checkpoint that it goes on from. Without one, `model` is its last saved model, and
        without that it starts again.
    """

    def __init__(self, argv: Sequence[str]):
        self.record = RunRecord(argv=list(argv))
        self.folder: Path | None = None
        self.checkpoint: Path | None = None
        self.model: Path | None = None
        self.exit_status = 0
        self.cleanup = contextlib.ExitStack()

    def parse(self, parser: argparse.ArgumentParser) -> argparse.Namespace:
        """Add our flags to rl-zoo's parser, and read the command line."""
        add = parser.add_argument_group("options that sb3-lmc adds").add_argument
        add(
            "--resume",
            nargs="?",
            const="",
            metavar="RUN",
            help="continue a stopped run (default: the latest on this env)",
        )
        add("--checkpoint-freq", metavar="N", help="for our DQN agents, also write a checkpoint every N steps")
        add("--keep-checkpoints", default=2, metavar="K", help="how many checkpoints to keep (default: 2)")
        args, given = parser.parse_args(self.record.argv), given_flags(parser, self.record.argv)
        if args.resume is not None:
            args = self._resume(parser, args)
        if args.trained_agent and not (args.trained_agent.endswith(".zip") and Path(args.trained_agent).is_file()):
            raise InputError(
                f"There is no model's .zip file at {args.trained_agent}. For a checkpoint, use `--resume`."
            )
        check_names(args)
        check_training_flags(args, given)
        if args.hyperparams:
            # rl-zoo hands `args` to `--track` and writes them to args.yml, so they must hold values and not words.
            configs.check_setting_names(args.algo, args.hyperparams)
            args.hyperparams = configs.typed(args.algo, args.hyperparams)
        # rl-zoo would draw it from the global generator, which we put back: the next run would get the same one.
        args.seed = secrets.randbelow(2**32 - 1) if args.seed < 0 else args.seed
        return args

    def _resume(self, parser: argparse.ArgumentParser, asked: argparse.Namespace) -> argparse.Namespace:
        if asked.optimize_hyperparameters:
            raise InputError(
                "A search has no `--resume`. It goes on when given the same `--storage` and `--study-name`."
            )
        folder = (
            run_at(Path(asked.resume)) if asked.resume else latest_run(Path(asked.log_folder, asked.algo), asked.env)
        )
        added, self.record = self.record.argv, RunRecord.read(folder)
        if self.record.finished:
            raise RunHasFinished(folder)
        before, args = parser.parse_args(self.record.argv), parser.parse_args([*self.record.argv, *added])
        args.seed = before.seed if args.seed < 0 else args.seed
        for name in _SETTLED:
            was, now = getattr(before, name), getattr(args, name)
            if now != was and plain(now) != plain(was):
                raise InputError(f"This run has {name}={was!r}, and `--resume` can't change it. Leave it out.")
        start = Path(self.record.started_in)
        if self.record.folder == str(folder.resolve()) and start.is_dir() and not start.samefile("."):
            folder = folder.resolve()
            self.cleanup.enter_context(contextlib.chdir(start))

        # What a killed process left half written.
        for partial in folder.rglob(".*.partial"):
            partial.unlink()
        self.folder, self.checkpoint = folder, whole_checkpoint(folder)
        if self.checkpoint is None:
            # Up to about its first regular checkpoint, starting a run again costs little, and is exact.
            every = integer("--checkpoint-freq", before.checkpoint_freq or 0)
            self.model = furthest_model(folder, args.env, at_least=2 * every)
        # The run's settings hold these.
        args.hyperparams = args.env_kwargs = None
        if self.model is not None:
            args.trained_agent = str(self.model)
        elif self.checkpoint is not None and not Path(args.trained_agent).is_file():
            args.trained_agent = ""
        return args
