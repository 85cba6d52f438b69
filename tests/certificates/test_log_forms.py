"""Logs in the orders, layouts and formats that people have."""

import gzip
import math
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from benchmarks.certificate_soundness import random_log, reordered
from sb3_lmc import BPIUCRL
from sb3_lmc.certificates import certify_log
from sb3_lmc.common import memory
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.finite import RandomMDP

MDP = RandomMDP(3, 2, 4, termination=0.3, random_start=True, outcome_rewards=True).mdp
LOG = reordered(random_log(MDP, 400, np.random.default_rng(0)), 0)
STEP = LOG.groupby("episode").cumcount()
DONE = LOG["terminated"] | (STEP == 3)


def certify(log, **settings):
    return certify_log(log, **{"horizon": 4, "reward_range": (0, 1), "stationary": True, **settings})


def figures(result):
    return result.low, result.high, result.bound, *result.approximate, *result.logging_value


def bandit(state, action, reward):
    return pd.DataFrame({"state": state, "action": action, "reward": np.asarray(reward, float)})


@pytest.mark.parametrize("settings", [{}, {"reward_noise": True}])
def test_the_order_of_the_episodes_changes_nothing(settings):
    mixed = LOG.assign(step=STEP).sample(frac=1, random_state=0)
    first, *others = (certify(log, **settings) for log in (LOG, mixed, *(reordered(LOG, way) for way in (3, 6, 9))))
    assert all(one == first and one.policy.to_frame().equals(first.policy.to_frame()) for one in others)


def test_an_action_that_was_found_in_the_log_pays_for_not_being_listed():
    log, settings = bandit("s", ["a", "b"] * 100, [0.8, 0.3] * 100), {"delta": 0.1, "states": ["s"]}
    with pytest.warns(UserWarning, match="the action 'a'"):
        partly = certify_log(log, 1, (0, 1), actions=["b"], **settings)
    # δ has 2 × 1 + 1 shares. Each of two found actions gets 1/6 of one. One beside a listed one gets 1/2 of 1/2.
    for result, shares in ((certify_log(log, 1, (0, 1), **settings), 3 * 6), (partly, 3 * 4)):
        kept = math.exp(-math.log(2 * 4 * shares / 0.1) * (1 / 100 + 1 / 200))
        assert result.policy.action(0, "s") == "a" and result.low == pytest.approx(0.8 * kept)


@pytest.mark.parametrize(
    "log",
    [
        LOG.drop(columns="episode").assign(truncated=STEP == 3),
        LOG.drop(columns="episode").assign(step=STEP + 1),
        LOG.drop(columns="episode"),
        LOG.assign(next_state=LOG["next_state"].where(DONE)),
        LOG.assign(done=DONE),
    ],
)
def test_what_the_rows_imply_may_be_left_out(log):
    assert figures(certify(log)) == figures(certify(LOG))


def test_a_missing_final_state_is_the_same_however_it_is_written():
    bare = certify(LOG.drop(columns="next_state"))
    LOG.assign(next_state=LOG["next_state"].mask(DONE)).to_csv("log.csv", na_rep="NA")
    assert certify("log.csv") == bare and bare.censored_rows == 0
    best = bare.policy.over(range(3), range(2), np.zeros((4, 3), bool))
    assert bare.low <= MDP.evaluate(best) <= bare.high < bare.low + 1.2 * (certify(LOG).high - certify(LOG).low)


def test_formats_and_names_of_columns():
    pytest.importorskip("pyarrow")
    mine = LOG.rename(columns={"state": "s", "terminated": "done"}).assign(state="Ohio", step=7)
    mine.to_csv("log.csv.gz", sep=";")
    mine.set_index("episode").to_parquet("log.parquet")
    columns = {"state": "s", "terminated": "done", "step": None}
    assert certify("log.csv.gz", columns=columns) == certify("log.parquet", columns=columns) == certify(LOG)
    for wrong, message in (({"s": "state"}, "Unknown key of `columns`"), ({"done": "over"}, "no column `over`")):
        with pytest.raises(InputError, match=message):
            certify(mine, columns=wrong)
    for name, message in (("cut.csv.gz", "can't be decompressed"), ("cut.parquet", "not a whole Parquet file")):
        Path(name).write_bytes(gzip.compress(LOG.to_csv().encode())[:500])
        with pytest.raises(InputError, match=message):
            certify(name)


def test_arrow_columns_and_parquet_under_other_names():
    pytest.importorskip("pyarrow")
    log = LOG.assign(step=STEP)
    log.to_parquet("log.parquet.gzip", compression="gzip")
    log.to_parquet("parts", partition_cols=["action"])
    for source in (log.convert_dtypes(dtype_backend="pyarrow"), "log.parquet.gzip", "parts"):
        assert figures(certify(source)) == figures(certify(LOG))


def test_rewards_and_flags_as_a_vec_env_gives_them():
    log = LOG.assign(**{name: list(LOG[[name]].to_numpy()) for name in ("reward", "terminated")})
    assert figures(certify(log)) == figures(certify(LOG))
    with pytest.raises(InputError, match="row 0: `reward` is"):
        certify(LOG.assign(reward=list(np.zeros((len(LOG), 2)))))


@pytest.mark.parametrize("name", ["two.zip", "log.csv.bz2", "log.tar.gz"])
def test_an_archive_that_pandas_cannot_unpack_is_refused(name):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("log.csv", LOG.to_csv())
        archive.writestr("__MACOSX/._log.csv", "")
    with pytest.raises(InputError, match="can't be decompressed"):
        certify(name)


def test_a_time_limit_is_not_a_termination():
    # Every step pays 1, and the logger stopped after 2 of the 4 steps.
    log = bandit("s", "a", np.ones(4000)).assign(next_state="s")
    flag, settings = np.arange(4000) % 2, {"states": ["s"]}
    for columns in ({"truncated": flag}, {"truncated": flag, "done": flag}):
        result = certify(log.assign(**columns), **settings)
        assert 2.9 < result.low <= 4 == result.high
    doubtful = certify(log.assign(done=flag), **settings)
    assert doubtful.censored_rows == 2000 and doubtful.low <= 2 and doubtful.high == 4
    assert doubtful.logging_value.low <= 2 and doubtful.logging_value.high == 4


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("done_at_the_limit", [True, False])
def test_a_termination_at_the_time_limit_is_not_taken_for_going_on(steps, done_at_the_limit):
    # Half of the customers leave at each step, so their value is 1.875. Gymnasium's time limit sets both flags.
    ends = [[True], [False]] if steps == 1 else [[True], [True], [False, True], [False, False]]
    left = np.concatenate(ends * 5000)
    cut = np.concatenate([np.arange(len(one)) == steps - 1 for one in ends] * 5000)
    log = bandit("s", "a", np.ones(len(left))).assign(next_state="s", truncated=cut)
    result = certify(log.assign(done=left | (cut & done_at_the_limit)), states=["s"])
    assert result.low <= 1.875 <= result.high
    assert done_at_the_limit or 1.6 < result.low < result.high < 2


def test_done_before_the_longest_episode_ends_is_a_termination():
    only_done = LOG.drop(columns="terminated").assign(done=DONE)
    result = certify(only_done, states=3)
    assert result.censored_rows == 0 and result.logging_value == certify(LOG).logging_value
    assert result.high == pytest.approx(certify(LOG, states=3).high, abs=0.05)


def test_episodes_that_are_still_running_do_not_favour_those_that_ended():
    # Half of the customers leave at each step, and the log was exported after one. Their value is 1 + 1/2 + 1/4 + 1/8.
    log = bandit("s", "a", np.ones(2000)).assign(episode=range(2000), terminated=np.arange(2000) % 2)
    result = certify(log)
    assert result.censored_rows == 1000 and result.low <= 1.875 <= result.high


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (bandit("s", ["a", "NA"], [0, 0]).assign(done=1), "row 1: `action` is 'NA'.*list it in `actions`"),
        (bandit("s", "a", [0] * 8), "row 4: the episode from row 0 is longer.*add an `episode` column"),
        (bandit("s", "a", [0, 0]).assign(episode=[1, 2]), "no column `terminated` or `done`"),
        (bandit("s", "a", [0, 0]).assign(episode=1, truncated=1), "goes on after it ended"),
        (bandit("s", "a", np.arange(50) / 50).assign(terminated=1), "more different rewards.*reward_noise=True"),
    ],
)
def test_what_the_rows_leave_unclear_is_refused(log, message):
    with pytest.raises(InputError, match=message):
        certify(log)


def test_na_is_an_action_if_it_is_listed():
    result = certify_log(bandit("s", ["EU", "NA"] * 50, [0, 1] * 50), 1, (0, 1), actions=["EU", "NA"])
    assert result.policy.action(0, "s") == "NA"


@pytest.mark.parametrize("states", [["0", "1", "2+"], ["0", "1"], [0, 1], [0.0, 1.0], [(0, 1), (1, 0)]])
def test_a_function_gets_the_states_as_the_log_has_them(states):
    log, seen = bandit(states * 20, "a", [0] * 20 * len(states)), set()
    certify_log(log, 1, (0, 1), policy=lambda state: seen.add(repr(state)) or "a")
    assert seen == set(map(repr, states))
    if "2+" in states or states[0] in (0, (0, 1)):
        log.to_csv("log.csv")
        certify_log("log.csv", 1, (0, 1), policy=lambda state: "a" if state in states else "wrong").policy.to_csv("p")
        assert "wrong" not in Path("p").read_text("utf-8")


def test_what_does_not_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 10**7)
    long = bandit(0, 0, np.zeros(10**5))
    long.to_csv("long.csv")
    for run, message in (
        (lambda: certify_log(long, 1, (0, 1)), "with 100,000 rows"),
        (lambda: certify_log("long.csv", 1, (0, 1)), "with 100,000 rows"),
        (lambda: certify(LOG, horizon=10**5), "horizon × states × actions"),
        (lambda: BPIUCRL("TabularPolicy", gym.make("Taxi-v4")), "horizon × states × actions"),
    ):
        with pytest.raises(InputError, match=f"{message}.*GB of memory is free"):
            run()
