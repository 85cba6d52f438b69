# The deep preset on larger seas, and on the same tasks written in other ways.
envs:
  - &sea {id: sb3_lmc/DeepSea-v0, kwargs: {size: 30}, episodes: 1000, seed_kwargs: [mapping_seed], stop_when_solved: true}
  - {<<: *sea, kwargs: {size: 50}, episodes: 3000}
  - {<<: *sea, kwargs: {size: 20, reward_scale: 100}, episodes: 400}
  - {<<: *sea, kwargs: {size: 20, decoy_reward: 0.5}, episodes: 600}
  - {<<: *sea, kwargs: {size: 20, noisy_moves: true}, episodes: 600, solved_share: 0.25}
  - {<<: *sea, kwargs: {size: 14, observation: random_code}, episodes: 300}
  - {<<: *sea, id: sb3_lmc/ShuffledChain-v0, kwargs: {n: 25, observation: thermometer}, episodes: 300}
  # For the scaling plot.
  - {<<: *sea, kwargs: {size: 10}}
agents:
  Deep preset: {algo: ulmcdqn, params: {preset: deep}}
seeds: 10
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 1
