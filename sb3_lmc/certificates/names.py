"""The names of states and actions, which must match however they were typed or stored."""

import ast
import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from sb3_lmc.common.checks import InputError

_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")
_TUPLE = re.compile(r"[(\[]\s*-?[0-9]+(?:[,\s]+-?[0-9]+)*[,\s]*[)\]]")
# A spreadsheet runs a cell that starts with one of these, and drops a first apostrophe.
_ACTIVE = ("=", "+", "-", "@", "'")


def name_of(value: Any) -> Any:
    """One spelling for a name: 3, 3.0 and " 3" are 3, and [1, 2] and "(1, 2)" are (1, 2). A missing one is None.

    Other text stays as it is, so "007" and "NA" are names.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.strip())
        if whole := _WHOLE.fullmatch(text):
            return int(whole[1])
        if _FRACTION.fullmatch(text) and repr(float(text)) == text:
            return float(text)
        if _TUPLE.fullmatch(text):
            return tuple(map(int, re.findall(r"-?[0-9]+", text)))
        if text.startswith("("):
            # A nested name, such as a MiniGrid observation's, as `NamedPolicy.to_csv` wrote it.
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                if isinstance(parts := ast.literal_eval(text), tuple):
                    return name_of(parts)
        return {"": None, "nan": None, "true": True, "false": False}.get(text.lower(), text)
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return tuple(map(name_of, value))
    return value if isinstance(value, int) else None if pd.isna(value) else str(value)


def sorted_names(names: Iterable[Any]) -> list[Any]:
    """Names in an order that doesn't depend on where they appeared: numbers by size, and the rest by their text."""
    return sorted(names, key=lambda name: (0, name) if isinstance(name, int | float) else (1, repr(name)))


def read_names(kind: str, given: Any) -> list[Any]:
    """A user's list of names. A number n stands for 0 to n - 1."""
    if isinstance(given, int | np.integer) and 0 < given <= 10**7:
        return list(range(given))
    names = [] if isinstance(given, str) or not np.iterable(given) else [name_of(one) for one in given]
    if not names or None in names or len(set(names)) < len(names):
        raise InputError(f"`{kind}` must be a list of different names or numbers, with none missing.")
    return names


def numbered(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """A column as numbers, and their names. A missing name is -1."""
    try:
        codes, spellings = pd.factorize(column)
    except TypeError:
        # Lists, arrays and dicts can't be hashed, so each object among them is named by itself.
        cells = column.to_numpy()
        _, firsts, codes = np.unique(list(map(id, cells)), return_index=True, return_inverse=True)
        spellings = cells[firsts]
    places: dict[Any, int] = {}
    names = map(name_of, spellings.tolist())
    merged = [-1 if name is None else places.setdefault(name, len(places)) for name in names]
    return np.array([*merged, -1], np.int32)[codes], list(places)


def as_cell(name: Any) -> str:
    """A name as the text of a CSV cell, which no spreadsheet will take for a formula."""
    return f"'{name}" if isinstance(name, str) and name.startswith(_ACTIVE) else str(name)


def from_cell(name: Any) -> Any:
    """Undo `as_cell`."""
    return name[1:] if isinstance(name, str) and name.startswith("'") and name[1:].startswith(_ACTIVE) else name
