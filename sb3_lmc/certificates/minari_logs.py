"""A Minari dataset as a table of transitions."""

import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_lmc.certificates.sheets import check_rows, is_parquet
from sb3_lmc.common.checks import InputError, require_extra
from sb3_lmc.common.memory import require_memory

# An observation's name and its array take about this many bytes for each byte of the array.
_NAME_BYTES = 30


def _is_countable(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_countable, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind in "iub")


def _split(batch: Any) -> list[Any]:
    """The observations or actions of one episode, which Minari stores part by part."""
    if isinstance(batch, dict):
        return [dict(zip(batch, parts, strict=True)) for parts in zip(*map(_split, batch.values()), strict=True)]
    if isinstance(batch, tuple):
        return list(zip(*map(_split, batch), strict=True))
    return batch.tolist() if isinstance(batch, np.ndarray) and batch.ndim == 1 else list(batch)


def _frame(dataset: Any) -> pd.DataFrame:
    check_rows(dataset.total_steps, "The dataset")
    for space in (dataset.observation_space, dataset.action_space):
        if not _is_countable(space):
            raise InputError(
                f"The dataset has the space {space}, which isn't finite. Give a table with it discretised."
            )
    # Equal observations become one object, which is stored and named once.
    distinct: dict[bytes, Any] = {}
    rows, sized = [], 1000.0
    for episode in dataset.iterate_episodes():
        states, actions = (
            [distinct.setdefault(pickle.dumps(one), one) for one in _split(batch)]
            for batch in (episode.observations, episode.actions)
        )
        flags = (episode.terminations.tolist(), episode.truncations.tolist())
        steps = zip(states[:-1], actions, episode.rewards.tolist(), states[1:], *flags, strict=True)
        rows += [(episode.id, *step) for step in steps]
        if len(distinct) > sized:
            sized, needed = 1.2 * len(distinct), _NAME_BYTES * sum(map(len, distinct))
            require_memory(needed, f"Naming {len(distinct):,} observations", "Give a table with them grouped")
    names = ["episode", "state", "action", "reward", "next_state", "terminated", "truncated"]
    return pd.DataFrame(rows, columns=names)


def from_minari(log: Any) -> Any:
    """A Minari dataset as a DataFrame, whether it is given itself, by its folder or as "minari:ID".

    Any other log is returned as it is.
    """
    by_id = isinstance(log, str) and log.startswith("minari:")
    if by_id or (isinstance(log, str | os.PathLike) and Path(log).is_dir() and not is_parquet(Path(log))):
        if not (by_id or any(Path(log, inner, "metadata.json").is_file() for inner in ("", "data"))):
            raise InputError(f"{log} is a folder, and holds no Minari dataset. Give a CSV or Parquet file.")
        require_extra("minari", "minari", "h5py")
        import minari

        if by_id:
            log = minari.load_dataset(log.removeprefix("minari:"))
        else:
            log = minari.MinariDataset(Path(log, "data") if Path(log, "data").is_dir() else Path(log))
    return _frame(log) if hasattr(log, "iterate_episodes") else log
