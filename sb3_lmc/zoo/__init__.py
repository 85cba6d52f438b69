"""Our agents in rl-zoo: their registration, configs, search spaces and launcher."""

from sb3_lmc.common.checks import require_extra

__all__ = ["register"]


def register() -> None:
    """Add our algorithms to rl-zoo, with their configs and search spaces. Call it before rl-zoo's `train` or `enjoy`.

    This imports rl-zoo, which patches Gymnasium's `TimeLimit`. Calling it again changes nothing.
    """
    require_extra("zoo", "rl_zoo3", "requests")
    from sb3_lmc.zoo.hooks import install, install_in_enjoy

    install()
    install_in_enjoy()
