# The baselines on tasks of deep.yml and deep_variants.yml, and on smaller DeepSeas for the scaling plot.
# Bootstrapped DQN has 16 heads, and the best of six settings on other seeds.
envs:
  - &sea {id: sb3_lmc/DeepSea-v0, kwargs: {size: 20}, episodes: 500, seed_kwargs: [mapping_seed], stop_when_solved: true}
  - {<<: *sea, kwargs: {size: 6}}
  - {<<: *sea, kwargs: {size: 10}}
  - {<<: *sea, kwargs: {size: 14}}
  - {<<: *sea, id: sb3_lmc/ShuffledChain-v0, kwargs: {n: 25}, episodes: 300}
  - {<<: *sea, kwargs: {size: 20, reward_scale: 100}, episodes: 1500}
  - {<<: *sea, kwargs: {size: 20, decoy_reward: 0.5}, episodes: 1500}
  - {<<: *sea, kwargs: {size: 20, noisy_moves: true}, episodes: 1500, solved_share: 0.25}
  - {<<: *sea, kwargs: {size: 14, observation: random_code}, episodes: 1000}
  - {<<: *sea, id: sb3_lmc/ShuffledChain-v0, kwargs: {n: 25, observation: thermometer}, episodes: 1500}
agents:
  Published FG-ULMCDQN: {algo: fg_ulmcdqn, params: {preset: paper, feel_good: 0.1}}
  Bootstrapped DQN:
    algo: bootstrapped_dqn
    params:
      preset: paper
      n_heads: 16
      net_arch: [20]
      prior_scale: 10
      learning_rate: 1e-2
      buffer_size: 1e6
      batch_size: 64
      train_freq: 4
      gradient_steps: 2
      target_update_gradient_steps: 4
  Epsilon-greedy DQN: {algo: epsilon_dqn, params: {preset: paper}}
seeds: 3
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 10
