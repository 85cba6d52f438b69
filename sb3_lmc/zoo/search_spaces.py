"""What `-optimize` searches for each algorithm. A list is a set of choices, and a pair is a range on a log scale."""

from typing import Any

import optuna

from sb3_lmc.dqn.configuration import fields_of
from sb3_lmc.dqn.explore.settings import ExplorerKwargs

Space = dict[str, list[Any] | tuple[float, float]]

_DQN: Space = {
    "one_minus_gamma": (0.001, 0.05),
    "learning_rate": (1e-5, 1e-2),
    "batch_size": [32, 64, 128, 256],
    "n_steps": [1, 3, 5],
    "target_update_gradient_steps": (10, 2000),
}
_LMC: Space = _DQN | {
    "learning_rate": (1e-5, 3e-3),
    "inverse_temperature": (1e3, 1e12),
    "bias_factor": (0.01, 30.0),
    "weight_decay": [0.0, 0.001, 0.01, 0.1],
}
# On the paper's scale, friction times the step size stays at most 1, so the momentum keeps its sign.
_ULMC: Space = _LMC | {"learning_rate": (3e-4, 1e-2), "friction": (1.0, 100.0)}
_CONTINUOUS: Space = {"action_bins": [2, 3, 5, 9], "advantage_learning": [0.0, 0.5, 0.9]}
_FEEL_GOOD: Space = {"feel_good": (1e-4, 1.0)}
# None of these weakens a certificate.
_CERTIFIED: Space = {"threshold": ["paper", "mixture"], "replan_growth": (0.001, 0.3)}
_LINEAR: Space = {"ridge": (1e-4, 1.0)}
_GAUSSIAN: Space = _LINEAR | {"noise_scale": (0.05, 2.0)}
_LINEAR_LANGEVIN: Space = _LINEAR | {"inverse_temperature": (0.1, 10.0), "sampler_steps": (50, 400)}

SPACES: dict[str, Space] = {
    "lmcdqn": _LMC,
    "fg_lmcdqn": _LMC | _FEEL_GOOD,
    "ulmcdqn": _ULMC,
    "fg_ulmcdqn": _ULMC | _FEEL_GOOD,
    "explore_dqn": {
        "one_minus_gamma": (0.003, 0.05),
        "n_steps": [1, 3, 5],
        "inverse_temperature": (0.1, 1e3),
        "explore_share": [0.25, 0.5, 0.75],
        "task_weight": (0.03, 3.0),
        "explorer_gamma": [0.9, 0.97, 0.99],
        "bonus_power": [0.5, 1.0],
        "explorer_steps": [1, 5],
    },
    "epsilon_dqn": _DQN | {"exploration_fraction": (0.01, 0.5), "exploration_final_eps": (0.001, 0.2)},
    "bootstrapped_dqn": _DQN | {"prior_scale": (0.1, 10.0), "mask_probability": [0.5, 1.0]},
    "noisy_dqn": _DQN | {"sigma": (0.05, 2.0)},
    "bpi_ucbvi": _CERTIFIED,
    "bpi_ucrl": _CERTIFIED,
    "rf_express": _CERTIFIED,
    "rf_ucrl": _CERTIFIED,
    "rf_rl_explore": {"euler_episodes": (5, 500), "bonus_scale": (0.001, 1.0)},
    "ucbvi": {"bonus": ["bernstein", "hoeffding"], "bonus_scale": (1e-5, 1.0)},
    "lsvi_ase": _LINEAR_LANGEVIN | {"feel_good": (0.01, 1.0), "sampler": ["lmc", "ulmc"]},
    "lmc_lsvi": _LINEAR_LANGEVIN,
    "lsvi_ucb": _LINEAR | {"bonus": (0.1, 3.0)},
    "lsvi_phe": _GAUSSIAN | {"n_samples": (1, 16)},
    "opt_rlsvi": _GAUSSIAN | {"trust_width": (0.3, 3.0)},
    "cps": _GAUSSIAN | {"feel_good": (0.1, 10.0), "n_samples": (2, 16)},
    "eleanor": _LINEAR | {"radius": (0.2, 4.0)},
}


def sample(algo: str, trial: optuna.Trial, n_actions: int = 0, *_: Any) -> dict[str, Any]:
    """One trial's settings. They leave `policy_kwargs` and the rest of the zoo entry alone.

    :param n_actions: As rl-zoo gives it: the dimensions of continuous actions, and else 0.
    """
    drawn: dict[str, Any] = {}
    for name, options in (SPACES[algo] | (_CONTINUOUS if n_actions and algo.endswith("dqn") else {})).items():
        if isinstance(options, list):
            drawn[name] = trial.suggest_categorical(name, options)
        else:
            suggest: Any = trial.suggest_int if isinstance(options[0], int) else trial.suggest_float
            drawn[name] = suggest(name, *options, log=True)
    return convert(drawn)


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """The settings behind the values that Optuna stores."""
    settings = dict(sampled_params)
    if "one_minus_gamma" in settings:
        settings["gamma"] = 1 - settings.pop("one_minus_gamma")
    if "target_update_gradient_steps" in settings:  # whole copies, in place of any other period that the entry has
        settings |= {"tau": 1.0, "target_update_interval": None}
    if heuristics := {name: settings.pop(name) for name in fields_of(ExplorerKwargs) if name in settings}:
        settings["explorer_kwargs"] = heuristics
    return settings
