"""The replay buffer, with n-step returns, each episode's first observation, action masks and deduplicated frames."""

from sb3_lmc.buffers.replay import EpisodeReplayBuffer

__all__ = ["EpisodeReplayBuffer"]
