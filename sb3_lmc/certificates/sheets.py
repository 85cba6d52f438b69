"""The named columns of a DataFrame, a CSV file or a Parquet file, with errors that name the row."""

import csv
import itertools
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_lmc.common.checks import InputError, known_names, require_extra
from sb3_lmc.common.memory import require_memory

MAX_ROWS = 20_000_000
PARQUET = (".parquet", ".pq")
# The memory that certifying takes for each row once it is read, and that pandas takes for each cell while it reads.
_BYTES_PER_ROW, _BYTES_PER_CELL = 250, 80
_CELLS_AT_ONCE = 2_000_000
# Lines that may stand above the header, such as a title.
_MAX_PREAMBLE = 50
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), 1) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), 0
)
# A number such as 1,234, whose one separator could mark decimals or thousands.
_TWO_WAYS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# What pandas raises for a damaged archive, one with several files, or a format whose package is missing.
_DECOMPRESSING = (
    *(OSError, EOFError, ValueError, ImportError),
    *(zlib.error, zipfile.BadZipFile, lzma.LZMAError, tarfile.TarError),
)
_AS_TEXT: dict[str, Any] = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}


def _heading(text: Any) -> str:
    return re.sub(r'[\s_"-]', "", str(text)).lower()


def is_parquet(path: Path) -> bool:
    """Whether a path is a Parquet file, under any name, or a folder of them."""
    if path.suffix.lower() in PARQUET:
        return True
    if not path.is_file():
        # A Minari dataset may keep its episodes in Parquet files too.
        return any(path.rglob("*.parquet")) and not any(path.rglob("metadata.json"))
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _factorize(column: pd.Series) -> tuple[np.ndarray, Any]:
    """As in pandas, but a cell may be a list or an array. One of one item, as a VecEnv gives, stands for that item."""
    try:
        return pd.factorize(column)
    except (TypeError, NotImplementedError):
        cells = (np.ravel(np.array(cell, object)) for cell in column)
        return pd.factorize(np.array([str(cell[0] if cell.size == 1 else cell) for cell in cells], object))


def check_rows(rows: int, label: str, cells_to_read: int = 0) -> None:
    """Refuse a table that is over the limit, or too long for the free memory."""
    fix = "Give fewer episodes, chosen at random"
    if rows > MAX_ROWS:
        raise InputError(f"{label} goes on past row {MAX_ROWS:,}, which is the limit. {fix}.")
    needed = rows * _BYTES_PER_ROW + cells_to_read * _BYTES_PER_CELL
    require_memory(needed, f"{label}, with {rows:,} rows or more,", fix)


class Sheet:
    """The named columns of a table, without its empty rows. Errors name the row as the user's own tools would.

    :param source: A DataFrame, or the path of a Parquet file or of a CSV file, which may be compressed.
    :param columns: The table's own name for some of the columns, or None for one that is not to be read.
    """

    def __init__(
        self,
        source: Any,
        required: Sequence[str],
        optional: Sequence[str] = (),
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(given := {} if columns is None else columns, Mapping):
            raise InputError(f'`columns` must be a dict such as {{"state": "my_name"}}, not {columns!r}.')
        known_names("key of `columns`, which goes from our name to yours:", given, (*required, *optional))
        taken = {_heading(name) for name in given.values() if name is not None}
        self._names = {name: name for name in (*required, *optional) if _heading(name) not in taken}
        self._names = {ours: name for ours, name in (self._names | dict(given)).items() if name is not None}
        self._required = [*required, *(name for name in given if given[name] is not None)]
        self._separator, self.label = ",", str(source) if isinstance(source, str | os.PathLike) else "The table"
        # A CSV file has no types, so its cells are all text.
        self.is_text = isinstance(source, str | os.PathLike) and not is_parquet(Path(source))
        if isinstance(source, str | os.PathLike):
            frame = self._read_csv(Path(source)) if self.is_text else self._select(self._read_parquet(Path(source)))
        elif isinstance(source, pd.DataFrame):
            frame = self._select(source)
        else:
            raise InputError(f"Give a file's path or a DataFrame, not a {type(source).__name__}.")
        empty = np.ones(len(frame), bool)
        for name in frame:
            rest = frame[name][empty]
            empty[empty] = (rest.isna() | rest.astype(object).isin(["", " "])).to_numpy()
        self.frame = frame[~empty] if empty.any() else frame
        if self.frame.empty:
            raise InputError(f"{self.label} has no rows under its header.")

    def _find(self, header: Any) -> dict[str, int]:
        """The place of each column in a header."""
        headings, places = [_heading(text) for text in header], {}
        for ours, name in self._names.items():
            if (count := headings.count(_heading(name))) > 1:
                raise InputError(f"{self.label} has {count} columns named `{name}`. Remove or rename all but one.")
            if count:
                places[ours] = headings.index(_heading(name))
        for ours in (one for one in self._required if one not in places):
            fix = "Rename one, or name it in `columns`" if "reward" in self._required else "Add or rename one"
            raise InputError(
                f"{self.label} has no column `{self._names.get(ours, ours)}`: its header is "
                f"{', '.join(map(str, header))[:200]!r}. {fix}."
            )
        return places

    def _select(self, table: pd.DataFrame) -> pd.DataFrame:
        check_rows(len(table), self.label)
        indexes = [name for name in table.index.names if name is not None and name not in table.columns]
        table = table.reset_index(indexes) if indexes else table
        return pd.DataFrame({name: table.iloc[:, at].array for name, at in self._find(table.columns).items()})

    def _read_parquet(self, path: Path) -> pd.DataFrame:
        require_extra("parquet", "pyarrow")
        import pyarrow.dataset

        try:
            stored = pyarrow.dataset.dataset(path, partitioning="hive")
            names, rows = (
                [stored.schema.names[at] for at in self._find(stored.schema.names).values()],
                stored.count_rows(),
            )
            check_rows(rows, self.label, rows)
            return pd.read_parquet(path, columns=list(dict.fromkeys(names)))
        except pyarrow.ArrowInvalid as error:
            raise InputError(f"{path} is not a whole Parquet file. Write it again.") from error

    def _read_csv(self, path: Path) -> pd.DataFrame:
        try:
            above, header = self._header(path)
            places, parts, rows = self._find(header), [], -1
            # The header is read as a row, so that it sets the number of cells.
            layout = {"sep": self._separator, "skiprows": above, "skipinitialspace": True, **_AS_TEXT}
            with pd.read_csv(path, chunksize=1 + _CELLS_AT_ONCE // len(header), **layout) as chunks:
                for chunk in chunks:
                    parts.append(chunk.iloc[:, list(places.values())].copy())
                    check_rows(rows := rows + len(chunk), self.label, chunk.size)
        except UnicodeDecodeError as error:
            raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
        except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
            cause = str(error).strip().rpartition("error: ")[2]
            raise InputError(f"{path} is not a table: {cause}. Quote any cell that holds a separator.") from error
        except _DECOMPRESSING as error:
            if isinstance(error, InputError) or getattr(error, "errno", None):
                raise
            cause, fix = str(error).splitlines()[0].rstrip(".:"), "Check its suffix, or unpack it yourself"
            raise InputError(f"{path} can't be decompressed ({cause}). {fix}.") from error
        frame = pd.concat(parts).iloc[1:].set_axis(list(places), axis=1)
        return frame.set_axis(frame.index + above + 1)

    def _header(self, path: Path) -> tuple[int, list[str]]:
        """The line that names most of the columns, under any separator, and its cells."""
        whole_lines = {"sep": "\x1f", "names": [0], "quoting": csv.QUOTE_NONE, **_AS_TEXT}
        lines, wanted = (
            pd.read_csv(path, nrows=_MAX_PREAMBLE, **whole_lines)[0],
            set(map(_heading, self._names.values())),
        )
        above, self._separator = max(
            itertools.product(lines.index, ",;\t|"),
            key=lambda one: len(wanted.intersection(map(_heading, lines[one[0]].split(one[1])))),
            default=(0, ","),
        )
        first = pd.read_csv(path, sep=self._separator, skiprows=above, nrows=1, skipinitialspace=True, **_AS_TEXT)
        return above, first.iloc[0].tolist()

    def row(self, position: Any) -> int:
        """A file's row counts from 1, header included. A DataFrame's is its position, from 0."""
        return int(self.frame.index[position])

    def error(self, position: Any, problem: str) -> InputError:
        """An error about one row."""
        return InputError(f"{self.label}, row {self.row(position)}: {problem}")

    def refuse_cell(self, bad: np.ndarray, name: str, fix: str) -> None:
        """Refuse the first row that is `bad`, showing its cell in the column `name`."""
        if bad.any():
            cell = self.frame[name].iloc[bad.argmax()]
            raise self.error(bad.argmax(), f"`{name}` is {str(cell)[:80]!r}. {fix}")

    def flags(self, name: str) -> np.ndarray:
        """A column of truth values."""
        codes, spellings = _factorize(self.frame[name])
        values = np.array([*(_FLAGS.get(str(one).strip().lower(), -1) for one in spellings), -1], np.int8)[codes]
        self.refuse_cell(values < 0, name, "Write true or false, or 1 or 0.")
        return values == 1

    def numbers(self, name: str, largest: float) -> np.ndarray:
        """A column of finite numbers, with decimal points or decimal commas.

        :param largest: The largest possible absolute value, which can rule out that a comma separates thousands.
        """
        column = self.frame[name]
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(np.float64, na_value=np.nan)
        else:
            codes, spellings = _factorize(column)
            texts = [str(one).strip().replace("−", "-") for one in spellings.tolist()]
            if self._separator == ";" or any("," in text for text in texts):
                texts = self._with_points(texts, codes, name, largest)
            values = np.append(pd.to_numeric(np.array(texts, object), errors="coerce").astype(float), np.nan)[codes]
        self.refuse_cell(~np.isfinite(values), name, "Write a finite number, with no unit or thousands separator.")
        return values

    def _with_points(self, texts: list[str], codes: np.ndarray, name: str, largest: float) -> list[str]:
        """Turn decimal commas into points. Refuse a number in which the comma or point could separate thousands."""

        def could_group(text: str) -> bool:
            return bool(_TWO_WAYS.fullmatch(text)) and abs(int(re.sub("[.,]", "", text))) <= largest

        decimal = {mark for text in texts for mark in ".," if mark in text and not could_group(text)}
        unclear = [could_group(text) and (len(decimal) != 1 or text[-4] not in decimal) for text in texts]
        fix = (
            "Its comma or point could be a decimal mark or a thousands separator. Save the numbers with no thousands "
            "separator, and with more or fewer than three decimals."
        )
        self.refuse_cell(np.array([*unclear, False])[codes], name, fix)
        return [text.replace(",", ".") for text in texts]
