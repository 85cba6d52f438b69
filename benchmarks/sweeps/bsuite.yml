# bsuite through Shimmy, with bsuite's own mapping, budgets and definitions of solved. It needs the `bsuite` extra.
imports: [shimmy]
envs:
  # Solved: more than a tenth of all episodes so far were good.
  - &deterministic
    id: bsuite/deep_sea-v0
    kwargs: {size: 10, mapping_seed: 42}
    wrappers: [sb3_lmc.envs.bsuite.GoodEpisodes]
    episodes: 10000
    solved_share: 0.10001
    solved_window: null
    stop_when_solved: true
  - {<<: *deterministic, kwargs: {size: 20, mapping_seed: 42}}
  - {<<: *deterministic, kwargs: {size: 30, mapping_seed: 42}}
  # Solved: more than a fifth, from episode 100 on.
  - &stochastic
    <<: *deterministic
    id: bsuite/deep_sea_stochastic-v0
    solved_share: 0.20001
    solved_from: 100
  - {<<: *stochastic, kwargs: {size: 20, mapping_seed: 42}}
  - {<<: *stochastic, kwargs: {size: 30, mapping_seed: 42}}
agents:
  Deep preset: {algo: ulmcdqn, params: {preset: deep}}
seeds: 3
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 1
