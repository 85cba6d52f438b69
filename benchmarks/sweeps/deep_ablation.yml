# One change at a time to the deep preset.
envs:
  - &sea
    id: sb3_lmc/DeepSea-v0
    kwargs: {size: 20, observation: index}
    episodes: 300
    seed_kwargs: [mapping_seed]
    stop_when_solved: true
  - {<<: *sea, id: sb3_lmc/ShuffledChain-v0, kwargs: {n: 50, observation: index}, episodes: 150}
agents:
  The preset: {algo: ulmcdqn, params: {preset: deep}}
  Overdamped: {algo: lmcdqn, params: {preset: deep}}
  Priors move at each round: {algo: ulmcdqn, params: {preset: deep, deep_kwargs: {prior_period: 1}}}
  Few steps: {algo: ulmcdqn, params: {preset: deep, gradient_steps: 8}}
  Short discount: {algo: ulmcdqn, params: {preset: deep, gradient_steps: 8, gamma: 0.9}}
  Feel-Good, first: {algo: ulmcdqn, params: {preset: deep, feel_good: 0.001}}
  Feel-Good, all: {algo: ulmcdqn, params: {preset: deep, feel_good: 0.001, deep_kwargs: {feel_good_on: all}}}
  Feel-Good alone, first: {algo: ulmcdqn, params: {preset: deep, n_chains: 1, inverse_temperature: .inf, feel_good: 0.001}}
  Feel-Good alone, all:
    algo: ulmcdqn
    params: {preset: deep, n_chains: 1, inverse_temperature: .inf, feel_good: 0.001, deep_kwargs: {feel_good_on: all}}
seeds: 3
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 1
