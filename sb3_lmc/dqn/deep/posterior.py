"""The deep preset's learner: Langevin chains on the posterior of a linear Q, and the noise-free Q that is deployed."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sb3_lmc.buffers.batches import CURRENT, FIRST, NEXT, Batches
from sb3_lmc.dqn.configuration import Configuration
from sb3_lmc.dqn.deep import regression
from sb3_lmc.dqn.deep.counts import ENDED, Counts, with_room
from sb3_lmc.dqn.deep.settings import DeepSettings
from sb3_lmc.dqn.learners import CompiledLearner, Learner
from sb3_lmc.dqn.parts import Context, Part
from sb3_lmc.dqn.settings import MomentumSettings
from sb3_lmc.dqn.survey import in_pieces
from sb3_lmc.exploration.observations import hashes
from sb3_lmc.jit.kernels import kernel
from sb3_lmc.networks.edits import checksums
from sb3_lmc.optim.noise import fill_normal
from sb3_lmc.optim.preconditioned import Dynamics
from sb3_lmc.optim.tensors import derive_key

_LONGEST_HORIZON = 1000
# The value ceiling, as a multiple of the largest return. An optimistic sample must still beat a known reward after a
# hundred steps of discounting.
_WIDTH = 10
_CHAIN_STEPS = 4  # The chains take this many steps for each step of the noise-free Q.
_MANY_STATES = 2**15
_EARLIER_ERROR = 0.03  # The assumed error of weights that are loaded without counts, relative to their values.
_STATE = (
    "chains",
    "velocities",
    "mean",
    "values",
    "earlier",
    "written",
    "scale",
    "counter",
    "credit",
    "waited",
    "cursors",
    "has_data",
)


@kernel()
def _chain_values(
    positions: np.ndarray, amounts: np.ndarray, row_of: np.ndarray, chains: np.ndarray, spread: float, key: int
) -> np.ndarray:
    """Q as (batch, chains, actions). A feature that no counted state has gets fixed samples from the prior."""
    count, _, actions = chains.shape
    values, draws = np.zeros((len(positions), count, actions)), np.empty(count * actions, np.float32)
    for i in range(len(positions)):
        for k in range(positions.shape[1]):
            amount, row = amounts[i, k], row_of[positions[i, k]]
            if amount and row < 0:
                fill_normal(draws, key, positions[i, k] * len(draws))
            for chain in range(count if amount else 0):
                for a in range(actions):
                    weight = chains[chain, row, a] if row >= 0 else spread * draws[chain * actions + a]
                    values[i, chain, a] += amount * weight
    return values


class Posterior(Part):
    """Runs the Langevin chains and fits the noise-free Q, both from the counts of transitions.

    The counts are saved with the model, so a loaded model needs no replay buffer to continue.

    :param network: The agent's Q network: tile coding, and one linear layer. The noise-free weights are written to it.
    :ivar chains: (chains, rows, actions), with a row for each input in use. `velocities` and `mean` match.
    :ivar earlier: The network's (inputs, actions) weights, if they were learned from data that are not in the counts.
    :ivar written: The network's checksums as this part left it.
    :ivar scale: The prior's standard deviation, in the env's units.
    :ivar cursors: By each replay buffer's `identity`, how many of its steps have been counted.
    :ivar has_data: (rows, actions): whether there was any data about a weight at the last round.
    """

    settings: Configuration

    def __init__(self, settings: Configuration, seed: int, network: Any) -> None:
        self.counts = Counts(network.n_inputs, actions := int(network.action_space.n))
        self.chains, self.velocities = np.zeros((2, network.head.members, 0, actions))
        self.mean, self.values = np.zeros((0, actions)), np.zeros(0)
        self.earlier: np.ndarray | None = None
        self.written: dict[str, int] | None = None
        self.scale, self.counter, self.credit, self.cursors = (
            settings[DeepSettings].prior_scale * _WIDTH,
            0,
            0.0,
            dict[int, int](),
        )
        self.has_data = np.zeros((0, actions), bool)
        self.waited, self.is_finite, self.digests = 0, True, dict[int, int]()
        self.is_written, self.loss = True, 0.0
        self.configure(settings, seed, 1.0)

    def configure(self, settings: Configuration, seed: int, remaining: float = 1.0) -> None:
        self.settings, self.keys = settings, (derive_key(seed, 1), derive_key(seed, 2))
        self.temperature = 1 / settings.at("inverse_temperature", remaining)

    def watch(self, network: Any) -> None:
        """Record the randomly initialised weights, so that `train` doesn't mistake them for learned ones."""
        self.written = checksums(network)

    def q(self, observations: Any, learner: Learner) -> np.ndarray:
        """Each chain's Q-values, as (batch, chains, actions)."""
        spread = self.scale * math.sqrt(self.temperature)
        return _chain_values(*learner.codes(observations), self.counts.row_of, self.chains, spread, self.keys[1])

    def q_apart(self, observations: Any, learner: Learner) -> np.ndarray:
        """`q`, but each env after the first gets its own samples for untried actions, so the envs don't act alike."""
        (positions, amounts), spread = learner.codes(observations), self.scale * math.sqrt(self.temperature)
        values = _chain_values(positions, amounts, self.counts.row_of, self.chains, spread, self.keys[1])
        if len(values) > 1:
            rows, own = self.counts.row_of[positions[1:]], np.empty(values[1:].shape, np.float32)
            has_data = np.vstack([self.has_data, np.zeros_like(own[0, :1], bool)])[np.minimum(rows, len(self.has_data))]
            fill_normal(own.ravel(), self.keys[1] ^ 1, self.counter * own.size)
            is_tried = (has_data | (amounts[1:, :, None] == 0)).all(1, keepdims=True)
            values[1:] = np.where(is_tried, values[1:], spread * own)
        return values

    def draws(self, observations: Any, learner: Learner, count: int, lr: float, gap: int = 100) -> np.ndarray:
        """Samples of Q as (count, batch, actions), taken every `gap` steps from a copy of the chains."""
        own, found = copy.copy(self), list[np.ndarray]()
        own.chains, own.velocities = self.chains.copy(), self.velocities.copy()
        fit, dynamics = self._regression(), self._dynamics(lr)
        while len(found) < count:
            own.keys = (self.keys[0], derive_key(self.keys[1], len(found)))
            own._sample(fit, dynamics._replace(prior_rate=1.0), 0.0, 3, compiled=True)
            own._sample(fit, dynamics, 0.0, gap, compiled=True)
            found += list(own.q(observations, learner).swapaxes(0, 1))
        return np.array(found[:count], np.float32)

    def train(
        self, steps: int, lr: float, remaining: float, context: Context, prepare: Callable[[Batches], None], paced: bool
    ) -> None:
        """Count the new transitions in replay, and take `steps` Langevin steps on each chain.

        :param remaining: The share of the run that is left, which schedules read.
        :param prepare: A subclass's hook. It sees each transition once.
        :param paced: Whether this is a round of `learn`, whose steps `work` limits.
        """
        self.temperature = 1 / self.settings.at("inverse_temperature", remaining)
        if self.is_written and self.written != checksums(context.network):
            self._start_from(context.network)
        self._catch_up(context, prepare)
        self.is_written = False
        own, size = self.settings[DeepSettings], len(self.counts.problem().rows) * self.counts.n_actions
        self.credit += min(steps, own.work / max(size, 1)) if paced else steps
        if self.credit < min(steps, _CHAIN_STEPS):
            return
        steps, self.credit = int(self.credit), self.credit % 1
        fit, compiled = self._regression(), isinstance(context.learner, CompiledLearner)
        self.has_data = fit.curvature.reshape(-1, self.counts.n_actions) > 0
        dynamics, feel_good = self._dynamics(lr), self.settings.at("feel_good", remaining)
        if is_due := self.waited >= own.prior_period:
            self._sample(fit, dynamics._replace(prior_rate=1.0), feel_good, 1, compiled)
            self.waited = 0
        self._sample(fit, dynamics, feel_good, steps - is_due, compiled)
        self._settle(fit, math.ceil(steps / _CHAIN_STEPS))

    def _start_from(self, network: Any) -> None:
        """Take the network's weights as a prior for the noise-free Q. They were loaded, or a user has changed them."""
        layer, shape = network.q_net, (-1, len(self.chains), self.counts.n_actions)
        weights, biases = (one.numpy(force=True).reshape(shape).mean(1) for one in (layer.weights[0], layer.biases[0]))
        self.earlier = np.vstack([weights, biases]).astype(float)
        self.mean[: len(self.counts.inputs)] = self.earlier[self.counts.inputs] + self._shares() * biases

    def _shares(self) -> np.ndarray:
        """(rows, 1): the weights that add 1 to each state's value."""
        problem, shares = self.counts.problem(), np.zeros((len(self.counts.inputs), 1))
        shares[problem.rows, 0] = problem.amounts
        return shares

    def _catch_up(self, context: Context, prepare: Callable[[Batches], None]) -> None:
        buffer, counts, rows = context.buffer, self.counts, len(self.counts.inputs)
        uncounted = max(buffer.added - self.cursors.get(buffer.identity, 0), 0)
        fresh, end = min(uncounted, buffer.size()) * buffer.n_envs, buffer.pos * buffer.n_envs
        for slots in in_pieces(buffer, np.arange(end - fresh, end) % (buffer.buffer_size * buffer.n_envs)):
            batches = buffer.gather(slots[None], context.normaliser, first=True, n_steps=1, gamma=1.0)
            batches.returns = buffer.rewards.take(slots[None])  # The posterior follows the rewards' scale by itself.
            prepare(batches)
            self._count(batches, context.learner)
        self.waited += fresh // buffer.n_envs
        self.cursors[buffer.identity] = buffer.added
        horizon = 1 / max(1 - self.settings.common.gamma, 1 / _LONGEST_HORIZON)
        largest_return = max(horizon * counts.lasting, counts.largest) or 1
        if (scale := self.settings[DeepSettings].prior_scale * _WIDTH * largest_return) != self.scale:
            ratio, self.scale = scale / self.scale, scale
            self.chains, self.velocities = self.mean + ratio * (self.chains - self.mean), ratio * self.velocities
        if len(counts.inputs) > rows:
            self._add_rows(rows)
        self.values = with_room(self.values, len(counts.states))

    def _check_finite(self, states: list[int], observations: Any) -> None:
        """Warn once if observations never recur, or differ by less than the tile coding can distinguish."""
        digests = hashes(observations).tolist()
        if len(self.digests) > _MANY_STATES or list(map(self.digests.setdefault, states, digests)) != digests:
            self.digests, self.is_finite = {}, False
            warnings.warn(
                "The deep preset is for finite problems, and these observations are real-valued or never repeat. It "
                'will learn little from them. Use `preset="explore"`. If the observations take only a few values, give '
                "them an integer space instead.",
                stacklevel=2,
            )

    def _count(self, batches: Batches, learner: Learner) -> None:
        counts, observations = self.counts, batches.read(batches.rows)
        numbers = list(map(counts.state, *learner.codes(observations)))
        if self.is_finite and batches.hot_positions is None:
            self._check_finite(numbers, observations)
        states = np.array(numbers)[batches.observations[:, 0]]
        goes_on, legal = batches.discounts[0] > 0, counts.arrays["legal"]
        legal[states[FIRST]] |= True if batches.masks is None else batches.masks[1, 0]
        legal[states[NEXT, goes_on]] |= True if batches.masks is None else batches.masks[0, 0, goes_on]
        offsets = 0 if batches.target_offsets is None else np.mean(batches.target_offsets, -1)
        rewards = np.broadcast_to(batches.returns + offsets, batches.shape)[0]
        columns = (states[FIRST], states[CURRENT], batches.actions[0], rewards, np.where(goes_on, states[NEXT], ENDED))
        for transition in zip(*(column.tolist() for column in columns), strict=True):
            counts.add(*transition)

    def _add_rows(self, start: int) -> None:
        """Add weights for new features. Each chain starts them at the prior samples that it has already acted on."""
        new, rows = np.array(self.counts.inputs[start:]), len(self.counts.inputs)
        self.chains, self.velocities = with_room(self.chains, rows, 1), with_room(self.velocities, rows, 1)
        unused, spread = np.full_like(self.counts.row_of, -1), self.scale * math.sqrt(self.temperature)
        draws = _chain_values(
            new[:, None], np.ones((len(new), 1), np.float32), unused, self.chains, spread, self.keys[1]
        )
        self.chains[:, start:rows], self.mean = draws.swapaxes(0, 1), with_room(self.mean, rows)
        if self.earlier is not None:
            self.mean[start:rows] = self.earlier[new] + self._shares()[start:] * self.earlier[-1]

    def _regression(self) -> regression.Regression:
        counts, gamma = self.counts, float(self.settings.common.gamma)
        ceiling = self.scale / self.settings[DeepSettings].prior_scale
        return regression.regression_of(
            counts.problem(), self.values, gamma, counts.largest or 1.0, ceiling, len(counts.inputs)
        )

    def _dynamics(self, lr: float) -> Dynamics:
        friction = self.settings[MomentumSettings].friction if "friction" in self.settings.values else 1000
        beta = 1 / self.temperature if self.temperature else math.inf
        return Dynamics(float(lr), 1 - friction / 1000, beta, self.scale**-2, 0.0)

    def _sample(
        self, fit: regression.Regression, dynamics: Dynamics, feel_good: float, steps: int, compiled: bool
    ) -> None:
        problem, on_all = self.counts.problem(), self.settings[DeepSettings].feel_good_on == "all"
        taken = np.zeros(0)
        if feel_good:
            taken = fit.counts.reshape(problem.legal.shape).sum(1) if on_all else problem.begun
        lift, noise = regression.Lift(feel_good / 2 * taken, on_all), (self.keys[0], self.counter)
        sample = regression.sample if compiled else regression.sample_in_torch
        sample(problem, fit, lift, self.chains, self.velocities, dynamics, noise, steps)
        self.counter += len(self.chains) * steps * len(fit.curvature)

    def _settle(self, fit: regression.Regression, steps: int) -> None:
        problem, earlier, trust = self.counts.problem(), np.zeros(0), 0.0
        values = self.values[: len(problem.legal)]
        if self.earlier is not None:
            weights, earlier = (
                self.earlier[self.counts.inputs] + self._shares() * self.earlier[-1],
                np.empty(len(fit.counts)),
            )
            regression.fill_values(
                problem, weights.ravel(), problem.legal.ravel(), earlier, largest := np.empty(len(values))
            )
            trust = (_EARLIER_ERROR * max(np.median(np.abs(largest)), self.counts.largest) or 1.0) ** -2
        weights = self.mean.reshape(-1)[: len(fit.curvature)]
        self.loss = regression.settle(problem, fit, weights, values, earlier, trust, steps)
        self.loss += 0 * float(self.chains.sum())  # NaN if a chain has diverged

    @torch.no_grad()
    def write(self, network: Any) -> None:
        """Give the network the noise-free Q. An action with no data gets a lower value than any other."""
        if self.is_written:
            return
        inputs, layer = self.counts.inputs, network.q_net
        table = np.zeros((network.n_inputs, self.counts.n_actions))
        if self.earlier is not None:
            table[:], bias = self.earlier[:-1], self.earlier[-1]
            table[inputs] = self.mean[: len(inputs)] - self._shares() * bias
        else:
            fit, problem, mean, bias = self._regression(), self.counts.problem(), self.mean[: len(inputs)], table[0] * 0
            regression.fill_values(
                problem, mean.ravel(), fit.known, q := np.empty(len(fit.known)), np.empty(len(problem.legal))
            )
            lowest = q.min(where=fit.known, initial=0) - 0.01 * (self.counts.largest or 1)
            table[inputs] = np.where(fit.curvature.reshape(mean.shape) > 0, mean, lowest * self._shares())
        for parameter, values in ((layer.weights[0], table), (layer.biases[0], bias)):
            if parameter.requires_grad:
                parameter.copy_(torch.from_numpy(np.tile(values.astype(np.float32), len(self.chains))))
        self.written, self.is_written = checksums(network), True

    def statistics(self) -> dict[str, float]:
        problem = self.counts.problem()
        tried = len(np.unique(problem.pairs))
        return {
            "explore/distinct_states": len(problem.legal),
            "explore/untried_actions": int(problem.legal.sum()) - tried,
        }

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in (*_STATE, "is_written")} | {"counts": self.counts.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({key: state[key] for key in (*_STATE, "is_written")})
        self.counts.load_state_dict(state["counts"])
