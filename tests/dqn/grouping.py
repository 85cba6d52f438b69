"""Lets a test list the keys of `explorer_kwargs` and `deep_kwargs` beside its other settings."""

from sb3_lmc.dqn.configuration import fields_of
from sb3_lmc.dqn.deep.settings import DeepKwargs
from sb3_lmc.dqn.explore.settings import ExplorerKwargs


def grouped(settings):
    settings = dict(settings)
    for name, group in (("explorer_kwargs", ExplorerKwargs), ("deep_kwargs", DeepKwargs)):
        if keys := {key: settings.pop(key) for key in fields_of(group) if key in settings}:
            settings[name] = keys
    return settings
