# The explore preset beside its baselines, at equal budgets. See docs/results/explore.md.
imports: [explore_envs]
envs:
  - &grid {id: MiniGrid-DoorKey-8x8-v0, wrappers: [minigrid.wrappers.ImgObsWrapper], timesteps: 1e5, solved_return: 0.9}
  - {<<: *grid, id: MiniGrid-KeyCorridorS3R3-v0, timesteps: 5e5, solved_return: 0.85}
agents:
  Explore: {algo: ulmcdqn, params: {preset: explore, n_envs: 8, callback: explore_envs.Deployed}}
  Epsilon-greedy, same network:
    algo: epsilon_dqn
    params:
      {preset: default, n_envs: 8, input_code: auto, layer_norm: true, dueling: true, net_arch: [128, 128], double_q: true,
       loss: mse, n_steps: 5, batch_size: 128, train_freq: 2, learning_rate: 5e-4, learning_starts: 1000,
       target_update_gradient_steps: 100, exploration_fraction: 0.5}
  FG-ULMCDQN, as published: {algo: fg_ulmcdqn, params: {preset: paper, n_envs: 8}}
  # rl-zoo's settings for MiniGrid, on the same view as the others.
  PPO:
    algo: ppo
    params: &ppo
      {policy: MlpPolicy, env_wrapper: gymnasium.wrappers.FlattenObservation, normalize: true, n_envs: 8, n_steps: 128,
       batch_size: 64, gae_lambda: 0.95, gamma: 0.99, n_epochs: 10, ent_coef: 0, learning_rate: 2.5e-4, clip_range: 0.2}
  PPO with a count bonus: {algo: ppo, params: {<<: *ppo, vec_env_wrapper: explore_envs.CountBonus}}
seeds: 3
eval_freq: 2e4
n_eval_episodes: 16
