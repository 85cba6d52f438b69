"""A model is used, and a certificate stands, only for an env that nothing can have changed."""

import copy
import functools
import operator

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.wrappers import TimeLimit, TransformReward
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_lmc import BPIUCRL
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.finite import RiverSwim
from sb3_lmc.tabular import AssumptionError

FAST = {"threshold": "mixture", "stationary": True, "replan_growth": 0.1, "reward_range": (0, 1), "seed": 0}


def river():
    return gym.make("sb3_lmc/RiverSwim3-v0")


class Mirrored(FrozenLakeEnv):
    def step(self, action):
        return super().step((action + 2) % 4)


class Elsewhere(FrozenLakeEnv):
    def reset(self, **kwargs):
        return super().reset(**kwargs)


class Upstream(RiverSwim):
    def _move(self, state, action):
        return super()._move(state, 1)


class Monitor(gym.RewardWrapper):
    def reward(self, reward):
        return 1 - reward


class Stingy(DummyVecEnv):
    pass


class Coin(gym.Env):
    """Its table says that heads come up half of the time, and pay 1."""

    observation_space, action_space, horizon = gym.spaces.Discrete(2), gym.spaces.Discrete(1), 2

    def __init__(self, heads=0.5, prize=1, ends=False, start=0):
        self.heads, self.prize, self.ends, self.start = heads, prize, ends, start
        self.P, self.initial_state_distrib = [[[(0.5, 0, 0, False), (0.5, 1, 1, False)]]] * 2, [1, 0]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.start, {}

    def step(self, action):
        state = int(self.np_random.random() < self.heads)
        self.steps += 1
        return state, state * self.prize, self.ends, self.steps == 2, {}


def patched():
    env = river()
    env.step = lambda action: type(env).step(env, 0)
    return env


def apart(build):
    return SubprocVecEnv([build], start_method="fork")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TimeLimit(Mirrored(), 8), "Mirrored overrides `step`"),
        (lambda: TimeLimit(Elsewhere(), 8), "Elsewhere overrides `reset`"),
        (Upstream, "Upstream overrides `_move`"),
        (patched, "`step` was replaced"),
        (lambda: Monitor(river()), "wrapper Monitor"),
        (lambda: Stingy([river]), "wrapper Stingy"),
        (lambda: apart(lambda: TimeLimit(Monitor(river()), 6)), "wrapper Monitor"),
        (lambda: apart(lambda: TransformReward(river(), abs)), "wrapper TransformReward"),
        (lambda: Coin(heads=0.44), "other frequencies"),
        (lambda: Coin(prize=0.9), "with reward 0.9, which the model rules out"),
        (lambda: Coin(ends=True), "ended the episode"),
        (lambda: Coin(start=1), "a reset led to state 1"),
    ],
)
def test_simulating_is_refused(build, message):
    env = build()
    with pytest.raises(InputError, match=message):
        BPIUCRL("TabularPolicy", env, simulate=True, **FAST)
    env.close()


def test_a_model_that_still_holds_is_simulated():
    class Pond(FrozenLakeEnv):
        def __init__(self):
            super().__init__(desc=["SG"])

    for env in (TimeLimit(Pond(), 2), Coin(), apart(lambda: TimeLimit(river(), 6))):
        assert BPIUCRL("TabularPolicy", env, simulate=True, **FAST).learn(10**12).certificate.certified
        env.close()


def test_the_inner_of_two_time_limits_in_a_worker_is_the_horizon():
    env = apart(lambda: TimeLimit(gym.make("FrozenLake-v1", max_episode_steps=4), 30))
    assert BPIUCRL("TabularPolicy", env, simulate=True, **FAST).horizon == 4
    with pytest.raises(InputError, match="by step 4"):
        BPIUCRL("TabularPolicy", env, horizon=30, simulate=True, **FAST)
    env.close()


def test_a_model_that_is_edited_between_runs_is_noticed():
    env = Coin()
    model = BPIUCRL("TabularPolicy", env, **FAST).learn(100)
    env.P = [[[(1, 0, 0, False)]]] * 2
    with pytest.raises(InputError, match="another model"):
        model.learn(100)


def paying(function):
    return TransformReward(river(), function)


class Relabelled(gym.ActionWrapper):
    """Has two settings, and state of several kinds."""

    def __init__(self, env, flip=0, order=(0, 1)):
        super().__init__(env)
        self.flip, self.order = flip, list(order)
        self.steps, self.log, self.uses = 0, [], np.zeros(2)

    def action(self, action):
        self.steps += 1
        self.log.append(action)
        self.uses[action] += 1
        return self.order[action ^ self.flip]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (river, lambda: paying(lambda reward: 1 - reward)),
        (lambda: paying(lambda reward: reward / 2), lambda: paying(lambda reward: reward * 2)),
        (lambda: paying(abs), river),
        (lambda: Relabelled(river()), lambda: Relabelled(river(), flip=1)),
        (lambda: Relabelled(river()), lambda: Relabelled(river(), order=(1, 0))),
        (lambda: paying(functools.partial(operator.mul, 1)), lambda: paying(functools.partial(operator.mul, -1))),
        (river, lambda: DummyVecEnv([river, lambda: Relabelled(river(), flip=1)])),
        (river, lambda: Upstream(3, 6)),
        (lambda: paying(abs), lambda: TransformReward(gym.make("sb3_lmc/RandomMDP-v0", n_states=3, n_actions=2), abs)),
    ],
)
def test_a_certificate_stays_with_its_env(first, second):
    model = BPIUCRL("TabularPolicy", first(), epsilon=3, **FAST).learn(10**5)
    certificate = model.certificate
    assert certificate.certified and certificate.env.startswith("sb3_lmc/RiverSwim3-v0")
    model.save("model")
    assert BPIUCRL.load("model", first()).certificate == BPIUCRL.load("model").certificate == certificate
    with pytest.warns(UserWarning, match="Nothing is certified"):
        loaded = BPIUCRL.load("model", second())
        model.set_env(second())
    for one in (loaded, model):
        assert one.certificate.bound == np.inf and one.certificate.env == certificate.env
        with pytest.raises(AssumptionError, match="same_env=True"):
            one.learn(10)
    loaded.set_env(first())
    model.set_env(second(), same_env=True)
    assert loaded.certificate == certificate and model.certificate.bound == certificate.bound


@pytest.mark.filterwarnings("error")
def test_running_state_is_not_a_change_but_a_setting_is():
    env = Relabelled(river())
    model = BPIUCRL("TabularPolicy", env, **FAST).learn(60)
    used = Relabelled(river())
    used.reset()
    used.step(1)
    for same in (used, remote := apart(lambda: Relabelled(river())), env):
        model.set_env(same)
        assert model.learn(6).certificate.violation is None
    remote.close()
    env.flip = 1
    with pytest.warns(UserWarning, match="Relabelled.flip"), pytest.raises(AssumptionError):
        model.learn(6)


def test_a_buffer_of_gymnasiums_wrappers_is_not_a_setting():
    fresh, used = (gym.wrappers.FrameStackObservation(river(), 2) for _ in range(2))
    used.stacked_obs[:] = 2
    model = BPIUCRL("TabularPolicy", fresh, **FAST).learn(6)
    model.set_env(used)
    assert model.certificate.violation is None


def test_an_untested_table_does_not_make_two_envs_the_same():
    model = BPIUCRL("TabularPolicy", Coin(), **FAST).learn(20)
    with pytest.warns(UserWarning, match="Nothing is certified.*Coin.heads"):
        model.set_env(Coin(heads=0.1))


def toss(env):
    env.tosses += 1
    return int(env.np_random.random() < env.heads)


class Tossed(gym.Env):
    """Only a function outside the class reads its setting, and writes its running state."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(1)

    def __init__(self, heads=0.5, label="first"):
        self.heads, self.label, self.tosses = heads, label, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        side = toss(self)
        return side, float(side), False, False, {}


@pytest.mark.filterwarnings("error")
def test_a_setting_that_a_helper_function_reads_is_compared():
    env = Tossed()
    model = BPIUCRL("TabularPolicy", env, horizon=2, **FAST).learn(20)
    model.save("model")
    assert BPIUCRL.load("model", Tossed()).certificate == model.certificate
    with pytest.warns(UserWarning, match="Nothing is certified.*Tossed.heads"):
        assert BPIUCRL.load("model", Tossed(heads=0.1)).certificate.bound == np.inf

    # Earlier releases filed such a setting among those that no step reads.
    parameters = model.get_parameters()
    (earlier,) = (origin := copy.deepcopy(parameters["policy"]["origin"]))["envs"]
    earlier["read"], earlier["unread"] = {}, earlier["read"] | earlier["unread"]
    with pytest.warns(UserWarning, match="Nothing is certified.*Tossed.heads"):
        other = BPIUCRL("TabularPolicy", Tossed(heads=0.1), horizon=2, **FAST)
        other.set_parameters({"policy": parameters["policy"] | {"origin": origin}})

    env.heads = 0.1
    with pytest.warns(UserWarning, match="Tossed.heads"), pytest.raises(AssumptionError):
        model.learn(2)


def test_a_doubt_about_the_env_stays_among_the_assumptions():
    model = BPIUCRL("TabularPolicy", Tossed(), horizon=2, **FAST).learn(20)
    before = model.certificate
    with pytest.warns(UserWarning, match="only if the env is unchanged"):
        model.set_env(Tossed(label="second"))
    model.learn(20).save("model")
    for one in (model, BPIUCRL.load("model"), BPIUCRL.load("model", Tossed(label="second"))):
        assert one.certificate.assumptions[:-1] == before.assumptions
        assert "Tossed.label" in one.certificate.assumptions[-1]


def test_counts_of_unknown_origin_get_a_warning_and_train_on():
    model = BPIUCRL("TabularPolicy", paying(abs), **FAST).learn(60)
    parameters = model.get_parameters()
    del parameters["policy"]["origin"]
    with pytest.warns(UserWarning, match="only if the env is unchanged"):
        model.set_parameters(parameters)
    assert model.learn(60).episodes == 20


def test_the_model_is_tested_again_when_learning_begins_and_the_env_is_left_alone(monkeypatch):
    class Booked(Coin):
        P = Coin().P

        def step(self, action):
            self.ledger.append(action)
            return super().step(action)

    monkeypatch.setattr("sb3_lmc.tabular.known_model._TEST_STEPS", 100)
    booked, limited = Booked(), TimeLimit(river(), 6)
    booked.ledger = []
    for env, name, message in ((booked, "prize", "rules out"), (limited, "_max_episode_steps", "by step 2")):
        model, before = BPIUCRL("TabularPolicy", env, simulate=True, **FAST), getattr(env, name)
        setattr(env, name, 2)
        with pytest.raises(InputError, match=message):
            model.learn(10**12)
        assert model.certificate.violation
        setattr(env, name, before)
        assert model.learn(10**12).certificate.certified
    assert booked.ledger == []


def test_facts_from_one_envs_model_do_not_pass_to_another():
    model = BPIUCRL("TabularPolicy", river(), reward_range=(0, 1))
    assert model.fixed_start and not model.terminates
    model.set_env(paying(abs))
    assert not model.fixed_start and model.terminates


def test_the_bound_is_not_for_an_edited_table():
    model = BPIUCRL("TabularPolicy", river(), simulate=True, **FAST).learn(10**12)
    planned = model.policy.table.copy()
    model.policy.table[:] = 0
    model.save("model")
    assert not model.certificate.certified and not BPIUCRL.load("model").certificate.certified
    assert model.learn(0).certificate.certified and (model.policy.table == planned).all()


def test_envs_that_differ_are_not_pooled_into_a_certificate():
    env = DummyVecEnv([lambda: Relabelled(river()), lambda: Relabelled(river(), flip=1)])
    model = BPIUCRL("TabularPolicy", env, reward_noise=True, **FAST)
    with pytest.raises(AssumptionError, match=r"can't be pooled.*Relabelled\.flip"):
        model.learn(60)
    model.set_env(env, same_env=True)
    assert model.learn(60).certificate.violation is None


def test_a_table_of_the_users_own_settles_nothing_unless_it_is_simulated():
    with pytest.raises(InputError, match=r"Give `reward_range`.*may leave out a rare outcome"):
        BPIUCRL("TabularPolicy", Coin())
    assert not BPIUCRL("TabularPolicy", Coin(), reward_range=(0, 1)).fixed_start
    for model in (BPIUCRL("TabularPolicy", Coin(), simulate=True), BPIUCRL("TabularPolicy", "FrozenLake-v1")):
        assert model.fixed_start and model.reward_range == (0, 1)


@pytest.mark.parametrize("simulate", [False, True])
def test_an_attribute_named_horizon_is_not_taken_on_trust(simulate, monkeypatch):
    monkeypatch.setattr("sb3_lmc.tabular.known_model._TEST_STEPS", 100)
    env = Coin()
    env.horizon = 1
    assert BPIUCRL("TabularPolicy", TimeLimit(env, 2), simulate=simulate, **FAST).horizon == 2
    with pytest.raises(InputError, match="went on past 1 steps"):
        BPIUCRL("TabularPolicy", env, simulate=simulate, **FAST).learn(10)
    assert BPIUCRL("TabularPolicy", env, horizon=1, simulate=simulate, **FAST).learn(10).episodes == 10


def test_our_own_subclass_of_an_env_is_simulated():
    env = gym.make("sb3_lmc/ShuffledChain-v0", n=4, mapping_seed=1)
    agent = BPIUCRL("TabularPolicy", env, epsilon=1, simulate=True, **FAST).learn(10**12, log_interval=None)
    assert agent.certificate.certified and env.unwrapped.mdp.evaluate(agent.policy.table) >= 9
