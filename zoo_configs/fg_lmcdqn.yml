# FG-LMCDQN: `LMCDQN` with the Feel-Good term.
# docs/zoo.md explains the entries, and what their comments mean.

# Untried: the default preset.
default: &default
  policy: MlpPolicy
  n_timesteps: 100000
  feel_good: 0.001

# Tuned here: the paper's N-chain protocol, with the best of six settings in benchmarks/nchain_tune.py.
# This one is outside the paper's grid. docs/results/n-chain.md says why.
sb3_lmc/NChain-v0: &chain
  policy: MlpPolicy
  n_timesteps: 100000
  preset: paper
  learning_rate: 0.001
  inverse_temperature: 2000
  bias_factor: 0.01
  weight_decay: 0.1
  feel_good: 0.001
sb3_lmc/NChain25-v0: *chain
sb3_lmc/NChain50-v0: *chain
sb3_lmc/NChain75-v0: *chain
sb3_lmc/NChain100-v0: *chain

# Untried with the Feel-Good term: the deep preset.
sb3_lmc/DeepSea-v0: &deep
  <<: *default
  n_timesteps: 30000
  preset: deep
sb3_lmc/DeepSea10-v0: *deep
sb3_lmc/DeepSea14-v0: *deep
sb3_lmc/DeepSea20-v0: *deep
sb3_lmc/DeepSea30-v0: *deep
sb3_lmc/ShuffledChain-v0: *deep
sb3_lmc/ShuffledChain25-v0: *deep
sb3_lmc/ShuffledChain50-v0: *deep
sb3_lmc/DeepSea50-v0: &deep_and_long
  <<: *deep
  n_timesteps: 150000
sb3_lmc/ShuffledChain100-v0: *deep_and_long
sb3_lmc/DeepSea100-v0:
  <<: *deep
  n_timesteps: 1250000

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

# Untried: the presets alone. docs/results/control.md has the results for continuous actions.
MountainCar-v0: &rare
  <<: *default
  preset: explore
  n_timesteps: 150000
MountainCarContinuous-v0:
  <<: *rare
  n_timesteps: 50000
Pendulum-v1:
  <<: *default
  n_timesteps: 30000
HalfCheetah-v5:
  <<: *default
  n_envs: 8
  n_timesteps: 500000

# Untried. It needs `gymnasium[box2d]`.
LunarLander-v3:
  <<: *default
  n_timesteps: 200000

# From the paper: its Atari protocol, for 50M frames (docs/atari.md). The Feel-Good weight is one point
# of the authors' grid; the winner was not published.
atari: &atari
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
  warmup_updates: 1000  # ours: on raw pixels, the first whole steps can diverge
  inverse_temperature: 1.0e+12
  bias_factor: 0.1
  feel_good: 0.001

# From the paper: its eight games, with the inverse temperature and bias factor of the authors' LMC config for each.
# The paper used the v4 ids; the v5 ids add sticky actions.
AlienNoFrameskip-v4: *atari
ALE/Alien-v5: *atari
FreewayNoFrameskip-v4: &freeway
  <<: *atari
  inverse_temperature: 1.0e+14
  bias_factor: 0.01
ALE/Freeway-v5: *freeway
GravitarNoFrameskip-v4: *atari
ALE/Gravitar-v5: *atari
HeroNoFrameskip-v4: &hero
  <<: *atari
  inverse_temperature: 1.0e+14
  bias_factor: 0.01
ALE/Hero-v5: *hero
PitfallNoFrameskip-v4: &pitfall
  <<: *atari
  inverse_temperature: 1.0e+16
  bias_factor: 0.01
ALE/Pitfall-v5: *pitfall
QbertNoFrameskip-v4: *atari
ALE/Qbert-v5: *atari
SolarisNoFrameskip-v4: &solaris
  <<: *atari
  inverse_temperature: 1.0e+14
  bias_factor: 0.01
ALE/Solaris-v5: *solaris
VentureNoFrameskip-v4: &venture
  <<: *atari
  inverse_temperature: 1.0e+14
ALE/Venture-v5: *venture
