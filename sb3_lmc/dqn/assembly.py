"""From a constructor's arguments to final settings, and from those to a policy."""

import copy
import dataclasses
import functools
import inspect
import warnings
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn import CnnPolicy, MultiInputPolicy

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.explorer import Explorer
from sb3_lmc.dqn.learners.changes import overridden
from sb3_lmc.dqn.optimizers import is_sb3s_default
from sb3_lmc.dqn.passes import has_fast_bfloat16
from sb3_lmc.dqn.policies import (
    POLICIES,
    Head,
    MlpPolicy,
    QNetwork,
    check_size,
    head_of,
    only_flattens,
    trainable,
    with_flat_codes,
)
from sb3_lmc.dqn.presets import Settings
from sb3_lmc.dqn.recipes import Problem, check_bounded_step, explores
from sb3_lmc.dqn.replays import SHARED_ARGUMENTS, draws_slots
from sb3_lmc.dqn.settings import (
    CHECKS,
    SCHEDULED,
    ChainSettings,
    Configuration,
    ExploreSettings,
    MomentumSettings,
    SamplerSettings,
    fields_of,
)
from sb3_lmc.dqn.spaces import SMALLEST_IMAGE, check_images


def arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` as keywords, with those that it collected in `**unknown`."""
    return {name: value for name, value in scope.items() if name not in ("self", "unknown", "__class__")} | scope[
        "unknown"
    ]


def _extractor(model: Any) -> Any:
    """The class of the policy's features extractor, or None if it only flattens."""
    if "features_extractor_class" in model.policy_kwargs:
        return model.policy_kwargs["features_extractor_class"]
    if issubclass(model.policy_class, CnnPolicy):
        return NatureCNN
    images = list(filter(is_image_space, parts_of(model.observation_space).values()))
    # The explore preset reads a small "image", such as a grid of codes, without a CNN.
    small = model.preset == "explore" and all(min(image.shape[1:]) < SMALLEST_IMAGE for image in images)
    has_images = images and not small
    return CombinedExtractor if has_images and issubclass(model.policy_class, MultiInputPolicy) else None


def _has_plain_cnn(model: Any) -> bool:
    """A user's extractor or policy may be trained, or expect its images as SB3 gives them."""
    is_ours = model.policy_class in POLICIES.values() and model.policy_kwargs.get("normalize_images", True)
    return is_ours and _extractor(model) is not None and "features_extractor_class" not in model.policy_kwargs


def apply_preset(model: Any) -> Settings:
    """Fill in each of the model's attributes that is None and that its preset has. Return those that were given."""
    kind = model.replay_buffer_class or EpisodeReplayBuffer
    if issubclass(kind, EpisodeReplayBuffer):
        for argument, name in SHARED_ARGUMENTS.items():
            value = model.replay_buffer_kwargs.get(argument)
            if getattr(model, name) is None:
                setattr(model, name, value)
            elif value not in (None, getattr(model, name)):
                raise InputError(f"`{name}` and `{argument}` in `replay_buffer_kwargs` differ. Give only `{name}`.")
    fields = fields_of(model.recipe.kinds)
    given = {name: value for name in fields if (value := getattr(model, name, None)) is not None}
    given = {name: fields[name].metadata["check"](name, value) for name, value in given.items()}
    values = copy.deepcopy(model.recipe.preset_values(model.presets, model.preset)) | model.recipe.implied_by(given)
    if not issubclass(kind, EpisodeReplayBuffer):
        values.update(n_steps=1, even_replay=False)
    if issubclass(kind, HerReplayBuffer):  # It can't be sampled until an episode has ended.
        values["learning_starts"] = model.presets["default"].get("learning_starts")
    facts = (
        model.observation_space,
        ActionNumbers(model.action_space).count,
        model.n_envs,
        model.policy_kwargs,
        _extractor(model) is not None,
        _has_plain_cnn(model),
        draws_slots(kind),
        bool(overridden(model, "_prepare")),
        model.presets[model.preset],
    )
    model.recipe.adapt(values, given, Problem(model.preset, *facts))
    for name, value in values.items():
        if getattr(model, name, None) is None:
            setattr(model, name, value)
    return given


def check_settings(model: Any) -> None:
    """Check the model's attributes, and replace each with its plain value."""
    settings = Configuration(model.recipe.kinds, vars(model))
    own = {name: CHECKS[name](name, getattr(model, name)) for name in model._own_settings}
    if settings[ChainSettings].bounded_step:
        check_bounded_step(model.policy_kwargs, model.overrides_loss())
    vars(model).update(settings.flat | own, _settings=settings, _stats_window_size=settings.flat["stats_window_size"])
    if "_wiring" in vars(model):
        _pass_on_precision(model)


def _pass_on_precision(model: Any) -> None:
    """Give the setting to the policies of Q and W, where their learners read it. Warn if it won't do what it is for."""
    precision, policy, explorer = model.precision, model.policy, vars(model).get("_explorer")
    if explorer is not None and explorer.policy is not None:
        explorer.policy.precision = precision
    if getattr(policy, "precision", "float32") == precision:
        return
    policy.precision = precision
    if precision == "float32":
        return
    networks = [module for module in policy.q_net.modules() if isinstance(module, QNetwork)]
    if not networks:
        problem = "The policy builds a Q network of its own, and ignores `precision`. Use `sb3_lmc.dqn.CnnPolicy`'s."
    elif only_flattens(networks[0].features_extractor):
        problem = "The policy has no features extractor such as a CNN, and ignores `precision`. Leave it out."
    elif not has_fast_bfloat16(model.device):
        problem = f'This {model.device.type} emulates bfloat16, which is slow. Set `precision="float32"`.'
    else:
        return
    warnings.warn(problem, stacklevel=4)


def warn_of_unused(model: Any, given: Settings) -> None:
    for names, cause, fix in model.recipe.unused(vars(model), model.policy_kwargs):
        if unused := [f"`{name}`" for name in names if given.get(name) is not None]:
            warnings.warn(f"{cause}, and ignores {', '.join(unused)}. {fix}.", stacklevel=3)


def shape_of(model: Any) -> dict[str, Any]:
    """All that the network is built from."""
    layers = model.policy_kwargs.get("net_arch")
    layers = model.net_arch if layers is None else CHECKS["net_arch"]("net_arch", layers)
    return {**dataclasses.asdict(model._head()), "net_arch": layers, "preset": model.preset}


def check_shape(model: Any, built: dict[str, Any], how: str) -> None:
    """Refuse settings that the network as `built` can't follow."""
    shape = shape_of(model)
    if built["frozen_features"] and _extractor(model) is None:
        shape["frozen_features"] = True  # there was nothing to freeze
    for name, earlier in (dataclasses.asdict(Head()) | built).items():
        if shape[name] != earlier:
            raise InputError(
                f"These settings change the model's {name.replace('_', ' ')} from {earlier} to {shape[name]}, "
                f"which {how} can't do. Leave them out, or train a new model."
            )


def scheduled(model: Any, name: str) -> Any:
    """A setting's value now. SB3 overshoots the last step of a run, where a schedule may leave its range."""
    value = getattr(model, name)
    return SCHEDULED[name](name, value(max(model._current_progress_remaining, 0))) if callable(value) else value


@functools.cache
def _taken_by(sampler: type | None, *kinds: Any) -> list[str]:
    taken = {} if sampler is None else inspect.signature(sampler).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    return [name for name in fields_of(kinds) if passes_on or name in taken]


def sampler_settings(model: Any) -> Settings:
    """What the model's sampler should now have, beside its step size."""
    kinds = [kind for kind in model.recipe.kinds if kind in (SamplerSettings, MomentumSettings)]
    return {name: scheduled(model, name) for name in _taken_by(model.sampler_class, *kinds)}


def make_optimizer(model: Any, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    """The agent's sampler on these parameters, or Adam if it has none."""
    options, rate = model.policy_kwargs.get("optimizer_kwargs") or {}, model.lr_schedule(1)
    if model.sampler_class is None:
        return torch.optim.Adam(parameters, lr=rate, **options)
    if options:
        raise InputError(
            f"{type(model).__name__} takes its sampler's settings as arguments of its own, such as `eps=`. "
            "Move them out of `optimizer_kwargs`, or give an `optimizer_class` too."
        )
    return model.sampler_class(parameters, lr=rate, seed=model._generators.noise_seed, **sampler_settings(model))


def _new_policy(model: Any, shape: dict[str, Any], options: dict[str, Any]) -> Any:
    kind = model.policy_class
    head = {name: value for name, value in shape.items() if name not in ("net_arch", "preset")}
    if shape["net_arch"] is not None:
        options["net_arch"] = shape["net_arch"]
    space = model.observation_space
    if issubclass(kind, MlpPolicy):
        options["head"] = head
    elif Head(**head) != Head() or model._numbering.table is not None or with_flat_codes(space) is not space:
        raise InputError(
            f"These settings or spaces need sb3_lmc's own Q network. Derive {kind.__name__} from "
            "`sb3_lmc.dqn.MlpPolicy`, `CnnPolicy` or `MultiInputPolicy`."
        )
    elif shape["net_arch"]:
        check_size(1, [1, *shape["net_arch"]])
    if head.get("codes"):
        if _extractor(model) is not None:
            raise InputError('`input_code="auto"` reads the observation in place of a features extractor. Use "none".')
        options["features_extractor_class"] = FlattenExtractor
    elif isinstance(space, spaces.Dict) and kind is MlpPolicy and _extractor(model) is None:
        raise InputError("You must use `MultiInputPolicy` with a Dict observation space, not MlpPolicy.")
    elif kind.__module__.startswith("sb3_lmc."):  # a subclass may choose another extractor
        check_images(space, _extractor(model))
    if "optimizer_class" not in options:
        options.pop("optimizer_kwargs", None)
    return kind(space, model.action_space, model.lr_schedule, **options)


def build_explorer(model: Any, shape: dict[str, Any]) -> Explorer | None:
    """W has the layers and the features extractor of Q, but one member, and Adam."""
    settings, policy = model._settings[ExploreSettings], None
    if not explores(model._settings.flat):
        return None
    if settings.explore_share:
        options = {name: value for name, value in model.policy_kwargs.items() if not name.startswith("optimizer_")}
        policy = _new_policy(model, shape | {"members": 1, "prior_scale": 0.0}, options)
        policy.optimizer = torch.optim.Adam(trainable(policy.q_net).values(), settings.explorer_learning_rate, eps=1e-7)
        policy.precision = model.precision
    return Explorer(settings, policy, model.n_actions, model._generators.noise_seed)


def check_explorer(model: Any, earlier: Settings) -> None:
    """Refuse a change of settings that needs parts which the model was built without."""
    explorer, now = model._explorer, model._settings.flat
    lacks = explores(now) if explorer is None else now["explore_share"] and explorer.policy is None
    if lacks or now.get("novelty") != earlier.get("novelty"):
        raise InputError("A built model can't gain an explorer or change its `novelty`. Give the setting to `load`.")


def check_head(model: Any) -> None:
    """Refuse a Q network that lacks the members, noise or layers by which the agent works.

    One that passes gets the agent's `precision`: it may be in a policy that the user has put in.
    """
    wanted, found = (
        {name: model._built_with.get(name, plain) for name, plain in vars(Head()).items()},
        head_of(model.policy.q_net),
    )
    if lacking := [name for name, value in wanted.items() if getattr(found, name) != value != getattr(Head(), name)]:
        raise InputError(
            f"This agent needs a Q network with {lacking[0].replace('_', ' ')} = {wanted[lacking[0]]}, and the policy "
            "has another. Build it with `make_q_net` of `sb3_lmc.dqn.MlpPolicy`, or use a plain `EpsilonDQN`."
        )
    _pass_on_precision(model)


def build_policy(model: Any, shape: dict[str, Any]) -> bool:
    """Give the model its policy. Return whether the optimizer is the one that the agent or `policy_kwargs` names."""
    kind, options = model.policy_class, model.policy_kwargs
    model.policy = policy = _new_policy(model, shape, dict(options))
    check_head(model)
    if shape["frozen_features"] and any(True for _ in policy.q_net.features_extractor.parameters()):
        warnings.warn(
            "The bounded step of the deep preset can't train a features extractor, which stays as it was drawn. "
            'Use `preset="explore"`, which trains it.',
            stacklevel=3,
        )
    if "optimizer_class" in options:
        return True
    if is_sb3s_default(policy):
        policy.optimizer = model._make_optimizer(list(trainable(policy.q_net).values()))
        return True
    if model.sampler_class is not None or model.policy_kwargs.get("optimizer_kwargs"):
        warnings.warn(
            f"{kind.__name__} builds an optimizer of its own, which replaces the agent's and ignores its settings. "
            "To train with the agent's, leave the policy's optimizer as SB3 makes it.",
            stacklevel=3,
        )
    return False
