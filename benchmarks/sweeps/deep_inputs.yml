# Ways to take correlated and continuous observations into the deep preset.
envs:
  - id: sb3_lmc/ShuffledChain-v0
    kwargs: {n: 25, observation: thermometer}
    episodes: 300
    seed_kwargs: [mapping_seed]
    stop_when_solved: true
  - {id: MountainCar-v0, timesteps: 5e4}
  - {id: CartPole-v1, timesteps: 2e4}
agents:
  Hidden layer, bounded step: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false}, input_code: none, net_arch: [64]}}
  Hidden layer, sampler: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false, bounded_step: false}, input_code: none, net_arch: [64]}}
  Tiles, full step: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false, step_fraction: 1, continuous_n_steps: 0}}}
  Tiles, a tenth of the step: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false, continuous_n_steps: 0}}}
  The preset, unsolved: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {solve_cycles: false}}}
seeds: 2
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 5
