"""Where a log's episodes begin and end, from whichever of the usual columns it has."""

import dataclasses
from typing import Any

import numpy as np

from sb3_lmc.certificates.names import numbered
from sb3_lmc.certificates.sheets import MAX_ROWS, Sheet
from sb3_lmc.common.checks import InputError

ENDINGS = ("terminated", "truncated", "done")


@dataclasses.dataclass
class Episodes:
    """A log's rows in the order of their episodes and steps.

    :param position: Each row's place in the sheet.
    :param ended: A flag says that the episode ended here, for whatever reason.
    :param terminated: It is known to have terminated.
    :param doubtful: It is `done`, and either a termination or a time limit could have caused that.
    :param masked: It is `done` because it is `truncated`, which would hide a termination at the same step.
    :param ids: The episodes' names, if the log has them.
    """

    position: np.ndarray
    episode: np.ndarray
    step: np.ndarray
    ended: np.ndarray
    terminated: np.ndarray
    doubtful: np.ndarray
    masked: np.ndarray
    ids: list[Any] | None

    @property
    def last(self) -> np.ndarray:
        """Which rows are the last of their episode."""
        return np.append(self.step[1:] == 0, True)


def _steps(starts: np.ndarray) -> np.ndarray:
    places = np.arange(len(starts), dtype=np.int32)
    return places - np.maximum.accumulate(np.where(starts, places, 0))


def _implied_starts(sheet: Sheet, ended: np.ndarray, jumps: np.ndarray, horizon: int) -> np.ndarray:
    """The rows that begin an episode, in a log with no `episode` column."""
    starts = np.append(True, ended[:-1])
    if "step" in sheet.frame:
        written = sheet.numbers("step", MAX_ROWS)
        return starts | (written == written.min())
    if horizon == 1 and not any(name in sheet.frame for name in ENDINGS):
        return np.ones(len(starts), bool)
    # A time limit that no flag marks shows as a jump between states. Their spacing must prove that it is the horizon.
    steps = _steps(starts)
    return steps % horizon == 0 if np.gcd.reduce(steps[jumps]) == horizon else starts


def find_episodes(sheet: Sheet, jumps: np.ndarray, horizon: int) -> Episodes:
    """Put the rows into episodes, and say how each ends.

    :param jumps: The rows whose state is not the `next_state` of the row above.
    """
    frame, ids = sheet.frame, None
    terminated, truncated, done = (sheet.flags(one) if one in frame else np.zeros(len(frame), bool) for one in ENDINGS)
    ended = terminated | truncated | done
    if "episode" in frame:
        episode, ids = numbered(frame["episode"])
        sheet.refuse_cell(episode < 0, "episode", "Fill it in. Don't drop the row, which would break its episode.")
    else:
        episode = np.cumsum(_implied_starts(sheet, ended, jumps, horizon), dtype=np.int32) - 1
    written = sheet.numbers("step", MAX_ROWS) if "step" in frame else None
    order = np.argsort(episode, kind="stable") if written is None else np.lexsort((written, episode))
    episode, terminated, truncated, done = (column[order] for column in (episode, terminated, truncated, done))
    step = _steps(np.append(True, episode[1:] != episode[:-1]))
    if written is not None:
        _check_steps(sheet, order, written[order], step)

    doubtful = masked = np.zeros(len(step), bool)
    if "terminated" not in frame and (truncated & ~done).any():
        # A truncation doesn't set `done`, as after `state, reward, done, truncated, info = env.step(action)`.
        terminated = done
    elif "terminated" not in frame and "truncated" in frame:
        terminated, masked = done & ~truncated, truncated
    elif "terminated" not in frame:
        # No episode outlasts a time limit, so a limit can have ended only the longest ones.
        doubtful = done & (step == step.max())
        terminated = done & ~doubtful
    return Episodes(order, episode, step, ended[order], terminated, doubtful, masked, ids)


def _check_steps(sheet: Sheet, order: np.ndarray, written: np.ndarray, step: np.ndarray) -> None:
    """A `step` column must give each row's place in its episode, counted from 0 or, throughout, from 1."""
    expected = step + int(written.min() == 1)
    if (wrong := written != expected).any():
        at = wrong.argmax()
        raise sheet.error(
            order[at],
            f"`step` is {written[at]:.9g}, but this row is step {expected[at]} of its episode. Give each of an "
            "episode's steps once. If the column counts something else, rename it.",
        )


def check_unbroken(
    sheet: Sheet, found: Episodes, state: np.ndarray, reached: np.ndarray, names: list[Any], horizon: int
) -> None:
    """Refuse an episode that goes on after its end, jumps between states or is too long.

    :param state: The codes of the states, in the order of `found`.
    :param reached: Likewise for the next states, with -1 where one is missing.
    """
    step, order = found.step, found.position
    going_on = step[1:] > 0
    after_end = going_on & found.ended[:-1]
    jumps = going_on & (state[1:] != reached[:-1]) & (reached[:-1] >= 0)
    if (broken := after_end | jumps | (step[1:] >= horizon)).any():
        at = int(broken.argmax())
        if after_end[at]:
            ending = "terminated" if found.terminated[at] else "ended"
            problem = f"goes on after it {ending} in row {sheet.row(order[at])}. Give each episode an id of its own"
        elif jumps[at]:
            problem = (
                f"is in state {names[state[at + 1]]!r}, but row {sheet.row(order[at])} led to "
                f"{names[reached[at]]!r}. Give all of an episode's rows, once each and in order"
            )
        else:
            problem = f"is longer than `horizon`, {horizon} steps. Raise that, or cut every episode to that length"
        if found.ids is not None:
            raise sheet.error(order[at + 1], f"episode {found.ids[found.episode[at]]!r} {problem}.")
        fix = "If a new episode begins here, add an `episode` column or mark each end in a `done` column"
        raise sheet.error(order[at + 1], f"the episode from row {sheet.row(order[at - step[at]])} {problem}. {fix}.")
    if not {"terminated", "done"} & set(sheet.frame) and (found.last & ~found.ended & (step < horizon - 1)).any():
        raise InputError(
            f"{sheet.label} has no column `terminated` or `done`, and some episodes stop before `horizon` for no "
            "stated reason. Add one, or name it in `columns`."
        )
