"""The bounds on one given policy's value and gap that follow from a set of visit counts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sb3_lmc.certificates.results import Improvement
from sb3_lmc.tabular.evidence import Evidence, QBounds

MAX_IMPROVEMENTS = 100
# Differences of rescaled values below this may be rounding errors.
_ROUNDING = 1e-10


class Verdict:
    """Bounds on the value and the gap of (H,S,A) probabilities, in the env's units.

    :param best: The bounds on Q* from the same evidence.
    """

    def __init__(self, evidence: Evidence, best: QBounds, policy: np.ndarray) -> None:
        self._evidence, self._own, known = evidence, evidence.q_bounds(policy), evidence.known
        self.gaps = evidence.gaps(policy, best.upper, self._own.lower)
        lower, self._upper = (np.einsum("hsa,hsa->hs", policy, q) for q in (self._own.lower, self._own.upper))
        self.lower, self.upper = known.in_env_units(lower), known.in_env_units(self._upper)
        shift = known.low * known.horizon
        self.low = shift - known.span * evidence.from_start(-lower[0])
        self.high = shift + known.span * evidence.from_start(self._upper[0])
        self.bound = known.span * self.gaps.bound
        # The difference is not clipped at 0 state by state, so `best.pessimistic` itself beats the policy by `lead`.
        lead = -evidence.from_start(self._upper[0] - best.lower[0].max(axis=1))
        self.at_least = known.span * lead if lead > _ROUNDING else 0.0

    def fields(self, state_name: Callable[[int], Any], actions: Sequence[Any], where: Any = True) -> dict[str, Any]:
        """The figures that every result about a finite problem has.

        :param where: (H,S) flags for the steps and states in which to look for improvements.
        """
        gains = (self._own.lower.max(axis=2) - self._upper) * where
        places = np.flatnonzero(gains > _ROUNDING)
        places = places[np.argsort(-gains.flat[places], kind="stable")[:MAX_IMPROVEMENTS]]
        span = self._evidence.known.span
        improvements = tuple(
            Improvement(
                step, state_name(state), actions[self._own.pessimistic[step, state]], span * gains.item(step, state)
            )
            for step, state in (divmod(place, gains.shape[1]) for place in places.tolist())
        )
        return {name: getattr(self, name) for name in ("low", "high", "bound", "at_least")} | {
            "improvements": improvements
        }
