# The explore preset with each part taken out in turn. See docs/explore.md.
imports: [explore_envs]
envs:
  - {id: MiniGrid-KeyCorridorS3R3-v0, wrappers: [minigrid.wrappers.ImgObsWrapper], timesteps: 1e5, solved_return: 0.5}
agents:
  Explore: {algo: ulmcdqn, params: &explore {preset: explore, n_envs: 8}}
  No W: {algo: ulmcdqn, params: {<<: *explore, explore_share: 0}}
  No loop breaker: {algo: ulmcdqn, params: {<<: *explore, loop_breaker: 0}}
  No novelty in Q: {algo: ulmcdqn, params: {<<: *explore, novelty_weight: 0}}
  No discoveries: {algo: ulmcdqn, params: {<<: *explore, discovery_bonus: 0}}
  No first tries: {algo: ulmcdqn, params: {<<: *explore, first_tries: 0}}
  No idle cost: {algo: ulmcdqn, params: {<<: *explore, idle_cost: 0}}
  No advantage learning: {algo: ulmcdqn, params: {<<: *explore, advantage_learning: 0}}
  No best episodes: {algo: ulmcdqn, params: {<<: *explore, best_share: 0}}
  No averaging: {algo: ulmcdqn, params: {<<: *explore, average_over: 0}}
  No Langevin noise: {algo: ulmcdqn, params: {<<: *explore, inverse_temperature: 1e30}}
  With Feel-Good: {algo: ulmcdqn, params: {<<: *explore, feel_good: 0.001}}
seeds: 2
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 32
