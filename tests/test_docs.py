"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import yaml

import sb3_lmc
from sb3_lmc.experiments.spec import read_sweep
from sb3_lmc.zoo import hooks
from scripts.reference import help_of
from scripts.run_manual import PAGES, ROOT, blocks, prose, run_page


def pages_with(*languages):
    chosen = [page for page in PAGES if not languages or any(one.language in languages for one in blocks(page))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.relative_to(ROOT).as_posix())


def links(page):
    return re.findall(r'(?:\]\(|src=")(?!https:)([^)"#]*)#?([^)"]*)', prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pages_with("python", "yaml")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    known = set(gym.registry)
    try:
        run_page(page)
        for file in tmp_path.glob("*.yml"):
            read_sweep(file)
    finally:
        while hooks._users:  # A page has called `zoo.register()`.
            hooks.uninstall()
        for module in (file.stem for file in tmp_path.glob("*.py")):
            sys.modules.pop(module, None)
        for env_id in set(gym.registry) - known:
            if getattr(gym.registry[env_id].entry_point, "__module__", "sb3_lmc") not in sys.modules:
                del gym.registry[env_id]


@pages_with()
def test_no_block_escapes_being_run(page):
    for block in blocks(page):
        # `text` is for output and diagrams.
        assert block.language in ("python", "sh", "bash", "text") or block.file_name, f"line {block.line}"


@pages_with()
def test_commands_name_real_options_and_files(page):
    """`scripts/run_manual.py` runs the blocks. This is the quick part, and also covers the commands in the text."""
    inline = re.findall(r"`([^`]+)`", prose(page))
    for line in [*inline, *(command for block in blocks(page) for command in block.commands)]:
        for command, rest in re.findall(r"sb3-lmc ([a-z-]+)([^&]*)", line):
            offered = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", help_of(command)))
            assert offered, line
            assert {word for word in shlex.split(rest) if re.match(r"--?[a-z]", word)} <= offered, line
        for path in re.findall(r"\b(?:benchmarks|scripts|tests)/[\w/.]+", line):
            assert (ROOT / path).exists(), line
        for module in re.findall(r"-m (benchmarks\.\w+)", line):
            assert (ROOT / (module.replace(".", "/") + ".py")).exists(), line


@pages_with()
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_links_to_every_page():
    index = ROOT / "docs" / "index.md"
    assert {index, *(index.parent / path for path, _ in links(index))} >= set(index.parent.rglob("*.md"))


def test_the_citation_is_of_this_version():
    citation = yaml.safe_load(Path(ROOT, "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == sb3_lmc.__version__
