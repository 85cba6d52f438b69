# The explore preset with each part taken out in turn. See docs/explore.md.
imports: [explore_envs]
envs:
  - &grid {id: MiniGrid-KeyCorridorS3R3-v0, wrappers: [minigrid.wrappers.ImgObsWrapper], timesteps: 1e5, solved_return: 0.5}
  - {<<: *grid, id: MiniGrid-ObstructedMaze-1Dlhb-v0, timesteps: 2e5}
agents:
  Explore: {algo: ulmcdqn, params: &explore {preset: explore, n_envs: 8, callback: explore_envs.Deployed}}
  No W: {algo: ulmcdqn, params: {<<: *explore, explore_share: 0, callback: {explore_envs.Deployed: {agent: No W}}}}
  No loop breaker: {algo: ulmcdqn, params: {<<: *explore, explorer_kwargs: {loop_breaker: 0}, callback: {explore_envs.Deployed: {agent: No loop breaker}}}}
  No novelty in Q: {algo: ulmcdqn, params: {<<: *explore, explorer_kwargs: {novelty_weight: 0}, callback: {explore_envs.Deployed: {agent: No novelty in Q}}}}
  No discoveries: {algo: ulmcdqn, params: {<<: *explore, explorer_kwargs: {discovery_bonus: 0}, callback: {explore_envs.Deployed: {agent: No discoveries}}}}
  No first tries: {algo: ulmcdqn, params: {<<: *explore, explorer_kwargs: {first_tries: 0}, callback: {explore_envs.Deployed: {agent: No first tries}}}}
  No idle cost: {algo: ulmcdqn, params: {<<: *explore, explorer_kwargs: {idle_cost: 0}, callback: {explore_envs.Deployed: {agent: No idle cost}}}}
  No self-imitation: {algo: ulmcdqn, params: {<<: *explore, explorer_kwargs: {imitation_margin: 0}, callback: {explore_envs.Deployed: {agent: No self-imitation}}}}
  No advantage learning: {algo: ulmcdqn, params: {<<: *explore, advantage_learning: 0, callback: {explore_envs.Deployed: {agent: No advantage learning}}}}
  No best episodes: {algo: ulmcdqn, params: {<<: *explore, best_share: 0, callback: {explore_envs.Deployed: {agent: No best episodes}}}}
  No averaging: {algo: ulmcdqn, params: {<<: *explore, average_over: 0, callback: {explore_envs.Deployed: {agent: No averaging}}}}
  No Langevin noise: {algo: ulmcdqn, params: {<<: *explore, inverse_temperature: 1e30, callback: {explore_envs.Deployed: {agent: No Langevin noise}}}}
  With Feel-Good: {algo: ulmcdqn, params: {<<: *explore, feel_good: 0.001, callback: {explore_envs.Deployed: {agent: With Feel-Good}}}}
seeds: 2
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 1  # `Deployed` gives the scores
