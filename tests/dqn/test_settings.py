"""An argument changes what it names, and means what it means in SB3."""

import dataclasses
import inspect
import math
import pydoc
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from pydantic import Field
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.common.checks import InputError, number
from sb3_lmc.dqn.configuration import fields_of
from sb3_lmc.dqn.presets import Task
from sb3_lmc.dqn.recipes import Recipe
from sb3_lmc.dqn.settings import PartSettings, setting
from sb3_lmc.optim import AdamLMC

AGENTS = [LMCDQN, ULMCDQN, EpsilonDQN, BootstrappedDQN, NoisyDQN]
PRESETS = [(agent, preset) for agent in AGENTS for preset in agent.presets]
ENVS = {"reals": lambda: gym.make("CartPole-v1"), "indices": lambda: make_vec_env("FrozenLake-v1", 3)}


def make(agent=ULMCDQN, env="CartPole-v1", **settings):
    return agent("MlpPolicy", env, **{"seed": 0} | settings)


def resolved(agent=ULMCDQN, env="CartPole-v1", **settings):
    return make(agent, env, _init_setup_model=False, **settings).resolved_settings()


@pytest.mark.filterwarnings("ignore:.*and ignores")
@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize(("agent", "preset"), PRESETS)
def test_giving_each_setting_its_resolved_value_gives_the_same_run(agent, preset, env):
    envs = agent._wrap_env(ENVS[env]())
    plain = resolved(agent, envs, preset=preset)
    singles = [{name: value} for name, value in plain.items()]
    singles += [{name: dict([pair])} for name, value in plain.items() if type(value) is dict for pair in value.items()]
    for given in singles:
        assert resolved(agent, envs, preset=preset, **given) == plain, given
    # The settings are all that a run depends on. It starts early only to be short.
    runs = [make(agent, ENVS[env](), preset=preset, **given | {"learning_starts": 30}) for given in ({}, plain)]
    np.testing.assert_array_equal(*(model.learn(130).policy.parameters_to_vector() for model in runs))


@pytest.mark.filterwarnings("ignore:.*and ignores")
@pytest.mark.parametrize("preset", ULMCDQN.presets)
@pytest.mark.parametrize(
    "given",
    [
        *({"tau": 0.5}, {"train_freq": 3}, {"gradient_steps": 3}, {"learning_rate": 0.01}, {"friction": 10}),
        *({"exploration_initial_eps": 0.01}, {"exploration_final_eps": 0.2}, {"inverse_temperature": 7}),
        *({"bias_factor": 2}, {"n_steps": 2}, {"prior_scale": 0}, {"input_code": "none"}),
    ],
    ids=str,
)
def test_another_value_changes_only_the_setting_that_it_is_for(preset, given):
    plain, changed = resolved(preset=preset), resolved(preset=preset, **given)
    assert {name for name in plain if plain[name] != changed[name]} <= given.keys()


@pytest.mark.parametrize("route", ["constructor", "load", "custom_objects", "assignment", "preset"])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"target_update_interval": 500}, {"tau": 1, "target_update_gradient_steps": None}),
        ({"exploration_fraction": 0}, {"exploration_steps": None, "exploration_initial_eps": 1}),
        ({"gamma": 0.9}, {"tau": 0.005, "target_update_interval": None, "exploration_fraction": None}),
    ],
)
def test_the_given_one_of_two_periods_wins_however_it_is_given(route, given, expected):
    model = make(**given if route == "constructor" else {})
    if route in ("load", "custom_objects"):
        model.save("saved")
        model = ULMCDQN.load("saved", **given if route == "load" else {"custom_objects": given})
    elif route == "assignment":
        vars(model).update(given)
    elif route == "preset":
        model = make(type("Own", (ULMCDQN,), {"presets": {"default": ULMCDQN.presets["default"] | given}}))
    assert model.resolved_settings().items() >= (given | expected).items()


def test_a_given_tau_stays_and_a_target_that_would_stand_still_is_named():
    assert make(target_update_interval=500, tau=0.5).tau == 0.5
    with pytest.warns(UserWarning, match=r"`tau=0.005` of the way once in 100 updates"):
        assert make(target_update_gradient_steps=100).tau == 0.005


def test_one_way_to_draw_from_replay_turns_off_the_presets():
    assert make(preset="explore", prioritized_replay=True).best_share == 0
    assert not make(preset="deep", n_chains=1, best_share=0.5).even_replay


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"target_update_interval": 5, "target_update_gradient_steps": 5}, "Give only one"),
        ({"exploration_fraction": 0.5, "exploration_steps": 9}, "Give only one"),
        ({"even_replay": True, "prioritized_replay": True}, "Give only one"),
        ({"target_update_gradient_steps": 0}, "Give `target_update_interval`"),
        ({"loop_breaker": 0}, r'Write `explorer_kwargs=\{"loop_breaker"'),
        ({"deep_kwargs": {"prior_peroid": 1}}, "Did you mean 'prior_period'"),
        ({"deep_kwargs": {"prior_period": 0}}, "`prior_period` must be greater than or equal to 1, not 0"),
        ({"deep_kwargs": 3}, "must be a dict"),
        ({"preset": "classic"}, "`preset` must be one of"),
        ({"gamma": True}, "must be a number"),
        ({"gamma": math.nan}, "`gamma` must be"),
        ({"batch_size": 1.5}, "`batch_size` must be a valid integer"),
        ({"net_arch": [4, 0]}, r"`net_arch\[1\]` must be greater"),
        ({"betas": (0.9,)}, "`betas"),
        ({"friction": 0}, "above 0 and below 2000"),
    ],
    ids=str,
)
def test_refusals(given, message):
    with pytest.raises(InputError, match=message):
        make(**given)


def test_numbers_may_be_text_or_numpys():
    model = make(
        buffer_size="1e3", gamma=np.float64(0.5), net_arch=np.array([3]), inverse_temperature="inf", seed=np.int8(3)
    )
    found = (model.buffer_size, model.gamma, model.net_arch, model.inverse_temperature, model.seed)
    assert found == (1000, 0.5, [3], math.inf, 3) and list(map(type, found)) == [int, float, list, float, int]


def test_a_key_of_a_dict_replaces_only_that_key_however_it_is_given():
    model = make(preset="explore", explorer_kwargs={"explorer_gamma": 0.5})
    model.explorer_kwargs["explorer_learning_rate"] = 0.25
    model.save("saved")
    plain = resolved(preset="explore")["explorer_kwargs"]
    changes = {"explorer_gamma": 0.5, "explorer_learning_rate": 0.25, "loop_breaker": 2}
    assert ULMCDQN.load("saved", explorer_kwargs={"loop_breaker": 2}).explorer_kwargs == plain | changes
    model.loop_breaker = 0
    with pytest.raises(InputError, match="is a key of `explorer_kwargs`"):
        model.predict(np.zeros(4))


@pytest.mark.parametrize("preset", ["default", "explore"])
@pytest.mark.parametrize("agent", [LMCDQN, ULMCDQN])
@pytest.mark.parametrize("rate", [1e-5, 2.3e-3, 0.1])
def test_under_a_steady_gradient_a_weight_moves_by_the_learning_rate_as_with_adam(agent, preset, rate):
    optimizer = make(agent, preset=preset, learning_rate=rate, inverse_temperature=math.inf).policy.optimizer
    weight = optimizer.param_groups[0]["params"][-1]
    weight.grad = torch.full_like(weight, 0.01)
    for _ in range(600):
        weight.data.zero_()
        optimizer.step()
    assert weight.detach().numpy() == pytest.approx(-rate, rel=0.01)


def test_the_papers_learning_rate_is_the_step_size_of_its_equations():
    optimizer = make(preset="paper", inverse_temperature=math.inf, bias_factor=0).policy.optimizer
    weight = optimizer.param_groups[0]["params"][-1]
    weight.data.zero_()
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert weight.detach().numpy() == pytest.approx(-(1e-3**2))  # P ← η g, and w ← w - η P


def test_lmcdqn_learns_with_her_at_the_settings_of_sb3s_own_test():
    env = BitFlippingEnv(n_bits=4, continuous=False, max_steps=4)
    settings = {"learning_rate": 5e-4, "train_freq": 1, "learning_starts": 100, "exploration_final_eps": 0.02}
    settings |= {"target_update_interval": 500, "batch_size": 32, "buffer_size": 10**5, "gradient_steps": 1}
    her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": 5}}
    model = LMCDQN("MultiInputPolicy", env, seed=0, exploration_steps=300, **settings, **her).learn(1800)
    assert evaluate_policy(model, model.get_env(), 50)[0] > -1.5  # The best is about -1.1, and random play -3.


def test_a_preset_is_a_pure_function_of_the_task():
    default = ULMCDQN.presets["default"]
    assert default(Task(n_envs=4))["tau"] == 0.02 and default["tau"] == default(Task())["tau"] == 0.005
    assert (default | {"tau": 0.5})(Task(n_envs=4))["tau"] == 0.5
    own = type("Own", (ULMCDQN,), {"presets": ULMCDQN.presets | {"slow": {"gamma": 0.9}}})
    assert resolved(own, "FrozenLake-v1", preset="slow") == resolved(env="FrozenLake-v1", gamma=0.9)


def test_a_preset_may_be_copied_as_a_dict_or_edited_in_place():
    copies = {name: {**preset} for name, preset in ULMCDQN.presets.items()}
    for name in copies:
        assert resolved(type("Own", (ULMCDQN,), {"presets": copies}), preset=name) == resolved(preset=name)
    edited = ULMCDQN.presets["default"] | {}
    edited["target_update_interval"] = 500
    assert resolved(type("Own", (ULMCDQN,), {"presets": {"default": edited}})) == resolved(target_update_interval=500)


def test_a_sampler_of_ones_own_has_the_agents_scale():
    class Own(LMCDQN):
        def _make_optimizer(self, parameters):
            return type("Mine", (AdamLMC,), {})(parameters, bias_factor=30)

    assert make(Own).policy.optimizer.param_groups[0]["lr_scale"] == "adam"


def test_custom_objects_are_given_settings_like_any_others():
    make(preset="explore").save("saved")
    given = {"tau": 0.1, "target_update_interval": 9, "prioritized_replay": True, "explorer_kwargs": {"first_tries": 0}}
    assert ULMCDQN.load("saved", custom_objects=given).resolved_settings() == resolved(preset="explore", **given)


@pytest.mark.parametrize(("name", "value"), [("preset", "explore"), ("lr_scale", None)])
def test_an_assignment_that_cannot_take_effect_is_refused_and_undone(name, value):
    model = make()
    earlier = getattr(model, name)
    setattr(model, name, value)
    with pytest.raises(InputError, match=f"`{name}`"):
        model.save("saved")
    assert getattr(model, name) == earlier


@dataclasses.dataclass(frozen=True)
class OwnSettings(PartSettings):
    plain: int = 3
    ranged: float = setting(0.5, Field(le=1), "At most 1.")
    by_function: float = setting(0.0, number, "Any number.")


def test_a_subclasss_own_settings_are_checked_and_saved():
    class Own(EpsilonDQN):
        recipe: ClassVar = Recipe(OwnSettings)

    make(Own, plain="1e1", by_function="2").save("saved")
    loaded = Own.load("saved", ranged=1)
    assert (loaded.plain, loaded.ranged, loaded.by_function) == (10, 1, 2)
    with pytest.raises(InputError, match="`ranged` must be less"):
        make(Own, ranged=2)


@pytest.mark.parametrize("agent", AGENTS)
def test_the_signature_and_the_help_show_every_setting(agent):
    parameters, theirs = inspect.signature(agent).parameters, list(inspect.signature(DQN).parameters)
    assert list(parameters)[: len(theirs)] == theirs
    assert parameters.keys() - {"preset", "unknown", *theirs} == fields_of(*agent.recipe.kinds).keys() - set(theirs)
    text = pydoc.render_doc(agent, renderer=pydoc.plaintext)
    assert all(f":param {name}:" in text for name in parameters.keys() - {"unknown", "_init_setup_model"})
    assert (
        text.index(f'model = {agent.__name__}("MlpPolicy"')
        < text.index("The Q network.")
        < text.index(":param dueling")
    )
    assert agent("MlpPolicy", "CartPole-v1", 0.25, 99).buffer_size == 99
