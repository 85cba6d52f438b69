"""The values that a preset gives to each setting left at None."""

import math
from typing import Any

from sb3_lmc.dqn.settings import ChainSettings

Settings = dict[str, Any]

SB3_DEFAULTS: Settings = {
    "learning_rate": 1e-4,
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "batch_size": 32,
    "tau": 1.0,
    "gamma": 0.99,
    "train_freq": 4,
    "gradient_steps": 1,
    "n_steps": 1,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.1,
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 0.05,
    "max_grad_norm": 10.0,
    "target_update_gradient_steps": 0,
    "exploration_steps": 0,
    "random_warmup": True,
    "net_arch": None,
    "double_q": False,
    "dueling": False,
    "loss": "huber",
    "even_replay": False,
}

# For the agents that explore without ε: Bootstrapped DQN, NoisyNet and the Langevin agents' "classic".
ORDINARY_TASKS: Settings = SB3_DEFAULTS | {
    "learning_rate": 1e-3,
    "learning_starts": 1000,
    "batch_size": 128,
    "train_freq": 16,
    "gradient_steps": 4,
    "n_steps": 16,
    "target_update_interval": 250,
    "exploration_initial_eps": 0.0,
    "exploration_final_eps": 0.0,
    "max_grad_norm": math.inf,
    "double_q": True,
    "loss": "mse",
}

# The N-chain protocol of Ishfaq et al. (2024).
PAPER: Settings = {
    "learning_rate": 1e-3,
    "buffer_size": 10_000,
    "learning_starts": 32,
    "batch_size": 32,
    "tau": 1.0,
    "gamma": 0.99,
    "train_freq": 10,
    "gradient_steps": 40,
    "n_steps": 1,
    "max_grad_norm": math.inf,
    "target_update_gradient_steps": 100,
    "random_warmup": False,
    "net_arch": [32, 32],
    "double_q": False,
    "dueling": False,
    "loss": "mse",
}

LMC_PAPER: Settings = {"learning_rate": 1e-3, "inverse_temperature": 1e8, "bias_factor": 1.0, "weight_decay": 0.0}
ULMC_PAPER: Settings = LMC_PAPER | {"friction": 0.1, "noise_on": "weights"}
LMC_DEFAULT: Settings = {"learning_rate": 1e-4, "inverse_temperature": 500.0, "bias_factor": 30.0, "weight_decay": 0.01}
# This step size over this friction is LMC's step size, so that the two drift alike.
ULMC_DEFAULT: Settings = {**LMC_DEFAULT, "learning_rate": 3e-3, "friction": 30.0, "noise_on": "momentum"}

# What the Langevin agents' "default" changes in "classic". `LangevinRecipe.adapt` fits it to the problem.
ROBUST: Settings = {
    "batch_size": 64,
    "gradient_steps": 16,
    "n_steps": 3,
    "target_update_gradient_steps": 1,
    "tau": 0.005,
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 0.05,
    "exploration_steps": 5000,
    "max_grad_norm": 10.0,
    "rescale": True,
    "inverse_temperature": 1e4,
    "weight_decay": 0.0,
}
# Torch trains a features extractor or draws from another buffer, and there one update for each step would be slow.
ROBUST_IN_TORCH: Settings = {"gradient_steps": 4, "tau": 0.02}
LMC_ROBUST: Settings = {"learning_rate": 1e-3 / 30, "betas": (0.9, 0.99)}
# ULMC's momentum takes the place of Adam's. With both, the weights swing, and the maximum turns that into values that
# grow without end.
ULMC_ROBUST: Settings = {"learning_rate": 1e-3, "bias_factor": 100.0, "friction": 100.0, "betas": (0.0, 0.99)}

ONE_CHAIN: Settings = {name: value for name, value in vars(ChainSettings()).items() if name != "feel_good"}
ONE_CHAIN["input_code"] = "none"

# `LangevinRecipe.adapt` sets `net_arch` and `input_code` from the spaces.
DEEP: Settings = {
    "learning_starts": 0,
    "batch_size": 64,
    "train_freq": 4,
    "gradient_steps": 2,
    "n_steps": 1,
    "target_update_gradient_steps": 1,
    "random_warmup": False,
    "double_q": False,
    "even_replay": True,
    "n_chains": 16,
    "units_per_action": True,
    "prior_scale": 4.0,
    "prior_rate": 1e-6,
    "bounded_step": True,
    "step_fraction": 0.1,
    "pair_statistics": True,
    "solve_cycles": True,
    "continuous_n_steps": 6,
}
DEEP_UNITS_PER_ACTION = 32

# These are for one env and no features extractor. `LangevinRecipe.adapt` fits them to others.
EXPLORE: Settings = {
    "buffer_size": 300_000,
    "learning_starts": 1000,
    "batch_size": 128,
    # Updates made together share the cost of drawing from replay, which is as much as a compiled update's.
    "train_freq": 64,
    "gradient_steps": 4,
    "input_code": "auto",
    "n_steps": 5,
    "target_update_gradient_steps": 100,
    "exploration_initial_eps": 0.02,
    "exploration_final_eps": 0.02,
    "net_arch": [128, 128],
    "dueling": True,
    "layer_norm": True,
    "normalize_rewards": True,
    "advantage_learning": 0.5,
    "best_share": 0.125,
    "explore_share": 0.5,
    "loop_breaker": 0.5,
    "novelty_weight": 0.01,
    "idle_cost": 0.03,
    "step_back": 0.9,
    "average_over": 500,
    # With the step sizes below, the drift is Adam's at 5e-4, and each update adds noise of variance 1e-7.
    "bias_factor": 1000.0,
    "inverse_temperature": 10.0,
    "betas": (0.9, 0.99),
    "eps": 1e-7,
    "weight_decay": 0.0,
}
LMC_EXPLORE: Settings = {"learning_rate": 5e-7}
ULMC_EXPLORE: Settings = {"learning_rate": 5e-4, "friction": 1000.0}
EXPLORE_BATCH_IN_TORCH = 32  # A features extractor learns more from a second of small batches than of large ones.


def _of_langevin(sampler: Settings, **changes: Settings) -> dict[str, Settings]:
    """Each preset is "classic" with some changes."""
    classic = ORDINARY_TASKS | ONE_CHAIN | {"betas": (0.9, 0.999)} | sampler
    return {name: classic | own for name, own in {**changes, "deep": DEEP, "classic": {}}.items()}


LMC_PRESETS = _of_langevin(
    LMC_DEFAULT, default=ROBUST | LMC_ROBUST, paper=PAPER | LMC_PAPER, explore=EXPLORE | LMC_EXPLORE
)
ULMC_PRESETS = _of_langevin(
    ULMC_DEFAULT, default=ROBUST | ULMC_ROBUST, paper=PAPER | ULMC_PAPER, explore=EXPLORE | ULMC_EXPLORE
)


def origin_of(default: Settings) -> tuple[dict[str, Settings], Settings]:
    """The presets that a Langevin agent's "default" is built on, and what a subclass has changed in it."""
    ours = ULMC_PRESETS if "friction" in default else LMC_PRESETS
    return ours, {name: value for name, value in default.items() if value != ours["default"].get(name, value)}
