# `EpsilonDQN`: plain DQN on our learners.
# docs/zoo.md explains the entries, and what their comments mean.

# Untried: the class's default preset.
default: &default
  policy: MlpPolicy
  n_timesteps: 100000

# Tuned here: the paper's N-chain protocol, with the best of six settings in benchmarks/nchain_tune.py.
sb3_lmc/NChain-v0: &chain
  policy: MlpPolicy
  n_timesteps: 100000
  preset: paper
  learning_rate: 0.01
  exploration_fraction: 0.01
  exploration_final_eps: 0.01
sb3_lmc/NChain25-v0: *chain
sb3_lmc/NChain50-v0: *chain
sb3_lmc/NChain75-v0: *chain
sb3_lmc/NChain100-v0: *chain

# Untried: the tabular envs.
sb3_lmc/RiverSwim-v0: *default
sb3_lmc/DoubleChain-v0: *default
sb3_lmc/GridWorld-v0: *default
sb3_lmc/HardTree-v0: *default
sb3_lmc/RandomMDP-v0: *default
FrozenLake-v1: *default

# Untried: the values that rl-zoo tuned for SB3's DQN.
CartPole-v1:
  <<: *default
  n_timesteps: 50000
  learning_rate: 0.0023
  batch_size: 64
  buffer_size: 100000
  learning_starts: 1000
  target_update_interval: 10
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  net_arch: [256, 256]

# Untried: the values that rl-zoo tuned for SB3's DQN.
Acrobot-v1:
  <<: *default
  n_timesteps: 100000
  learning_rate: 0.00063
  batch_size: 128
  buffer_size: 50000
  learning_starts: 0
  target_update_interval: 250
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  net_arch: [256, 256]

# Untried: the values that rl-zoo tuned for SB3's DQN.
MountainCar-v0:
  <<: *default
  n_timesteps: 120000
  learning_rate: 0.004
  batch_size: 128
  buffer_size: 10000
  learning_starts: 1000
  gamma: 0.98
  target_update_interval: 600
  train_freq: 16
  gradient_steps: 8
  exploration_fraction: 0.2
  exploration_final_eps: 0.07
  net_arch: [256, 256]

# Untried: the values that rl-zoo tuned for SB3's DQN. It needs `gymnasium[box2d]`.
LunarLander-v3:
  <<: *default
  n_timesteps: 100000
  learning_rate: 0.00063
  batch_size: 128
  buffer_size: 50000
  learning_starts: 0
  target_update_interval: 250
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  net_arch: [256, 256]

# From the paper: its Atari protocol, for 50M frames (docs/atari.md).
# It serves every v4 and v5 id. The paper's games: Alien, Freeway, Gravitar, Hero, Pitfall, Qbert, Solaris, Venture.
atari:
  policy: CnnPolicy
  policy_kwargs: {normalize_images: false}
  env_wrapper: [sb3_lmc.envs.atari.AtariWrapper]
  vec_env_wrapper: sb3_lmc.envs.atari.AtariFrameStack
  n_timesteps: 12500000
  preset: paper
  net_arch: []
  buffer_size: 1000000
  n_steps: 3
  double_q: true
  train_freq: 10
  gradient_steps: 1
  target_update_gradient_steps: 500
  learning_rate: 0.0001
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.05
  exploration_fraction: 0.08
