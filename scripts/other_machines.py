"""Runs the tests of the last commit as other machines would. It is too slow and too large for CI.

    python scripts/other_machines.py lowest                        # each dependency at the version that we declare
    python scripts/other_machines.py newest --python python3.14    # that Python, with the newest packages
    python scripts/other_machines.py no-symlinks                   # a clone as Git on Windows makes it, in ASCII

Other arguments go to pytest. Each case has a clone and a virtual environment of its own, of up to 8 GB.
"""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST_TOOLS = ["pytest", "hypothesis", "build", "onnx", "onnxruntime", "onnxscript", "mkdocstrings[python]"]
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def lowest_versions(pyproject: Path) -> list[str]:
    """A pin for each requirement that has a lower bound."""
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    wanted = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    bounds = filter(None, (re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", line) for line in wanted))
    # OpenCV's versions have a fourth part.
    return sorted({f"{bound[1]}=={bound[2]}{'.0' * (2 - bound[2].count('.'))}.*" for bound in bounds})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["lowest", "newest", "no-symlinks"])
    parser.add_argument("--python", default=sys.executable, help="the interpreter to test (default: this one)")
    parser.add_argument("--folder", type=Path, help="where to keep the environments, to use them again")
    options, for_pytest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).resolve() / options.case
        clone, python = folder / "clone", folder / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
        shutil.rmtree(clone, ignore_errors=True)
        plain = options.case == "no-symlinks"
        subprocess.run(["git", "clone", "-q", *["-c", "core.symlinks=false"] * plain, ROOT, clone], check=True)
        subprocess.run([options.python, "-m", "venv", folder / "venv"], check=True)
        pins = {
            "lowest": lowest_versions(clone / "pyproject.toml"),
            "newest": [],
            "no-symlinks": ["-c", "constraints-dev.txt"],
        }[options.case]
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | (
            ASCII_LOCALE if plain else {}
        )
        for command in (
            ["pip", "install", "-q", "--no-compile", "-e", ".[all]", *TEST_TOOLS, *pins],
            ["pip", "freeze"],
            ["pytest", "-q", *for_pytest],
        ):
            if status := subprocess.run([python, "-m", *command], cwd=clone, env=variables).returncode:
                return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
