# FG-ULMCDQN at one point of the paper's own grid, to set beside nchain.yml in docs/results/n-chain.md.
#   sb3-lmc sweep benchmarks/sweeps/nchain_paper_grid.yml --out runs/nchain_paper_grid --jobs 2
#   sb3-lmc report runs/nchain_paper_grid
envs:
  - {id: sb3_lmc/NChain-v0, kwargs: {n: 25}}
  - {id: sb3_lmc/NChain-v0, kwargs: {n: 50}}
  - {id: sb3_lmc/NChain-v0, kwargs: {n: 75}}
  - {id: sb3_lmc/NChain-v0, kwargs: {n: 100}}
agents:
  FG-ULMCDQN in the paper's grid:
    algo: fg_ulmcdqn
    params:
      learning_rate: 1e-3
      friction: 0.1
      noise_on: weights
      inverse_temperature: 1e8
      bias_factor: 1
      weight_decay: 0
      feel_good: 0.1
seeds: 20
timesteps: 1e5
n_eval_episodes: 1
