"""Write the model files of the release that is first on the path, into a folder named after its version.

git worktree add ../release COMMIT && cp -r tests/releases ../release/tests/
cd ../release && python -m tests.releases.record
"""

import copy
from pathlib import Path

import numpy as np
import torch

import sb3_lmc
from tests.releases import cases


def record_dqn(run, folder, expected):
    agent, make_env, settings = cases.RUNS[sb3_lmc.__version__][run]
    model = agent(env=make_env(), **{"policy": "MlpPolicy"} | cases.SMALL | copy.deepcopy(settings))
    model.learn(cases.TOTAL, lambda variables, _: variables["self"].num_timesteps < cases.STOP)
    if "images" not in run:  # A CNN's weights are large, and the checkpoint holds the same file.
        model.save(folder / f"{run}.zip")
    model.save_replay_buffer(folder / f"{run}.pkl")
    model.save_checkpoint(folder / f"{run}.ckpt")
    buffer, observations = model.replay_buffer, model.replay_buffer.next_observations
    observations = list(observations.values())[-1] if isinstance(observations, dict) else observations
    expected[f"{run}/values"] = model.member_q_values(cases.probes(model))
    expected[f"{run}/stored values"] = model.member_q_values(cases.stored(model))
    expected[f"{run}/rewards"] = buffer.rewards[: buffer.size()].copy()
    expected[f"{run}/observations"] = observations[: buffer.size()].copy()
    if run == "explore-masks":  # A run that ends leaves the mean of its weights in Q.
        model.learn(2000, reset_num_timesteps=False).save(folder / "averaged.zip")
        model.policy.save(folder / "averaged_policy.pt")
        expected["averaged/observations"] = cases.stored(model)
        expected["averaged/values"] = model.q_values(cases.stored(model))


def main():
    torch.set_num_threads(1)
    folder, expected = Path(__file__).parent / sb3_lmc.__version__, {}
    folder.mkdir(exist_ok=True)
    for run in cases.RUNS[sb3_lmc.__version__]:
        record_dqn(run, folder, expected)
    for name in cases.OTHER_FAMILIES:
        agent = getattr(sb3_lmc, name)
        model = agent(next(iter(agent.policy_aliases)), cases.tiny_problem(), seed=0).learn(60)
        model.save(folder / f"{name}.zip")
        expected[f"{name}/decisions"] = cases.decisions(model)
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    main()
