"""The sweep file: its keys, their types, and its size."""

import json
import math
import os
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from sb3_lmc.common.checks import InputError, suggest
from sb3_lmc.zoo.values import Word, plain
from sb3_lmc.zoo.yaml_files import read_words

MAX_RUNS = 100_000
_WANTED = {
    "int_type": "must be a whole number, such as 10000 or 1e4",
    "float_type": "must be a number, such as 0.5",
    "bool_parsing": "must be true or false",
    **dict.fromkeys(("dict_type", "model_type"), "must hold lines of the form `name: value`"),
}


def _whole(value: Any) -> Any:
    value = Word(value).whole() if isinstance(value, str) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _label(name: str) -> str:
    # A terminal would obey a control character, and an SVG file cannot hold one.
    if not name.strip() or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError(f"A name must be one line of visible text, not {name!r}.")
    return name


Count = Annotated[int, Field(strict=True, ge=1), BeforeValidator(_whole)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**31), BeforeValidator(_whole)]
Real = Annotated[
    float,
    Field(strict=True, allow_inf_nan=False),
    BeforeValidator(lambda value: Word(value).reading() if isinstance(value, str) else value),
]
Flag = Annotated[bool, BeforeValidator(plain)]
# A key with nothing after it is empty, and one item needs no brackets. Values for an env or an agent stay words.
_as_dict = BeforeValidator(lambda value: {} if value in (None, []) else value)
_as_list = BeforeValidator(lambda value: [] if value is None else value if isinstance(value, list) else [value])
Settings = Annotated[dict[str, Any], _as_dict]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")
    other_keys: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _read_empty_values(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: None
            if isinstance(value, Word) and value.reading() is None and (key, value) != ("name", "None")
            else value
            for key, value in data.items()
        }


class EnvEntry(_Section):
    """One item of `envs`. docs/sweeps.md says what each key means."""

    other_keys = " The env's own arguments go under `kwargs`, and settings for its agents under `params`."

    id: str
    name: Annotated[str, BeforeValidator(str), AfterValidator(_label)] | None = None
    kwargs: Settings = {}
    seed_kwargs: Annotated[list[str], _as_list] = []
    params: Settings = {}
    wrappers: Annotated[list[str | dict[str, Any]], _as_list] = []
    timesteps: Count | None = None
    episodes: Count | None = None
    solved_return: Real | None = None
    solved_share: Annotated[Real, Field(gt=0, le=1)] = 0.5
    solved_window: Count | None = 100
    solved_from: Count = 1
    n_eval_episodes: Count | None = None
    stop_when_solved: Flag = False

    @model_validator(mode="after")
    def _check_seed_kwargs(self) -> "EnvEntry":
        for name in set(self.seed_kwargs) & set(self.kwargs):
            raise InputError(f"{name!r} is in both `kwargs` and `seed_kwargs`. Keep one.")
        return self


class AgentEntry(_Section):
    """One value of `agents`."""

    other_keys = " The algorithm's settings go under `params`."

    algo: str
    params: Settings = {}
    grid: Annotated[dict[str, list[Any]], _as_dict] = {}
    train: Flag = True

    @model_validator(mode="after")
    def _check_grid(self) -> "AgentEntry":
        for name, values in self.grid.items():
            if name in self.params:
                raise InputError(f"{name!r} is in both `params` and `grid`. Keep one.")
            if not values or len({canonical(plain(value)) for value in values}) < len(values):
                raise InputError(f"The grid of {name!r} must list one or more values, each once.")
        return self


def _seed_list(value: Any) -> list[Any]:
    if isinstance(value, list) and value:
        return value
    if type(count := _whole(value)) is not int or count < 1:
        raise InputError(f"Give a count such as 20, or a list such as [0, 1, 2], not {value!r}.")
    if count > MAX_RUNS:
        raise InputError(f"{count:,} seeds are past the limit of {MAX_RUNS:,} runs. For one seed, write [{count}].")
    return list(range(count))


class SweepFile(_Section):
    """The whole file. `seeds` is a list once read."""

    envs: Annotated[
        list[Annotated[EnvEntry, BeforeValidator(lambda v: {"id": v} if isinstance(v, str) else v)]], _as_list
    ]
    agents: dict[Annotated[str, BeforeValidator(str)], AgentEntry]
    seeds: Annotated[list[Seed], BeforeValidator(_seed_list)]
    imports: Annotated[list[str], _as_list] = []
    timesteps: Count | None = None
    episodes: Count | None = None
    eval_freq: Count = 1000
    n_eval_episodes: Count = 5
    max_eval_steps: Count = 10_000
    checkpoint_freq: Count | None = None

    @model_validator(mode="after")
    def _check_whole(self) -> "SweepFile":
        if not (self.envs and self.agents):
            raise InputError("`envs` and `agents` each need at least one entry.")
        for name in self.agents:
            _label(name)
        if len(set(self.seeds)) < len(self.seeds):
            raise InputError("`seeds` lists a seed twice. Keep one.")
        settings = sum(math.prod(map(len, agent.grid.values())) for agent in self.agents.values())
        runs = len(self.envs) * settings * len(self.seeds)
        if runs > MAX_RUNS:
            raise InputError(f"This sweep has {runs:,} runs, and the limit is {MAX_RUNS:,}. Shrink it or split it.")
        for env in self.envs:
            if not (env.timesteps or env.episodes):
                env.timesteps, env.episodes = self.timesteps, self.episodes
            if not (env.timesteps or env.episodes):
                raise InputError(f"{env.id} has no budget. Give `timesteps` or `episodes`, on it or at the top level.")
        return self


def _as_data(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_as_data(key): _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_as_data, value))
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"A sweep holds plain data, and {value!r} is not. Write code as rl-zoo does, in a string: "
        '`policy_kwargs: "dict(activation_fn=nn.Tanh)"`.'
    )


def canonical(value: Any) -> str:
    """Text that is equal for equal settings, whatever the order of their keys, and whether 1 was typed as 1.0."""
    data = json.loads(json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return json.dumps(data, sort_keys=True)


def _path(parts: Sequence[Any]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")


def _explain(error: Any) -> str:
    """One of pydantic's errors, in the file's own terms."""
    kind, place = error["type"], error["loc"]
    if kind == "extra_forbidden":
        section: Any = {"envs": EnvEntry, "agents": AgentEntry}[place[0]] if len(place) > 1 else SweepFile
        place, message = place[:-1], f"Unknown key {place[-1]!r}. {suggest(place[-1], section.model_fields)}"
        message += section.other_keys
    elif kind == "value_error":
        message = str(error["ctx"]["error"])
    elif kind == "missing":
        return f"{_path(place)} is missing."
    else:
        message = _WANTED.get(kind) or error["msg"].replace("Input should", "must")
        return f"{_path(place)} {message}, not {error['input']!r}."
    return f"{_path(place)}: {message}" if place else message


def read_sweep(source: str | os.PathLike[str] | Mapping[str, Any]) -> SweepFile:
    """Read a sweep from a YAML file, or from a dict of the same shape."""
    data = _as_data(source) if isinstance(source, Mapping) else read_words(source)
    try:
        return SweepFile.model_validate(data)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()[:10]))) from None
