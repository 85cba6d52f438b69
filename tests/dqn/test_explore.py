"""The explore preset as a whole."""

import gymnasium as gym
import minatar.gym
import minigrid.wrappers
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN
from sb3_lmc.buffers.batches import NEXT
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.explore.actor import NO_LIMIT
from sb3_lmc.dqn.survey import observations_at
from sb3_lmc.exploration import Novelty
from sb3_lmc.networks.any_network import as_learned
from tests.dqn.envs import RandomEnv, StrictEnv
from tests.dqn.grouping import grouped

SMALL = {"learning_starts": 32, "batch_size": 16, "net_arch": [16, 16], "buffer_size": 150, "seed": 0}


def explore(env, policy="MlpPolicy", agent=ULMCDQN, **settings):
    return agent(policy, env, preset="explore", **grouped(SMALL | settings))


def room(n_envs=2):
    return make_vec_env("MiniGrid-Empty-5x5-v0", n_envs, wrapper_class=minigrid.wrappers.ImgObsWrapper)


def both_networks(model):
    return np.concatenate(
        [one.q_net.parameters_to_vector() for one in (model.policy, model._trainer.parts["explorer"].policy)]
    )


def test_raw_minigrid_is_learned_as_written_and_the_log_shows_both_roles():
    with pytest.warns(UserWarning, match="leaves 'mission' out"):
        model = ULMCDQN("MlpPolicy", "MiniGrid-Empty-5x5-v0", preset="explore", seed=0)
    model.set_logger(configure(".", ["csv"]))
    model.learn(6000).save("model")
    loaded, env = ULMCDQN.load("model", gym.make("MiniGrid-Empty-5x5-v0")), gym.make("MiniGrid-Empty-5x5-v0")
    assert evaluate_policy(loaded, loaded.get_env(), 2)[0] > 0.9
    assert env.action_space.contains(loaded.predict(env.reset()[0])[0])
    log = pd.read_csv("progress.csv").iloc[-1]
    first_reward = np.flatnonzero(model.replay_buffer.rewards)[0] + 1
    assert (log["explore/distinct_states"], log["explore/first_reward_step"]) == (34, first_reward)
    assert log["rollout/ep_rew_mean_task"] != log["rollout/ep_rew_mean_explorer"]
    assert min(name for name in log.index if "ep_rew" in name) == "deployed/ep_rew_mean"


def test_it_finds_a_deep_reward_that_the_same_network_misses_without_w():
    def score(seed, **settings):
        env = make_vec_env("sb3_lmc/DeepSea-v0", 4, env_kwargs={"size": 12})
        settings |= {"net_arch": [64, 64], "learning_starts": 200, "seed": seed}
        return evaluate_policy(LMCDQN("MlpPolicy", env, preset="explore", **settings).learn(16_000), env, 4)[0]

    assert np.median([score(seed) for seed in range(3)]) > 0.9
    assert np.median([score(seed, explore_share=0) for seed in range(3)]) < 0.1


ENVS = {"grid": room, "masked": lambda: make_vec_env(StrictEnv, 2), "index": lambda: gym.make("FrozenLake-v1")}


@pytest.mark.parametrize("env", ENVS)
def test_a_checkpoint_resumes_exactly_and_the_two_learners_agree(env):
    whole = explore(ENVS[env]()).learn(320)
    explore(ENVS[env]()).learn(320, lambda variables, _: variables["self"].num_timesteps < 202).save_checkpoint(
        "middle"
    )
    resumed = ULMCDQN.load_checkpoint("middle").learn(118, reset_num_timesteps=False)
    assert whole.active_backend == "numba"
    np.testing.assert_array_equal(both_networks(resumed), both_networks(whole))
    results = []
    for backend in ("numba", "torch"):
        model = explore(ENVS[env](), backend=backend, learning_starts=999, eps=1e-4).learn(128)
        model.train(10, 16)
        observations = model.replay_buffer.next_observations[:50, 0]
        results.append(
            [model.q_values(observations), model._trainer.parts["explorer"].learner(False).values(observations)[:, 0]]
        )
    np.testing.assert_allclose(*results, atol=2e-3)


def test_without_the_task_no_action_depends_on_a_reward():
    def actions(scale, **settings):
        env = gym.wrappers.TransformReward(RandomEnv(), lambda reward: scale * reward)
        return explore(env, buffer_size=400, **settings).learn(400).replay_buffer.actions

    free = {"explore_share": 1, "task_weight": 0}
    np.testing.assert_array_equal(actions(1, **free), actions(-7, **free))
    assert not np.array_equal(actions(1, explore_share=1), actions(-7, explore_share=1))


def test_the_scale_of_the_rewards_changes_nothing():
    def run(scale):
        return explore(gym.wrappers.TransformReward(RandomEnv(), lambda reward: scale * reward)).learn(200)

    small, large, points = run(1), run(1024), np.eye(5, dtype=np.float32)
    np.testing.assert_array_equal(small.replay_buffer.actions, large.replay_buffer.actions)
    np.testing.assert_allclose(1024 * small.q_values(points), large.q_values(points), rtol=1e-5)


def test_plan_reaches_each_goal_from_replay_alone():
    env = gym.make("FrozenLake-v1", desc=["SFFF", "FFFF", "FFFF", "FFFF"], is_slippery=False, max_episode_steps=20)
    model = explore(env, explore_share=1, task_weight=0, buffer_size=2000, gamma=0.9, n_steps=1, batch_size=64).learn(
        2000
    )
    before = both_networks(model)
    for goal, distance in ((3, 3), (14, 5)):
        agent, state = model.plan(lambda obs, action, next_obs, goal=goal: next_obs == goal, 2500), env.reset()[0]
        path = [state := env.step(int(agent.predict(state, deterministic=True)[0]))[0] for _ in range(distance)]
        assert path[-1] == goal
    np.testing.assert_array_equal(both_networks(model), before)
    assert not model.replay_buffer.rewards.any()
    with pytest.raises(InputError, match="one finite number"):
        model.plan(lambda *_: [1, 2])
    with pytest.raises(InputError, match="one finite number"):
        model.plan(lambda obs, action, next_obs: [1, 2] if action else 0)
    with pytest.warns(UserWarning, match="gives 0 for every transition"):
        model.plan(lambda obs, action, next_obs: next_obs == 99, 1)


class Signals(gym.Env):
    """The action that the observation names pays 1. So the best policy repeats itself."""

    observation_space, action_space = gym.spaces.MultiDiscrete([3] * 6), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = 1
        return np.full(6, self.shown), {}

    def step(self, action):
        reward, self.shown = float(action == self.shown), 3 - self.shown
        return np.full(6, self.shown), reward, False, False, {}


def test_on_codes_too_no_action_depends_on_whether_steps_pay():
    def actions(scale):
        # An episode must be long enough to use up a slack of 16.
        env = gym.wrappers.TransformReward(gym.wrappers.TimeLimit(Signals(), 64), lambda reward: scale * reward)
        return explore(env, explore_share=1, task_weight=0, buffer_size=960).learn(960).replay_buffer.actions

    np.testing.assert_array_equal(actions(1), actions(0))


class Lottery(Signals):
    """Every step pays, and changes one of six digits to a random one. The action says which."""

    observation_space = gym.spaces.MultiDiscrete([10] * 6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.digits = self.np_random.integers(10, size=6)
        return self.digits.copy(), {}

    def step(self, action):
        self.digits[action] = self.np_random.integers(10)
        return self.digits.copy(), 1.0, False, False, {}


@pytest.mark.parametrize(("game", "share"), [(Lottery, 1 / 11), (Signals, 0.5)])
def test_the_data_show_whether_boards_recur_and_a_saved_model_remembers(game, share):
    explore(gym.wrappers.TimeLimit(game(), 10)).learn(400).save("model")
    model = ULMCDQN.load("model", gym.wrappers.TimeLimit(game(), 10))
    model.set_logger(configure(".", ["csv"]))
    model.learn(10, log_interval=1, reset_num_timesteps=False)
    assert pd.read_csv("progress.csv")["rollout/explorer_share"].iloc[-1] == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(
    ("n_envs", "schedule"),
    [
        (1, (64, 4)),
        (8, (8, 4)),
        (128, (1, 8)),
    ],
)
def test_updates_come_four_at_a_time(n_envs, schedule):
    model = explore(make_vec_env("CartPole-v1", n_envs))
    assert (model.train_freq.frequency, model.gradient_steps) == schedule


def test_a_subclasss_edits_to_the_preset_count_as_given():
    class Own(ULMCDQN):
        presets = ULMCDQN.presets | {"explore": ULMCDQN.presets["explore"] | {"train_freq": 4, "input_code": "none"}}

    model = explore("CartPole-v1", agent=Own)
    assert (model.train_freq.frequency, model.gradient_steps, model.input_code) == (4, 4, "none")
    assert explore("CartPole-v1", agent=Own, train_freq=2).train_freq.frequency == 2


def test_the_loop_breaker_spares_a_loop_that_pays():
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(Signals(), 60), 4)
    model = explore(env, gamma=0.5, n_steps=1, memory=True).learn(6000)
    assert model._player.actor.exploit_remembers()
    assert evaluate_policy(model, env, 4)[0] == 60
    model.save("model")
    assert evaluate_policy(ULMCDQN.load("model"), env, 4)[0] == 60


def test_predict_follows_a_loop_breaker_that_is_assigned_after_training():
    model = explore(gym.wrappers.TimeLimit(Signals(), 20), memory=True).learn(64)
    model._player.actor.returns[0].extend([99.0] * 50)

    def actions():
        state, seen = None, set()
        for step in range(8):
            action, state = model.predict(np.full(6, 1), state, np.array([step == 0]), deterministic=True)
            seen.add(int(action))
        return seen

    assert len(actions()) > 1
    model.explorer_kwargs["loop_breaker"] = 0
    assert len(actions()) == 1


def test_learn_says_once_that_memory_would_earn_more():
    model = explore(gym.wrappers.TimeLimit(Signals(), 64)).learn(64)
    model._player.actor.returns[0].extend([99.0] * 20)
    model._player.actor.returns[NO_LIMIT].extend([1.0] * 20)
    with pytest.warns(UserWarning, match="earned 1, and 99 with") as caught:
        model.learn(1, reset_num_timesteps=False).learn(1, reset_num_timesteps=False)
    assert len(caught) == 1


def test_q_values_measure_from_the_best_legal_action():
    model = explore(RandomEnv())
    with as_learned(model.q_net):
        (learned,) = model.q_values(point := np.ones(5, np.float32))
    best = np.sort(learned)[-2]
    assert model.q_values(point, learned <= best)[0] == pytest.approx((learned + best) / 2, abs=1e-6)
    assert model.q_net(torch.tensor(point[None]))[0].tolist() == pytest.approx((learned + learned.max()) / 2, abs=1e-6)


def test_stepping_back_warns_where_no_other_role_could_take_over():
    with pytest.warns(UserWarning, match="is an exploring one, and ignores `step_back`"):
        explore(Lottery(), explore_share=1, step_back=0.5)


@pytest.mark.parametrize("env", ["FrozenLake-v1", "CartPole-v1"])
def test_w_makes_as_many_updates_as_q(env):
    model = explore(env).learn(128)
    steps = {
        int(state["step"]) for state in model._trainer.parts["explorer"].policy.optimizer.state_dict()["state"].values()
    }
    assert steps == {model._trainer.parts["explorer"].updates} == {model._n_updates} == {8}


def test_an_explorer_that_load_adds_scales_its_inputs_as_q_does():
    explore("MountainCar-v0", explore_share=0).learn(144).save("model")
    model = ULMCDQN.load("model", gym.make("MountainCar-v0"), explore_share=0.5).learn(64, reset_num_timesteps=False)
    assert model._trainer.parts["explorer"].policy.q_net.encoder.readings == model.q_net.encoder.readings
    assert model.q_net.encoder.readings[1].scale > 10


class Rightwards(Novelty):
    seen = 0

    def observe(self, observations):
        self.seen += len(observations)

    def bonus(self, observations):
        return (observations[:, 1] > 0).astype(float)


def test_a_users_novelty_leads_the_explorer_and_is_saved():
    settings = {"explore_share": 1, "task_weight": 0, "learning_starts": 400, "buffer_size": 4032, "batch_size": 64}
    shares = []
    for seed in range(3):
        model = explore("MountainCar-v0", novelty=Rightwards(), explorer_gamma=0.5, seed=seed, **settings).learn(4032)
        speeds, actions = model.replay_buffer.observations[2000:, 0, 1], model.replay_buffer.actions[2000:, 0, 0]
        shares.append((actions[np.abs(speeds) < 0.002] == 2).mean())
    assert np.median(shares) > 0.6
    episodes = 1 + model.replay_buffer.dones[:-1].sum()
    assert model.novelty.seen == 4032 + episodes  # each episode's first observation too
    model.save("model")
    assert ULMCDQN.load("model").novelty.seen == 4032 + episodes


class Dense(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = torch.nn.Linear(5, 4)

    def forward(self, observations):
        return self.layer(observations)


def test_boards_pixels_and_a_users_extractor_train_both_networks():
    cases = [
        explore(minatar.gym.BaseEnv("freeway")),
        explore(FakeImageEnv(screen_height=40, screen_width=40), "CnnPolicy", batch_size=4),
        explore(RandomEnv(), policy_kwargs={"features_extractor_class": Dense}),
    ]
    assert [model.input_code for model in cases] == ["auto", "centred", "none"]
    assert [model.gradient_steps for model in cases] == [4, 1, 1]
    for model in cases:
        policies = (model.policy, model._trainer.parts["explorer"].policy)
        before = [next(policy.q_net.parameters()).clone() for policy in policies]
        model.learn(96)
        changed = [not torch.equal(next(p.q_net.parameters()), old) for p, old in zip(policies, before, strict=True)]
        assert changed == [True, True]


@pytest.mark.parametrize("in_dict", [False, True])
def test_each_network_reads_images_less_the_mean_of_the_first_ones(in_dict):
    env = FakeImageEnv(screen_height=40, screen_width=40, channel_first=True)
    if in_dict:
        space = gym.spaces.Dict({"view": env.observation_space, "lives": gym.spaces.Discrete(2)})
        env = gym.wrappers.TransformObservation(env, lambda view: {"view": view, "lives": 1}, space)
    model = explore(env, "MultiInputPolicy" if in_dict else "CnnPolicy", batch_size=4).learn(80)
    stored = observations_at(model.replay_buffer, np.arange(80), NEXT)
    images = stored["view"] if in_dict else stored
    centred = torch.tensor((images - images[:48].mean(0)) * 8 / 255, dtype=torch.float32)
    model.save("model")
    for network in (ULMCDQN.load("model").q_net, model.q_net_target, model._trainer.parts["explorer"].policy.q_net):
        inputs = {"view": centred, "lives": torch.tensor([[0.0, 1.0]] * 80)} if in_dict else centred
        expected = network.features_extractor(inputs)
        torch.testing.assert_close(network.features(obs_as_tensor(stored, "cpu")), expected)


def test_a_mean_image_stays_with_the_weights_that_learned_with_it():
    model = explore(FakeImageEnv(screen_height=36, screen_width=36), "CnnPolicy", batch_size=2)
    fresh = {name: value.clone() for name, value in model.policy.state_dict().items()}
    of_w = model.learn(48)._trainer.parts["explorer"].policy.q_net.centre.mean_0.clone()
    model.set_parameters({"policy": fresh}, exact_match=False)  # Q's alone, and not yet measured
    model.replay_buffer.reset()
    model.learn(48)
    mean = torch.tensor(observations_at(model.replay_buffer, np.arange(48), NEXT).mean(0), dtype=torch.float32)
    torch.testing.assert_close(model.q_net_target.centre.mean_0, mean)
    torch.testing.assert_close(model._trainer.parts["explorer"].policy.q_net.centre.mean_0, of_w)


def test_a_prior_network_reads_centred_images_too():
    env, sizes = FakeImageEnv(screen_height=36, screen_width=36), SMALL | {"batch_size": 2, "gradient_steps": 1}
    model = BootstrappedDQN("CnnPolicy", env, input_code="centred", n_heads=2, **sizes).learn(48)
    for network in (model.q_net, model.q_net_target):
        torch.testing.assert_close(network.prior.centre.mean_0, model.q_net.centre.mean_0)


def test_a_train_of_ones_own_is_told_that_it_measures_nothing():
    class Own(EpsilonDQN):
        def train(self, gradient_steps, batch_size=100):
            DQN.train(self, gradient_steps, batch_size)

    with pytest.warns(UserWarning, match="the scaling of inputs"):
        Own("MlpPolicy", "CartPole-v1", input_code="auto", **SMALL).learn(48)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: explore(VecNormalize(make_vec_env("CartPole-v1"))).learn(1), "norm_obs=False"),
        (lambda: explore("CartPole-v1", novelty="rnd"), "instance of `Novelty`"),
        (lambda: explore("CartPole-v1", prioritized_replay=True, best_share=0.5), "Give only one"),
        (lambda: explore("CartPole-v1").plan(min), "needs transitions"),
        (lambda: explore("CartPole-v1", input_code="centred"), "is for images"),
        (lambda: explore("CartPole-v1").plan(3), "must be a function"),
        (
            lambda: explore(gym.wrappers.TransformObservation(RandomEnv(), lambda x: x * np.nan, None)).learn(48),
            "holds nan in the observation",
        ),
        (lambda: EpsilonDQN("CnnPolicy", FakeImageEnv(), input_code="auto"), "in place of a features extractor"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_weights_bring_their_reward_units_to_another_model(tmp_path):
    trained, fresh = (ULMCDQN("MlpPolicy", "MountainCar-v0", preset="explore", seed=seed) for seed in (0, 1))
    trained.learn(1100).save(tmp_path / "model")
    fresh.set_parameters(tmp_path / "model")
    values = fresh.q_values(np.float32([-0.5, 0]))
    assert np.array_equal(values, trained.q_values(np.float32([-0.5, 0])))
    assert values == pytest.approx(-1 / (1 - 0.99), abs=10)  # -1 for ever, as no goal has been seen
