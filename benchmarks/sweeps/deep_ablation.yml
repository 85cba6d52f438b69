# One change at a time to the deep preset. Index observations act as one-hot ones do, with a smaller table of weights.
envs:
  - &sea
    id: sb3_lmc/DeepSea-v0
    kwargs: {size: 14, observation: index}
    episodes: 400
    seed_kwargs: [mapping_seed]
    stop_when_solved: true
  - {<<: *sea, id: sb3_lmc/ShuffledChain-v0, kwargs: {n: 25, observation: index}, episodes: 200}
  - {<<: *sea, kwargs: {size: 14, observation: index, noisy_moves: true}, solved_share: 0.25}
agents:
  The preset, unsolved: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false}}}
  No Langevin noise: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false, prior_rate: 0}}}
  More Langevin noise: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false, prior_rate: 1.0e-4}}}
  Chains: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false}}, grid: {n_chains: [1, 4]}}
  Narrow prior: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false}, prior_scale: 0.4}}
  Uniform replay: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false}, even_replay: false}}
  No pair statistics: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false, pair_statistics: false, step_fraction: 1}}}
  The sampler's step: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false, bounded_step: false}}}
seeds: 3
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 1
