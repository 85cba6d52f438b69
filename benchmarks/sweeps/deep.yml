# The deep preset on the tasks of docs/results/deep.md, with its control. It was tuned on seeds from 100.
envs:
  - &sea {id: sb3_lmc/DeepSea-v0, kwargs: {size: 20}, episodes: 400, seed_kwargs: [mapping_seed], stop_when_solved: true}
  - &chain {<<: *sea, id: sb3_lmc/ShuffledChain-v0, kwargs: {n: 50}, episodes: 200}
  - {<<: *chain, kwargs: {n: 100}}
agents:
  Deep preset: {algo: ulmcdqn, params: {preset: deep}}
  One chain: {algo: ulmcdqn, params: {preset: deep, n_chains: 1}}
  No noise: {algo: ulmcdqn, params: {preset: deep, n_chains: 1, inverse_temperature: .inf}}
seeds: 10
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 1
