"""Chooses the learner for a policy, and keeps it for as long as that choice holds."""

from typing import Any, NamedTuple

from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_lmc.common.checks import InputError
from sb3_lmc.common.memory import require_memory
from sb3_lmc.dqn.learners import CompiledLearner, Learner, TorchLearner
from sb3_lmc.dqn.learners.compiled.support import obstacle
from sb3_lmc.dqn.learners.torch.learner import Loss
from sb3_lmc.networks.any_network import head_of
from sb3_lmc.networks.edits import Watch, overridden
from sb3_lmc.networks.ensemble import EnsembleMLP
from sb3_lmc.networks.q_network import SMALLER

# The options of an optimizer that the kernels don't read.
_UNREAD = ("amsgrad", "maximize", "prior_rate", "precondition_noise")
_TRUSTED_STEPS = 128


def chooses_actions(policy: DQNPolicy) -> str | None:
    """The method by which a user's policy or network chooses actions itself, if there is one."""
    policy = policy._modules.get("_orig_mod") or policy  # type: ignore[assignment]  # inside `torch.compile`
    return overridden(policy, "predict", "_predict") or overridden(policy.q_net, "_predict")


class Needs(NamedTuple):
    """What the choice of a learner depends on, beside the policy's own modules and optimizer."""

    backend: str
    batch_size: int
    compute_loss: Loss | None
    """A user's loss in place of ours."""
    foreign: str | None
    """In words, anything else of the user's that the compiled learner can't work with."""


class LearnerCache:
    """The learner for a policy, with a watch on all that it has assumed of that policy.

    :ivar learner: The one that was last chosen. `can_act` and `can_train` say whether it still fits.
    :ivar compiled: Whether that is the compiled one.
    :ivar policy_acts: Whether the policy has a way of its own to read observations or to choose actions.
    """

    policy: DQNPolicy
    needs: Needs
    learner: Learner

    def __init__(self) -> None:
        self._key: tuple = ()
        self._watches: tuple[Watch, Watch] | None = None
        self.compiled = self.policy_acts = False
        self.members, self._trusted_until = 1, (0, 0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"learner": None, "_watches": None}

    def expect(self, policy: DQNPolicy, needs: Needs) -> None:
        """Serve this policy and these needs from now on."""
        self.policy, self.needs = policy, needs
        if (key := (policy, policy.q_net, policy.q_net_target, needs)) != self._key:
            self._key, self._watches = key, None

    def clear(self) -> None:
        """Forget the learner."""
        self._watches = None

    def obstacle(self) -> str | None:
        """Why the compiled learner doesn't train the policy as it now is, or None if it does."""
        if self.needs.backend == "torch":
            return "it was asked for"
        if self.needs.compute_loss is not None:
            return "the agent overrides `compute_loss`"
        return (
            obstacle(self.policy, self.needs.batch_size if self.needs.backend == "auto" else None) or self.needs.foreign
        )

    def check(self) -> str | None:
        """The `obstacle`, which is an error if the compiled learner was asked for."""
        if (reason := self.obstacle()) is not None and self.needs.backend == "numba":
            raise InputError(f'The compiled learner does not apply, because {reason}. Use `backend="auto"` or "torch".')
        return reason

    def choose(self, verbose: bool) -> None:
        """Make the learner for the policy as it now is. With `verbose`, print the choice if it is a new one."""
        policy, needs, reason = self.policy, self.needs, self.check()
        if verbose and (self._watches is None or self.compiled != (reason is None)):
            print("Using the compiled learner" if reason is None else f"Using the torch learner, because {reason}")
        self.compiled, self.members, self._trusted_until = reason is None, head_of(policy.q_net).members, (0, 0)
        if self.compiled:
            self.learner = CompiledLearner(policy)
        else:
            self.learner = TorchLearner(policy, needs.compute_loss)
        self.policy_acts = bool(overridden(policy, "obs_to_tensor") or chooses_actions(policy))
        optimizer, group = policy.optimizer, policy.optimizer.param_groups[0]
        states = list(optimizer.state.values())
        # The kernels work on the memory of the optimizer's state, so for them that must stay too.
        memory = [vars(optimizer), optimizer.state, *states, *(one for state in states for one in state.values())]
        of_training = Watch(
            policy.q_net_target,
            optimizer,
            *policy.q_net.parameters(),
            *(memory if self.compiled else ()),
            entries=[(vars(policy), ["optimizer"]), (group, [*_UNREAD, *["weight_decay"] * ("amsgrad" in group)])],
        )
        self._watches = (Watch(policy.q_net, policy._modules, entries=[(vars(policy), ())]), of_training)

    def can_act(self) -> bool:
        """Whether the learner still gives the policy's Q-values."""
        return self._watches is not None and not self._watches[0].changed()

    def can_train(self, clock: tuple[int, int] | None = None) -> bool:
        """Whether its updates are still those that torch would make.

        :param clock: The run's episodes and each env's steps, if no callback or method of the user's takes part in it.
            Checking for edits takes as long as one CartPole step, so the compiled learner is then trusted until an
            episode has ended and 128 steps have passed.
        """
        if self._watches is None:
            return False
        if clock is not None and (clock[0] < self._trusted_until[0] or clock[1] < self._trusted_until[1]):
            return True
        if self._watches[0].changed() or self._watches[1].changed():
            return False
        if clock is not None and self.compiled:
            self._trusted_until = (clock[0] + 1, clock[1] + _TRUSTED_STEPS)
        return True


def check_training_memory(network: nn.Module, batch_size: int, entries: int, copies: int) -> None:
    """Refuse to train if `copies` more of the weights, and a batch's passes, don't fit.

    :param entries: The numbers in one observation.
    """
    units = sum(layer.out_features for layer in network.modules() if isinstance(layer, nn.Linear))
    units += sum(one.count * sum(one.sizes[1:]) for one in network.modules() if isinstance(one, EnsembleMLP))
    weights = sum(p.numel() for p in network.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    needed = 4 * (copies * weights + batch_size * (4 * units + 2 * entries))
    require_memory(needed, f"Training {weights:,} weights on batches of {batch_size:,}", f"{SMALLER} or `batch_size`")
