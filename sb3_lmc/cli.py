"""The `sb3-lmc` command: picks a subcommand and hands it the rest of the line."""

import argparse
import io
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from sb3_lmc import __version__
from sb3_lmc.common.checks import InputError, suggest

# Each target takes the remaining arguments and returns the exit status. Only the chosen one is imported.
COMMANDS = {
    "demo": ("sb3_lmc.commands.demo:main", "train a Langevin agent and compare it with baselines"),
    "certify": ("sb3_lmc.commands.certify:main", "bound how good a policy is, from an env or from a log"),
    "train": ("sb3_lmc.zoo.launcher:train", "train or tune with rl-zoo, from our configs"),
    "enjoy": ("sb3_lmc.zoo.launcher:enjoy", "watch a trained agent with rl-zoo"),
    "record-video": ("sb3_lmc.zoo.launcher:record_video", "record a video of an agent with rl-zoo"),
    "sweep": ("sb3_lmc.commands.sweeps:sweep", "run envs x agents x settings x seeds from a file"),
    "report": ("sb3_lmc.commands.sweeps:report", "tables and plots from a sweep's results"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Any error gives 2, and a user's mistake is one line."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="sb3-lmc",
        description="The exploration suite for Stable-Baselines3.",
        epilog="commands:\n" + "\n".join(f"  {name:14}{summary}" for name, (_, summary) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("command", help="see below; `sb3-lmc COMMAND --help` lists its options")
    command = parser.parse_args(words[:1] or ["--help"]).command
    if command not in COMMANDS:
        parser.error(f"unknown command {command!r}. {suggest(command, COMMANDS)}")
    # A console that is not UTF-8 must not end a command over a letter in a name.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return pkgutil.resolve_name(COMMANDS[command][0])(words[1:])
    except (InputError, OSError) as error:
        print(f"sb3-lmc {command}: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print(f"sb3-lmc {command}: the free memory ran out. Give it a smaller problem.", file=sys.stderr)
        return 2
    except Exception:
        # Python would exit with 1, which our commands use to mean "not proved" or "some runs crashed".
        traceback.print_exc()
        return 2
    except KeyboardInterrupt:
        return 130
