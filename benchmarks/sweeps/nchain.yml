# The N-chain figure of docs/results/n-chain.md. Each agent's settings are its zoo entry's, which benchmarks/nchain_tune.py
# chose on other seeds.
#   sb3-lmc sweep benchmarks/sweeps/nchain.yml --out runs/nchain --jobs 2
#   sb3-lmc report runs/nchain
envs:
  - {id: sb3_lmc/NChain-v0, kwargs: {n: 25}}
  - {id: sb3_lmc/NChain-v0, kwargs: {n: 50}}
  - {id: sb3_lmc/NChain-v0, kwargs: {n: 75}}
  - {id: sb3_lmc/NChain-v0, kwargs: {n: 100}}
agents:
  FG-ULMCDQN: {algo: fg_ulmcdqn}
  ULMCDQN: {algo: ulmcdqn}
  FG-LMCDQN: {algo: fg_lmcdqn}
  LMCDQN: {algo: lmcdqn}
  Bootstrapped DQN: {algo: bootstrapped_dqn}
  NoisyNet: {algo: noisy_dqn}
  DQN: {algo: epsilon_dqn}
  Untrained: {algo: epsilon_dqn, train: false}
seeds: 20
timesteps: 1e5
# The env and the greedy policy are both deterministic.
n_eval_episodes: 1
