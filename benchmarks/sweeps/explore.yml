# The explore preset alone, on the tasks of docs/results/explore.md. It was tuned on seeds from 100.
# It needs the extras `minigrid`, `minatar` and `bsuite`.
imports: [explore_envs]
envs:
  - &grid
    id: MiniGrid-DoorKey-8x8-v0
    wrappers: [minigrid.wrappers.ImgObsWrapper]
    params: &eight {n_envs: 8}
    timesteps: 1e5
    solved_return: 0.9
  - {<<: *grid, id: MiniGrid-Empty-16x16-v0, timesteps: 5e4}
  - {<<: *grid, id: MiniGrid-MultiRoom-N4-S5-v1, timesteps: 1e5, solved_return: 0.7}
  - {<<: *grid, id: MiniGrid-KeyCorridorS3R3-v0, timesteps: 5e5, solved_return: 0.85}
  - {<<: *grid, id: MiniGrid-ObstructedMaze-1Dlhb-v0, timesteps: 5e5, solved_return: 0.85}
  - <<: *grid
    name: DoorKey, rewards times 100
    wrappers: [minigrid.wrappers.ImgObsWrapper, {explore_envs.OtherRewards: {scale: 100}}]
    timesteps: 6e4
    solved_return: 90
  - <<: *grid
    name: DoorKey, -1 a step
    wrappers: [minigrid.wrappers.ImgObsWrapper, {explore_envs.OtherRewards: {scale: 0, each_step: -1}}]
    timesteps: 6e4
    solved_return: -70
  - {id: MountainCar-v0, params: *eight, timesteps: 1.5e5, solved_return: -120}
  - {id: CartPole-v1, params: *eight, timesteps: 1e5, solved_return: 450}
  - {id: sb3_lmc/DeepSea-v0, kwargs: {size: 20}, seed_kwargs: [mapping_seed], params: *eight, timesteps: 6e4}
  - &swing
    id: bsuite/cartpole_swingup-v0
    kwargs: {height_threshold: 0, x_reward_threshold: 1}
    params: *eight
    episodes: 1000
    solved_return: 100.01
    solved_share: 1
    solved_window: 1
  - {<<: *swing, kwargs: {height_threshold: 0.25, x_reward_threshold: 0.75}}
  - {<<: *grid, id: MiniGrid-ObstructedMaze-2Dlh-v0, timesteps: 1e6, solved_return: 0.8}
  - {<<: *grid, id: MiniGrid-MultiRoom-N4-S5-v0, timesteps: 1e5, solved_return: 0.5}
  - id: MiniGrid-DoorKey-6x6-v0
    name: DoorKey-6x6, pixels
    wrappers: [minigrid.wrappers.RGBImgPartialObsWrapper, minigrid.wrappers.ImgObsWrapper]
    params: {<<: *eight, policy: CnnPolicy}
    timesteps: 1e5
    solved_return: 0.9
  - {<<: *grid, name: "DoorKey, one env", params: {n_envs: 1}}
  # These took no part in the tuning.
  - {<<: *grid, id: MiniGrid-BlockedUnlockPickup-v0, timesteps: 2e5, solved_return: 0.8}
  - {<<: *grid, id: MiniGrid-LavaCrossingS9N2-v0, timesteps: 2e5, solved_return: 0.8}
agents:
  Explore: {algo: ulmcdqn, params: {preset: explore, callback: explore_envs.Deployed}}
  Untrained: {algo: ulmcdqn, params: {preset: explore}, train: false}
seeds: 5
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 32
