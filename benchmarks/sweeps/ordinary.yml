# The default preset on ordinary tasks, beside DQN. See docs/results/defaults.md.
# It needs `gymnasium[box2d]` and the `minatar` extra.
# The preset was tuned on the first six tasks, with seeds from 100. The manual gives only some of the agents.
imports: [ordinary_envs]
envs:
  - {id: CartPole-v1, timesteps: 5e4}
  - {id: MountainCar-v0, timesteps: 1.2e5}
  - {id: LunarLander-v3, timesteps: 1e5}
  - {id: CliffWalking-v1, timesteps: 3e4}
  - {id: Room-v0, timesteps: 2e4}
  - id: BitFlipping-v0
    timesteps: 8000
    n_eval_episodes: 100
    params: {policy: MultiInputPolicy, replay_buffer_class: HerReplayBuffer, buffer_size: 1e5}
  - {id: Acrobot-v1, timesteps: 1e5}
  - {id: Taxi-v4, timesteps: 1e5, n_eval_episodes: 50}
  - {id: FrozenLake-v1, timesteps: 5e4, n_eval_episodes: 300}
  - {id: Blackjack-v1, timesteps: 3e4, n_eval_episodes: 10000, wrappers: [gymnasium.wrappers.FlattenObservation]}
  - {id: Identity-v0, timesteps: 1e4}
  - {id: Shop-v0, timesteps: 3e4, n_eval_episodes: 100}
  - {id: MinAtar/Breakout-v1, timesteps: 1e5}
  - {id: CartPole-v1, name: CartPole times 1000, timesteps: 5e4, wrappers: [{ordinary_envs.Times: {factor: 1000}}]}
  - {id: CartPole-v1, name: CartPole times 0.001, timesteps: 5e4, wrappers: [{ordinary_envs.Times: {factor: 0.001}}]}
  - {id: Room-v0, name: Room times 1000, timesteps: 2e4, wrappers: [{ordinary_envs.Times: {factor: 1000}}]}
  - {id: Room-v0, name: Room times 0.001, timesteps: 2e4, wrappers: [{ordinary_envs.Times: {factor: 0.001}}]}
agents:
  ULMCDQN: {algo: ulmcdqn, params: {preset: default}}
  LMCDQN: {algo: lmcdqn, params: {preset: default}}
  # EpsilonDQN makes the updates of SB3's DQN on the compiled learner. Its zoo entries hold rl-zoo's tuned values for
  # CartPole, MountainCar, LunarLander and Acrobot, and the defaults elsewhere.
  DQN, defaults: {algo: epsilon_dqn, params: {preset: default}}
  DQN, tuned: {algo: epsilon_dqn}
  Random play: {algo: "ordinary_envs:RandomPlay", train: false}
  ULMCDQN, no averaging: {algo: ulmcdqn, params: {preset: default, average_over: 0}}
  ULMCDQN, no noise: {algo: ulmcdqn, params: {preset: default, inverse_temperature: 1e30}}
  ULMCDQN, no epsilon: {algo: ulmcdqn, params: {preset: default, exploration_initial_eps: 0, exploration_final_eps: 0}}
seeds: 5
eval_freq: 1e9  # only the final model is evaluated
n_eval_episodes: 20
max_eval_steps: 100  # CliffWalking has no time limit
