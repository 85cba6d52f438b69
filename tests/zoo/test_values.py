"""A value means the same in a sweep file, in a zoo config and on each command line."""

import shlex
from pathlib import Path
from typing import Literal

import gymnasium as gym
import pytest
import yaml

from sb3_lmc.cli import main
from sb3_lmc.envs.finite import RiverSwim

SEEN = []
# A user's env, as they might declare it.
DEFAULTS = {
    "windy": True,
    "mode": "on",
    "tag": "",
    "size": 3,
    "rate": 0.5,
    "shape": None,
    "strict": False,
    "level": "a",
}


class Base(RiverSwim):
    def __init__(self, strict: bool = False, level: Literal["a", "no"] = "a"):
        super().__init__(n_states=2, horizon=2)
        SEEN[-1] |= {"strict": strict, "level": level}


class Mine(Base):
    def __init__(self, windy=True, mode="on", tag: str | None = "", size: int = 3, rate=0.5, shape=None, **others):
        SEEN.append({"windy": windy, "mode": mode, "tag": tag, "size": size, "rate": rate, "shape": shape})
        super().__init__(**others)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", Mine))
    SEEN.clear()


def words(values):
    return [f"{name}:{text}" for name, text in values.items()]


def block(values, indent):
    return "".join(f"\n{' ' * indent}{name}: {text}" for name, text in values.items())


def in_a_sweep(values):
    text = f"agents: {{A: {{algo: ucbvi}}}}\nseeds: 1\nepisodes: 1\nenvs:\n- id: Mine-v0\n  kwargs:{block(values, 4)}"
    Path("sweep.yml").write_text(text, encoding="utf-8")
    return main(["sweep", "sweep.yml", "--out", "out"])


def in_a_config(values, algo="ucbvi"):
    Path("mine.yml").write_text(f"default:\n  env_kwargs:{block(values, 4)}", encoding="utf-8")
    return main(f"train --algo {algo} --env Mine-v0 -n 2 -conf mine.yml".split())


def in_a_config_of_sb3s_dqn(values):
    return in_a_config(values, "dqn")


def after_train(values):
    repeated = [word for pair in words(values) for word in ("--env-kwargs", pair)]
    return main(["train", "--algo", "ucbvi", "--env", "Mine-v0", "-n", "2", *repeated])


def after_certify(values):
    return main(["certify", "Mine", "--epsilon", "2", "--env-kwargs", *words(values)])


PLACES = [in_a_sweep, in_a_config, in_a_config_of_sb3s_dqn, after_train, after_certify]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "cases",
    [
        {"windy": ("no", False), "mode": ("off", "off"), "tag": ("1.10", "1.10"), "size": ("1e3", 1000)}
        | {"rate": ("1e-3", 0.001), "shape": ("[2, 3]", [2, 3]), "strict": ("YES", True), "level": ("no", "no")},
        {"windy": ("fAlse", False), "mode": ("007", "007"), "tag": ("true", "true"), "size": ("010", 10)}
        | {"rate": ("inf", float("inf")), "shape": ("none", "none"), "strict": ("'true'", True)},
        {
            "size": ("'4'", 4),
            "windy": ("0", 0),
            "mode": ("2", 2),
            "tag": ("null", None),
            "shape": ("'no'", "no"),
            "level": ("'a'", "a"),
        },
    ],
)
def test_a_value_is_read_for_the_argument_that_it_goes_to(place, cases):
    assert place({name: typed for name, (typed, _) in cases.items()}) == 0
    expected = DEFAULTS | {name: meant for name, (_, meant) in cases.items()}
    # The env for evaluation too, and no value is left a `Word`.
    assert {str([(name, value, type(value)) for name, value in seen.items()]) for seen in SEEN} == {
        str([(name, value, type(value)) for name, value in expected.items()])
    }


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        ("rate", "0,5", "0,5 is ambiguous"),
        ("rate", "−1", "is ambiguous"),
        ("size", "10.000", "a point may group thousands"),
        ("windy", "flase", "must be true or false"),
        ("strict", "perhaps", "must be true or false"),
    ],
)
def test_an_ambiguous_value_is_refused(place, name, typed, cause, capsys):
    assert place({name: typed}) == 2
    message = capsys.readouterr().err
    assert name in message
    assert cause in message
    assert not SEEN


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("shape:no", "Write shape:false or, for text"),
        ("shape:2024-10", "is ambiguous"),
        ("shape:[1,", "is not a Python value"),
        ("mode:a,size:2", "two settings in one word"),
        ("'mode:a size:2'", "two settings in one word"),
        ("mode: a", "takes KEY:VALUE"),
    ],
)
def test_what_a_shell_word_leaves_open_is_refused(line, cause, capsys):
    assert main(["certify", "Mine-v0", "--env-kwargs", *shlex.split(line)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:`--truncate-last-trajectory` has no effect")
def test_repeated_flags_add_up_and_python_keeps_its_meaning():
    line = "train --algo lmcdqn -n 1e1 --truncate-last-trajectory False -params gamma:0.5 double_q:no batch_size:2**3"
    line += " --hyper gamma=0.25, policy_kwargs:dict(activation_fn=th.nn.Tanh) --gym-packages os --gym-packages re"
    with pytest.warns(UserWarning, match="gives `gamma` twice: 0.25 replaces 0.5"):
        assert main(line.split()) == 0
    args = yaml.unsafe_load(next(Path("logs").rglob("args.yml")).read_bytes())
    assert args["hyperparams"].pop("policy_kwargs")["activation_fn"].__name__ == "Tanh"
    assert args["hyperparams"] == {"gamma": 0.25, "double_q": False, "batch_size": 8}
    assert (args["n_timesteps"], args["truncate_last_trajectory"], args["gym_packages"]) == (10, False, ["os", "re"])


def test_a_command_line_takes_a_lambda_and_a_float_as_rl_zoo_does():
    line = "train --algo ucbvi --env Mine-v0 -n 2 --env-kwargs rate:1e3 mode:1e3 size:1e3"
    assert main([*line.split(), "shape:lambda x: 2 * x"]) == 0
    assert SEEN[0]["shape"](3) == 6
    assert [type(SEEN[0][name]) for name in ("rate", "mode", "size")] == [float, float, int]


@pytest.mark.parametrize("place", PLACES[:3])
def test_a_number_as_a_key_stays_a_number(place):
    assert place({"shape": "{0: 1.5, '1': 2, no: 3}"}) == 0
    assert {repr(seen["shape"]) for seen in SEEN} == {"{0: 1.5, '1': 2, 'no': 3}"}


def test_a_python_config_is_not_read_again():
    Path("mine.py").write_text("hyperparams = {'default': {'env_kwargs': {'shape': 'no', 'tag': 1.5, 'rate': '1e3'}}}")
    assert main(["train", "--algo", "ucbvi", "--env", "Mine-v0", "-n", "2", "-conf", "mine.py"]) == 0
    assert SEEN[0] == DEFAULTS | {"shape": "no", "tag": 1.5, "rate": "1e3"}


@pytest.mark.parametrize("algo", ["lmcdqn", "a2c"])
def test_a_key_that_nearly_matches_is_pointed_out(algo, capsys):
    def train(*keys):
        Path("mine.yml").write_text("".join(f"{key}: {{policy: MlpPolicy}}\n" for key in keys))
        return main(f"train --algo {algo} -n 1 --eval-freq -1 -conf mine.yml".split())

    assert train("default", "cartpole_v1") == train("Default") == 2
    assert capsys.readouterr().err.splitlines() == [
        "sb3-lmc train: mine.yml has an entry 'cartpole_v1'. Did you mean 'CartPole-v1'?",
        "sb3-lmc train: mine.yml has an entry 'Default'. Did you mean 'default'?",
    ]
    with pytest.warns(UserWarning, match="is not used") as said:
        assert train("default", "CartPole-v0", "CartPol-v1", "Acrobot-v1", "Other-v1") == 0
    assert [str(note.message).split("'")[3] for note in said if "is not used" in str(note.message)] == [
        "CartPole-v0",
        "CartPol-v1",
    ]


def test_a_near_miss_is_pointed_out_to_an_env_that_takes_any_name(monkeypatch):
    monkeypatch.setattr(gym.spec("Mine-v0"), "entry_point", lambda windy=True, **_: Mine(windy))
    with pytest.warns(UserWarning, match="no argument 'Windy'. Did you mean 'windy'"):
        assert after_certify({"Windy": "false"}) == 0
