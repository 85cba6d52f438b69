"""`average_over`: what `learn` leaves in Q, and that training never sees it."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from sb3_lmc import ULMCDQN

STEPS = 1300  # A 40th of the updates passes the span of 32 at step 1,280.


def agent(average_over=32, **settings):
    sizes = {"learning_starts": 0, "train_freq": 1, "gradient_steps": 1, "batch_size": 4, "net_arch": [4], "n_steps": 1}
    return ULMCDQN("MlpPolicy", "CartPole-v1", preset="classic", average_over=average_over, seed=0, **sizes | settings)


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
