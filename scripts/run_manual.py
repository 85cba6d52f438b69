"""Runs every code block of the manual, commands included, as a reader would. It is too slow for CI.

    python scripts/run_manual.py                                     # every page
    python scripts/run_manual.py docs/tutorials/comparing-agents.md  # some of them

Each page starts in a fresh copy of the repository. Its `python` blocks are one program, and its `sh` blocks run a
line at a time. A block whose first line is a comment such as `# vault.py` or `# chain.yml` is saved under that name.
`tests/test_docs.py` runs the pages in the same way, but for their commands.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_INSTALLS = re.compile(r"(python -m )?pip |make ")


class Block(NamedTuple):
    language: str
    text: str
    line: int

    @property
    def file_name(self) -> str | None:
        found = re.match(r"# (\w+\.(?:py|yml))\n", self.text)
        return found[1] if found else None

    @property
    def commands(self) -> list[str]:
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in ("sh", "bash") else []
        return [line for line in (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines) if line]


def blocks(page: Path) -> list[Block]:
    text = page.read_text(encoding="utf-8")
    return [Block(found[1], found[2], text.count("\n", 0, found.start(2))) for found in _FENCE.finditer(text)]


def prose(page: Path) -> str:
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def run_page(page: Path, run_command: Callable[[str], None] | None = None) -> None:
    """Run a page's blocks in order, in the current folder, which must be on `sys.path`."""
    names = {"__name__": "__main__"}
    for block in blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.text, encoding="utf-8")
            sys.path_importer_cache.pop(str(Path.cwd()), None)
        elif block.language == "python":
            exec(compile("\n" * block.line + block.text, str(page), "exec"), names)
        elif run_command:
            for command in block.commands:
                run_command(command)


def _stop(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    process.wait()


def _run_here(page: Path, limit: float, install: bool) -> None:
    with contextlib.ExitStack() as running:

        def run_command(command: str) -> None:
            if _INSTALLS.match(command) and not install:
                print(f"[skipped without --install] {command}", flush=True)
                return
            print(f"$ {command}", flush=True)
            # With `exec` a lone command gets the signal itself, and is waited for while it writes its checkpoint.
            line = command.removesuffix("&") if "&&" in command else "exec " + command.removesuffix("&")
            process = subprocess.Popen(["bash", "-c", line], start_new_session=True)
            running.callback(lambda: process.poll() is None and _stop(process))
            if command.endswith("&"):
                return
            try:
                if process.wait(None if _INSTALLS.match(command) else limit):
                    sys.exit(f"[exit status {process.returncode}] {command}")
            except subprocess.TimeoutExpired:
                _stop(process)
                print(f"[stopped, still running after {limit:g} s] {command}", flush=True)

        sys.path.insert(0, str(Path.cwd()))
        run_page(page, run_command)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    parser.add_argument("--limit", type=float, default=300, help="seconds after which a command is stopped, and passes")
    parser.add_argument("--install", action="store_true", help="also run pip and make; pip changes this environment")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        _run_here(options.pages[0], options.limit, options.install)
        return 0
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "SDL_VIDEODRIVER": "dummy", "MPLBACKEND": "Agg"}
    flags = ["--here", f"--limit={options.limit}", *["--install"] * options.install]
    failed = []
    for page in (page.resolve() for page in options.pages if blocks(page)):
        print(f"=== {page}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            # A command that imports from the current folder should find the installed package, with its kernels.
            left_out = shutil.ignore_patterns(
                ".*", "logs", "runs", "site", "build", *["sb3_lmc"] * (not options.install)
            )
            shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out, dirs_exist_ok=True)
            if subprocess.run(
                [sys.executable, Path(__file__).resolve(), page, *flags], cwd=folder, env=variables
            ).returncode:
                failed.append(page)
    print("\n".join(f"FAILED {page}" for page in failed) or "Every page ran.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
