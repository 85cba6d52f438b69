"""The five DQN agents. Each subclasses `BaseDQN`, and adds its arguments, its presets and the spec of its parts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.type_aliases import Schedule

from sb3_lmc.dqn import presets
from sb3_lmc.dqn.configuration import Values
from sb3_lmc.dqn.deep import settings as deep
from sb3_lmc.dqn.explore import settings as explore
from sb3_lmc.dqn.presets import Preset
from sb3_lmc.dqn.recipes import BootstrapRecipe, LangevinRecipe, NoisyRecipe, Recipe
from sb3_lmc.dqn.settings import ChainSettings, HeadSettings, MomentumSettings, NoiseSettings, SamplerSettings
from sb3_lmc.dqn.shell.arguments import Arguments, takes
from sb3_lmc.dqn.shell.base import BaseDQN, Presets
from sb3_lmc.optim import AdamLMC, AdamULMC

_SB3, _WITHOUT_EPSILON = Preset(presets.sb3_defaults), Preset(presets.without_epsilon)


def _langevin_presets(sampler: Values, of_paper: Values, of_explore: Values, of_deep: Values) -> Presets:
    sampler = sampler | {"rescale": False}
    return {
        "default": Preset(presets.langevin_default) | sampler | {"rescale": True},
        "explore": Preset(explore.explore) | sampler | of_explore,
        "deep": Preset(deep.deep) | sampler | of_deep,
        "paper": _WITHOUT_EPSILON | presets.PAPER | sampler | of_paper,
    }


@dataclass(frozen=True)
class _LMCArguments(deep.DeepArguments, explore.ExploreArguments, ChainSettings, SamplerSettings, Arguments): ...


@dataclass(frozen=True)
class _ULMCArguments(
    deep.DeepArguments, explore.ExploreArguments, ChainSettings, MomentumSettings, SamplerSettings, Arguments
): ...


@dataclass(frozen=True)
class _BootstrapArguments(HeadSettings, Arguments): ...


@dataclass(frozen=True)
class _NoisyArguments(NoiseSettings, Arguments): ...


class LMCDQN(BaseDQN):
    """DQN trained by preconditioned Langevin Monte Carlo: Adam LMCDQN, or FG-LMCDQN with `feel_good`.

        model = LMCDQN("MlpPolicy", "CartPole-v1").learn(30_000)

    It has the presets of `ULMCDQN`. Its update is that of `sb3_lmc.optim.AdamLMC`, which has no momentum of its own.
    """

    sampler_class = AdamLMC
    recipe: ClassVar[Recipe] = LangevinRecipe()
    presets: ClassVar[Presets] = _langevin_presets(presets.LMC, presets.LMC_PAPER, explore.LMC, deep.LMC)

    inverse_temperature: float | Schedule
    feel_good: float | Schedule
    explore_share: float
    explorer_kwargs: dict[str, Any]
    deep_kwargs: dict[str, Any]

    @takes(_LMCArguments)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class ULMCDQN(BaseDQN):
    """DQN trained by preconditioned underdamped Langevin Monte Carlo: ULMCDQN, or FG-ULMCDQN with `feel_good`.

        from sb3_lmc import ULMCDQN

        model = ULMCDQN("MlpPolicy", "MountainCar-v0", preset="explore").learn(150_000)
        action, _ = model.predict(model.get_env().reset(), deterministic=True)

    Choose the preset by the task:

    - "default" is for ordinary tasks, in which random actions find the rewards. It is ε-greedy.
    - "explore" is for rare rewards. An intrinsic value network leads half of the episodes to rarely seen states.
    - "deep" is for rare rewards in a small finite problem. It explores by sampling Q from a posterior.
    - "paper" is the published N-chain protocol, in which only the sampler's noise explores.

    The update is that of `sb3_lmc.optim.AdamULMC`. The loss is mean (y - Q(s, a))² - `feel_good` mean max Q(s₁, ·),
    where y is the n-step target and s₁ the first observation of the transition's episode.
    """

    sampler_class = AdamULMC
    recipe: ClassVar[Recipe] = LangevinRecipe(MomentumSettings)
    presets: ClassVar[Presets] = _langevin_presets(presets.ULMC, presets.ULMC_PAPER, explore.ULMC, deep.ULMC)

    inverse_temperature: float | Schedule
    feel_good: float | Schedule
    explore_share: float
    explorer_kwargs: dict[str, Any]
    deep_kwargs: dict[str, Any]

    @takes(_ULMCArguments)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class EpsilonDQN(BaseDQN):
    """Plain ε-greedy DQN with Adam.

        model = EpsilonDQN("MlpPolicy", "CartPole-v1").learn(100_000)

    Its "default" preset has SB3's values, and "paper" those of the published N-chain protocol.
    """

    presets: ClassVar[Presets] = {"default": _SB3, "paper": _SB3 | presets.PAPER}


class BootstrappedDQN(BaseDQN):
    """Bootstrapped DQN with prior networks (Osband et al. 2016 and 2018). Each env follows one head for an episode.

        model = BootstrappedDQN("MlpPolicy", "CartPole-v1", n_heads=10).learn(100_000)

    Its "default" preset is for ordinary tasks, and "paper" is the published N-chain protocol. Neither has an ε.
    """

    recipe: ClassVar[Recipe] = BootstrapRecipe()
    presets: ClassVar[Presets] = {
        "default": Preset(presets.baseline_default),
        "paper": _WITHOUT_EPSILON | presets.PAPER,
    }

    @takes(_BootstrapArguments)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _draw_member(self, rng: np.random.Generator) -> int:
        return int(rng.integers(self._settings[HeadSettings].n_heads))


class NoisyDQN(BaseDQN):
    """NoisyNet DQN with factorised Gaussian noise (Fortunato et al. 2018). `q_values` are those of the mean weights.

        model = NoisyDQN("MlpPolicy", "CartPole-v1").learn(100_000)

    It has the presets of `BootstrappedDQN`.
    """

    recipe: ClassVar[Recipe] = NoisyRecipe()
    presets: ClassVar[Presets] = BootstrappedDQN.presets

    @takes(_NoisyArguments)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
