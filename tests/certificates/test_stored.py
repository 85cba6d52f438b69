"""The certificates, policy table and agent that earlier releases wrote still open whole."""

import json
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest

from sb3_lmc import BPIUCRL
from sb3_lmc.certificates import certify_gap, certify_log, certify_value, read_certificate
from sb3_lmc.common.checks import InputError

STORED, RIVER = Path(__file__).parent / "stored" / "0.2.0", "sb3_lmc/RiverSwim3-v0"


def holds(new, old):
    """Whether a record has all of an older one, apart from its format's version."""
    if not isinstance(old, dict):
        return new == old
    return all(key == "format_version" or holds(new[key], value) for key, value in old.items())


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
@pytest.mark.parametrize("name", ["value", "lead", "gap", "log", "learned"])
def test_nothing_is_lost(name, release):
    path = STORED.parent / release / f"{name}.json"
    assert holds(read_certificate(path), json.loads(path.read_bytes()))


def test_an_old_record_has_the_keys_of_a_new_one():
    value = certify_value([1, 1, 1], RIVER, (0, 6), max_episodes=1)
    gap = certify_gap([1, 0, 0], RIVER, 9, simulate=True)
    for name, result in (("value", value), ("gap", gap)):
        assert read_certificate(STORED / f"{name}.json").keys() == result.to_dict().keys()


def test_a_logs_policy_gets_the_bounds_that_it_had():
    stored, settings = read_certificate(STORED / "log.json"), {"stationary": True, "states": 3, "actions": 2}
    again = certify_log(STORED / "log.csv.gz", 6, (0, 1), policy=STORED / "policy.csv", **settings)
    assert stored.keys() == stored["estimated"].keys() == again.to_dict().keys()
    assert [again.low, again.high, again.bound] == pytest.approx([stored[key] for key in ("low", "high", "bound")])
    table = pd.read_csv(STORED / "policy.csv")
    assert again.policy.to_frame()["action"].tolist() == table["action"].tolist()


def test_the_commands_agent_keeps_its_certificate():
    stored, proof = (
        read_certificate(STORED / "learned.json"),
        BPIUCRL.load(STORED / "agent.zip", gym.make(RIVER)).certificate,
    )
    assert proof.certified and (proof.bound, proof.episodes) == (stored["bound"], stored["episodes"])


@pytest.mark.parametrize(("text", "message"), [('{"format_version": 99}', "Upgrade"), ("[]", "not a certificate")])
def test_another_file_is_refused(text, message):
    Path("other.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_certificate("other.json")
