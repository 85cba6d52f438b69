# Why the default preset is behind tuned DQN on LunarLander: one change at a time.
# All but the last have no averaging. It needs `gymnasium[box2d]`.
envs:
  - {id: LunarLander-v3, timesteps: 1e5}
agents:
  No change: {algo: ulmcdqn, params: {preset: default, average_over: 0}}
  256 units: {algo: ulmcdqn, params: {preset: default, average_over: 0, net_arch: [256, 256], gradient_steps: 8}}
  One-step returns: {algo: ulmcdqn, params: {preset: default, average_over: 0, n_steps: 1}}
  Huber loss: {algo: ulmcdqn, params: {preset: default, average_over: 0, loss: huber}}
  No scaling: {algo: ulmcdqn, params: {preset: default, average_over: 0, rescale: false}}
  No noise: {algo: ulmcdqn, params: {preset: default, average_over: 0, inverse_temperature: 1e30}}
  Advantage learning: {algo: ulmcdqn, params: {preset: default, average_over: 0, advantage_learning: 0.5}}
  Averaged weights: {algo: ulmcdqn, params: {preset: default, average_over: 500}}
seeds: [100, 101, 102]
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 20
