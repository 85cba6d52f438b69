from pathlib import Path

import pytest

from sb3_lmc.common.checks import InputError
from sb3_lmc.zoo.yaml_files import read_yaml


def read(text, encoding="utf-8"):
    Path("file.yml").write_bytes(text.encode(encoding))
    return read_yaml("file.yml")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1e5", 100_000),
        ("1.5E+3", 1500),
        ("-1e-3", -0.001),
        ("1e30", 1e30),
        ("!!float 1e5", 100_000.0),
        ("100_000", 100_000),
        ("010", 10),
        (".5", 0.5),
        (".inf", float("inf")),
        ("None", None),
        ("False", False),
        ("'1e5'", "1e5"),
        ("1:30", "1:30"),
        ("2026-01-02", "2026-01-02"),
        ("lin_1e-3", "lin_1e-3"),
    ],
)
def test_values_read_as_people_mean_them(typed, meant):
    assert repr(read(f"x: {typed}")["x"]) == repr(meant)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_are_text_or_numbers_and_a_merged_key_may_be_overridden(encoding):
    text = "007: &base {é: 1, b: 2}\r\nno:\r\n  <<: *base\r\n  b: 3\r\n"
    assert read(text, encoding) == {7: {"é": 1, "b": 2}, "no": {"é": 1, "b": 3}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n  b: 1\n  c: 2\n  'b': 3", "duplicate key 'b', on lines 2 and 4"),
        ("", "key: value"),
        ("a:\n\tb: 1", "line 2"),
        ("a: é", "Save it as UTF-8"),
        ("a: &loop [*loop]", "more than 200,000 values"),
        ("a: !!python/name:print", "not valid YAML"),
        pytest.param("#" * 1_000_001, "larger than", id="huge"),
    ],
)
def test_what_cannot_be_read_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        read(text, "latin-1")
