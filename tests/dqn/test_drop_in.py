"""What SB3's DQN does still works, and what we add to it behaves as documented."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from stable_baselines3.dqn import policies as sb3_policies

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn import DivergenceError, MlpPolicy
from tests.dqn.envs import RandomEnv, StrictEnv
from tests.dqn.grouping import grouped

AGENTS = [LMCDQN, ULMCDQN, EpsilonDQN, BootstrappedDQN, NoisyDQN]
QUICK = {"learning_starts": 10, "batch_size": 8, "train_freq": 4, "gradient_steps": 1, "seed": 0}


def make(algorithm=LMCDQN, env=None, policy="MlpPolicy", **settings):
    return algorithm(policy, RandomEnv() if env is None else env, **grouped(QUICK | settings))


def weights(model):
    return model.q_net.parameters_to_vector()


def learns(model, steps=24):
    before = weights(model)
    return not np.array_equal(weights(model.learn(steps)), before)


@pytest.mark.parametrize(
    ("algorithm", "settings"), [*((agent, {}) for agent in AGENTS), (ULMCDQN, {"preset": "deep", "n_chains": 2})]
)
@pytest.mark.parametrize("policy", ["CnnPolicy", "MultiInputPolicy"])
def test_policies_with_images(algorithm, settings, policy):
    env = FakeImageEnv(screen_height=40, screen_width=40) if policy == "CnnPolicy" else SimpleMultiObsEnv()
    model = make(algorithm, env, policy, buffer_size=100, **settings)
    assert model.active_backend == "torch"
    assert learns(model, 16)


def test_her_is_seeded_and_refuses_feel_good():
    def run(**settings):
        env = BitFlippingEnv(3, max_steps=3)
        model = make(LMCDQN, env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, buffer_size=99, **settings)
        np.random.seed(None)
        return weights(model.learn(40))

    np.testing.assert_array_equal(run(), run())
    with pytest.raises(InputError, match="`feel_good` needs the agent's own replay buffer"):
        run(feel_good=0.1)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("algorithm", AGENTS)
def test_a_seed_fixes_the_run_whatever_else_draws_and_however_it_is_cut(algorithm, backend):
    def meddle(variables, _):
        np.random.seed(None)
        torch.seed()
        variables["self"].predict(np.zeros(5))
        return True

    settings = {"backend": backend, "exploration_initial_eps": 0.2, "exploration_final_eps": 0.2}
    whole = weights(make(algorithm, **settings).learn(60))
    cut = make(algorithm, **settings).learn(32, meddle).learn(28, meddle, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(cut), whole)
    assert not np.array_equal(weights(make(algorithm, **settings | {"seed": 1}).learn(60)), whole)


@pytest.mark.parametrize("algorithm", AGENTS)
def test_save_and_load_keep_the_model_and_its_replay(algorithm):
    model = make(algorithm, exploration_initial_eps=0.2, exploration_final_eps=0.2, dueling=True).learn(40)
    model.save("model")
    model.save_replay_buffer("replay")
    loaded = algorithm.load("model")
    loaded.load_replay_buffer("replay")
    for one in (model, loaded):
        one.train(5, 8)
    np.testing.assert_array_equal(weights(loaded), weights(model))
    model.policy.save("policy.pt")
    np.testing.assert_array_equal(MlpPolicy.load("policy.pt").q_net.parameters_to_vector(), weights(model))


def test_overrides_given_to_load_take_effect_or_are_refused():
    make(ULMCDQN).learn(20).save("model")
    group = ULMCDQN.load("model", inverse_temperature="1e3", friction=np.float32(2), learning_rate=0.5)
    group = group.policy.optimizer.param_groups[0]
    assert (group["inverse_temperature"], group["friction"], group["lr"]) == (1e3, 2, 0.5)
    assert ULMCDQN.load("model", seed=5).policy.optimizer.param_groups[0]["noise_key"] != group["noise_key"]
    assert ULMCDQN.load("model", backend="torch").active_backend == "torch"
    for override in ({"n_chains": 2}, {"preset": "paper"}, {"net_arch": [3]}):
        with pytest.raises(InputError, match="which `load` can't do"):
            ULMCDQN.load("model", **override)
    with pytest.raises(InputError, match=r"Load it with `ULMCDQN\.load`"):
        LMCDQN.load("model")


def test_a_loaded_model_refills_its_replay_before_it_trains():
    make(learning_starts=20).learn(40).save("model")
    model = LMCDQN.load("model", RandomEnv())
    updates = model._n_updates
    assert model.learn(16, reset_num_timesteps=False)._n_updates == updates
    assert model.learn(8, reset_num_timesteps=False)._n_updates > updates


def test_a_failed_save_leaves_the_earlier_file_and_bad_files_are_named():
    model = make()
    model.save("model")
    earlier = Path("model.zip").read_bytes()
    model.unpicklable = (step for step in range(3))
    with pytest.raises(TypeError):
        model.save("model")
    assert [path.read_bytes() for path in Path().iterdir()] == [earlier]
    Path("notes.zip").write_text("not a model")
    with pytest.raises(InputError, match="not an sb3_lmc model"):
        LMCDQN.load("notes")
    with pytest.raises(InputError, match="not a replay buffer"):
        model.load_replay_buffer("notes.zip")


def test_weights_and_replay_of_sb3s_dqn_can_be_taken_over():
    theirs = DQN("MlpPolicy", RandomEnv(), buffer_size=100, learning_starts=10).learn(30)
    theirs.save("model")
    theirs.save_replay_buffer("replay")
    ours = make(EpsilonDQN).learn(20)
    ours.set_parameters("model")
    observations = np.random.default_rng(0).uniform(-1, 1, (50, 5)).astype(np.float32)
    np.testing.assert_array_equal(*(model.predict(observations, deterministic=True)[0] for model in (ours, theirs)))
    ours.load_replay_buffer("replay")
    assert learns(ours)
    assert ours.active_backend == "torch"


def test_the_compiled_engine_follows_weights_that_are_replaced():
    model = make().learn(20)
    model.q_net.load_from_vector(np.zeros_like(weights(model)))
    model.train(1, 8)
    assert 0 < np.abs(weights(model)).max() < 0.1


def test_presets_fill_in_only_what_is_left_out():
    paper = LMCDQN("MlpPolicy", "CartPole-v1", preset="paper", batch_size="1e1")
    assert (paper.batch_size, paper.gradient_steps, paper.policy.net_arch) == (10, 40, [32, 32])
    assert (paper.target_update_gradient_steps, paper.max_grad_norm, paper.exploration_final_eps) == (100, math.inf, 0)
    assert make(preset="paper", target_update_interval=5).target_update_gradient_steps is None
    assert make(preset="paper", policy_kwargs={"net_arch": [3]}).policy.net_arch == [3]
    ours, theirs = EpsilonDQN("MlpPolicy", "CartPole-v1"), DQN("MlpPolicy", "CartPole-v1")
    shared = EpsilonDQN.presets["default"].keys() & vars(theirs).keys()
    assert len(shared) > 10
    assert {name: getattr(ours, name) for name in shared} == {name: getattr(theirs, name) for name in shared}
    with pytest.warns(UserWarning, match="ignores .*`tau`"):
        make(preset="deep", n_chains=1, tau=0.1)


def test_schedules_and_the_log():
    schedules = {"inverse_temperature": LinearSchedule(1e2, 1e4, 1), "feel_good": lambda remaining: remaining}
    model = make(n_chains=2, **schedules)
    model.set_logger(configure(".", ["csv", "tensorboard"]))
    model.learn(200, log_interval=2, progress_bar=True)
    assert model.policy.optimizer.param_groups[0]["inverse_temperature"] == pytest.approx(1e4)
    log = pd.read_csv("progress.csv")
    assert (log[["train/noise_to_drift", "train/member_spread", "train/greedy_change"]].max() > 0).all()
    assert log["train/feel_good"].abs().max() > 0


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_resampling_by_episode_holds_the_weights(backend):
    def actions_by_episode(resample):
        env = gym.wrappers.TransformObservation(RandomEnv(), np.ones_like, None)
        settings = {"inverse_temperature": 1e-3, "learning_starts": 0, "train_freq": 1, "net_arch": [], "gamma": 0}
        buffer = make(env=env, preset="paper", resample=resample, backend=backend, **settings).learn(150).replay_buffer
        episodes = np.split(buffer.actions[:150, 0, 0], np.flatnonzero(buffer.dones[:149]) + 1)
        return [set(episode) for episode in episodes]

    held = actions_by_episode("episode")
    assert max(map(len, held)) == 1 < len(set.union(*held))
    assert max(map(len, actions_by_episode("step"))) > 1


def test_bootstrapped_predict_keeps_one_head_for_an_episode():
    model, observations = make(BootstrappedDQN), np.ones((40, 5))
    actions, state = model.predict(observations)
    np.testing.assert_array_equal(actions, model.member_q_values(observations)[state[0], 0].argmax(1))
    _, later = model.predict(observations, state, np.arange(40) < 20)
    assert (later[0][20:] == state[0][20:]).all()
    assert (later[0][:20] != state[0][:20]).any()


def test_the_step_at_which_a_callback_stops_is_stored():
    model = make(env=VecNormalize(DummyVecEnv([RandomEnv]))).learn(999, StopTrainingOnMaxEpisodes(2))
    assert model.replay_buffer.size() == model.num_timesteps < 999
    assert model.replay_buffer.dones[model.num_timesteps - 1]


class OwnLoss(LMCDQN):
    def compute_loss(self, batch, rule):
        loss, first_value = super().compute_loss(batch, rule)
        return 2 * loss, first_value


class OwnPolicy(sb3_policies.DQNPolicy):
    pass


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algorithm": OwnLoss}, "overrides `compute_loss`"),
        ({"policy": OwnPolicy}, "Q network of its own"),
        ({"policy_kwargs": {"activation_fn": torch.nn.ELU}}, "neither ReLU nor tanh"),
        ({"policy_kwargs": {"optimizer_class": torch.optim.RMSprop}}, "RMSprop"),
    ],
)
def test_what_the_compiled_engine_cannot_do_goes_to_torch(settings, reason, capsys):
    assert learns(make(verbose=1, **settings))
    assert reason in capsys.readouterr().out
    with pytest.raises(InputError, match=reason):
        make(backend="numba", **settings)


def test_auto_picks_torch_for_wide_layers():
    backends = [make(net_arch=[1024, 1024], batch_size=256, backend=b).active_backend for b in ("auto", "numba")]
    assert backends == ["torch", "numba"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "MLPPolicy"}, "Did you mean 'MlpPolicy'"),
        ({"feelgood": 1}, "Did you mean 'feel_good'"),
        ({"friction": 1}, "Unknown LMCDQN setting 'friction'"),
        ({"inverse_temperature": 0}, "must be greater than 0"),
        ({"feel_good": lambda _: -1}, "must be greater than or equal to 0"),
        ({"train_freq": (1, "steps")}, "'step', 'episode'"),
        ({"algorithm": EpsilonDQN, "preset": "deep"}, "'default', 'paper'"),
        ({"n_chains": 1000, "net_arch": [1000, 1000]}, "the limit is"),
        ({"policy": OwnPolicy, "dueling": True}, "Derive OwnPolicy from"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(InputError, match=message):
        make(**settings)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_diverging_chain_stops_and_names_the_step_size(backend):
    with pytest.raises(DivergenceError, match="`learning_rate` is 50"):
        make(preset="paper", learning_rate=50, loss="mse", backend=backend).learn(2000)


def test_a_mask_with_no_legal_action_names_the_env():
    env = StrictEnv()
    env.action_masks = lambda: np.zeros(3)
    with pytest.raises(InputError, match="from StrictEnv has no legal action"):
        make(env=env).learn(1)


def test_discrete_spaces_that_do_not_start_at_zero():
    model = make(env=RandomEnv(spaces.Discrete(4, start=-2), start=10)).learn(40)
    expected = 10 + model.q_values(np.arange(-2, 2)).argmax(1)
    for predictor in (model, model.policy):
        np.testing.assert_array_equal(predictor.predict(np.arange(-2, 2), deterministic=True)[0], expected)
