"""`average_over`: what `learn` leaves in Q, and that training never sees it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_lmc import ULMCDQN

STEPS = 1300  # A 40th of the updates passes the span of 32 at step 1,280.


def agent(average_over=32, **settings):
    sizes = {"learning_starts": 0, "train_freq": 1, "gradient_steps": 1, "batch_size": 4, "net_arch": [4], "n_steps": 1}
    return ULMCDQN("MlpPolicy", "CartPole-v1", preset="paper", average_over=average_over, seed=0, **sizes | settings)


def weights(model):
    return model.q_net.parameters_to_vector()


class Recorder(BaseCallback):
    """Keeps the weights after each update, and stops at `last` if it is given."""

    def __init__(self, last=None):
        super().__init__()
        self.seen, self.last = [], last

    def _on_step(self):
        self.seen.append(weights(self.model))
        return self.num_timesteps != self.last

    def _on_training_end(self):
        self.seen.append(weights(self.model))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_learn_leaves_the_running_mean_of_a_run_that_never_saw_it(backend):
    plain, averaged = Recorder(), Recorder()
    agent(0, backend=backend).learn(STEPS, plain)
    model = agent(backend=backend).learn(STEPS, averaged)
    np.testing.assert_array_equal(averaged.seen[:-1], plain.seen[:-1])
    mean, earlier = 0, 0
    for update in [*range(16, STEPS, 16), STEPS]:
        rate = min((update - earlier) / min(32, update / 40), 1)
        mean, earlier = (1 - rate) * mean + rate * plain.seen[update], update
    assert np.abs(mean - plain.seen[-1]).max() > 1e-4
    np.testing.assert_allclose(weights(model), mean, atol=1e-6)
    np.testing.assert_array_equal(averaged.seen[-1], weights(model))


def test_a_run_in_parts_equals_a_whole_one():
    agent().learn(STEPS - 30).learn(0, reset_num_timesteps=False).save_checkpoint("run")
    resumed = ULMCDQN.load_checkpoint("run").learn(30, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(resumed), weights(agent().learn(STEPS)))


def test_a_callback_that_stops_the_run_keeps_the_weights_that_it_saw():
    recorder = Recorder(last=STEPS)
    model = agent().learn(2 * STEPS, recorder)
    np.testing.assert_array_equal(weights(model), recorder.seen[STEPS - 1])


@pytest.mark.parametrize(("last", "reloads"), [(None, False), (STEPS - 1, False), (STEPS - 1, True)])
def test_weights_that_the_user_sets_are_not_mixed_with_the_old_mean(last, reloads):
    class Saver(Recorder):
        def _on_training_end(self):
            self.model.save("model")

    model = agent().learn(STEPS, Saver(last))
    model = ULMCDQN.load("model", gym.make("CartPole-v1")) if reloads else model
    given = np.full_like(weights(model), 0.5)
    model.q_net.load_from_vector(given)
    model.learning_rate = 0.0
    np.testing.assert_array_equal(weights(model.learn(20)), given)


def brief(kind=ULMCDQN, **settings):
    """An agent whose mean differs from its newest weights after 100 steps."""
    sizes = {"learning_starts": 0, "train_freq": 1, "gradient_steps": 9, "batch_size": 4, "net_arch": [4], "n_steps": 1}
    return kind("MlpPolicy", "CartPole-v1", preset="paper", seed=0, **sizes | {"average_over": 32} | settings)


@pytest.mark.parametrize("stops", [False, True])
def test_weights_that_a_callback_sets_are_kept(stops):
    class Setter(BaseCallback):
        def _on_step(self):
            if self.num_timesteps == 100:
                self.model.q_net.load_from_vector(np.full_like(weights(self.model), 0.5))
                self.model.learning_rate = 0.0
            return not (stops and self.num_timesteps == 100)

    model = brief().learn(100, Setter())
    assert set(weights(model)) == {0.5}
    assert set(weights(model.learn(1))) == {0.5}


def test_weights_that_are_set_after_a_direct_train_are_kept():
    model = brief().learn(100)
    model.train(5, 4)
    model.q_net.load_from_vector(np.full_like(weights(model), 0.5))
    model.learning_rate = 0.0
    assert set(weights(model.learn(1))) == {0.5}


def test_a_run_without_updates_leaves_the_mean():
    model = brief(learning_starts=10).learn(110)
    mean = weights(model)
    assert (mean != weights(brief(learning_starts=10, average_over=0).learn(110))).any()
    np.testing.assert_array_equal(weights(model.learn(5)), mean)


@pytest.mark.parametrize("reloads", [False, True])
def test_training_goes_on_from_the_newest_weights_once_averaging_is_off(reloads):
    model = brief().learn(100)
    if reloads:
        model.save_checkpoint("run")
        model = ULMCDQN.load_checkpoint("run", average_over=0)
    model.average_over = 0
    model.learn(10, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), weights(brief(average_over=0).learn(110)))


def test_a_subclass_with_its_own_rollouts_never_acts_on_the_mean():
    class Own(ULMCDQN):
        def collect_rollouts(self, *args, **kwargs):
            return DQN.collect_rollouts(self, *args, **kwargs)

    model, recorder = brief(Own).learn(100), Recorder()
    model.learn(1, recorder, reset_num_timesteps=False)
    np.testing.assert_array_equal(recorder.seen[0], weights(brief(average_over=0).learn(100)))


def test_an_extractor_may_hold_frozen_bfloat16_weights():
    class Frozen(FlattenExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.gain = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.bfloat16), requires_grad=False)

        def forward(self, observations):
            return observations * self.gain

    model = brief(policy_kwargs={"features_extractor_class": Frozen}).learn(3).learn(3)
    assert model.q_net.features_extractor.gain.item() == 2
