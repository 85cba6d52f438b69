"""Pictures of certificates. Names in them are plain text, never math."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sb3_lmc.certificates.results import GapCertificate, LogCertificate, ValueCertificate, rounded
from sb3_lmc.persistence.files import atomic_write
from sb3_lmc.tabular.certified import CertifiedAlgorithm


def _figure(title: str, verdict: str = "", height: float = 4.8) -> Figure:
    """An empty figure, with the verdict and its numbers as a caption."""
    figure = Figure(figsize=(7.5, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, 75), parse_math=False)
    figure.supxlabel(textwrap.fill(verdict, 105), fontsize=9, parse_math=False)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure as a PNG file."""
    with atomic_write(path) as file:
        figure.savefig(file, format="png")


def _draw_gap(axes: Axes, episodes: np.ndarray, curves: dict[str, np.ndarray], epsilon: float) -> None:
    axes.set(xscale="log", yscale="log", xlabel="episodes", ylabel="gap to the optimal return")
    for label, curve in curves.items():
        if (curve > 0).any():
            shown = np.ma.masked_equal(curve, 0)
            axes.plot(np.maximum(episodes, 1), shown, "o-", drawstyle="steps-post", markevery=[-1], label=label)
    axes.axhline(epsilon, color="black", linestyle=":", label=f"ε = {epsilon:g}")


def bound_figure(agent: CertifiedAlgorithm, title: str, verdict: str) -> Figure:
    """An agent's bound against its episodes."""
    figure, (episodes, bounds) = _figure(title, verdict), np.array(agent.bound_history, float).T
    _draw_gap(axes := figure.subplots(), episodes, {"bound on the gap": bounds}, agent.epsilon)
    axes.legend()
    return figure


def visits_figure(agent: CertifiedAlgorithm, title: str) -> Figure:
    """Where an agent's data came from."""
    figure, counts = _figure(title), agent.counts.astype(float)
    axes, shown = figure.subplots(), counts.sum(axis=0).T if agent.stationary else counts.sum(axis=2)
    scale = LogNorm(1, max(shown.max(), 10))
    image = axes.imshow(np.ma.masked_equal(shown, 0), norm=scale, aspect="auto", interpolation="nearest")
    axes.set(xlabel="state", ylabel="action" if agent.stationary else "step")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="visits (white: none)")
    return figure


def _span(low: float, high: float) -> str:
    return f"{rounded(low, False, 4)} to {rounded(high, True, 4)}"


def _draw_value(axes: Axes, result: ValueCertificate) -> None:
    episodes, low, high = np.array(result.history, float).T
    label = f"interval at δ = {result.delta:g}, in the end {_span(result.low, result.high)}"
    axes.fill_between(episodes, low, high, step="post", alpha=0.4, label=label)
    axes.vlines(result.episodes, result.low, result.high)
    if result.episodes:
        axes.axhline(result.mean, color="C1", label=f"estimate, the mean of all the episodes: {result.mean:.4g}")
    if result.threshold is not None:
        axes.axhline(result.threshold, color="black", linestyle=":", label=f"threshold: {result.threshold:g}")
    axes.set(xlabel="pairs of episodes" if result.comparison else "episodes")
    axes.set(ylabel="lead over the other policy" if result.comparison else "expected return")
    axes.legend()


def _draw_intervals(axes: Axes, result: LogCertificate) -> None:
    bars: list[tuple[str, float, float, float | None, str]] = []
    for name, one in (("this policy", result), ("the policy that looks best", result.estimated)):
        if one is not None:
            value, low, high = one.approximate
            bars.append((f"{name}\nguaranteed: {_span(one.low, one.high)}", one.low, one.high, None, "C0"))
            bars.append((f"about {value:.4g}, no guarantee:\n{_span(low, high)}", low, high, value, "C1"))
    logged = result.logging_value
    bars.append(
        (f"the logging policy\nguaranteed: {_span(logged.low, logged.high)}", logged.low, logged.high, None, "C7")
    )
    for place, (_, low, high, estimate, color) in enumerate(bars):
        axes.plot([low, high], [place, place], "|-" if estimate is None else "|--", color=color, markersize=10)
        if estimate is not None:
            axes.plot(estimate, place, "o", color=color)
    axes.set_yticks(range(len(bars)), [bar[0] for bar in bars], fontsize=9)
    axes.set(xlabel="expected return", ylim=(len(bars) - 0.5, -0.5))


def _draw_shortages(axes: Axes, result: LogCertificate) -> None:
    places = range(len(result.shortages))
    axes.barh(places, [one.share for one in result.shortages])
    labels = [f"{str(one.state)[:20]}, {str(one.action)[:20]} ({one.visits:,} rows)" for one in result.shortages]
    axes.set_yticks(places, labels, parse_math=False, fontsize=9)
    axes.set(xlabel="share of the bound on the gap", ylabel="state and action to collect")
    axes.invert_yaxis()


def result_figure(result: ValueCertificate | GapCertificate | LogCertificate, title: str, verdict: str) -> Figure:
    """The bounds against the episodes or, for a log, its intervals and the pairs that most need more data.

    :param title: Names the policy.
    :param verdict: The caption.
    """
    figure = _figure(title, verdict, 7.5 if isinstance(result, LogCertificate) else 4.8)
    if isinstance(result, GapCertificate):
        axes, (episodes, least, most) = figure.subplots(), np.array(result.history, float).T
        curves = {
            f"at most {rounded(result.bound, True, 4)}": most,
            f"at least {rounded(result.at_least, False, 4)}": least,
        }
        _draw_gap(axes, episodes, curves, result.epsilon)
        # A logarithmic axis has no place for an estimate of 0, which then shows only in the legend.
        label = f"estimated gap {result.estimated_gap:.4g} and return {result.estimate:.4g}, no guarantee"
        axes.plot(max(result.episodes, 1), result.estimated_gap or np.nan, "D", color="C2", label=label)
        axes.legend()
    elif isinstance(result, ValueCertificate):
        _draw_value(figure.subplots(), result)
    else:
        above, below = figure.subplots(2)
        _draw_intervals(above, result)
        _draw_shortages(below, result)
    return figure
