"""A sweep's figures: learning curves, regret curves, and score against an env's argument."""

import functools
import io
import itertools
import json
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sb3_lmc.experiments import stats
from sb3_lmc.experiments.results import Cell, Run

MAX_PANELS = 16
MAX_LINES = 16
# Petroff's ten colours, which colour-blind readers can tell apart. Dashes and markers serve in print.
_COLOURS = (
    "#3f90da",
    "#ffa90e",
    "#bd1f01",
    "#94a4a2",
    "#832db6",
    "#a96b59",
    "#e76300",
    "#b9ac70",
    "#717581",
    "#92dadd",
)
_DASHES = (
    *((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2)),
    *((2, 2.5), (5, 1, 1, 1, 1, 1), (1, 3), (8, 1.5, 3, 1.5), (1, 1, 1, 4)),
)
_MARKERS = "osD^vP*X<>"
# Journals refuse the Type 3 fonts that Matplotlib embeds by default.
_FOR_PRINT: Any = {"pdf.fonttype": 42, "font.size": 9}
_LIMIT = "max_episode_steps"
Size = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """The runs that stand for one agent on one env. They are `held_out` if other seeds picked the setting."""

    name: str
    cell: Cell
    runs: list[Run]
    held_out: bool

    @functools.cached_property
    def figures(self) -> dict[str, float]:
        return stats.summarise(self.runs)


Panels = dict[str, list[Series]]
Styles = dict[str, dict[str, Any]]


def style(index: int) -> dict[str, Any]:
    """The look of a line. The first ten differ in colour, dashes and marker alike, and later ones in two of them."""
    dashes = _DASHES[(index + index // 10) % 10]
    marker = _MARKERS[(index + 3 * (index // 10)) % 10]
    return {"color": _COLOURS[index % 10], "linestyle": (0, dashes) if dashes else "-", "marker": marker}


def draw(
    series: Sequence[Series], suffix: str, size: Size | None = None, smooth: int = 1
) -> tuple[dict[str, bytes], list[str]]:
    """The files of the figures that apply by their names, and notes on what was left out."""
    names = list(dict.fromkeys(line.name for line in series))
    styles = {name: style(index) for index, name in enumerate(names[:MAX_LINES])}
    notes = [f"The plots show the first {MAX_LINES} of {len(names):,} agents."] if len(names) > MAX_LINES else []
    series = [line for line in series if line.name in styles]
    exact = [line for line in series if not math.isnan(line.figures["regret"])]
    smoothed = f",\nmean of {smooth} evaluations" * (smooth > 1)
    figures = {
        "curves": (by_env(series), functools.partial(_curves, "returns", smooth), f"evaluation return{smoothed}"),
        "regret": (by_env(exact), functools.partial(_curves, "regrets", smooth), f"exact regret{smoothed}"),
    }
    for argument, panels in _by_argument(series).items():
        stem = "score_vs_" + re.sub(r"\W", "_", argument)
        figures[stem] = (panels, functools.partial(_scores, argument), "mean return at the\nend of training")

    files = {}
    for stem, (panels, paint, y_label) in figures.items():
        if panels:
            if len(panels) > MAX_PANELS:
                notes.append(f"{stem}.{suffix} shows the first {MAX_PANELS} of {len(panels):,} panels.")
            with matplotlib.rc_context(_FOR_PRINT):
                figure = _figure(dict(itertools.islice(panels.items(), MAX_PANELS)), paint, y_label, styles, size)
                figure.savefig(file := io.BytesIO(), format=suffix, dpi=130 if size is None else 300)
            files[f"{stem}.{suffix}"] = file.getvalue()
    return files, notes


def by_env(series: Sequence[Series]) -> Panels:
    panels: Panels = {}
    for line in series:
        panels.setdefault(line.cell.env["label"], []).append(line)
    return panels


def _by_argument(series: Sequence[Series]) -> dict[str, Panels]:
    """For each numeric env argument, the groups of envs that differ in it and in nothing else but a time limit."""
    groups: dict[tuple[str, str], list[Series]] = {}
    for line in series:
        env = line.cell.env
        for argument, value in env["arguments"].items():
            if type(value) in (int, float):
                others = {name: value for name, value in env["arguments"].items() if name not in (argument, _LIMIT)}
                rest = json.dumps([env["family"], others, env["wrappers"]], sort_keys=True)
                groups.setdefault((argument, rest), []).append(line)
    figures: dict[str, Panels] = {}
    for argument, lines in ((key[0], part) for key, group in groups.items() for part in _by_limit(key[0], group)):
        if len({line.cell.env["arguments"][argument] for line in lines}) > 1:
            env = lines[0].cell.env
            one_id = all(line.cell.env["id"] == env["id"] for line in lines)
            varying = (argument,) if len(_limits(lines)) == 1 else (argument, _LIMIT)
            words = [f"{name}={value}" for name, value in env["arguments"].items() if name not in varying]
            title = " ".join([env["id"] if one_id else env["family"].rpartition(":")[2], *words])
            panels = figures.setdefault(argument, {})
            panels[f"{title} ({env['label']})" if title in panels else title] = lines
    return figures


def _limits(lines: list[Series]) -> dict[Any, list[Series]]:
    parts: dict[Any, list[Series]] = {}
    for line in lines:
        parts.setdefault(line.cell.env["arguments"].get(_LIMIT), []).append(line)
    return parts


def _by_limit(argument: str, lines: list[Series]) -> list[list[Series]]:
    """A time limit often grows with a task's size. It splits a panel only if one size has several."""
    pairs = {(line.cell.env["arguments"][argument], line.cell.env["arguments"].get(_LIMIT)) for line in lines}
    return [lines] if len(pairs) == len(dict(pairs)) else list(_limits(lines).values())


def _figure(
    panels: Panels, paint: Callable[[Axes, list[Series], Styles], None], y_label: str, styles: Styles, size: Size | None
) -> Figure:
    columns = math.ceil(math.sqrt(len(panels)))
    if size:
        # Panels come out a little wider than tall.
        columns = min(max(round(math.sqrt(len(panels) * size[0] / size[1] / 1.1)), 1), len(panels))
    rows = math.ceil(len(panels) / columns)
    columns = math.ceil(len(panels) / rows)
    width, height = size or (4.4 * columns + 2.2, 3.2 * rows + 0.4)
    figure = Figure(figsize=(width, height), layout="constrained")
    for index, (title, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        paint(axes, lines, styles)
        axes.set_title(
            textwrap.fill(title[:150], max(12, min(50, int(11 * width / columns)))), fontsize=9, parse_math=False
        )
        axes.set_ylabel(y_label if index % columns == 0 else "")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    shown = [name for name in styles if any(line.name == name for lines in panels.values() for line in lines)]
    handles: list[Any] = [Line2D([], [], markersize=4, **styles[name]) for name in shown]
    seeds = sorted({len(line.runs) for lines in panels.values() for line in lines})
    if seeds[-1] > 1:
        handles.append(Patch(color="0.4", alpha=0.25, linewidth=0))
        shown.append(f"95% interval, {seeds[0]}{f' to {seeds[-1]}' * (len(seeds) > 1)} seeds")
    entry_inches = 0.65 + 0.06 * min(max(map(len, shown)), 30)
    place: Any = {"loc": "outside lower center", "ncols": max(1, int(width / entry_inches))} if size else {}
    legend = figure.legend(
        handles,
        ["-"] * len(shown),
        frameon=False,
        fontsize=8,
        handlelength=4,
        **place or {"loc": "outside right upper"},
    )
    # Set afterwards, because a legend drops a label that starts with an underscore and reads dollars as maths.
    for text, name in zip(legend.get_texts(), shown, strict=True):
        text.set(text=textwrap.fill(name[:90], 30), parse_math=False)
    return figure


def _fit_to(axes: Axes, values: np.ndarray) -> None:
    """An interval from few seeds reaches far past every run, and would flatten the lines if it set the scale."""
    values = values[np.isfinite(values)]
    if len(values) and (margin := 0.05 * np.ptp(values)):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - margin), min(high, values.max() + margin))


def _curves(name: str, smooth: int, axes: Axes, lines: list[Series], styles: Styles) -> None:
    curves = [stats.mean_curve(line.runs, name, smooth) for line in lines]
    end = max(steps[-1] for steps, *_ in curves)
    for line, (steps, *levels) in zip(lines, curves, strict=True):
        if steps[-1] == 0:
            # An untrained control is a level across the panel.
            steps, levels = np.array([0, end]), [level.repeat(2) for level in levels]
        axes.plot(steps, levels[0], markevery=[-1], markersize=5, **styles[line.name])
        axes.fill_between(steps, levels[1], levels[2], color=styles[line.name]["color"], alpha=0.13, linewidth=0)
    _fit_to(axes, np.concatenate([getattr(run, name) for line in lines for run in line.runs]))
    axes.set_xlabel("environment steps")
    axes.ticklabel_format(axis="x", scilimits=(0, 4))


def _scores(argument: str, axes: Axes, lines: list[Series], styles: Styles) -> None:
    values = sorted({line.cell.env["arguments"][argument] for line in lines})
    names = list(dict.fromkeys(line.name for line in lines))
    for index, name in enumerate(names):
        points = [
            (line.cell.env["arguments"][argument], *(line.figures[f"mean{end}"] for end in ("", "_low", "_high")))
            for line in lines
            if line.name == name
        ]
        x, mean, low, high = np.array(sorted(points)).T
        # A small shift keeps the intervals from hiding each other.
        x += (index - (len(names) - 1) / 2) * 0.2 * np.diff(values).min() / len(names)
        axes.plot(x, mean, markersize=5, **styles[name])
        axes.vlines(x, low, high, color=styles[name]["color"], alpha=0.6, linewidth=1)
    _fit_to(axes, np.array([run.score for line in lines for run in line.runs]))
    if len(values) <= 12:
        axes.set_xticks(values)
    axes.set_xlabel(argument, parse_math=False)
