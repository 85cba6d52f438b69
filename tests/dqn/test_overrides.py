"""Whatever a user overrides, replaces, hooks, freezes or edits takes effect, as with SB3's DQN, or they are told."""

import copy
import warnings
from collections import namedtuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from stable_baselines3.dqn import policies as sb3_policies
from torch import nn

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn import MlpPolicy
from sb3_lmc.optim import LMC
from tests.dqn.envs import RandomEnv, StrictEnv
from tests.dqn.grouping import grouped

QUICK = {"learning_starts": 8, "batch_size": 8, "train_freq": 4, "gradient_steps": 1, "buffer_size": 200, "seed": 0}
POINTS = np.random.default_rng(0).uniform(-1, 1, (40, 5)).astype(np.float32)


def make(agent=LMCDQN, env=None, policy="MlpPolicy", **settings):
    return agent(policy, RandomEnv() if env is None else env, **grouped(QUICK | settings))


def weights(model):
    return model.q_net.parameters_to_vector()


def at_step(step, change):
    def callback(variables, _):
        if variables["self"].num_timesteps == step:
            change(variables["self"])
        return True

    return callback


def seeded(make_layer):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return make_layer()


def replace_last_layers(model):
    for network in (model.q_net, model.q_net_target):
        network.q_net[-1] = seeded(lambda: nn.Linear(64, 3))


def group(model):
    return model.policy.optimizer.param_groups[0]


def reset_a_moment(model):
    state = model.policy.optimizer.state[model.q_net.q_net[0].weight]
    state["exp_avg"] = torch.ones_like(state["exp_avg"])


def negate_forward(model):
    layer = model.q_net.q_net[-1]
    layer.forward = lambda inputs: -nn.Linear.forward(layer, inputs)


CHANGES = {
    "layer": replace_last_layers,
    "parameter": lambda m: setattr(m.q_net.q_net[-1], "bias", nn.Parameter(torch.tensor([0.0, 1, 0]))),
    "data": lambda m: setattr(m.q_net.q_net[-1].bias, "data", torch.tensor([0.0, 1, 0])),
    "activation": lambda m: m.q_net.q_net.__setitem__(1, nn.Tanh()),
    "appended layer": lambda m: m.q_net.q_net.append(nn.Softplus()),
    "forward": negate_forward,
    "forward hook": lambda m: m.q_net.register_forward_hook(lambda _, inputs, values: values.flip(1)),
    "pre-hook": lambda m: m.q_net.features_extractor.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "target hook": lambda m: m.q_net_target.register_forward_hook(lambda _, inputs, values: values + 5),
    "target": lambda m: setattr(m, "q_net_target", seeded(m.policy.make_q_net)),
    "network": lambda m: setattr(m, "q_net", seeded(m.policy.make_q_net)),
    "gradient hook": lambda m: m.q_net.q_net[0].weight.register_hook(torch.neg),
    "frozen": lambda m: m.q_net.q_net[0].requires_grad_(False),
    "step hook": lambda m: m.policy.optimizer.register_step_post_hook(lambda *_: m.q_net.q_net[0].bias.data.zero_()),
    "moment": reset_a_moment,
    "cleared state": lambda m: m.policy.optimizer.state.clear(),
    "weight decay": lambda m: group(m).update(weight_decay=30.0),
    "loss": lambda m: setattr(m, "compute_loss", lambda *a: [-part for part in type(m).compute_loss(m, *a)]),
    "gamma": lambda m: setattr(m, "gamma", 0.0),
    "learning rate": lambda m: setattr(m, "learning_rate", 1e-5),
    "edited rewards": lambda m: m.replay_buffer.rewards.__iadd__(50),
    "buffer": lambda m: setattr(m, "replay_buffer", copy.deepcopy(m.replay_buffer)) or m.replay_buffer.rewards.fill(9),
}


@pytest.mark.parametrize("agent", [LMCDQN, EpsilonDQN])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_run_acts_as_it_does_in_torch(change, agent):
    def run(backend, callback):
        settings = {"learning_rate": 1e-3 if agent is EpsilonDQN else 3e-3, "exploration_initial_eps": 0.1}
        model = make(agent, backend=backend, exploration_final_eps=0.1, **settings).learn(60, callback)
        return weights(model), model.predict(POINTS, deterministic=True)[0], model.policy.predict(POINTS)[0]

    chosen, reference = (run(backend, at_step(22, CHANGES[change])) for backend in ("auto", "torch"))
    np.testing.assert_allclose(chosen[0], reference[0], atol=2e-4, rtol=1e-5)
    np.testing.assert_array_equal(chosen[1], chosen[2])
    assert np.abs(chosen[0] - run("auto", None)[0]).max() > 1e-3


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_temperature_put_in_the_param_group_replaces_its_schedule(backend):
    model = make(backend=backend, inverse_temperature=lambda remaining: 1e4 / (1 + remaining))
    model.learn(40, at_step(22, lambda model: group(model).update(inverse_temperature=7.0)))
    assert model.inverse_temperature == group(model)["inverse_temperature"] == 7


def test_betas_may_be_put_in_the_param_group_as_an_array():
    model = make().learn(40, at_step(22, lambda model: group(model).update(betas=np.array([0.5, 0.6]))))
    assert model.betas == group(model)["betas"] == (0.5, 0.6)


def test_the_compiled_learner_returns_when_a_hook_is_removed():
    model = make().learn(12)
    handle = model.q_net.register_forward_hook(lambda *_: None)
    assert model.active_backend == "torch"
    handle.remove()
    assert model.learn(12).active_backend == "numba"


def test_a_layer_of_the_wrong_size_is_an_error_and_not_read():
    model = make().learn(12)
    for network in (model.q_net, model.q_net_target):
        network.q_net[2] = nn.Linear(9, 64)
    with pytest.raises(RuntimeError, match="shapes"):
        model.learn(12)


def test_a_new_dropout_layer_is_silent_in_predict():
    model = make().learn(12)
    model.q_net.q_net.append(nn.Dropout(0.9))
    np.testing.assert_array_equal(model.q_values(POINTS), model.q_values(POINTS))


class Thawing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = nn.Linear(5, 4).requires_grad_(False)

    def forward(self, observations):
        return self.layer(observations)


def test_weights_that_are_thawed_train_and_the_model_loads():
    model = make(policy_kwargs={"features_extractor_class": Thawing})
    layer = model.q_net.features_extractor.layer
    before = layer.weight.clone()
    model.learn(40, at_step(20, lambda _: layer.requires_grad_(True))).save("model")
    assert not torch.equal(layer.weight, before)
    with warnings.catch_warnings(action="error"):
        assert len(LMCDQN.load("model").policy.optimizer.state) == 8


def test_a_users_optimizer_that_has_lost_its_layer_is_named():
    model = make()
    model.policy.optimizer = torch.optim.SGD(model.q_net.parameters())
    replace_last_layers(model)
    with pytest.warns(UserWarning, match="make a new optimizer"):
        model.learn(12)


def test_a_swapped_optimizer_is_saved_with_its_groups_and_state():
    model = make()
    layers = model.q_net.q_net
    groups = [{"params": layers[4].parameters()}, {"params": layers[0].parameters(), "momentum": 0.5}]
    model.policy.optimizer = torch.optim.RMSprop(groups, alpha=0.7)
    model.learn(30).save_checkpoint("saved")
    loaded = LMCDQN.load_checkpoint("saved")
    assert type(loaded.policy.optimizer) is torch.optim.RMSprop
    np.testing.assert_array_equal(*(weights(one.learn(20, reset_num_timesteps=False)) for one in (model, loaded)))


@pytest.mark.parametrize(("source", "agent"), [(DQN, LMCDQN), (LMCDQN, ULMCDQN), (ULMCDQN, EpsilonDQN)])
def test_weights_come_over_from_an_agent_with_another_optimizer(source, agent):
    theirs, ours = make(source).learn(20), make(agent, seed=1).learn(20)
    theirs.save("theirs")
    with pytest.warns(UserWarning, match="starts afresh"):
        ours.set_parameters("theirs")
    np.testing.assert_array_equal(weights(ours), weights(theirs))
    assert not np.array_equal(weights(ours.learn(20)), weights(theirs))


def test_weights_that_do_not_fit_change_nothing():
    model = make(net_arch=[64, 8])
    before = weights(model)
    with pytest.raises(InputError, match=r"don't fit .*q_net\.2\.weight"):
        model.set_parameters(make(seed=1).get_parameters())
    np.testing.assert_array_equal(weights(model), before)


def test_a_setting_that_is_assigned_is_checked_and_a_bad_one_is_undone():
    model = make().learn(12)
    for name, value, message in (("tau", 2, "less than or equal to 1"), ("n_chains", 3, "a built model can't")):
        setattr(model, name, value)
        with pytest.raises(InputError, match=message):
            model.learn(12)
    assert (model.learn(12).tau, model.n_chains) == (LMCDQN.presets["default"]["tau"], 1)
    group(model)["bias_factor"] = 2.0
    model.save("model")
    assert group(LMCDQN.load("model"))["bias_factor"] == 2


def test_sb3s_own_hooks_are_called():
    calls = set()

    def spy(name):
        def method(self, *args, **kwargs):
            calls.add(name)
            return getattr(LMCDQN, name)(self, *args, **kwargs)

        return method

    names = {"_setup_model", "_setup_lr_schedule", "_create_aliases", "_convert_train_freq", "set_random_seed"}
    names |= {"_setup_learn", "collect_rollouts", "_sample_action", "predict", "_store_transition", "_on_step", "train"}
    names |= {"_update_learning_rate", "_update_info_buffer", "_update_current_progress_remaining", "dump_logs"}
    spied = make(type("Spied", (LMCDQN,), {name: spy(name) for name in names})).learn(60, log_interval=1)
    assert calls == names
    np.testing.assert_array_equal(weights(spied), weights(make().learn(60)))


@pytest.mark.parametrize("agent", [BootstrappedDQN, NoisyDQN])
def test_an_override_that_calls_predict_keeps_what_an_episode_holds(agent):
    class Passing(agent):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    np.testing.assert_array_equal(*(weights(make(one, resample="episode").learn(60)) for one in (agent, Passing)))


def test_a_subclass_may_set_up_the_model_itself():
    class Late(LMCDQN):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, _init_setup_model=False, **kwargs)
            self._setup_model()

    np.testing.assert_array_equal(weights(make(Late).learn(20)), weights(make().learn(20)))


def test_sb3s_own_train_gets_its_target_moved_and_is_told_what_it_leaves_out():
    own = type(
        "Own",
        (LMCDQN,),
        {"train": lambda self, gradient_steps, batch_size: DQN.train(self, gradient_steps, batch_size)},
    )
    model = make(own, target_update_gradient_steps=2, tau=1, feel_good=0.1)
    before = model.q_net_target.parameters_to_vector()
    with pytest.warns(UserWarning, match="overrides `train`.*`feel_good`"):
        model.learn(40)
    assert not np.array_equal(model.q_net_target.parameters_to_vector(), before)


def test_a_store_that_skips_ours_is_refused_only_where_it_matters():
    own = type("Own", (LMCDQN,), {"_store_transition": DQN._store_transition})
    np.testing.assert_array_equal(weights(make(own).learn(20)), weights(make().learn(20)))
    with pytest.raises(InputError, match=r"super\(\)._store_transition"):
        make(own, StrictEnv()).learn(20)


@pytest.mark.parametrize("base", [MlpPolicy, sb3_policies.DQNPolicy])
def test_a_policy_that_chooses_actions_is_obeyed_in_training_too(base):
    class Stubborn(base):
        def _predict(self, obs, deterministic=True):
            return torch.full((len(obs),), 2)

    model = make(policy=Stubborn, exploration_initial_eps=0, exploration_final_eps=0).learn(30)
    assert set(model.replay_buffer.actions[8:30].flat) == set(model.predict(POINTS)[0]) == {2}
    if base is MlpPolicy:
        with pytest.warns(UserWarning, match="own way to explore is not used"):
            make(BootstrappedDQN, policy=Stubborn).learn(4)


def test_a_policy_that_builds_its_own_optimizer_keeps_it():
    class Own(MlpPolicy):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            self.optimizer = torch.optim.SGD(self.q_net.parameters())

    with pytest.warns(UserWarning, match="optimizer of its own"):
        assert type(make(policy=Own).learn(12).policy.optimizer) is torch.optim.SGD


def test_an_action_space_that_samples_in_its_own_way_is_used():
    env = RandomEnv()
    env.action_space = type("Biased", (spaces.Discrete,), {"sample": lambda self: 1})(3)
    assert set(make(env=env).learn(8).replay_buffer.actions[:8].flat) == {1}


@pytest.mark.parametrize("method", ["sample", "_get_samples"])
def test_a_buffer_that_changes_its_samples_is_trained_from(method):
    def shifted(self, *args, **kwargs):
        samples = getattr(EpisodeReplayBuffer, method)(self, *args, **kwargs)
        return samples._replace(rewards=torch.full_like(samples.rewards, 7), discounts=0 * samples.discounts)

    own = type("Own", (EpisodeReplayBuffer,), {method: shifted})
    model = make(
        EpsilonDQN,
        replay_buffer_class=own,
        exploration_final_eps=1,
        learning_rate=0.1,
        net_arch=[],
        loss="mse",
        batch_size=32,
    ).learn(40)
    model.train(600, 32)
    assert model.q_values(POINTS) == pytest.approx(7, abs=0.7)
    with pytest.raises(InputError, match=f"overrides `{method}`"):
        make(replay_buffer_class=own, feel_good=0.1)


def test_the_importance_weights_of_a_users_buffer_scale_the_loss():
    def run(weight, rate):
        class Weighted(ReplayBuffer):
            def sample(self, batch_size, env=None):
                batch = super().sample(batch_size, env)
                return namedtuple("Samples", [*batch._fields, "weights"])(*batch, torch.full((batch_size, 1), weight))

        sgd = {"optimizer_class": torch.optim.SGD}
        return weights(make(replay_buffer_class=Weighted, learning_rate=rate, policy_kwargs=sgd).learn(20))

    np.testing.assert_allclose(run(0.25, 0.04), run(1.0, 0.01), atol=1e-6)


def test_arguments_reach_the_buffer_from_either_side():
    buffer = make(replay_buffer_class=NStepReplayBuffer, n_steps=4, gamma=0.5).replay_buffer
    assert (buffer.n_steps, buffer.gamma) == (4, 0.5)
    assert make(replay_buffer_kwargs={"n_steps": 2}).learn(12).replay_buffer.n_steps == 2
    with pytest.raises(InputError, match="Give only `gamma`"):
        make(replay_buffer_kwargs={"gamma": 0.1}, gamma=0.2)


def test_the_buffer_takes_and_gives_sb3s_shapes():
    ours, theirs = (
        kind(6, spaces.Box(-1, 1, (5,)), spaces.Discrete(3)) for kind in (EpisodeReplayBuffer, ReplayBuffer)
    )
    for buffer in (ours, theirs):
        buffer.add(POINTS[0], POINTS[1], np.array([1]), 0.5, False, [{}])
    for name in ("observations", "next_observations", "actions", "rewards", "dones"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
    with pytest.raises(ValueError, match="read-only"):
        ours.observations[0] = 1
    for observation, action in ((POINTS[0, :1], 1), (POINTS[0], 3)):
        with pytest.raises(InputError, match="`add`"):
            ours.add(observation, POINTS[1], action, 0.5, False, [{}])
    assert ours.size() == 1


def test_wrappers_outside_vec_normalize():
    with pytest.raises(InputError, match="`VecNormalize` outermost"):
        make(env=VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2)).learn(8)
    plain, scaled = (
        make(env=VecFrameStack(wrap(make_vec_env("CartPole-v1")), 2), learning_starts=99).learn(60).replay_buffer
        for wrap in (lambda env: env, lambda env: VecNormalize(env, norm_obs=False))
    )
    np.testing.assert_equal((scaled.next_observations, scaled.rewards), (plain.next_observations, plain.rewards))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": make_vec_env("CartPole-v1", 3), "target_update_interval": 2}, "greater than the target network"),
        ({"agent": ULMCDQN, "preset": "paper", "friction": 2100}, "times `friction`"),
        ({"priority_exponent": 0.5}, "ignores `priority_exponent`"),
        ({"preset": "paper", "exploration_fraction": 0.5}, "ignores `exploration_fraction`"),
        ({"prior_period": 5}, "ignores `prior_period`"),
        ({"preset": "deep", "n_chains": 1, "n_steps": 2}, "because `n_steps` is 2"),
        ({"rescale": True, "prior_scale": 1}, "ignores `rescale`"),
        ({"counted": True}, "because `input_code` is"),
        ({"preset": "deep", "n_chains": 1, "eps": 0.1}, "ignores .*`eps`"),
        ({"net_arch": [3], "policy_kwargs": {"net_arch": [4]}}, "ignores `net_arch`"),
    ],
)
def test_warnings(settings, message):
    with pytest.warns(UserWarning, match=message):
        make(**settings)


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        (lambda: RandomEnv(spaces.Text(3)), "MlpPolicy", "is a Text"),
        (lambda: gym.make("Blackjack-v1"), "MlpPolicy", "FlattenObservation"),
        (lambda: FakeImageEnv(screen_height=7, screen_width=7), "CnnPolicy", "at least 36 pixels"),
    ],
)
def test_an_observation_that_cannot_be_read_names_the_fix(env, policy, message):
    with pytest.raises(InputError, match=message):
        make(env=env(), policy=policy)


def test_set_random_seed_draws_new_head_masks():
    def masks(model):
        return model.learn(12)._trainer.parts["masks"].masks

    model = make(BootstrappedDQN, mask_probability=0.5)
    first = masks(model)
    model.set_random_seed(7)
    np.testing.assert_array_equal(masks(model), masks(make(BootstrappedDQN, mask_probability=0.5, seed=7)))
    assert not np.array_equal(masks(model), first)


def test_a_subclass_sees_the_presets_values_before_the_model_is_set_up():
    class Early(EpsilonDQN):
        def _setup_model(self):
            self.replay_buffer = ReplayBuffer(self.batch_size, self.observation_space, self.action_space)
            super()._setup_model()

    assert Early("MlpPolicy", RandomEnv()).replay_buffer.buffer_size == 32


def test_a_langevin_agent_with_another_sampler():
    own = type("Own", (LMCDQN,), {"sampler_class": LMC})
    np.testing.assert_array_equal(weights(make(own).learn(20)), weights(make(bias_factor=0).learn(20)))


def test_models_that_share_a_buffer_each_keep_their_gamma():
    first, second = make(EpsilonDQN, make_vec_env(RandomEnv, 2), gamma=0.75).learn(32), make(EpsilonDQN, gamma=0.5)
    second.replay_buffer = first.replay_buffer
    for model in (second, first):
        model.train(1, 64)
        assert model._trainer.latest.discounts.max() == model.gamma
    with pytest.raises(InputError, match="holds 2 envs"):
        second.learn(4)


def test_hooks_that_are_set_later_are_called():
    own, calls = type("Own", (BootstrappedDQN,), {}), set()
    model = make(own).learn(12)
    own.compute_loss = lambda *given: calls.add("loss") or BootstrappedDQN.compute_loss(*given)
    model._draw_member = lambda _: calls.add("member") or 0
    model.learn(12)
    assert calls == {"loss", "member"}


def test_a_network_without_the_agents_members_is_refused():
    class Plain(MlpPolicy):
        def make_q_net(self):
            return sb3_policies.QNetwork(**self._update_features_extractor(self.net_args))

    with pytest.raises(InputError, match="members = 10"):
        make(BootstrappedDQN, policy=Plain)


def test_assignments_that_need_more_than_a_new_value():
    model = make(env=StrictEnv(), use_action_masks=False, learning_starts=0).learn(0)
    model.use_action_masks, model.learning_rate, model.gamma = True, 1e-5, 2
    with pytest.raises(InputError, match="gamma"):
        model.train(1, 8)
    assert group(model.learn(40, reset_num_timesteps=False))["lr"] == 1e-5  # and the env saw no illegal action
    model = make(preset="deep", n_chains=1)
    model.n_steps, model.seed = 3, 7
    assert model.learn(12).replay_buffer.n_steps == 3
    assert model._generators.seed == 7


def test_a_checkpoint_keeps_what_was_frozen_and_names_a_replaced_layer():
    model = make().learn(12)
    model.q_net.q_net[0].requires_grad_(False)
    model.q_net.q_net[1] = nn.Tanh()
    model.save_checkpoint("saved")
    with pytest.warns(UserWarning, match="layers that were replaced"):
        assert not LMCDQN.load_checkpoint("saved").q_net.q_net[0].weight.requires_grad
