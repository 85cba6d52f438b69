"""A sweep's report: its CSV files, tables and plots, and what is printed."""

import csv
import io
import json
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sb3_lmc.common.checks import InputError, choice, integer, number
from sb3_lmc.experiments import plots, stats, tables
from sb3_lmc.experiments.report_files import write_report
from sb3_lmc.experiments.results import Cell, load_results
from sb3_lmc.experiments.store import Record

MAX_TABLE_ROWS = 200
_MAX_GAPS = 10
_RUN_COLUMNS = ("seed", "score", "final", "regret", "solved", "episodes_to_solve", "certified", "cpu_seconds", "key")


def report(
    folder: str | os.PathLike[str],
    *,
    tuning_seeds: int | None = None,
    plot_format: str = "png",
    quiet: bool = False,
    size: Sequence[float] | None = None,
    smooth: int = 1,
) -> list[Record]:
    """Write a sweep's tables and plots into its folder, print its table, and return the rows of `summary.csv`.

    If that would replace a file that you wrote or edited, the report goes into a subfolder, with a warning.

    :param folder: The sweep's `out`.
    :param tuning_seeds: A grid's best setting is picked on this many of the first seeds, by default half, and reported
        on the others.
    :param plot_format: "png", "pdf" or "svg".
    :param quiet: Print nothing.
    :param size: The width and height of each figure, in inches.
    :param smooth: Plot each run's moving average over this many evaluations. Tables are not smoothed.
    """
    choice("plot_format", plot_format, ("png", "pdf", "svg"))
    folder, inches, smooth = Path(folder), _size(size), integer("smooth", smooth, at_least=1)
    cells = load_results(folder)
    seeds = cells[0].seeds
    if tuning_seeds is not None:
        tuning_seeds = integer("tuning_seeds", tuning_seeds, at_least=1)
        if tuning_seeds >= len(seeds):
            raise InputError(f"Tuning on {tuning_seeds} of {len(seeds)} seeds leaves none to report on. Use fewer.")
        if not any(cell.setting for cell in cells):
            warnings.warn("The number of tuning seeds has no effect, since no agent has a grid.", stacklevel=2)
    tuning = set(seeds[: len(seeds) // 2 if tuning_seeds is None else tuning_seeds])

    groups: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        groups.setdefault((cell.env["label"], cell.agent), []).append(cell)
    series = [line for group in groups.values() for line in _series(group, tuning)]
    chosen = {id(line.cell) for line in series}
    summary = [
        _names(cell)
        | stats.summarise(cell.runs)
        | {"failed": len(cell.failed), "missing": len(cell.missing), "selected": id(cell) in chosen}
        for cell in cells
    ]
    best = [_names(line.cell) | line.figures | {"held_out": line.held_out} for line in series]
    runs = [_names(cell) | {name: getattr(run, name) for name in _RUN_COLUMNS} for cell in cells for run in cell.runs]
    captions = list(_captions(cells, series, len(tuning)))
    pictures, notes = plots.draw([line for line in series if line.runs], plot_format, inches, smooth)
    files = {
        "summary.csv": _csv(summary, list(summary[0])),
        "best.csv": _csv(best, [*_names(cells[0]), *stats.summarise([]), "held_out"]),
        "runs.csv": _csv(runs, [*_names(cells[0]), *_RUN_COLUMNS]),
        "table.md": tables.markdown(series, captions).encode(),
        "table.tex": tables.latex(series, captions).encode(),
        **pictures,
    }
    place, blocking = write_report(folder, files, plot_format)
    if blocking:
        message = f"The report is in {place}, since it would replace files in {folder} that may be your own work"
        warnings.warn(f"{message}: {', '.join(blocking)}. Move them to get it there again.", stacklevel=2)

    if not quiet:
        console = Console()
        if not console.is_terminal:
            console.width = 1000
        for label, lines in plots.by_env(series[:MAX_TABLE_ROWS]).items():
            console.print(_printable(console, label, "bold underline"), _table(console, lines), sep="\n")
            picks = [f"* {line.name}: {_words(line.cell.setting)}\n" for line in lines if line.held_out]
            console.print(_printable(console, "".join(picks)), soft_wrap=True)
        for note in [*captions, *_notes(cells, series), *notes, f"Wrote {', '.join(files)} in {place}."]:
            console.print(_printable(console, note), soft_wrap=True)
    return summary


def _series(group: list[Cell], tuning: set[int]) -> list[plots.Series]:
    """What stands for one agent on one env: all its seeds or, with a grid, its best setting on the other seeds."""
    if len(group) == 1:
        return [plots.Series(group[0].agent, group[0], group[0].runs, held_out=False)]
    if not tuning:
        return [plots.Series(f"{cell.agent} {_words(cell.setting)}", cell, cell.runs, held_out=False) for cell in group]
    best = stats.best_setting(group, tuning)
    if best is None:
        return []
    return [plots.Series(best.agent, best, [run for run in best.runs if run.seed not in tuning], held_out=True)]


def _words(setting: Record) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())


def _names(cell: Cell) -> Record:
    setting = json.dumps(cell.setting, ensure_ascii=False) if cell.setting else ""
    return {"env": cell.env["label"], "agent": cell.agent, "algo": cell.algo, "setting": setting}


def _csv_value(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        # A spreadsheet would run this as a formula.
        return f"'{value}"
    return "" if isinstance(value, float) and math.isnan(value) else value


def _csv(rows: Sequence[Record], columns: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_csv_value(row[name]) for name in columns] for row in rows)])
    return text.getvalue().encode()


def _printable(console: Console, text: str, style: str = "") -> Text:
    """Text that is no markup, and that a console without UTF-8 can show."""
    return Text(text.encode(console.encoding, "backslashreplace").decode(console.encoding), style)


def _table(console: Console, series: Sequence[plots.Series]) -> Table:
    columns = tables.columns_of(series)
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False)
    for title in columns:
        table.add_column(Text(title.replace(" to ", "\nto ")), overflow="fold")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*(_printable(console, text) for text in row))
    return table


def _size(size: Sequence[float] | None) -> plots.Size | None:
    if size is None:
        return None
    if isinstance(size, str) or np.shape(size) != (2,):
        raise InputError(f"`size` must be a width and a height in inches, such as (5.5, 3), not {size!r}.")
    width, height = (number("size", inches, at_least=1.5, at_most=30) for inches in size)
    return width, height


def _captions(cells: Sequence[Cell], series: Sequence[plots.Series], n_tuning: int) -> Iterator[str]:
    """What a reader of the table needs to know."""
    if short := sum(run.too_short for line in series for run in line.runs):
        yield f"Runs with too few episodes to solve their task: {short:,}. Their rows leave solved empty."
    if crashed := sum(len(line.cell.failed) for line in series):
        yield f"Runs that crashed, and that the means leave out: {crashed:,}."
    if any(line.held_out for line in series):
        yield f"* The grid's best setting, picked on the first {n_tuning} of the seeds and reported on the others."
    elif not n_tuning and len({(cell.env["label"], cell.agent) for cell in cells}) < len(cells):
        yield "One seed cannot both pick a grid's best setting and test it, so every setting is shown."


def _notes(cells: Sequence[Cell], series: Sequence[plots.Series]) -> Iterator[str]:
    if len(series) > MAX_TABLE_ROWS:
        yield f"These are the first {MAX_TABLE_ROWS} of {len(series):,} rows. best.csv has them all."
    versions = sorted({run.version for cell in cells for run in cell.runs})
    if len(versions) > 1:
        yield f"These runs come from different releases of sb3_lmc: {', '.join(versions)}."
    gaps = [cell for cell in cells if cell.missing or cell.failed]
    if gaps:
        missing, failed = (sum(len(getattr(cell, kind)) for cell in gaps) for kind in ("missing", "failed"))
        total = len(cells) * len(cells[0].seeds)
        yield f"Unfinished: of {total:,} runs, {missing:,} are missing and {failed:,} failed. Run the sweep again."
    for cell in gaps[:_MAX_GAPS]:
        lists = [
            f"{kind} seeds {', '.join(map(str, seeds[:_MAX_GAPS]))}{', ...' * (len(seeds) > _MAX_GAPS)}"
            for kind, seeds in (("missing", cell.missing), ("failed", cell.failed))
            if seeds
        ]
        yield f"  {cell.env['label']}, {cell.agent} {_words(cell.setting)}".rstrip() + ": " + "; ".join(lists)
    if len(gaps) > _MAX_GAPS:
        yield f"  and {len(gaps) - _MAX_GAPS:,} more; see the `missing` and `failed` columns of summary.csv."
