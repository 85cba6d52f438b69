"""A recipe is an agent's choice of parts, given its settings. It holds no state."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from gymnasium import spaces

from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn import presets
from sb3_lmc.dqn.averaging import WeightAverage
from sb3_lmc.dqn.policies import Head
from sb3_lmc.dqn.presets import Settings
from sb3_lmc.dqn.rescaling import Rescaling
from sb3_lmc.dqn.scaling import ImageMeasure, InputMeasure, RewardUnits
from sb3_lmc.dqn.settings import (
    COMMON,
    ChainSettings,
    Configuration,
    ExploreSettings,
    HeadSettings,
    LearnerSettings,
    LoopSettings,
    MomentumSettings,
    NetworkSettings,
    NoiseSettings,
    PartSettings,
    ReplaySettings,
    SamplerSettings,
    fields_of,
)
from sb3_lmc.dqn.solving import SolvedTargets
from sb3_lmc.dqn.stages import HeadMasks, PairTargets, PriorStep, Stage

_OF_THE_EXPLORER = ("explore_share", "loop_breaker", "novelty_weight", "idle_cost")
_MEASURES: dict[str, type[Stage]] = {"auto": InputMeasure, "centred": ImageMeasure}


def explores(values: Settings) -> bool:
    """Whether these settings need the explorer's parts."""
    return any(map(values.get, _OF_THE_EXPLORER))


@dataclass(frozen=True)
class Problem:
    """What a preset may adapt to, beside the settings that the user gave."""

    preset: str
    observation_space: spaces.Space
    n_actions: int
    n_envs: int
    policy_kwargs: dict[str, Any]
    extracts_features: bool
    """Whether the policy does more to an observation than flatten it."""
    has_plain_cnn: bool
    """Whether that is SB3's CNN, untrained, on images that it scales."""
    draws_slots: bool
    """Whether batches come from our own replay, and not from a buffer's `sample`."""
    edits_batches: bool
    """Whether a subclass's `_prepare` may add to what replay holds."""
    stated: Settings
    """The preset as the agent's class has it, before anything is filled in."""


class Unused(NamedTuple):
    """Settings that the chosen parts don't read."""

    names: tuple[str, ...]
    cause: str
    fix: str


class Recipe:
    """Plain DQN with Adam.

    :param more: The classes of the settings that the agent takes beyond `COMMON`.
    """

    def __init__(self, *more: type[PartSettings]) -> None:
        self.kinds = (*COMMON, *more)

    def preset_values(self, known: dict[str, Settings], preset: str) -> Settings:
        """One of an agent's `known` presets, with what it leaves out filled in."""
        return known["default"] | known[preset]

    def implied_by(self, given: Settings, earlier: Settings | None = None) -> Settings:
        """The values that others need for the `given` settings to take effect.

        :param earlier: The settings of the built or saved model that they are given to, if there is one.
        """
        implied: Settings = {}
        if given.get("target_update_interval") is not None:
            implied["target_update_gradient_steps"] = 0
        if given.get("exploration_fraction") is not None:
            implied["exploration_steps"] = 0
        if given.get("prioritized_replay"):
            implied["even_replay"] = False
        if given.get("prioritized_replay") or given.get("even_replay"):
            implied["best_share"] = 0.0
        return implied

    def adapt(self, values: Settings, given: Settings, problem: Problem) -> None:
        """Change the preset's `values` for this problem."""
        if values.get("exploration_initial_eps") == 0 and "exploration_final_eps" in given:
            values["exploration_initial_eps"] = given["exploration_final_eps"]

    def unused(self, values: Settings, policy_kwargs: dict[str, Any]) -> list[Unused]:
        """What has no effect, with these final `values`."""
        found = []
        if not values["prioritized_replay"]:
            names = ("priority_exponent", "importance_exponent")
            found.append(Unused(names, "Replay is not prioritized", "Set `prioritized_replay=True`"))
        if values["target_update_gradient_steps"]:
            cause = "The target network follows `target_update_gradient_steps`"
            found.append(Unused(("target_update_interval",), cause, "Set that to 0"))
        if values["exploration_initial_eps"] == values["exploration_final_eps"] == 0:
            names = ("exploration_fraction", "exploration_steps")
            found.append(Unused(names, "The agent has no ε", "Set `exploration_initial_eps`"))
        elif values["exploration_steps"]:
            found.append(Unused(("exploration_fraction",), "ε follows `exploration_steps`", "Set that to 0"))
        if policy_kwargs.get("net_arch") is not None and list(policy_kwargs["net_arch"]) != values["net_arch"]:
            found.append(Unused(("net_arch",), "The policy takes its layers from `policy_kwargs`", "Give only one"))
        return found

    def head(self, settings: Configuration) -> Head:
        """What follows the features extractor."""
        own = settings[NetworkSettings]
        return Head(
            dueling=own.dueling,
            layer_norm=own.layer_norm,
            tiles=own.input_code == "tiles",
            codes=own.input_code == "auto",
            centred=own.input_code == "centred",
            reward_units=settings[LearnerSettings].normalize_rewards,
        )

    def needs_slots(self, settings: Configuration) -> dict[str, bool]:
        """The settings that need batches from our own replay, and whether each is in use."""
        names = ("prioritized_replay", "use_action_masks", "best_share", "normalize_rewards")
        return {name: bool(settings.flat[name]) for name in names} | {
            "input_code": settings.flat["input_code"] in _MEASURES
        }

    def stages(self, settings: Configuration, seed: int) -> dict[str, Stage]:
        """The stages by name, in the order in which they act."""
        measure = _MEASURES.get(settings[NetworkSettings].input_code)
        stages: dict[str, Stage] = {"inputs": measure()} if measure else {}
        if settings[LearnerSettings].normalize_rewards:
            stages["rewards"] = RewardUnits(settings[ReplaySettings].gamma)
        return stages


class BootstrapRecipe(Recipe):
    def __init__(self, *more: type[PartSettings]) -> None:
        super().__init__(HeadSettings, *more)

    def head(self, settings: Configuration) -> Head:
        own, head = settings[HeadSettings], super().head(settings)
        return replace(head, members=own.n_heads, shared_torso=own.shared_torso, prior_network_scale=own.prior_scale)

    def needs_slots(self, settings: Configuration) -> dict[str, bool]:
        return {"mask_probability": settings[HeadSettings].mask_probability < 1, **super().needs_slots(settings)}

    def stages(self, settings: Configuration, seed: int) -> dict[str, Stage]:
        own = settings[HeadSettings]
        return super().stages(settings, seed) | ({"masks": HeadMasks(own, seed)} if own.mask_probability < 1 else {})


class NoisyRecipe(Recipe):
    def __init__(self, *more: type[PartSettings]) -> None:
        super().__init__(NoiseSettings, *more)

    def head(self, settings: Configuration) -> Head:
        return replace(super().head(settings), sigma=settings[NoiseSettings].sigma)


def _is_table(values: Settings) -> bool:
    """Whether the network can take any value at each pair, in the env's units, and a step takes it there."""
    is_linear = values["input_code"] == "tiles" and values["net_arch"] == [] and not values["normalize_rewards"]
    return is_linear and values["pair_statistics"] and values["bounded_step"] and values["n_steps"] == 1


def _fit_explore(values: Settings, given: Settings, problem: Problem) -> None:
    """Choose the input code from the policy, and spread the updates over the envs' steps."""
    period = presets.EXPLORE["train_freq"] / presets.EXPLORE["gradient_steps"]
    if problem.extracts_features:
        values["input_code"] = "centred" if problem.has_plain_cnn else "none"
        values["batch_size"] = presets.EXPLORE_BATCH_IN_TORCH
    # A user who gives one of the two means it for single updates, as in SB3.
    apart = problem.extracts_features or "train_freq" in given or "gradient_steps" in given
    together = 1 if apart else presets.EXPLORE["gradient_steps"]
    values["train_freq"] = max(round(together * period / problem.n_envs), 1)
    values["gradient_steps"] = max(round(values["train_freq"] * problem.n_envs / period), 1)
    if "exploration_final_eps" in given:
        values["exploration_initial_eps"] = given["exploration_final_eps"]


def _fit_default(values: Settings, given: Settings, problem: Problem) -> None:
    """Settings that work together change together, so that one which is given means what it does in "classic"."""
    if problem.extracts_features or not problem.draws_slots:
        values.update(presets.ROBUST_IN_TORCH)
    values["tau"] = min(values["tau"] * problem.n_envs, 0.05)  # more envs make no more updates
    if isinstance(problem.observation_space, spaces.Discrete):
        values["n_steps"] = 1  # A table needs no longer returns, whose random actions would bias it.
    if given.keys() & {"tau", "target_update_interval", "target_update_gradient_steps"}:
        values.update(tau=1.0, target_update_gradient_steps=0)
    if given.keys() & {"train_freq", "gradient_steps"}:
        values["gradient_steps"] = presets.ORDINARY_TASKS["gradient_steps"]
    if "exploration_initial_eps" in given:
        values["exploration_final_eps"] = min(values["exploration_final_eps"], given["exploration_initial_eps"])
    elif "exploration_final_eps" in given and not given.keys() & {"exploration_fraction", "exploration_steps"}:
        values["exploration_initial_eps"] = given["exploration_final_eps"]
    if "friction" not in values:
        return
    if given.keys() & {"bias_factor", "friction", "inverse_temperature"}:
        values.update({name: presets.ULMC_DEFAULT[name] for name in ("bias_factor", "friction")})
    elif rate := given.get("learning_rate"):  # The step is Adam's at that rate, with its momentum of 0.9.
        peak = max(rate(percent / 100) for percent in range(101)) if callable(rate) else rate
        values["bias_factor"] = values["friction"] = 0.1 / (peak or values["learning_rate"])


class LangevinRecipe(Recipe):
    """Chains of a Langevin sampler, with the Feel-Good term and the parts of the deep preset."""

    def __init__(self, *more: type[PartSettings]) -> None:
        super().__init__(SamplerSettings, ChainSettings, ExploreSettings, *more)

    def preset_values(self, known: dict[str, Settings], preset: str) -> Settings:
        """The values of "default" work only together, so a subclass's further presets are changes to "classic"."""
        default = known["default"]
        if default.get("rescale"):
            ours, edits = presets.origin_of(default)
            default = default | ours["classic"] | edits
        return default | known[preset]

    def implied_by(self, given: Settings, earlier: Settings | None = None) -> Settings:
        implied = super().implied_by(given)
        if given.get("n_steps") is not None or given.get("pair_statistics") is False:
            implied["continuous_n_steps"] = 0
        period = "target_update_gradient_steps"
        if earlier and earlier.get("rescale") and earlier[period] == 1 != (earlier | implied | given)[period]:
            # The default's is for a move at each update. At a period the target would stand still.
            implied["tau"] = 1.0
        return implied

    def adapt(self, values: Settings, given: Settings, problem: Problem) -> None:
        super().adapt(values, given, problem)
        if values.get("rescale") and problem.preset == "default":
            edits = presets.origin_of(values)[1]  # A subclass's values count as given.
            _fit_default(values, edits | given, problem)
            values.update(self.implied_by(edits) | edits)
        if problem.preset == "deep":
            values["input_code"] = given.get("input_code") or ("none" if problem.extracts_features else "tiles")
            units = presets.DEEP_UNITS_PER_ACTION * problem.n_actions
            values["net_arch"] = [] if values["input_code"] == "tiles" else [units]
            if problem.policy_kwargs.get("net_arch") or problem.edits_batches:
                values["solve_cycles"] = False  # The solution would undo what the backups learn.
        if problem.preset == "explore":
            ours = presets.origin_of(values)[0]["explore"]  # A subclass's values count as given.
            edits = {name: value for name, value in problem.stated.items() if (name, value) not in ours.items()}
            if edits.keys() & (schedule := {"train_freq", "gradient_steps"}):
                edits |= {name: values[name] for name in schedule}
            _fit_explore(values, edits | given, problem)
            values.update(self.implied_by(edits) | edits)
        if not problem.draws_slots:
            values["pair_statistics"] = False
        if not (values | given).get("pair_statistics"):
            values["continuous_n_steps"] = 0
        if given.get("prior_scale") == 0:
            values["prior_rate"] = 0.0

    def unused(self, values: Settings, policy_kwargs: dict[str, Any]) -> list[Unused]:
        found, of_sampler = super().unused(values, policy_kwargs), tuple(fields_of([SamplerSettings, MomentumSettings]))
        if not values["explore_share"]:
            names = tuple(fields_of([ExploreSettings]).keys() - set(_OF_THE_EXPLORER))
            names = tuple(name for name in names if name != "discovery_bonus" or not values["novelty_weight"])
            found.append(Unused(tuple(sorted(names)), "No episode is the explorer's", "Raise `explore_share`"))
        if values["explore_share"] == 1:
            found.append(Unused(("step_back",), "The explorer plays every episode", "Lower `explore_share`"))
        if explores(values) and values["resample"] == "episode":
            found.append(Unused(("resample",), "The explorer acts with the newest weights", 'Set `resample="step"`'))
        if values["solve_cycles"] and not _is_table(values):
            cause = "Only a table with pair statistics, the bounded step and the env's one-step rewards is solved"
            found.append(Unused(("solve_cycles",), cause, 'Use `preset="deep"` as it is'))
        if (
            values["bounded_step"]
            or values["prior_scale"]
            or not values["bias_factor"]
            or "optimizer_class" in policy_kwargs
        ):
            cause = "Only a preconditioned sampler with no prior is rescaled"
            found.append(Unused(("rescale",) * values["rescale"], cause, "Leave it out"))
        if values["bounded_step"]:
            names, fix = ("learning_rate", *of_sampler, "max_grad_norm"), "Set `bounded_step=False` to use the sampler"
            return [*found, Unused(names, "The bounded step replaces the sampler", fix)]
        found.append(Unused(("step_fraction",), "The sampler takes whole steps", "Set `bounded_step=True`"))
        if "optimizer_class" in policy_kwargs:
            fix = "Put its own settings in `optimizer_kwargs`"
            found.append(Unused(of_sampler, "`optimizer_class` replaces the sampler", fix))
        elif values["bias_factor"] == 0:
            found.append(Unused(("betas", "eps"), "The sampler is not preconditioned", "Raise `bias_factor`"))
        return found

    def head(self, settings: Configuration) -> Head:
        own = settings[ChainSettings]
        if own.prior_rate and not own.prior_scale:
            raise InputError("`prior_rate` needs a positive `prior_scale`: the standard deviation of the prior.")
        if own.continuous_n_steps and not own.pair_statistics:
            raise InputError("`continuous_n_steps` needs `pair_statistics=True`, which tells when observations recur.")
        head = super().head(settings)
        if own.bounded_step and (head.layer_norm or head.codes):
            raise InputError('The bounded step takes neither `layer_norm` nor `input_code="auto"`. Turn one side off.')
        return replace(
            head,
            members=own.n_chains,
            units_per_action=own.units_per_action,
            prior_scale=own.prior_scale,
            frozen_features=own.bounded_step,
        )

    def needs_slots(self, settings: Configuration) -> dict[str, bool]:
        own = settings[ChainSettings]
        of_explorer = {name: bool(settings.flat[name]) for name in _OF_THE_EXPLORER}
        return (
            {"feel_good": own.feel_good != 0, "pair_statistics": own.pair_statistics}
            | of_explorer
            | super().needs_slots(settings)
        )

    def stages(self, settings: Configuration, seed: int) -> dict[str, Stage]:
        own, stages = settings[ChainSettings], super().stages(settings, seed)
        if own.pair_statistics or own.bounded_step:
            stages["pairs"] = (SolvedTargets if own.solve_cycles and _is_table(settings.flat) else PairTargets)(
                own, seed
            )
        if own.rescale and not own.bounded_step:
            stages["rescaling"] = Rescaling()
        if own.prior_scale:
            stages["prior"] = PriorStep(own.prior_rate, settings[LoopSettings].batch_size, seed, stages.get("pairs"))
        if own.average_over:
            stages["average"] = WeightAverage(own.average_over)
        return stages


def check_bounded_step(policy_kwargs: dict[str, Any], own_loss: bool) -> None:
    if "optimizer_class" in policy_kwargs or own_loss:
        raise InputError("The bounded step uses no optimizer or loss of yours. Set `bounded_step=False`.")
    if policy_kwargs.get("activation_fn", torch.nn.ReLU) is not torch.nn.ReLU:
        raise InputError(
            "The bounded step needs ReLU: where a unit saturates, its step grows without limit. "
            "Leave out `activation_fn`, or set `bounded_step=False`."
        )
