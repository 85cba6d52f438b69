import csv
import dataclasses
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist

from sb3_lmc.cli import main
from sb3_lmc.experiments import load_results, plots, report, stats
from sb3_lmc.experiments.solving import SolvedRule


def store(cells, n_seeds, **env):
    """Write format 1 by hand. `cells` maps (n, agent, setting) to each seed's evaluations, None if it has not run."""
    sizes = sorted({n for n, _, _ in cells})
    rule = {"solved_return": 9, "solved_share": 0.5, "solved_window": 100, "stop_when_solved": False, **env}
    envs = [
        {"id": "Chain", "label": f"Chain n={n}", "family": "Chain", "arguments": {"n": n}, "wrappers": []}
        | {"reward_threshold": None, **rule}
        for n in sizes
    ]
    Path("out/runs").mkdir(parents=True)
    entries = []
    for index, ((n, agent, setting), seeds) in enumerate(cells.items()):
        keys = [f"{index}-{seed}" for seed in range(n_seeds)]
        setting = {} if setting is None else {"rate": setting}
        entries.append({"env": sizes.index(n), "agent": agent, "algo": "dqn", "setting": setting, "runs": keys})
        for key, returns in zip(keys, seeds, strict=True):
            if returns is not None:
                steps, nothing = list(range(1, len(returns) + 1)), [None] * len(returns)
                record = {
                    "format_version": 1,
                    "evaluations": {"timesteps": steps, "returns": returns, "successes": nothing, "values": returns},
                    "training": {"timesteps": steps, "returns": returns, "successes": nothing},
                    "optimal_value": 10,
                    "certificate": None,
                    "cpu_seconds": 1,
                    "versions": {"sb3_lmc": "0.1.0"},
                }
                Path(f"out/runs/{key}.json").write_text(json.dumps(record))
    manifest = {"format_version": 1, "envs": envs, "seeds": list(range(n_seeds)), "cells": entries}
    Path("out/sweep.json").write_text(json.dumps(manifest))


def rows(name):
    return list(csv.DictReader(Path("out", name).read_text(encoding="utf-8").splitlines()))


def test_the_summary_of_a_case_worked_by_hand():
    # The decoys lie outside the last tenth of the run.
    seeds = [[-500] * 90 + [score] * 9 + [last] for score, last in [(0, 0), (2, 2), (5, -5), (10, 10)]]
    store({(5, "A", None): seeds, (9, "A", None): seeds}, 4)
    row = report("out", quiet=True)[0]
    assert (row["mean"], row["iqm"], row["solved"], row["regret"], row["final"]) == (4, 3, 0.25, 6, 1.75)
    # The scores have a variance of 56/3, and Student's t with 3 degrees of freedom is 3.182.
    assert [4 - row["mean_low"], row["mean_high"] - 4] == pytest.approx([3.182 * (56 / 12) ** 0.5] * 2, 1e-3)
    assert [float(row["mean"]) for row in rows("summary.csv")] == [4, 4]
    assert [float(row["score"]) for row in rows("runs.csv")] == [0, 2, 4, 10] * 2
    assert {path.name for path in Path("out").glob("*.png")} == {"curves.png", "regret.png", "score_vs_n.png"}


@pytest.mark.parametrize(
    ("sizes_and_limits", "panels"),
    [
        ([(2, 8), (3, 12)], {"n": {"Chain": 2}}),
        ([(2, 8), (3, 8)], {"n": {"Chain max_episode_steps=8": 2}}),
        (
            [(2, 8), (3, 8), (3, 12)],
            {"n": {"Chain max_episode_steps=8": 2}, "max_episode_steps": {"Chain n=3": 2}},
        ),
    ],
)
def test_a_time_limit_may_grow_with_the_argument_that_is_plotted(sizes_and_limits, panels):
    store({(index, "A", None): [[1]] for index in range(len(sizes_and_limits))}, 1)
    cells = load_results("out")
    for cell, (n, limit) in zip(cells, sizes_and_limits, strict=True):
        cell.env["arguments"] = {"n": n, "max_episode_steps": limit}
    figures = plots._by_argument([plots.Series("A", cell, cell.runs, held_out=False) for cell in cells])
    assert {name: {title: len(lines) for title, lines in one.items()} for name, one in figures.items()} == panels


def test_a_grid_is_picked_on_some_seeds_and_reported_on_the_others(capsys):
    lucky, steady = [[9], [9], [1], [3]], [[8], [8], [8], [8]]
    store({(5, "A", 0.1): steady, (5, "A", 0.2): lucky, (5, "B", None): lucky}, 4)
    summary = report("out")
    assert [(row["mean"], row["selected"]) for row in summary] == [(8, False), (5.5, True), (5.5, True)]
    best = [(row["setting"], row["seeds"], row["mean"], row["held_out"]) for row in rows("best.csv")]
    assert best == [('{"rate": 0.2}', "2", "2.0", "True"), ("", "4", "5.5", "False")]
    assert "picked on the first 2 of the seeds" in capsys.readouterr().out
    assert report("out", tuning_seeds=3.0, quiet=True)[0]["selected"]
    assert main(["report", "out", "--tuning-seeds", "4"]) == 2
    assert "leaves none to report on" in capsys.readouterr().err


def test_settings_are_compared_on_the_seeds_that_they_share():
    store({(5, "A", 1): [[5], [100], None, None], (5, "A", 2): [[6], None, None, None]}, 4)
    assert stats.best_setting(load_results("out"), {0, 1}).setting == {"rate": 2}


def test_runs_that_stop_when_solved_are_picked_by_their_speed():
    cells = {(5, "A", 1): [[8, 8, 10]] * 2, (5, "A", 2): [[0, 10]] * 2, (5, "A", 3): [[8.9]] * 2}
    store(cells, 2, stop_when_solved=True, solved_window=2)
    summary = report("out", quiet=True)
    assert [(row["episodes_to_solve"], row["solved"]) for row in summary] == [(3, 1), (2, 1), (math.inf, 0)]
    assert [row["selected"] for row in summary] == [False, True, False]


@pytest.mark.parametrize("finished", [[1], None])
def test_an_unfinished_sweep_says_what_is_missing(finished, capsys):
    store({(5, "A", None): [finished, None, None], (5, "B", 1): [None] * 3, (5, "B", 2): [None] * 3}, 3)
    Path("out/failures").mkdir()
    Path("out/failures/0-2.json").touch()
    assert main(["report", "out"]) == 0
    printed = capsys.readouterr().out
    assert f"of 9 runs, {7 if finished else 8} are missing and 1 failed" in printed
    assert f"Chain n=5, A: missing seeds {'1' if finished else '0, 1'}; failed seeds 2" in printed
    assert rows("summary.csv")[1]["mean"] == ""
    assert "crashed, and that the means leave out: 1." in Path("out/table.md").read_text()


def test_agent_names_stay_text(capsys):
    names = ["=1+1", "../../up", r"_a $\oops$", "[bold]x[/red] :smile:", 'é, "quoted"']
    store({(5, name, None): [[1]] for name in names}, 1)
    report("out", plot_format="svg")
    printed, picture = capsys.readouterr().out, Path("out/curves.svg").read_text(encoding="utf-8")
    assert all(name in printed for name in names)
    assert names[2] in picture
    assert [row["agent"] for row in rows("summary.csv")] == ["'=1+1", *names[1:]]
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_a_folder_without_a_sweep_is_one_line(capsys):
    assert main(["report", "nowhere"]) == 2
    assert "has no readable sweep.json" in capsys.readouterr().err


def test_reading_results_imports_no_torch():
    script = "import sys; from sb3_lmc.experiments import report; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("ours", "trim"), [(stats.mean, 0), (stats.interquartile_mean, 5)])
def test_intervals_agree_with_a_plain_bootstrap(ours, trim):
    rng = np.random.default_rng(1)
    values = rng.exponential(size=23)
    low, high = np.percentile(np.sort(rng.choice(values, (20_000, 23)))[:, trim : 23 - trim].mean(1), [2.5, 97.5])
    assert ours(values)[0] == pytest.approx(np.sort(values)[trim : 23 - trim].mean())
    assert ours(values)[1:] == pytest.approx((low, high), abs=0.05 * (high - low))


@pytest.mark.parametrize("estimate", [stats.mean, stats.interquartile_mean])
@pytest.mark.parametrize("seeds", [2, 4, 5, 9])
def test_an_interval_from_few_seeds_covers_the_truth(estimate, seeds):
    intervals = [estimate(values)[1:] for values in np.random.default_rng(0).normal(size=(500, seeds))]
    assert 0.91 < np.mean([low < 0 < high for low, high in intervals]) < 0.98


@pytest.mark.parametrize(("evaluations", "covered"), [(1, 1), (8, 1), (10, 1), (20, 2), (100, 10), (500, 10)])
def test_a_score_is_that_of_the_end_of_training(evaluations, covered):
    store({(5, "A", None): [list(range(evaluations))[::-1]]}, 1)
    (run,) = load_results("out")[0].runs
    assert (run.score, run.regret) == ((covered - 1) / 2, 10 - (covered - 1) / 2)


def test_an_evaluation_just_after_another_draws_no_spike():
    store({(5, "A", None): [[1, 2, 9, 3], [1, 2, 3], [1, 2, 0, 3]]}, 3)
    steps = [[1000, 2000, 3000, 3016], [1000, 2000, 3000], [1000, 2000, 3000, 3008]]
    runs = load_results("out")[0].runs
    runs = [dataclasses.replace(run, timesteps=np.array(own)) for run, own in zip(runs, steps, strict=True)]
    assert [list(column) for column in stats.mean_curve(runs, "returns")[:2]] == [[1000, 2000, 3016], [1, 2, 3]]


def test_a_report_replaces_only_its_own_unedited_files():
    store({(5, "A", None): [[1]], (9, "A", None): [[2]]}, 1)
    Path("out/score_vs_mine.svg").write_text("my figure")
    report("out", quiet=True, plot_format="svg")
    manifest = json.loads(Path("out/sweep.json").read_text())
    Path("out/sweep.json").write_text(json.dumps(manifest | {"cells": manifest["cells"][1:]}))
    report("out", quiet=True, plot_format="svg")
    assert [row["mean"] for row in rows("summary.csv")] == ["2.0"]
    assert [path.name for path in Path("out").glob("score_vs_*")] == ["score_vs_mine.svg"]

    Path("out/table.tex").write_text("my edits")
    with pytest.warns(UserWarning, match=r"report_2, .*: table\.tex"), pytest.warns(UserWarning, match="has a grid"):
        manifest["seeds"], manifest["cells"][0]["runs"] = [0, 1], ["0-0", "1-0"]
        Path("out/sweep.json").write_text(json.dumps(manifest | {"cells": manifest["cells"][:1]}))
        report("out", quiet=True, plot_format="svg", tuning_seeds=1)
    assert Path("out/table.tex").read_text() == "my edits"
    assert [row["mean"] for row in rows("report_2/summary.csv")] == ["1.5"]


def test_a_run_that_ended_early_keeps_its_last_value_on_the_curve():
    store({(5, "A", None): [[0, 4], [2, 6, 8, 10]]}, 2)
    steps, mean, low, high = stats.mean_curve(load_results("out")[0].runs, "returns")
    assert (list(steps), list(mean)) == ([1, 2, 3, 4], [1, 5, 6, 7])
    np.testing.assert_allclose([high - mean, mean - low], [12.706 * np.array([1, 1, 2, 3])] * 2, 1e-4)


@pytest.mark.parametrize(
    ("window", "share", "successes", "expected"),
    [(100, 0.5, [1] * 60, 50), (4, 0.5, [1, 0, 0, 0, 1, 0, 0, 1], 8), (None, 0.25, [0] * 6 + [1] * 3, 8)],
)
def test_episodes_to_solve(window, share, successes, expected):
    assert SolvedRule(None, share, window).episodes_to_solve([0] * len(successes), successes) == expected


@pytest.mark.parametrize("target", [None, 0.7])
@pytest.mark.parametrize("window", [None, 1, 7, 40])
@pytest.mark.parametrize("first", [1, 3])
def test_the_report_counts_episodes_by_the_rule_that_stops_runs(target, window, first):
    answers = set()
    for returns in np.random.default_rng(0).random((40, 30)) ** np.linspace(8, 0.1, 40)[:, None]:
        episodes = returns.tolist(), (returns > 0.6).tolist()
        stops = list(map(SolvedRule(target, 0.25, window, first).add, *episodes))
        answers.add(expected := stops.index(True) + 1 if any(stops) else math.inf)
        assert SolvedRule(target, 0.25, window, first).episodes_to_solve(*episodes) == expected
    assert len(answers) > 2
    assert min(answers) >= first


def test_a_run_too_short_to_solve_its_task_is_neither_solved_nor_unsolved(capsys):
    cells = {(5, "Short", None): [[10] * 49] * 2, (5, "Good", None): [[10] * 50] * 2, (5, "Bad", None): [[0] * 50] * 2}
    store(cells, 2, stop_when_solved=True)
    report("out")
    figures = [(row["solved"], row["episodes_to_solve"]) for row in rows("summary.csv")]
    assert figures == [("", ""), ("1.0", "50.0"), ("0.0", "inf")]
    assert "too few episodes to solve their task: 2." in capsys.readouterr().out


def test_smoothing_averages_each_run_over_its_last_evaluations():
    store({(5, "A", None): [[3, 6, 0, 12], [1, 3]]}, 2)
    assert list(stats.mean_curve(load_results("out")[0].runs, "returns", 3)[1]) == [2, 3.25, 2.5, 4]


def test_a_paper_gets_its_tables_and_a_figure_of_its_size(monkeypatch):
    store({(5, "ε_1 & 50% | [x]", None): [[2], [2]], (5, "B", None): [[10], [10]]}, 2)
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: drawn.append(figure) or save(figure, *a, **k))
    assert main(["report", "out", "--format", "pdf", "--size", "3.25", "2.5", "--smooth", "3"]) == 0
    page = Path("out/curves.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 180 ]" in page
    assert b"/Type3" not in page
    assert [text.get_text() for text in drawn[0].legends[0].get_texts()][1:] == ["B", "95% interval, 2 seeds"]
    assert "mean of 3 evaluations" in drawn[0].axes[0].get_ylabel()
    latex, markdown = (Path("out", name).read_text(encoding="utf-8").splitlines() for name in ("table.tex", "table.md"))
    assert latex[4].startswith(r"Chain n=5 & $\epsilon$\_1 \& 50\% \textbar{} {[}x{]} & 2 & 2 {[}2, 2{]} &")
    assert latex[5] == r" & B & 2 & 10 {[}10, 10{]} & 10 {[}10, 10{]} & 100\% & 0 \\"
    assert markdown[2] == r"| Chain n=5 | ε\_1 \& 50% \| [x] | 2 | 2 [2, 2] | 2 [2, 2] | 0% | 8 |"
    assert main(["report", "out", "--size", "800", "600"]) == main(["report", "out", "--smooth", "0"]) == 2


def test_latex_gets_commands_for_the_signs_that_it_cannot_set():
    store({(5, "λ≤Λ ϵΑ --fast ~^\\", None): [[2], [2]]}, 2)
    assert main(["report", "out"]) == 0
    name = Path("out/table.tex").read_text(encoding="ascii").splitlines()[4].split(" & ")[1]
    assert name == r"$\lambda$$\leq$$\Lambda$ $\epsilon$A -{}-fast \textasciitilde{}\textasciicircum{}\textbackslash{}"


# Linear RGB as seen with normal vision, and without red or green cones (Viénot, Brettel and Mollon, 1999).
@pytest.mark.parametrize(
    "vision",
    [
        np.eye(3),
        [[0.11238, 0.88762, 0], [0.11238, 0.88762, 0], [0.00401, -0.00401, 1]],
        [[0.29275, 0.70725, 0], [0.29275, 0.70725, 0], [-0.02234, 0.02234, 1]],
    ],
)
def test_ten_lines_differ_in_colour_dashes_and_marker(vision):
    styles = [plots.style(index) for index in range(plots.MAX_LINES)]
    seen = (np.array([to_rgb(style["color"]) for style in styles[:10]]) ** 2.2 @ np.transpose(vision)).clip(0) ** (
        1 / 2.2
    )
    assert pdist(seen).min() > 0.1
    assert len({style["linestyle"] for style in styles[:10]}) == len({style["marker"] for style in styles[:10]}) == 10
    for first, second in itertools.combinations(styles, 2):
        assert sum(first[name] != second[name] for name in first) >= 2
