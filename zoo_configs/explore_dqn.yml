# ULMCDQN with the explore preset. For MinAtar, add `--gym-packages sb3_lmc.envs.minatar`.
# docs/zoo.md explains the entries, and what their comments mean.

# Tuned here: the preset alone, in 8 envs. docs/results/explore.md has the results.
default: &default
  policy: MlpPolicy
  preset: explore
  n_envs: 8
  n_timesteps: 150000
MiniGrid-DoorKey-8x8-v0: &grid
  <<: *default
  env_wrapper: minigrid.wrappers.ImgObsWrapper
  n_timesteps: 100000
MiniGrid-Empty-16x16-v0:
  <<: *grid
  n_timesteps: 150000
MiniGrid-MultiRoom-N4-S5-v1:
  <<: *grid
  n_timesteps: 300000
MiniGrid-KeyCorridorS3R3-v0: &corridor
  <<: *grid
  n_timesteps: 500000
MiniGrid-ObstructedMaze-1Dlhb-v0: *corridor
MiniGrid-ObstructedMaze-2Dlh-v0:
  <<: *grid
  n_timesteps: 2000000
MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 50000

# Tuned here, on envpool's copies of these tasks. Add `--gym-packages shimmy`. A timestep is two of the env's.
dm_control/cartpole-swingup_sparse-v0: &dmc
  <<: *default
  env_wrapper:
    - gymnasium.wrappers.FlattenObservation
    - gymnasium.wrappers.RepeatAction: {num_repeats: 2}
  n_envs: 8
  n_timesteps: 125000
dm_control/pendulum-swingup-v0: *dmc
dm_control/ball_in_cup-catch-v0: *dmc

# Untried at these lengths.
MinAtar/Freeway-v1: &board
  <<: *default
  n_timesteps: 1000000
MinAtar/Seaquest-v1: *board
atari:
  <<: *default
  policy: CnnPolicy
  env_wrapper: sb3_lmc.envs.atari.AtariWrapper
  frame_stack: 4
  n_timesteps: 2500000
