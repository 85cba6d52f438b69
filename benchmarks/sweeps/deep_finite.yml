# The deep preset on finite problems with cycles, idle actions and large rewards. See docs/deep-exploration.md.
imports: [ordinary_envs]
envs:
  - &room {id: MiniGrid-Empty-5x5-v0, timesteps: 2e4, wrappers: [ordinary_envs.Pose]}
  - {<<: *room, id: MiniGrid-Empty-8x8-v0}
  - &view {<<: *room, wrappers: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]}
  - {<<: *view, id: MiniGrid-Empty-8x8-v0}
  - {id: Taxi-v4, timesteps: 5e4, n_eval_episodes: 200}
  - {id: Shop-v0, timesteps: 3e4}
  - {id: FrozenLake8x8-v1, timesteps: 5e4}
  - {id: CliffWalking-v1, timesteps: 1e4}
agents:
  Deep preset: {algo: ulmcdqn, params: {preset: deep}}
  Unsolved: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false}}}
seeds: 5
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 10
max_eval_steps: 100
