# The Freeway runs of docs/atari.md, for `sb3-lmc train --algo fg_ulmcdqn -conf benchmarks/freeway.yml`.
# It is the packaged protocol at another point of the authors' grid, with their padding of an episode's first stack.
FreewayNoFrameskip-v4:
  policy: CnnPolicy
  policy_kwargs: {normalize_images: false}
  env_wrapper: [sb3_lmc.envs.atari.AtariWrapper]
  vec_env_wrapper: [sb3_lmc.envs.atari.RepeatingFrameStack]
  n_timesteps: 100000
  preset: paper
  precision: bfloat16
  net_arch: []
  buffer_size: 1000000
  n_steps: 3
  double_q: true
  train_freq: 10
  gradient_steps: 1
  target_update_gradient_steps: 500
  learning_rate: 0.01
  inverse_temperature: 1.0e+8
  bias_factor: 0.01
  friction: 10
  noise_on: weights
  feel_good: 0.001
