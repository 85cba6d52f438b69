# The explore preset on games, beside ε-greedy with the same network and updates. See docs/results/explore.md.
imports: [explore_envs]
envs:
  - {id: MinAtar/Freeway-v1}
  - {id: MinAtar/Seaquest-v1}
agents:
  Explore: {algo: ulmcdqn, params: {preset: explore, n_envs: 8, callback: explore_envs.Deployed}}
  No stepping back:
    algo: ulmcdqn
    params: {preset: explore, n_envs: 8, explorer_kwargs: {step_back: 0}, callback: {explore_envs.Deployed: {agent: No stepping back}}}
  Epsilon-greedy, same network:
    algo: epsilon_dqn
    params:
      {preset: default, n_envs: 8, input_code: auto, layer_norm: true, dueling: true, net_arch: [128, 128], double_q: true,
       loss: mse, n_steps: 5, batch_size: 128, train_freq: 2, learning_rate: 5e-4, learning_starts: 1000,
       buffer_size: 300000, target_update_gradient_steps: 100}
seeds: 2
timesteps: 1e6
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 32
