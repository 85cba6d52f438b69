"""Every public name, argument, option and key is documented, and reaches the manual's reference."""

import argparse
import dataclasses
import re

import pytest

import sb3_lmc
from sb3_lmc import cli
from sb3_lmc.experiments.spec import AgentEntry, EnvEntry, SweepFile
from scripts import reference
from scripts.run_manual import PAGES, ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_every_public_name_and_argument_is_documented():
    assert reference.gaps() == []


def test_the_check_finds_each_kind_of_gap():
    @dataclasses.dataclass
    class Bare:
        size: int

    class Base:
        """:param shared: Described for every subclass."""

    class Part(Base):
        """It takes a `mentioned`, and the word forgotten is not in backticks. The others are those of `LMC`.

        :param empty:
        :param listed: Described.
        """

        def __init__(self, listed, mentioned, shared, lr, forgotten, empty, _private, **more):
            pass

        def silent(self):
            pass

        def act(self, observation, speed):
            """The action for an observation."""

    Part.__module__ = "sb3_lmc.made_up"
    assert list(reference.gaps_of("Bare", Bare)) == ["Bare", "Bare(size)"]
    assert list(reference.gaps_of("Part", Part)) == ["Part(forgotten)", "Part(empty)", "Part.silent", "Part.act(speed)"]


def test_every_package_and_table_is_on_one_page():
    shown = [name for one in PAGES for name in reference.MARKER.findall(one.read_text(encoding="utf-8"))]
    assert sorted(shown) == sorted([*reference.public_names(), *reference.TABLES])
    titles = {path.rpartition(".")[2] for names in reference.public_names().values() for path in names}
    assert set(sb3_lmc.__all__) - titles == {"envs"}


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_option_has_help(command, monkeypatch):
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser: parsers.append(parser))
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert [action.dest for action in parsers[0]._actions if not action.help] == []


def test_every_sweep_key_zoo_name_and_preset_is_explained():
    from sb3_lmc.zoo.algorithms import OURS

    def quoted(name):
        return set(re.findall(r'`"?(\w+)"?`', page(name)))

    assert {key for kind in (SweepFile, EnvEntry, AgentEntry) for key in kind.model_fields} <= quoted("sweeps.md")
    assert set(OURS) <= quoted("zoo.md")
    assert set(sb3_lmc.ULMCDQN.presets) <= quoted("langevin-dqn.md")
