"""bsuite's own measure of success, for its DeepSea tasks under Shimmy."""

from typing import Any, SupportsFloat

import gymnasium as gym


class GoodEpisodes(gym.Wrapper):
    """Sets `info["is_success"]` on an episode's last step, unless the agent chose to leave the treasure's path.

    :param env: One of bsuite's DeepSea tasks, as Shimmy makes it.
    """

    def _bad_episodes(self) -> int:
        inner: Any = self.unwrapped
        return inner.bsuite_info()["total_bad_episodes"]

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env, and judge the episode if it has ended.

        :param action: Passed to the env.
        """
        before = self._bad_episodes()
        observation, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            info["is_success"] = terminated and self._bad_episodes() == before
        return observation, reward, terminated, truncated, info
