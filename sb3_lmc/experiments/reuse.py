"""Decides which stored results a sweep can reuse: those whose inputs and libraries are unchanged."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from sb3_lmc.experiments.store import Record, Store

# Takes what some runs have read, and says for each what has changed since.
Check = Callable[[list[Record]], list[list[str]]]
Changes = dict[str, list[str]]

_MAX_CAUSES = 5


class Stored(NamedTuple):
    """What a folder holds of a sweep.

    :param keys: For the key of each run's settings, the key of the result to reuse, or else of the one to write.
    :param reusable: Those of the latter that have a result.
    :param outdated: What has changed, for each run that has results but none to reuse.
    """

    keys: dict[str, str]
    reusable: set[str]
    outdated: Changes


def _footprint(record: Record) -> str:
    return json.dumps({name: record[name] for name in ("versions", "inputs", "folders")})


def _changes(records: Iterable[tuple[str, Record | None]], check: Check) -> Changes:
    """Most runs have read the same things, so each footprint is checked once."""
    keys: dict[str, list[str]] = {}
    for key, record in records:
        if record is not None:
            keys.setdefault(_footprint(record), []).append(key)
    found = check(list(map(json.loads, keys))) if keys else []
    return {key: changed for group, changed in zip(keys.values(), found, strict=True) for key in group}


def find_reusable(store: Store, planned: Iterable[str], check: Check) -> Stored:
    """Find each run's result. An outdated one is kept, and is reused if its inputs return to what they were."""
    names: dict[str, list[str]] = {key: [] for key in planned}

    def records() -> Iterable[tuple[str, Record | None]]:
        for key in names:
            for name, record in store.results_under(key):
                names[key].append(name)
                yield name, record

    changes, stored = _changes(records(), check), Stored({}, set(), {})
    for key, (*results, free) in names.items():
        stored.keys[key] = next((name for name in results if not changes[name]), free)
        if stored.keys[key] != free:
            stored.reusable.add(stored.keys[key])
        elif results:
            stored.outdated[key] = changes[results[-1]]
    return stored


def outdated(store: Store, keys: Iterable[str], check: Check) -> Changes:
    """What has changed, for each of these results whose inputs are no longer the same."""
    changes = _changes(((key, store.result(key)) for key in keys), check)
    return {key: changed for key, changed in changes.items() if changed}


def causes_in(changes: Mapping[str, list[str]]) -> str:
    causes = list(dict.fromkeys(name for changed in changes.values() for name in changed))
    return ", ".join(causes[:_MAX_CAUSES]) + f" and {len(causes) - _MAX_CAUSES:,} more" * (len(causes) > _MAX_CAUSES)
