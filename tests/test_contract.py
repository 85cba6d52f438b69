"""What SB3 users expect of any algorithm, checked on every agent that the package exports."""

import csv
import functools
import io
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

import sb3_lmc
from sb3_lmc.common.checks import InputError
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.tabular.reward_free import RewardFreeAlgorithm

HORIZON, STEPS = 4, 120
OBSERVATIONS = np.eye(3, dtype=np.float32)
EXPORTS = [getattr(sb3_lmc, name) for name in sb3_lmc.__all__]
AGENTS = [export for export in EXPORTS if isinstance(export, type) and issubclass(export, BaseAlgorithm)]

# Settings that only fit the budgets to a problem this small.
FAMILIES = {
    "dqn": {
        "policy": "MlpPolicy",
        "policy_kwargs": {"net_arch": [16]},
        "buffer_size": 2000,
        "learning_starts": 20,
        "learning_rate": 0.003,
        "train_freq": 4,
        "gradient_steps": 4,
        "n_steps": 1,
        "gamma": 0.5,
    },
    "tabular": {"policy": "TabularPolicy"},
    "linear": {"policy": "LinearPolicy"},
}
OWN = {
    # Otherwise it is certified, and stops, within ten episodes.
    "BPIUCRL": {"reward_noise": True},
    "RFRLExplore": {"euler_episodes": 2, "model_episodes": 1000},
    # Its bonus holds every value at the cap for far longer than these runs.
    "UCBVI": {"bonus_scale": 0.01},
}

pytestmark = pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.__name__)


def make_env(right=(1, 0, 1)):
    """Three states in random order, each of which pays 1 for its `right` action. So the best return is 4."""
    mdp = FiniteMDP(np.full((3, 2, 3), 1 / 3), np.eye(2)[list(right)], HORIZON)
    return gym.make("sb3_lmc/FiniteMDP-v0", mdp=mdp, observation="one_hot")


def make(agent, env=None, **settings):
    defaults = FAMILIES[agent.__module__.split(".")[1]] | OWN.get(agent.__name__, {}) | {"seed": 0}
    return agent(env=make_env() if env is None else env, **defaults | settings)


@functools.cache
def trained(agent):
    """Shared among the tests that don't train it further."""
    return make(agent).learn(STEPS)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.numpy().copy() if torch.is_tensor(value) else value


def learned(model):
    return plain(model.get_parameters()["policy"])


def assert_differ(first, second):
    with pytest.raises(AssertionError):
        np.testing.assert_equal(first, second)


def decisions(model):
    """The deterministic action for each step and state, with `state` carried as SB3's tools do."""
    state, table = None, []
    for step in range(HORIZON):
        actions, state = model.predict(OBSERVATIONS, state, np.full(3, step == 0), deterministic=True)
        table.append(actions.tolist())
    return table


def score(model, right=(1, 0, 1)):
    env = make_vec_env(make_env, 2, seed=0, env_kwargs={"right": right})
    return evaluate_policy(model, env, 10, return_episode_rewards=True)


def solution(agent, env, right, steps):
    """What the agent answers after learning, as something with `predict`."""
    if agent is sb3_lmc.BPIUCBVI:
        # Its answer is the optimistic policy, which explores until the bonuses have shrunk.
        return make(agent, env, simulate=True, replan_growth=0.5).learn(10**12)
    model = make(agent, env)
    assert model.learn(steps) is model and model.num_timesteps == steps
    return model.plan(np.eye(2)[list(right)]) if isinstance(model, RewardFreeAlgorithm) else model


class Witness(callbacks.BaseCallback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.events, self.steps, self.stop_at = "", [], stop_at

    def _on_training_start(self):
        self.events += "["

    def _on_rollout_start(self):
        self.events += "("

    def _on_step(self):
        self.events += "."
        self.steps.append({name: np.array(self.locals[name]) for name in ("actions", "rewards", "dones", "new_obs")})
        self.steps[-1]["infos"] = list(self.locals["infos"])
        return self.n_calls != self.stop_at

    def _on_rollout_end(self):
        self.events += ")"

    def _on_training_end(self):
        self.events += "]"


def test_it_learns_a_task_and_its_mirror_image_from_the_same_seed(agent):
    for right in [(1, 0, 1), (0, 1, 0)]:
        assert score(solution(agent, make_env(right), right, 1200), right) == ([HORIZON] * 10, [HORIZON] * 10)


@pytest.mark.parametrize("deterministic", [True, False])
def test_predict_takes_one_observation_or_a_batch(agent, deterministic):
    for model in (make(agent), trained(agent)):
        single, _ = model.predict(OBSERVATIONS[1], episode_start=np.array([True]), deterministic=deterministic)
        batch, _ = model.predict(OBSERVATIONS, episode_start=np.ones(3, bool), deterministic=deterministic)
        assert single.shape == () and batch.shape == (3,)
        assert all(model.action_space.contains(action) for action in (single, *batch))
        assert not deterministic or single == batch[1]
        with pytest.raises(ValueError, match="shape"):
            model.predict(np.zeros(4, np.float32), deterministic=True)


def test_a_saved_model_acts_the_same_and_learns_on(agent):
    model, file = trained(agent), io.BytesIO()
    model.save("folder/model")
    model.save(file)
    for source in ("folder/model", "folder/model.zip", file):
        loaded = agent.load(source)
        assert type(loaded) is agent and loaded.num_timesteps == STEPS and decisions(loaded) == decisions(model)
        np.testing.assert_equal(learned(loaded), learned(model))
    assert score(loaded) == score(model)
    with pytest.raises(InputError, match="set_env"):
        loaded.learn(STEPS)

    loaded.set_env(make_env())
    for resumed in (loaded, agent.load("folder/model", make_env())):
        assert resumed.learn(STEPS, reset_num_timesteps=False).num_timesteps == 2 * STEPS
        assert_differ(learned(resumed), learned(model))


def test_load_refuses_another_agents_file_and_another_env(agent):
    trained(agent).save("model")
    with pytest.raises(InputError, match=f"holds a {agent.__name__}"):
        AGENTS[AGENTS.index(agent) - 1].load("model")
    with pytest.raises(ValueError, match="spaces do not match"):
        agent.load("model", gym.make("sb3_lmc/RiverSwim-v0"))


def test_parameters_carry_over_to_another_model_and_stay_its_own(agent):
    model = trained(agent)
    model.save("model")
    before = learned(model)
    for source in (model.get_parameters(), "model"):
        other = make(agent, seed=1)
        other.set_parameters(source)
        np.testing.assert_equal(learned(other), before)
        assert decisions(other) == decisions(model)
        other.learn(40)
        np.testing.assert_equal(learned(model), before)


def test_callbacks_see_every_step_and_change_nothing(agent):
    witness = Witness()
    evaluation = callbacks.EvalCallback(
        make_vec_env(make_env), n_eval_episodes=2, eval_freq=50, best_model_save_path="best", deterministic=False
    )
    model = make(agent).learn(STEPS, [witness, evaluation, callbacks.CheckpointCallback(50, "saved")])
    np.testing.assert_equal(learned(model), learned(trained(agent)))

    assert witness.events.count(".") == STEPS and witness.events.replace(".", "").replace("()", "") == "[]"
    assert ")." not in witness.events and witness.events.startswith("[(.")
    state = 0
    for number, step in enumerate(witness.steps, 1):
        assert step["rewards"].tolist() == [step["actions"][0] == (1, 0, 1)[state]]
        assert step["dones"].tolist() == [number % HORIZON == 0]
        assert ("terminal_observation" in step["infos"][0]) == ("episode" in step["infos"][0]) == step["dones"][0]
        state = step["new_obs"][0].argmax()
    assert agent.load("saved/rl_model_100_steps").num_timesteps == 100
    assert agent.load("best/best_model").num_timesteps in (50, 100)


def test_a_callback_can_stop_training_and_it_goes_on_unharmed(agent):
    witness = Witness(stop_at=30)
    model = make(agent).learn(STEPS, witness)
    assert model.num_timesteps == 30 and witness.events.endswith("]")
    model.learn(STEPS - 30, reset_num_timesteps=False)
    np.testing.assert_equal(learned(model), learned(trained(agent)))
    assert make(agent).learn(STEPS, callbacks.StopTrainingOnMaxEpisodes(3)).num_timesteps == 3 * HORIZON
    assert make(agent).learn(STEPS, lambda _locals, _globals: False).num_timesteps == 1


def test_the_seed_alone_decides_a_run(agent):
    def disturb(_locals, _globals):
        random.random(), np.random.random(), torch.rand(1)
        return True

    model, other = make(agent), make(agent, seed=1)
    assert_differ(learned(other.learn(STEPS)), learned(trained(agent)))
    np.testing.assert_equal(learned(model.learn(STEPS, disturb)), learned(trained(agent)))
    assert_differ(*(learned(make(agent, seed=None).learn(STEPS)) for _ in range(2)))


def test_two_learn_calls_equal_one_and_the_count_restarts_only_if_asked(agent):
    model = make(agent).learn(STEPS // 2).learn(STEPS // 2, reset_num_timesteps=False)
    np.testing.assert_equal(learned(model), learned(trained(agent)))
    assert model.num_timesteps == STEPS and model.learn(8).num_timesteps == 8


@pytest.fixture(scope="module")
def worker_envs():
    # Forked, as a spawned worker spends seconds on importing torch.
    env = make_vec_env(make_env, 3, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    yield env
    env.close()


def test_several_envs_give_the_same_run_in_any_vec_env(agent, worker_envs):
    runs = []
    for env in (make_vec_env(make_env, 3), VecMonitor(DummyVecEnv([make_env] * 3)), worker_envs):
        witness = Witness()
        model = make(agent, env).learn(STEPS, witness)
        assert model.num_timesteps == STEPS and len(model.ep_info_buffer) == STEPS // HORIZON
        assert [step["actions"].shape for step in witness.steps] == [(3,)] * (STEPS // 3)
        runs.append(learned(model))
    np.testing.assert_equal(runs[1:], [runs[0]] * 2)
    model.save("model")
    assert agent.load("model", make_env()).learn(8).n_envs == 1


def test_it_learns_from_several_envs(agent):
    assert score(solution(agent, make_vec_env(make_env, 3), (1, 0, 1), 2400))[0] == [HORIZON] * 10


def test_the_log_has_sb3s_keys(agent):
    model = make(agent)
    model.set_logger(logger := configure("log", ["csv"]))
    model.learn(STEPS, log_interval=10, progress_bar=True)
    logger.close()
    with open("log/progress.csv", encoding="utf-8") as file:
        last = list(csv.DictReader(file))[-1]
    assert (float(last["time/total_timesteps"]), float(last["time/episodes"])) == (STEPS, STEPS // HORIZON)
    assert float(last["rollout/ep_len_mean"]) == HORIZON
    assert float(last["rollout/ep_rew_mean"]) == pytest.approx(np.mean([info["r"] for info in model.ep_info_buffer]))


def test_mistakes_are_named_before_any_training(agent):
    with pytest.raises(InputError, match="Did you mean 'seed'"):
        make(agent, sede=1)
    with pytest.raises(ValueError, match="NoPolicy"):
        make(agent, policy="NoPolicy")
    with pytest.raises(InputError, match="Discrete"):
        make(agent, gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda action: action, gym.spaces.Text(3)))
    with pytest.raises(InputError, match="total_timesteps"):
        make(agent).learn(-1)
