"""Chooses the learner for a policy as it now is, and notices when that choice must be made again."""

import operator
from typing import Any

from torch import nn

from sb3_lmc.common.checks import InputError
from sb3_lmc.common.memory import require_memory
from sb3_lmc.dqn.learners import BoundedLearner, CompiledLearner, Learner, TorchLearner
from sb3_lmc.dqn.learners.changes import Watch, gradient_state, optimizer_hooks
from sb3_lmc.dqn.learners.reference import Loss
from sb3_lmc.dqn.policies import SMALLER
from sb3_lmc.dqn.towers import Towers

# The options of an optimizer that the kernels don't read.
_UNREAD = ("amsgrad", "maximize", "prior_rate")


class Binding:
    """A learner, with a watch on all that it has assumed of the policy.

    :param policy: Its networks and optimizer.
    :param compiled: Whether the compiled learner applies.
    :param bounded: Whether to take the bounded step.
    :param compute_loss: The loss of the torch learners.
    :ivar edges: Views of the layers that `Rescaling` converts, if it may.
    """

    edges: Any = None

    def __init__(self, policy: Any, compiled: bool, bounded: bool, compute_loss: Loss) -> None:
        if bounded and not isinstance(getattr(policy.q_net, "q_net", None), Towers):
            raise InputError("The bounded step needs the agent's own Q network. Set `bounded_step=False`.")
        self.policy, self.network, self.target, self.compiled = policy, policy.q_net, policy.q_net_target, compiled
        self.optimizer = optimizer = policy.optimizer
        self.learner: Learner
        if compiled:
            self.learner = CompiledLearner(policy, bounded)
        else:
            self.learner = (BoundedLearner if bounded else TorchLearner)(policy, compute_loss)
        self.of_acting = Watch.of_modules([policy, *self.network.modules()])
        self.of_target = Watch.of_modules(list(self.target.modules()))
        states = list(optimizer.state.values()) if compiled else []
        held = [optimizer.param_groups, *(group["params"] for group in optimizer.param_groups), *states]
        held += [vars(optimizer), optimizer.state] if compiled else []
        tensors = [tensor for state in states for tensor in state.values()]
        self.of_optimizer = Watch([vars(optimizer), *optimizer_hooks(optimizer)], held, tensors)
        self.parameters, group = list(self.network.parameters()), optimizer.param_groups[0]
        unread = [name for name in (*_UNREAD, *["weight_decay"] * ("amsgrad" in group)) if name in group]
        self.read_options = operator.itemgetter(*unread) if unread else lambda _: None
        self.options = (self.read_options(group), gradient_state(self.parameters))

    def can_act(self, policy: Any) -> bool:
        """Whether the learner still gives this policy's Q-values."""
        return policy is self.policy and not self.of_acting.changed()

    def can_train(self, policy: Any) -> bool:
        """Whether its updates are still those that torch would make to this policy."""
        if not self.can_act(policy) or policy.optimizer is not self.optimizer:
            return False
        if self.of_target.changed() or self.of_optimizer.changed():
            return False
        options, gradients = self.read_options(self.optimizer.param_groups[0]), gradient_state(self.parameters)
        return options == self.options[0] and gradients == self.options[1]


def check_training_memory(network: Any, batch_size: int, entries: int, copies: int) -> None:
    """Refuse to train if `copies` more of the weights, and a batch's passes, don't fit.

    :param entries: The numbers in one observation.
    """
    units = sum(layer.out_features for layer in network.modules() if isinstance(layer, nn.Linear))
    units += sum(towers.count * sum(towers.sizes[1:]) for towers in network.modules() if isinstance(towers, Towers))
    weights = sum(p.numel() for p in network.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    needed = 4 * (copies * weights + batch_size * (4 * units + 2 * entries))
    require_memory(needed, f"Training {weights:,} weights on batches of {batch_size:,}", f"{SMALLER} or `batch_size`")
