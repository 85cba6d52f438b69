"""Routines compile when they are reached, and the cache survives damage, a full disk and other processes."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core.errors import TypingError

from sb3_lmc.jit import cache as kernel_cache

KERNEL = """
from sb3_lmc.jit.kernels import kernel

@kernel()
def double(x):
    return 2 * x
"""
ROUTINES = """
from sb3_lmc.jit.routines import Flags, Floats, routine

@routine()
def broken(values: Floats) -> None:
    values[0] = open("numba can't compile this")

@routine()
def total(values: Floats, size: int) -> float:
    result = 0.0
    for i in range(size):
        result += values[i]
    return result

@routine()
def tail(values: Floats, size: int, breaks: Flags) -> float:
    if breaks and breaks[1]:
        broken(values)
    return total(values + 1, size - 1) if values else -1.0
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a module of this source afresh, as another process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    kernel_cache._say_once.cache_clear()

    def afresh(source):
        Path("made_up.py").write_text(source)
        sys.modules.pop("made_up", None)
        importlib.invalidate_caches()
        return importlib.import_module("made_up")

    yield afresh
    sys.modules.pop("made_up", None)


def compiles(module):
    assert module.double(21) == 42
    return sum(module.double.stats.cache_misses.values())


def test_a_routine_is_compiled_only_when_reached_and_takes_only_its_arrays(load):
    tail, values = load(ROUTINES).tail, np.array([1, 2, 4], np.float32)
    assert tail(values, 3, None) == tail(values, 3, np.array([True, False])) == 6
    assert tail(None, 3, None) == tail(values[:0], 3, None) == -1
    with pytest.raises(TypingError, match="open"):
        tail(values, 3, np.array([False, True]))
    for wrong in (values.astype(float), [1, 2, 4]):
        with pytest.raises(TypeError, match="array of float32"):
            tail(wrong, 3, None)


def test_compiling_is_announced_and_done_once(load, caplog):
    assert compiles(load(KERNEL)) == 1
    assert "is compiling" in caplog.text
    caplog.clear()
    kernel_cache._say_once.cache_clear()
    assert compiles(load(KERNEL)) == 0
    assert not caplog.text


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:900] + bytes(200) + data[1100:]])
def test_a_damaged_file_is_replaced(load, damage):
    compiles(load(KERNEL))
    (file,) = Path("cache").rglob("*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    assert [compiles(load(KERNEL)) for _ in range(2)] == [1, 0]


def test_a_cache_that_cannot_be_written_is_reported(load, caplog):
    module = load(KERNEL)
    folder = Path(module.double.stats.cache_path)
    folder.rmdir()
    folder.touch()
    assert compiles(module) == 1
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_workers_that_start_together_compile_once():
    Path("made_up.py").write_text(KERNEL)
    program = "from made_up import double; print(flush=True); input(); double(1); print(len(double.stats.cache_misses))"
    variables = os.environ | {"NUMBA_CACHE_DIR": "cache", "PYTHONPATH": str(Path(kernel_cache.__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", program], env=variables, **pipes) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert sorted(int(worker.communicate()[0]) for worker in workers) == [0, 1]
