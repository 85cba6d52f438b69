"""`certify_log`, and the files that it reads and writes."""

import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from benchmarks.certificate_soundness import random_log
from sb3_lmc.certificates import NamedPolicy, certify_gap, certify_log, sheets
from sb3_lmc.common.checks import InputError

ENV = gym.make("sb3_lmc/RiverSwim3-v0")
MDP = ENV.unwrapped.mdp
STATES, ACTIONS = np.array(["NA", "007", "=1+1"]), np.array(["rest, a bit", "-swim é"])
HEADER = "episode,state,action,reward,next_state,terminated\n"


def numbers(episodes=300):
    return random_log(MDP, episodes, np.random.default_rng(0))


def names(episodes=300):
    log = numbers(episodes)
    return log.assign(state=STATES[log["state"]], next_state=STATES[log["next_state"]], action=ACTIONS[log["action"]])


def certify(log, **settings):
    return certify_log(log, **{"horizon": 6, "reward_range": (0, 1), "stationary": True, **settings})


def write(text):
    Path("log.csv").write_bytes(text.encode())
    return "log.csv"


def test_a_bandit_by_hand():
    log = write(HEADER + "".join(f"{i},s,{'ab'[i % 2]},{(0.8, 0.3)[i % 2]},s,1\n" for i in range(200)))
    result = certify_log(log, 1, (0, 1), 0.1, states=["s"], actions=["a", "b"])
    # One of K = 4 outcomes was seen in each row, and δ is shared among 2 × 2 rows and the start.
    row, start = (1 - math.exp(-math.log(2 * 4 * 5 / 0.1) / n) for n in (100, 200))
    assert result.policy.action(0, "s") == "a" and (result.episodes, result.held_out) == (200, 0)
    assert result.low == pytest.approx(0.8 * (1 - row) * (1 - start))
    assert result.high == pytest.approx(1 - 0.2 * (1 - row) * (1 - start))
    assert result.bound == pytest.approx(start)
    worse = certify_log(log, 1, (0, 1), 0.1, {"s": "b"}, states=["s"], actions=["a", "b"])
    assert worse.improvements == ((0, "s", "a", pytest.approx(0.8 * (1 - row) - 0.3 - 0.7 * row)),)


def test_names_come_back_as_they_were_and_stay_text_in_the_table():
    result = certify(names(20_000))
    table = [[list(ACTIONS).index(result.policy.action(step, state)) for state in STATES] for step in range(6)]
    assert (
        result.low <= MDP.evaluate(table) <= result.high
        and MDP.optimal_value() - MDP.evaluate(table) <= result.bound < 0.5
    )
    assert (result.episodes, result.held_out) == (18_000, 2000) and json.loads(result.to_json())["estimated"]["low"] > 0
    result.policy.to_csv("policy.csv")
    assert "\n0,'=1+1,'-swim é," in Path("policy.csv").read_text("utf-8")
    again = certify(names(20_000), policy="policy.csv")
    assert (again.low, again.high, again.bound) == (result.low, result.high, result.bound)


def test_every_way_to_give_a_policy_means_the_same():
    listed = {"states": STATES, "actions": ACTIONS}
    rule = dict(zip(STATES, ACTIONS[[1, 1, 0]], strict=True))
    results = [certify(names(), policy=policy, **listed) for policy in (rule, rule.get, [1, 1, 0], [[1, 1, 0]] * 6)]
    assert all(one == results[0] for one in results) and results[0].low <= MDP.evaluate([1, 1, 0]) <= results[0].high
    assert certify(numbers(), policy=[1, 1, 0], states=3, actions=2).bound == results[0].bound


def test_a_logs_policy_can_be_judged_in_the_env():
    policy = certify(numbers()).policy
    table = certify_gap(policy, ENV, 9, simulate=True).table
    assert table.tolist() == [[policy.action(step, state) for state in range(3)] for step in range(6)]


def test_thin_data_name_the_pair_to_collect():
    log = numbers(3000)
    # Each episode is cut short before it would take that action there.
    before = ((log["state"] == 1) & (log["action"] == 1)).groupby(log["episode"]).cumsum() == 0
    assert certify(log[before], states=3, actions=2).shortages[0][:3] == (1, 1, 0)


def test_no_data_are_asked_for_where_episodes_end():
    rows = "".join(f"{i},start,{i % 2},0,hall,0\n{i},hall,{i % 2},{i % 2},goal,1\n" for i in range(200))
    result = certify(write(HEADER + rows))
    assert result.shortages and "goal" not in {one.state for one in result.shortages}


@pytest.mark.parametrize(
    "save",
    [
        lambda log: "\ufeff" + log.to_csv(index=False, lineterminator="\r\n"),
        lambda log: "sep=;\nMy log\n\n" + log.to_csv(index=False, sep=";", decimal=",") + ";;;;;\n\n",
        lambda log: log.iloc[:, ::-1].rename(columns=lambda name: name.replace("_", " ").title()).to_csv(sep="\t"),
        lambda log: log.to_csv().replace("é", "e\u0301", 1),
        lambda log: log.assign(terminated=0, episode=log["episode"] * 1.0).to_csv(index=False, quoting=1),
        lambda log: log.sort_values("episode", kind="stable").to_csv(index=False).replace("False", " FALSE "),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_result(save):
    settings = {"states": STATES, "actions": ACTIONS}
    assert certify(write(save(names())), **settings) == certify(names(), **settings)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,a,x,0,b,0\n\n1,b,x,7,a,0", "row 4: the reward 7 is outside `reward_range`"),
        ("1,a,x,NaN,b,0", "row 2: `reward` is 'NaN'"),
        ("1,a,,0,b,0", "row 2: `action` is ''"),
        ("1,a,x,0,b,maybe", "row 2: `terminated` is 'maybe'"),
        ("1,a,x,0,b,0\n1,a,x,0,b,0", "row 3: episode 1 is in state 'a', but row 2 led to 'b'"),
        ("1,a,x,0,b,1\n1,b,x,0,b,0", "row 3: episode 1 goes on after it terminated in row 2"),
        ("1,a,x,0,a,0\n" * 7, "row 8: episode 1 is longer than `horizon`"),
        ("1,a,x,0,a,0\n1,a,x,1,a,0", "row 3: the reward is 1, but row 2 paid 0 .*reward_noise=True"),
        ("1,a,x,0,5,b,0", "Expected 6 fields in line 2"),
        ("1,c,x,0,c,0", "No row could be counted"),
        ("", "no rows"),
    ],
)
def test_a_bad_row_is_named(rows, message):
    with pytest.raises(InputError, match=message):
        certify(write(HEADER + rows), states=["a", "b"], actions=["x"])


def test_a_step_column_must_count_from_the_start():
    log = numbers(20)
    steps = log.groupby("episode").cumcount()
    assert certify(log.assign(step=steps)) == certify(log.assign(Step=steps + 1)) == certify(log)
    with pytest.raises(InputError, match="row 3: `step` is 2, but this row is step 0"):
        certify(log.assign(step=steps + 2 * (log["episode"] == 3)))


def test_names_that_look_alike_get_a_warning():
    with pytest.warns(UserWarning, match="'X' and 'x' are treated as different"):
        assert certify(write(HEADER + "1,a,x,0,a,0\n1,a,X,0,a,0"), states=["a"]).policy.actions == ["X", "x"]


def test_bad_tables(monkeypatch):
    with pytest.raises(InputError, match="no column `reward`"):
        certify(write(names().drop(columns="reward").to_csv()))
    with pytest.raises(InputError, match=r"row 2: `reward` is '1,250'\. Its comma or point could be"):
        certify(write(HEADER + '1,a,x,"1,250",a,0'), reward_range=(0, 2000))
    with pytest.raises(InputError, match=r"row 0: `state` is 'a'\. Give it one action"):
        NamedPolicy.read(pd.DataFrame({"state": ["a", "a"], "action": [0, 1]}))
    monkeypatch.setattr(sheets, "MAX_ROWS", 100)
    for log in (names(), write(names().to_csv())):
        with pytest.raises(InputError, match="past row 100"):
            certify(log)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_the_same_as_its_table(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    log = numbers(30).sort_values("episode", kind="stable")
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=[*rows["state"], rows["next_state"].iloc[-1]],
            actions=list(rows["action"]),
            rewards=list(rows["reward"]),
            terminations=list(rows["terminated"]),
            truncations=[False] * 5 + [True],
        )
        for _, rows in log.groupby("episode")
    ]
    spaces = {"observation_space": ENV.observation_space, "action_space": ENV.action_space}
    dataset = minari.create_dataset_from_buffers("river-v0", buffers, **spaces)
    assert certify(dataset) == certify("minari:river-v0") == certify(tmp_path / "river-v0") == certify(log)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minigrid_dataset_gives_a_function_its_observations_and_a_table_that_reads_back(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    parts = {"direction": gym.spaces.Discrete(4), "image": gym.spaces.Box(0, 255, (7, 7, 3), np.uint8)}
    space = gym.spaces.Dict(parts | {"mission": gym.spaces.Text(14, charset="reach the goal")})
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations={
                "direction": np.array([i % 2, 3]),
                "image": np.full((2, 7, 7, 3), i % 2, np.uint8),
                "mission": ["reach the goal"] * 2,
            },
            actions=[i // 2 % 2],
            rewards=[float(i % 2 == i // 2 % 2)],
            terminations=[True],
            truncations=[False],
        )
        for i in range(100)
    ]
    minari.create_dataset_from_buffers("grid-v0", buffers, observation_space=space, action_space=ENV.action_space)
    best = certify_log("minari:grid-v0", 1, (0, 1))
    best.policy.to_csv("policy.csv")
    for policy in ("policy.csv", lambda seen: seen["image"][3, 3, 0]):
        same = certify_log("minari:grid-v0", 1, (0, 1), policy=policy)
        assert same.low == best.low > 0.4 and same.approximate.value == 1
