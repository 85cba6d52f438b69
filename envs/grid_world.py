"""A slippery grid, open or drawn as a text map."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError, integer, number
from sb3_lmc.envs.finite import FiniteMDPEnv, continuing_model

MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))
MAX_SIDE = 300
MAX_CHARACTERS = 1_000_000


def read_map(text: str | Sequence[str]) -> np.ndarray:
    """The grid of characters in a map. Blank lines around it, indentation and trailing spaces don't count."""
    if isinstance(text, list | tuple) and all(isinstance(row, str) for row in text):
        text = "\n".join(row.rstrip() for row in text)
    if not isinstance(text, str):
        raise InputError(f"`text_map` must be a string or a list of rows, not {text!r}. For a path, use `map_file`.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"A map may have up to {MAX_SIDE} rows and columns, in {MAX_CHARACTERS:,} characters.")
    lines = textwrap.dedent("\n".join(line.rstrip() for line in text.removeprefix("\ufeff").splitlines()))
    rows = lines.strip("\n").split("\n")
    if max(len(rows), len(rows[0])) > MAX_SIDE:
        raise InputError(f"A map may have up to {MAX_SIDE} rows and columns.")
    for number_, row in enumerate(rows, 1):
        if unknown := [mark for mark in row if mark not in ".#SG"]:
            raise InputError(
                f"Row {number_} of the map holds {unknown[0]!r}. Use '.' for floor, '#' for a wall, 'S' for the "
                "start and 'G' for a goal. A file goes in `map_file`, saved as UTF-8."
            )
        if len(row) != len(rows[0]):
            raise InputError(f"The map is ragged: row {number_} has {len(row)} cells, and row 1 has {len(rows[0])}.")
    cells = np.array([list(row) for row in rows], "U1")
    if (starts := np.count_nonzero(cells == "S")) != 1:
        raise InputError(f"A map needs exactly one start 'S', and this one has {starts}.")
    return cells


class GridWorld(FiniteMDPEnv):
    """Actions 0 to 3 move left, down, right and up. The states are the cells that are not walls, in reading order.

    A move into a wall or off the grid stays put. Any other works with probability 1 - `slip`, and otherwise goes to
    one of the other open neighbours, if there is one. Each step that ends on a goal pays 1.

    :param size: The side of the open grid, 21 by default. The start is its centre. The goal's row and column are both
        `4 * size // 5`.
    :param slip: The chance that a move goes to another neighbour than the chosen one.
    :param text_map: Rows of '.' (floor), '#' (wall), 'S' (start) and 'G' (goal), as one string or a list.
    :param map_file: A UTF-8 file that holds such a map.
    :param kwargs: `observation`, `mapping_seed` and `render_mode`.
    """

    def __init__(
        self,
        size: int | None = None,
        horizon: int = 20,
        slip: float = 0.05,
        text_map: str | Sequence[str] | None = None,
        map_file: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if sum(source is not None for source in (size, text_map, map_file)) > 1:
            raise InputError("Give only one of `size`, `text_map` and `map_file`.")
        if map_file is not None:
            with Path(map_file).open(encoding="utf-8", errors="replace") as file:
                text_map = file.read(MAX_CHARACTERS + 1)
        if text_map is None:
            size = integer("size", 21 if size is None else size, at_least=3, at_most=MAX_SIDE)
            self.cells = np.full((size, size), ".")
            self.cells[size // 2, size // 2], self.cells[4 * size // 5, 4 * size // 5] = "S", "G"
        else:
            self.cells = read_map(text_map)
        slip = number("slip", slip, at_least=0, at_most=1)

        self.places = [(row, column) for row, column in np.argwhere(self.cells != "#").tolist()]
        state_at = {place: state for state, place in enumerate(self.places)}
        marks = self.cells[self.cells != "#"].tolist()
        entries = []
        for state, (row, column) in enumerate(self.places):
            targets = [state_at.get((row + down, column + right), state) for down, right in MOVES]
            for action, target in enumerate(targets):
                others = [other for other in targets if other not in (state, target)] if target != state else []
                probs = {target: 1 - slip * bool(others)} | {other: slip / len(others) for other in others}
                entries += [(state, action, p, reached, marks[reached] == "G") for reached, p in probs.items()]
        super().__init__(continuing_model(entries, len(marks), len(MOVES), horizon, marks.index("S")), **kwargs)

    def _picture(self) -> tuple[np.ndarray, tuple[int, int]]:
        return np.where(self.cells == "S", ".", self.cells), self.places[self.state]
