"""Calls the actor to turn observations into the env's actions, both in training and in `predict`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.actors import Actor, Situation, State
from sb3_lmc.dqn.generators import Generators
from sb3_lmc.dqn.learners import Learner, TorchLearner
from sb3_lmc.dqn.learners.cache import LearnerCache, chooses_actions
from sb3_lmc.dqn.masks import WithMasks, checked_masks, current_masks, keep_final_masks, masks_of_next
from sb3_lmc.dqn.shell.reset_steps import WithoutResetSteps
from sb3_lmc.envs.vector import has_attr
from sb3_lmc.episodic.policy import HOW_TO_PASS_STATE
from sb3_lmc.networks.any_network import as_arrays
from sb3_lmc.networks.edits import overridden
from sb3_lmc.networks.encoder import DenseEncoder


class Player:
    """Owns the actor, and the action masks of the episodes in training.

    :param actor: Chooses among the numbered actions.
    :param action_space: The env's action space.
    :param numbering: Converts between the env's actions and their numbers.
    :ivar masks: Each env's legal actions now, or None if masks are not obeyed.
    :ivar step: The timestep that was last stored.
    """

    generators: Generators

    def __init__(self, actor: Actor, action_space: spaces.Space, numbering: ActionNumbers) -> None:
        self.actor, self.action_space, self.numbering = actor, action_space, numbering
        self.masks: np.ndarray | None = None
        self.step, self.has_own_sampling = 0, False
        self.queues: WithoutResetSteps | None = None
        # While an overridden `predict` chooses a training step's actions, the memories of its episodes.
        self.memories: list[Any] | None = None

    def configure(self, generators: Generators) -> None:
        """Draw from these generators, or by the action space's `sample` if a user has replaced that."""
        self.generators, self.has_own_sampling = generators, bool(overridden(self.action_space, "sample"))

    def begin_episodes(self, env: VecEnv, buffer: Any) -> None:
        """The envs have been reset. Transitions that still wait for `buffer` are kept, unless it has been emptied."""
        if not getattr(env.unwrapped, "has_reset_steps", False):
            self.queues = None
        elif self.queues is not None and self.queues.buffer is buffer and buffer.size():
            self.queues.end_episodes()
        else:
            self.queues = WithoutResetSteps(buffer, [[] for _ in range(env.num_envs)])

    def read_masks(self, env: VecEnv | None, obeys: bool) -> None:
        """Start or stop obeying the env's masks."""
        self.masks = None
        if obeys and env is not None:
            if not has_attr(env, "action_masks"):
                raise InputError(
                    "`use_action_masks` needs an env with an `action_masks()` method. Add it, or turn it off."
                )
            keep_final_masks(env)
            self.masks = current_masks(env, self.numbering)

    def _sample(self) -> Any:
        return self.numbering.numbers(self.action_space.sample())[0]

    def _situation(self, observations: Any, learner: Learner, masks: Any, epsilon: float, training: bool) -> Situation:
        rng = self.generators.acting if training else self.generators.predict
        sample = self._sample if self.has_own_sampling else None
        count, groups = self.numbering.count, self.numbering.groups
        return Situation(observations, learner, count, masks, epsilon, rng, training, sample, groups)

    def act(
        self,
        observations: Any,
        starts: Any,
        step: int,
        learner: Learner,
        epsilon: float | None,
        predict: Callable[..., Any] | None,
    ) -> np.ndarray:
        """The number of each env's next action in training.

        :param starts: For each env, whether an episode begins.
        :param epsilon: The chance of a random action. None is for the warm-up, in which all are random.
        :param predict: The agent's `predict`, if a user has overridden how it chooses. As in SB3, it is then used.
        """
        masks = self.masks
        situation = self._situation(observations, learner, masks, 1.0 if epsilon is None else epsilon, True)
        memories = self.actor.recall(situation, starts.tolist())
        if self.step != step and (masks is not None or any(memories)):
            raise InputError(
                "The last step did not pass through the agent's `_store_transition`, which reads the action masks and "
                "notices where episodes end. Have your override call `super()._store_transition`."
            )
        if epsilon is None:
            shape = (len(memories), len(situation.groups)) if situation.groups else len(memories)
            return situation.with_epsilon(np.zeros(shape, np.int64), 1.0)
        if predict is None:
            return self.actor.explore(situation, memories)
        self.memories = memories
        try:
            options = {} if masks is None else {"action_masks": masks}
            return self.numbering.numbers(predict(observations, deterministic=False, **options)[0])
        finally:
            self.memories = None

    def observe(self, step: int, rewards: np.ndarray, dones: np.ndarray, infos: Any, env: Any, buffer: Any) -> Any:
        """Take in a step of the envs. Return what to store it in: `buffer`, or a stand-in for that."""
        self.step = step
        self.actor.observe(rewards, dones)
        if self.queues is not None:
            self.queues.buffer, buffer = buffer, self.queues
        if self.masks is None:
            return buffer
        masks, self.masks = self.masks, current_masks(env, self.numbering)
        return WithMasks(buffer, masks, masks_of_next(env, self.masks, dones, infos, self.numbering))

    def predict(
        self,
        cache: LearnerCache,
        epsilon: float,
        observation: Any,
        state: State,
        episode_start: np.ndarray | None,
        deterministic: bool,
        action_masks: np.ndarray | None,
    ) -> tuple[np.ndarray, State]:
        """The agent's `predict`, which describes the last five arguments."""
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise InputError(
                "`predict` got the tuple that a Gymnasium env's `reset` returns. Pass only its observation."
            )
        policy, numbering = cache.policy, self.numbering
        policy.set_training_mode(False)
        tensors, batched = policy.obs_to_tensor(observation)
        observations = as_arrays(tensors)
        rows = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        if isinstance(encoder := getattr(policy.q_net, "encoder", None), DenseEncoder) and encoder.is_measured:
            encoder.layout.check(encoder.layout.rows(observations))
        masks = None if action_masks is None else checked_masks(action_masks, rows, numbering)
        memories = self.memories if len(self.memories or ()) == rows and not deterministic else None
        # A model that has not trained in this process predicts in torch, and so need not wait for the compiler.
        learner = cache.learner if cache.can_act() else TorchLearner(policy)
        situation = self._situation(observations, learner, masks, epsilon, memories is not None)
        if method := chooses_actions(policy):
            chosen, state = policy.predict(observation, state, episode_start, deterministic)
            numbers = numbering.numbers(chosen) + (0 if hasattr(policy, "numbering") else numbering.start)
            if masks is not None and not np.take_along_axis(masks, numbering.outputs(numbers), 1).all():
                raise InputError(f"The policy's own `{method}` chose a masked action. It is not given the masks.")
            numbers = numbers if deterministic else situation.with_epsilon(numbers, epsilon)
        elif memories is not None:
            numbers = self.actor.explore(situation, memories)
        else:
            is_lost = state is None and (episode_start is None or not np.any(episode_start))
            numbers, state = self.actor.predict(situation, rows, state, episode_start, deterministic)
            if deterministic and is_lost and state is not None:
                dropped = (
                    "" if masks is None else "sb3-contrib's masked evaluation drops it, so use a loop of your own. "
                )
                raise InputError(
                    "This policy has a memory of the episode, so `predict` needs `state` or `episode_start`, and "
                    f"`state` once an episode has begun. {dropped}{HOW_TO_PASS_STATE}"
                )
        actions = numbering.actions(np.asarray(numbers))
        return actions if batched else actions.squeeze(0), state
