"""The statistics and the backward pass, against plain least squares over the stored transitions."""

import numpy as np
import psutil
import pytest

from sb3_lmc.common.checks import InputError
from sb3_lmc.common.memory import process_limit
from sb3_lmc.linear.backward import Draw, Scoring, backward_pass, greedy_actions
from sb3_lmc.linear.regression import TERMINAL, Regressions

S, A, H, RIDGE = 4, 3, 3, 0.7
RANDOM = np.random.default_rng(0)
DENSE = RANDOM.normal(size=(S, A, 5))
ONE_HOT = np.eye(S * A).reshape(S, A, -1)


def random_episodes(count, seed=0):
    """Episodes that run their course, terminate early, or are cut short with a future."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        length = random.choice([H, H, H, 1, 2])
        states = random.integers(S, size=length + 1)
        if length == H or random.random() < 0.5:
            states[-1] = TERMINAL
        yield states, random.integers(A, size=length), random.uniform(-1, 2, length)


EPISODES = list(random_episodes(40))


def fitted(layout, blocks=H):
    regressions = Regressions(
        {"dense": DENSE, "one_hot": np.empty((S, A, 0)), "listed": DENSE[:0]}[layout], blocks, RIDGE
    )
    for states, actions, rewards in EPISODES:
        if layout == "listed":
            states = np.array([s if s < 0 else regressions.state_index(h, DENSE[s]) for h, s in enumerate(states)])
        regressions.add_episode(states, actions, rewards)
    return regressions


def run_pass(regressions, scoring, offsets=None, weights=None):
    sums = regressions.sums
    blocks, d = sums.rewards.shape
    offsets = np.zeros((blocks, 1, d)) if offsets is None else offsets
    weights = np.zeros(offsets.shape) if weights is None else weights
    q = np.zeros((blocks, sums.starts.size, A))
    backward_pass(sums, H, scoring, Draw(offsets), weights, q, True)
    return weights, q


def plain_fit(features, steps, next_values, unit):
    rows, targets = [], []
    for states, actions, rewards in EPISODES:
        for h in steps:
            if h < len(actions):
                rows.append(features[states[h], actions[h]])
                targets.append(rewards[h] / unit + (0 if states[h + 1] == TERMINAL else next_values[states[h + 1]]))
    rows = np.array(rows)
    inverse = np.linalg.inv(RIDGE * np.eye(rows.shape[1]) + rows.T @ rows)
    return inverse @ rows.T @ targets, np.sqrt(np.einsum("sai,ij,saj->sa", features, inverse, features))


SCORINGS = {
    "greedy": Scoring(3.0, -1 / 3, 2 / 3),
    "bonus that reaches the cap": Scoring(3.0, -1 / 3, 2 / 3, bonus=1.1),
    "values that reach the floor": Scoring(-1.0, -0.1, 1.0),
    "blend with the best return": Scoring(3.0, -1 / 3, 2 / 3, clip=0.0, trust_width=0.6),
}


@pytest.mark.parametrize("layout", ["dense", "one_hot", "listed"])
@pytest.mark.parametrize("scoring", SCORINGS.values(), ids=SCORINGS)
def test_pass_equals_least_squares_on_recomputed_targets(layout, scoring):
    features = ONE_HOT if layout == "one_hot" else DENSE
    weights, q = run_pass(fitted(layout), scoring)
    values = np.zeros(S)
    for h in reversed(range(H)):
        estimate, width = plain_fit(features, [h], values, scoring.unit)
        expected = features @ estimate + scoring.bonus * width
        if scoring.trust_width:
            trust = ((scoring.trust_width - width) / (scoring.trust_width / 2)).clip(0, 1)
            expected = trust * expected + (1 - trust) * (H - h) * scoring.best
        np.testing.assert_allclose(weights[h, 0], estimate, atol=1e-10)
        if layout != "listed":
            np.testing.assert_allclose(q[h], expected, atol=1e-10)
        values = expected.max(1)
        if scoring.clip:
            values = values.clip((H - h) * scoring.worst, (H - h) * scoring.best)


@pytest.mark.parametrize("layout", ["dense", "one_hot", "listed"])
def test_single_vector_pools_the_steps_and_takes_targets_from_the_old_weights(layout):
    features = ONE_HOT if layout == "one_hot" else DENSE
    old = 1.5 * np.random.default_rng(1).normal(size=features.shape[2])
    weights, q = run_pass(fitted(layout, blocks=1), Scoring(1.0, 0.0, 1.0), weights=old.reshape(1, 1, -1).copy())
    estimate, _ = plain_fit(features, range(H), (features @ old).max(1).clip(0, H - 1), 1.0)
    np.testing.assert_allclose(weights[0, 0], estimate, atol=1e-10)
    if layout != "listed":
        np.testing.assert_allclose(q[0], features @ estimate, atol=1e-10)


@pytest.mark.parametrize("layout", ["dense", "one_hot"])
def test_offsets_are_whitened_and_members_act_by_their_maximum(layout):
    regressions, scoring = fitted(layout), SCORINGS["greedy"]
    features = ONE_HOT if layout == "one_hot" else DENSE
    d = features.shape[2]
    centre = run_pass(regressions, scoring)[0][-1]
    weights, q = run_pass(regressions, scoring, np.tile(np.eye(d), (H, 1, 1)))
    # One unit offset along each axis: the shifts' outer products must add up to Λ⁻¹, the covariance of a normal z.
    shifts = weights[-1] - centre
    gram = regressions.sums.gram[-1] if layout == "dense" else np.diag(regressions.sums.gram[-1, 0])
    np.testing.assert_allclose(shifts.T @ shifts @ gram, np.eye(d), atol=1e-10)
    np.testing.assert_allclose(q[-1], (features @ weights[-1].T).max(2), atol=1e-10)


def test_a_step_that_no_episode_has_reached_draws_from_the_prior():
    offsets = np.random.default_rng(2).normal(size=(H, 2, 5))
    weights, _ = run_pass(Regressions(DENSE[:0], H, RIDGE), SCORINGS["greedy"], offsets)
    np.testing.assert_allclose(weights, offsets / np.sqrt(RIDGE))


def test_a_state_that_returns_is_listed_once():
    assert fitted("listed").sums.sizes.tolist() == [S] * H


def test_rescaling_equals_having_used_the_scaled_features():
    factors = np.array([1.0, 0.5, 1e-9, 1.0, 0.1])
    rescaled, direct = fitted("listed"), Regressions(DENSE * factors, H, RIDGE)
    rescaled.rescale(factors)
    for episode in EPISODES:
        direct.add_episode(*episode)
    scoring = SCORINGS["bonus that reaches the cap"]
    np.testing.assert_allclose(run_pass(rescaled, scoring)[0], run_pass(direct, scoring)[0], atol=1e-10)
    assert rescaled.state_index(0, DENSE[1] * factors) < S


def test_eigenvalue_bounds_hold_and_stay_close():
    regressions = Regressions(DENSE, H, RIDGE)
    for episode in random_episodes(300):
        regressions.add_episode(*episode)
        least, greatest = regressions.eigenvalue_bounds()
        values = np.linalg.eigvalsh(regressions.sums.gram)
        assert (least <= values[:, 0] + 1e-9).all() and (values[:, -1] <= greatest + 1e-9).all()
        assert (greatest <= 1.051 * values[:, -1]).all()
    assert (least > 0.8 * values[:, 0]).all()


def test_huge_collinear_features_keep_their_widths():
    # Woodbury's update of Λ⁻¹ loses every digit here. With no ridge to speak of, u² is 1/n.
    regressions = Regressions(np.full((1, A, 2), 1e9), H, 1.0)
    for _ in range(100):
        regressions.add_episode(np.array([0, 0, 0, TERMINAL]), np.zeros(H, int), np.full(H, 0.5))
    q = run_pass(regressions, Scoring(1.0, 0.0, 1.0, bonus=1.0))[1]
    np.testing.assert_allclose(q[-1], 0.5 + 0.1, rtol=1e-4)


def test_only_ties_are_broken_at_random():
    actions = greedy_actions(np.tile([1.0, 1.0 - 1e-12, 1.0, 1.0], (3000, 1)), 5)
    np.testing.assert_allclose(np.bincount(actions) / 3000, [1 / 3, 0, 1 / 3, 1 / 3], atol=0.03)
    assert 1 not in actions


def test_statistics_keep_within_a_limit_on_the_process():
    with (
        process_limit(psutil.Process().memory_info().rss + 10**8),
        pytest.raises(InputError, match=r"20 regressions on 800 features needs 0\.2 GB"),
    ):
        Regressions(np.ones((1, 1, 800)), 20, 1.0)


def test_statistics_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(InputError, match=r"1,000,000 regressions on 1,000 features needs .* GB"):
        Regressions(np.ones((1, 1, 1000)), 10**6, 1.0)
