"""A sweep reuses a run only if all that the run read is the same."""

import contextlib
import importlib
import json
import os
import sqlite3
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from sb3_lmc.experiments import inputs, load_results, sweep

ENV = """
import concurrent.futures, functools, glob, importlib, os, pathlib, runpy, sqlite3, subprocess
import gymnasium as gym
import numpy as np

HERE = pathlib.Path(__file__).parent
{top}

class Till(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, data=None):
        self.data = data

    def reset(self, *, seed=None, options=None):
        return 0, {{}}

    def step(self, action):
        return 1, float({pay}), True, False, {{}}
"""
READ = "pathlib.Path('pay.txt').read_text()"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("till", "rates"):
        sys.modules.pop(name, None)
    gym.registry.pop("till.Till", None)


def study(pay, top="", folder=".", agent=None, **changes):
    Path(folder, "till.py").write_text(ENV.format(pay=pay, top=top))
    agents = {"A": agent or {"algo": "dqn", "params": {"buffer_size": 1}, "train": False}}
    contents = {"envs": "till:Till", "agents": agents, "seeds": 2, "episodes": 1, "n_eval_episodes": 1, **changes}
    Path(folder, "sweep.yml").write_text(json.dumps(contents))


def swept(file="sweep.yml", out="out"):
    """How many runs were made, and the score of each cell's runs."""
    status = sweep(file, out, progress=False)
    assert not status.failed
    return status.ran, *(score for cell in load_results(out) for score in {run.score for run in cell.runs})


def text(name, form="{}"):
    return lambda pay: Path(name).write_text(form.format(pay))


def files(pay):
    for number in range(5):
        Path(f"data/{number}.level").touch() if number < pay else Path(f"data/{number}.level").unlink(missing_ok=True)


def database(pay):
    Path("pay.db").unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect("pay.db")) as connection:
        connection.execute(f"pragma user_version = {pay}")


def by_another_program(path):
    return f"subprocess.check_output([{sys.executable!r}, '-S', '-c', 'print(open(%r).read())' % ({path})])"


WAYS = {
    "at a step": (READ, "", text("pay.txt")),
    "at import": ("PAY", f"PAY = {READ}", text("pay.txt")),
    "once for all runs": ("load()", f"load = functools.cache(lambda: {READ})", text("pay.txt")),
    "in a thread": ("concurrent.futures.ThreadPoolExecutor().submit(np.loadtxt, 'p').result()", "", text("p")),
    "a listing": ("len(glob.glob('data/*.level'))", "", files),
    "a file's existence": ("1 + 4 * os.path.exists('data/4.level')", "", files),
    "a module by its name": ("importlib.import_module('ra' + 'tes').PAY", "", text("rates.py", "PAY = {}")),
    "a script": ("runpy.run_path('rates.py')['PAY']", "", text("rates.py", "PAY = {}")),
    "a database": ("sqlite3.connect('pay.db').execute('pragma user_version').fetchone()[0]", "", database),
    "unseen in a named folder": (by_another_program("self.data + '/pay.txt'"), "", text("data/pay.txt")),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_to_what_was_read_makes_the_runs_again(way):
    pay, top, write = WAYS[way]
    Path("data").mkdir()
    study(pay, top, envs={"id": "till:Till", "kwargs": {"data": "data"} if "named" in way else {}})
    seen = []
    for value in (1, 1, 5, 1):
        write(value)
        seen.append(swept())
    assert seen == [(2, 1), (0, 1), (2, 5), (0, 1)]


@pytest.mark.parametrize(
    ("pay", "top"), [("os.getenv('TILL_PAY', 1)", ""), ("PAY", "PAY = os.environ.get('TILL_PAY', 1)")]
)
def test_an_environment_variable_counts_if_the_users_code_read_it(pay, top, monkeypatch):
    study(pay, top)
    assert swept() == (2, 1)
    monkeypatch.setenv("TILL_UNREAD", "5")
    assert swept() == (0, 1)
    monkeypatch.setenv("TILL_PAY", "5")
    assert swept() == (2, 5)
    monkeypatch.delenv("TILL_PAY")
    assert swept() == (0, 1)


def test_an_environment_variable_that_a_run_sets_does_not_count(monkeypatch):
    monkeypatch.setenv("TILL_DRIVER", "")
    monkeypatch.delenv("TILL_DRIVER")
    study("os.environ.setdefault('TILL_DRIVER', '1')")
    assert [swept(), swept()] == [(2, 1), (0, 1)]


def test_what_a_run_writes_or_never_reads_does_not_count():
    log = "os.path.exists(log := self.data + '/log.txt') * 0 + pathlib.Path(log).write_text(os.urandom(4).hex())"
    Path("logs").mkdir()
    study(log, envs={"id": "till:Till", "kwargs": {"data": "logs"}})
    assert swept() == (2, 8)
    Path("notes.txt").touch()
    assert swept() == (0, 8)


def test_only_the_runs_that_name_a_file_depend_on_it():
    study("open(self.data).read()", envs=[{"id": "till:Till", "kwargs": {"data": name}} for name in ("a.txt", "b.txt")])
    text("a.txt")(1), text("b.txt")(2)
    assert swept() == (4, 1, 2)
    text("a.txt")(3)
    assert swept() == (2, 3, 2)


def test_a_moved_study_is_judged_by_the_files_at_its_new_place():
    Path("old").mkdir()
    study("(HERE / 'pay.txt').read_text()", folder="old")
    text("old/pay.txt")(1)
    assert swept("old/sweep.yml") == (2, 1)
    Path("old").rename("new")
    assert swept("new/sweep.yml") == (0, 1)
    text("new/pay.txt")(5)
    assert swept("new/sweep.yml") == (2, 5)


def test_a_module_that_was_imported_before_the_sweep_counts_by_what_it_holds(monkeypatch):
    study("PAY", f"PAY = {READ}")
    monkeypatch.syspath_prepend(Path.cwd())
    seen = []
    for value in (1, 1, 5):
        text("pay.txt")(value)
        sys.modules.pop("till", None)
        importlib.import_module("till")
        seen.append(swept())
    sys.modules["till"].PAY = 7
    assert [*seen, swept()] == [(2, 1), (0, 1), (2, 5), (2, 7)]


@pytest.mark.parametrize("library", ["python", "sb3_lmc source", "torch", "pytest"])
def test_another_version_of_a_loaded_library_makes_the_runs_again_and_loses_none(library, monkeypatch, capsys):
    study("1")
    assert swept() == (2, 1)
    first, version = {path: path.read_bytes() for path in Path("out/runs").iterdir()}, inputs._version
    monkeypatch.setattr(inputs, "_version", lambda name: "99" if name == library else version(name))
    assert sweep("sweep.yml", "out").ran == 2
    assert f"2 runs are made again, after a change to {library}." in capsys.readouterr().err
    assert {path: path.read_bytes() for path in first} == first
    Path("out/earlier_sweep_1.json").replace("out/sweep.json")
    assert {run.key for run in load_results("out")[0].runs} == {path.stem for path in first}


def test_a_file_that_is_edited_during_a_sweep_is_pointed_out(monkeypatch):
    study(READ)
    text("pay.txt")(1)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=r"pay.txt changed .* 1 results are out"):
        patch.setattr("sb3_lmc.experiments.runner.tqdm.update", lambda _: text("pay.txt")(5))
        assert swept() == (2, 1, 5)
    assert swept() == (1, 5)


@pytest.mark.parametrize(("pay", "first_returns"), [(1, [10, 10]), (5, [5, 5])])
def test_a_checkpoint_is_used_only_while_what_it_had_read_is_the_same(pay, first_returns, monkeypatch):
    # Only the first steps read the file. The attribute is a way to tell the two attempts apart that no sweep sees.
    first_steps = f"int({READ}) * os.times_paid if vars(self).setdefault('n', [0]).append(0) or len(self.n) < 4"
    agent = {"algo": "epsilon_dqn", "params": {"train_freq": 1}}
    study(
        f"{first_steps} else 1 / (11 - os.times_paid - 1)",
        agent=agent,
        seeds=1,
        episodes=6,
        checkpoint_freq=2,
    )
    text("pay.txt")(1)
    monkeypatch.setattr(os, "times_paid", 10, raising=False)
    assert sweep("sweep.yml", "out", progress=False).failed
    text("pay.txt")(pay)
    monkeypatch.setattr(os, "times_paid", 1)
    swept()
    (record,) = (json.loads(path.read_bytes()) for path in Path("out/runs").iterdir())
    assert record["training"]["returns"][:2] == first_returns


def test_watching_leaves_python_as_it_was():
    before = os.stat, importlib._bootstrap._gcd_import
    study("1")
    swept()
    assert (os.stat, importlib._bootstrap._gcd_import) == before
