# `BootstrappedDQN`, with prior networks.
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
  learning_rate: 0.0001
  prior_scale: 1
  shared_torso: true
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

# Untried.
CartPole-v1:
  <<: *default
  n_timesteps: 100000

# Untried.
Acrobot-v1:
  <<: *default
  n_timesteps: 100000

# Untried.
MountainCar-v0:
  <<: *default
  n_timesteps: 200000

# Untried. It needs `gymnasium[box2d]`.
LunarLander-v3:
  <<: *default
  n_timesteps: 200000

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
  n_heads: 10
  prior_scale: 1.0
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.05
  exploration_steps: 1000000
