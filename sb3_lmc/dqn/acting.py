"""Puts the shell's questions to its actor: for a step of training, and for `predict`."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.actors import Situation, State
from sb3_lmc.dqn.learners import TorchLearner
from sb3_lmc.dqn.learners.changes import overridden
from sb3_lmc.dqn.masks import checked_masks
from sb3_lmc.dqn.policies import head_of

_PLAIN_SAMPLING = {kind.sample for kind in (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)}


def policy_chooses(policy: Any) -> str | None:
    """The method by which a user's policy or network chooses actions itself, if there is one."""
    return overridden(policy, "predict", "_predict") or overridden(policy.q_net, "_predict")


def own_sampling(model: Any) -> Any:
    """A function that draws an action's number by the action space's `sample`, if a user has replaced that."""
    if getattr(model.action_space.sample, "__func__", None) in _PLAIN_SAMPLING:
        return None
    return lambda: int(model._numbering.numbers(model.action_space.sample())[0])


def act(model: Any, at_random: bool) -> np.ndarray:
    """The number of each env's next action."""
    wiring, masks = model._wiring, model._last_masks
    learner, rng = wiring.stepping_learner(), model._generators.acting
    situation = Situation(
        model._last_obs, learner, model.n_actions, masks, model.exploration_rate, rng, True, wiring.sample
    )
    memories = model._actor.recall(situation, model._last_episode_starts.tolist())
    if model._stored_at != model.num_timesteps and (masks is not None or any(memories)):
        raise InputError(
            "The last step did not pass through the agent's `_store_transition`, which reads the action masks and "
            "notices where episodes end. Have your override call `super()._store_transition`."
        )
    if at_random:
        return situation.with_epsilon(np.zeros(len(memories), np.int64), 1.0)
    if not (wiring.acts_by_predict or "predict" in vars(model)):
        return model._actor.explore(situation, memories)
    # As in SB3, a subclass changes how the agent explores by overriding `predict`.
    model._acting_memories = memories
    try:
        options = {} if masks is None else {"action_masks": masks}
        return model._numbering.numbers(model.predict(model._last_obs, deterministic=False, **options)[0])
    finally:
        model._acting_memories = None


def predict(
    model: Any, observation: Any, state: State, episode_start: Any, deterministic: bool, action_masks: Any
) -> tuple[np.ndarray, State]:
    """`BaseDQN.predict`, which describes the arguments."""
    if model.use_action_masks and action_masks is None:
        raise InputError(
            "This model was trained with action masks. Pass `action_masks=` to `predict`, and evaluate it with "
            "`evaluate_policy` or `MaskableEvalCallback` from `sb3_contrib.common.maskable`."
        )
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise InputError("`predict` got the tuple that a Gymnasium env's `reset` returns. Pass only its observation.")
    wiring, numbering, memories = model._wiring, model._numbering, model._acting_memories
    wiring.follow_aliases()
    if model._explorer is not None:  # Its settings act here, and a deployed model has no next update to wait for.
        wiring.follow_settings()
    model.policy.set_training_mode(False)
    tensors, batched = model.policy.obs_to_tensor(observation)
    if isinstance(tensors, dict):
        observations: Any = {key: part.cpu().numpy() for key, part in tensors.items()}
        rows = len(next(iter(observations.values())))
    else:
        observations, rows = tensors.cpu().numpy(), len(tensors)
    masks = None if action_masks is None else checked_masks(action_masks, rows, numbering)
    training = memories is not None and len(memories) == rows and not deterministic
    # A model that has not trained in this process predicts in torch, and so need not wait for the compiler.
    learner = wiring.bound_learner() or TorchLearner(model.policy)
    rng = model._generators.acting if training else model._generators.predict
    situation = Situation(
        observations, learner, numbering.count, masks, model.exploration_rate, rng, training, own_sampling(model)
    )
    if method := policy_chooses(model.policy):
        chosen, state = model.policy.predict(observation, state, episode_start, deterministic)
        numbers = numbering.numbers(chosen) + (0 if hasattr(model.policy, "numbering") else numbering.start)
        if masks is not None and not masks[np.arange(rows), numbers].all():
            raise InputError(f"The policy's own `{method}` chose a masked action. It is not given the masks.")
        numbers = numbers if deterministic else situation.with_epsilon(numbers, situation.epsilon)
    elif training:
        numbers = model._actor.explore(situation, memories)
    else:
        numbers, state = model._actor.predict(situation, rows, state, episode_start, deterministic)
    actions = numbering.actions(np.asarray(numbers))
    return actions if batched else actions.squeeze(0), state


def bypassed_actor(model: Any) -> str | None:
    """A warning, if the policy chooses actions itself where the agent would do more than be ε-greedy on Q."""
    method, head = policy_chooses(model.policy), head_of(model.q_net)
    samples = head.members > 1 or head.sigma is not None or model.resample == "episode"
    if method and (samples or overridden(model, "make_actor")):
        return (
            f"The policy overrides `{method}`, so it chooses the actions, and the agent's own way to explore is not "
            "used. Override `make_actor` on the agent instead."
        )
    return None
