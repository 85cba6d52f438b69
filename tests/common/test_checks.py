import math

import numpy as np
import pytest

from sb3_lmc.common import checks
from sb3_lmc.jit.kernels import source_digest
from sb3_lmc.persistence.files import atomic_write


@pytest.mark.parametrize("value", ["1e8", np.float32(1e8), np.int64(10**8), 10**8])
def test_numbers_come_back_plain(value):
    assert type(checks.number("x", value)) is float and checks.number("x", value) == 1e8
    assert type(checks.integer("x", value)) is int and checks.integer("x", value) == 10**8


@pytest.mark.parametrize("value", [math.nan, math.inf, "fast", None, True, -1, 0, [1, 2]])
def test_bad_numbers_name_the_setting(value):
    with pytest.raises(checks.InputError, match="`rate` must be"):
        checks.number("rate", value, above=0)


def test_large_integers_keep_every_digit():
    assert checks.integer("budget", 2**60 + 1) == 2**60 + 1


def test_words_are_not_flags():
    with pytest.raises(checks.InputError, match="True or False"):
        checks.flag("double_q", "false")


def test_unknown_names_get_the_nearest():
    with pytest.raises(checks.InputError, match="Did you mean 'friction'"):
        checks.known_names("setting", ["frction"], ["friction", "gamma"])
    assert checks.suggest("ULMCDQN", ["lmcdqn", "ulmcdqn"]) == "Did you mean 'ulmcdqn'?"


def test_missing_extra_names_the_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[zoo\]"'):
        checks.require_extra("zoo", "no_such_module")


def test_failed_write_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as file:
        file.write(b"ne")
        raise OSError("full")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_kernel_cache_key_follows_indirect_imports(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "a.py").write_text("from sb3_lmc.b import (\n    c,\n)\n")
    (tmp_path / "b" / "c.py").write_text("from sb3_lmc.d import LIMIT\n")
    digests = set()
    for limit in (1, 2):
        (tmp_path / "d.py").write_text(f"LIMIT = {limit}\n")
        digests.add(source_digest.__wrapped__(tmp_path / "a.py", tmp_path))
    assert len(digests) == 2
