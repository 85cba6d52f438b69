# The same as explore_ablation.yml on real numbers, for the parts that act there. See docs/explore.md.
imports: [explore_envs]
envs:
  - {id: bsuite/cartpole_swingup-v0, kwargs: {height_threshold: 0, x_reward_threshold: 1}, episodes: 1000, solved_return: 100.01}
agents:
  Explore: {algo: ulmcdqn, params: &explore {preset: explore, n_envs: 8, callback: explore_envs.Deployed}}
  No W: {algo: ulmcdqn, params: {<<: *explore, explore_share: 0, callback: {explore_envs.Deployed: {agent: No W}}}}
  No advantage learning: {algo: ulmcdqn, params: {<<: *explore, advantage_learning: 0, callback: {explore_envs.Deployed: {agent: No advantage learning}}}}
  No best episodes: {algo: ulmcdqn, params: {<<: *explore, best_share: 0, callback: {explore_envs.Deployed: {agent: No best episodes}}}}
  No Langevin noise: {algo: ulmcdqn, params: {<<: *explore, inverse_temperature: 1e30, callback: {explore_envs.Deployed: {agent: No Langevin noise}}}}
  With Feel-Good: {algo: ulmcdqn, params: {<<: *explore, feel_good: 0.001, callback: {explore_envs.Deployed: {agent: With Feel-Good}}}}
seeds: 2
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 1  # `Deployed` gives the scores
