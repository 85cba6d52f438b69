"""Each kernel against a slow, dense transcription of its formula."""

import math
from decimal import Decimal, localcontext

import gymnasium as gym
import numpy as np
import pytest
from scipy import optimize, special, stats

from sb3_lmc import BPIUCBVI, BPIUCRL, RFUCRL, UCBVI, RFExpress
from sb3_lmc.confidence import thresholds
from sb3_lmc.confidence.balls import largest_mean, largest_mean_given_leak
from sb3_lmc.tabular import regret_backups
from sb3_lmc.tabular.counts import Counts
from sb3_lmc.tabular.draws import binomial

H, S, A, DELTA = 4, 3, 2, 0.05
LOW, HIGH = -1.0, 3.0
ZERO = -LOW / (HIGH - LOW)
PLAIN = {"fixed_start": True, "terminates": False, "outcome_rewards": False, "stationary": False}
GENERAL = {"fixed_start": False, "terminates": True, "outcome_rewards": True, "stationary": False}
CASES = [PLAIN, GENERAL, {**GENERAL, "stationary": True}]


class Data:
    """Made-up counts of every size, dense over (layer, state, action, outcome), and an agent that holds them."""

    def __init__(self, agent, facts, seed, **settings):
        random = np.random.default_rng(seed)
        self.facts, self.layers = facts, 2 if facts["stationary"] else H
        self.K, self.depth = S * (1 + facts["terminates"]), H + (not facts["fixed_start"])
        rows = (self.layers, S, A)
        sizes = 10 ** random.uniform(5 if seed % 2 else 0, 9, (*rows, 1))
        self.n = (sizes * random.random((*rows, self.K)) * (random.random((*rows, self.K)) < 0.7)).astype(int)
        self.n[-1, 0, 0] = 0
        self.r = random.random((*rows, self.K if facts["outcome_rewards"] else 1)) + np.zeros(self.K)
        self.starts = np.array([10**7, 0, 0 if facts["fixed_start"] else 3 * 10**6])

        env = gym.make("sb3_lmc/RandomMDP-v0", n_states=S, n_actions=A, horizon=H)
        self.model = agent(
            "TabularPolicy", env, delta=DELTA, reward_range=(LOW, HIGH), read_model=False, **facts, **settings
        )
        self.fill(self.model._counts, 0 if self.model._reward_free else 1)
        self.model.learn(0)

    def fill(self, counts, paid):
        row, outcome = np.divmod(np.arange(self.n.size), self.K)
        counts.add(row, outcome % S, outcome >= S, paid * (LOW + (HIGH - LOW) * self.r.ravel()), self.n.ravel())
        counts.starts += self.starts

    def rows(self, h):
        """Each (state, action) of step h, with its n, p̂ and rewards."""
        layer = int(h == H - 1) if self.facts["stationary"] else h
        for s, a in np.ndindex(S, A):
            n = self.n[layer, s, a].sum()
            yield s, a, n, self.n[layer, s, a] / max(n, 1), self.r[layer, s, a]

    def after(self, values, ended):
        return np.append(values, [ended] * (self.K - S))

    def beta(self, name, factor, n, p):
        """The threshold `name` as published, whose union bound has `factor`, or else the mixture."""
        rows, dummy = self.layers * S * A, not self.facts["fixed_start"]
        if name == "mixture":
            return mixture(n, np.count_nonzero(p), self.K, math.log((rows + dummy) / DELTA))
        union = math.log(factor * (rows + dummy * S * A) / DELTA)
        if name == "menard":
            return union + self.K * math.log(8 * math.e * (n + 1))
        return union + (self.K - 1) * math.log(math.e * (1 + n / (self.K - 1)))


def mixture(n, k, K, log_union):
    regret = math.log(special.poch(n + 0.5, (k - 1) / 2)) - math.lgamma(k / 2) + math.lgamma(0.5)
    return log_union + math.log(k * (k + 1) * math.comb(K, k)) + regret


def variance(p, f):
    return p @ (f - p @ f) ** 2


def dual(q, f, c):
    seen = q > 0

    def bound(t):
        nu = f.max() + math.exp(t)
        return nu - math.exp(q[seen] @ np.log(nu - f[seen]) - c)

    return optimize.minimize_scalar(bound, bounds=(-30, 14), options={"xatol": 1e-9}).fun


def assert_greedy(table, q):
    np.testing.assert_allclose(np.take_along_axis(q, table[..., None], -1)[..., 0], q.max(-1), atol=1e-6)


every_case = pytest.mark.parametrize(("facts", "seed"), [(facts, seed) for facts in CASES for seed in range(4)])
both_thresholds = pytest.mark.parametrize("threshold", ["paper", "mixture"])


@every_case
@both_thresholds
def test_bpi_ucbvi(facts, seed, threshold):
    data = Data(BPIUCBVI, facts, seed, threshold=threshold)
    table, cap = data.model.policy.table, data.depth

    def terms(n, p, f):
        star = math.log(3 * S * A * cap / DELTA) + math.log(8 * math.e * (n + 1))
        union = math.log(3 * S * A * (data.layers + cap - H) / DELTA)
        beta = data.beta("menard", 3, n, p) if threshold == "paper" else mixture(n, (p > 0).sum(), data.K, union)
        return math.sqrt(variance(p, f) * star / n), cap**2 * max(beta, star) / n

    up, lo, gaps = np.zeros((3, H + 1, S, A))
    for h in reversed(range(H)):
        v_up, v_lo = (data.after(q[h + 1].max(1), ZERO * (H - 1 - h)) for q in (up, lo))
        gap = data.after(gaps[h + 1, range(S), table[min(h + 1, H - 1)]], 0)
        up[h] = gaps[h] = cap
        for s, a, n, p, r in data.rows(h):
            if n:
                root, linear = terms(n, p, r + v_up)
                bonus = 3 * root + 14 * linear + p @ (v_up - v_lo) / cap
                up[h, s, a], lo[h, s, a] = min(cap, p @ (r + v_up) + bonus), max(0, p @ (r + v_lo) - bonus)
                gaps[h, s, a] = min(cap, 6 * root + 36 * linear + (1 + 3 / cap) * p @ gap)
    p = data.starts / data.starts.sum()
    bound = p @ gaps[0, range(S), table[0]]
    if cap > H:
        root, linear = terms(data.starts.sum(), p, up[0].max(1))
        bound = 6 * root + 36 * linear + (1 + 3 / cap) * bound

    shift = LOW * np.arange(H, 0, -1)[:, None, None]
    shown = np.minimum(4 * up[:H] + shift, HIGH * np.arange(H, 0, -1)[:, None, None])
    np.testing.assert_allclose(data.model.q_bounds(), [4 * lo[:H] + shift, shown], atol=1e-6)
    assert_greedy(table, up[:H])
    assert data.model.certificate.bound == pytest.approx(4 * min(bound, H), abs=1e-6)


@every_case
@both_thresholds
def test_bpi_ucrl(facts, seed, threshold):
    data = Data(BPIUCRL, facts, seed, threshold=threshold)

    def radius(n, p):
        return data.beta(*(("kaufmann", 2) if threshold == "paper" else ("mixture", None)), n, p) / n

    up, lo = np.zeros((2, H + 1, S, A))
    for h in reversed(range(H)):
        v_up, v_lo = (data.after(q[h + 1].max(1), ZERO * (H - 1 - h)) for q in (up, lo))
        up[h], lo[h] = 1 + v_up.max(), v_lo.min()
        for s, a, n, p, r in data.rows(h):
            if n:
                most, least = (1, 0) if facts["outcome_rewards"] else (r, r)
                up[h, s, a] = dual(p, np.where(p > 0, r + v_up, most + v_up.max()), radius(n, p))
                lo[h, s, a] = -dual(p, -np.where(p > 0, r + v_lo, least + v_lo.min()), radius(n, p))
    p, gap = data.starts / data.starts.sum(), up[0].max(1) - lo[0].max(1)
    bound = gap[0] if facts["fixed_start"] else dual(p, gap, radius(data.starts.sum(), p))

    shift = LOW * np.arange(H, 0, -1)[:, None, None]
    np.testing.assert_allclose(data.model.q_bounds(), [4 * lo[:H] + shift, 4 * up[:H] + shift], atol=1e-5)
    assert_greedy(data.model.policy.table, lo[:H])
    assert_greedy(data.model.policy.exploring_table, up[:H])
    assert data.model.certificate.bound == pytest.approx(4 * bound, abs=1e-5)


@every_case
@both_thresholds
@pytest.mark.parametrize("agent", [RFExpress, RFUCRL])
def test_reward_free(facts, seed, threshold, agent):
    data = Data(agent, facts, seed, threshold=threshold)
    paper = ("menard", 3) if agent is RFExpress else ("kaufmann", 2)

    def backup(spread, n, p, after):
        rate = data.beta(*(paper if threshold == "paper" else ("mixture", None)), n, p) / n if n else math.inf
        if agent is RFExpress:
            return min(data.depth, 15 * data.depth**2 * rate + (1 + 1 / data.depth) * p @ after)
        return spread and min(spread, spread * math.sqrt(2 * rate if threshold == "paper" else rate / 2) + p @ after)

    errors = np.zeros((H + 1, S, A))
    for h in reversed(range(H)):
        for s, a, n, p, _ in data.rows(h):
            errors[h, s, a] = backup(H - 1 - h + facts["outcome_rewards"], n, p, data.after(errors[h + 1].max(1), 0))
    error = errors[0, 0].max()
    if not facts["fixed_start"]:
        error = backup(H, data.starts.sum(), data.starts / data.starts.sum(), errors[0].max(1))
    bound = 2 * (3 * math.e * math.sqrt(error) + error) if agent is RFExpress else 2 * error

    np.testing.assert_allclose(data.model._tables["errors"], errors[:H].max(2), atol=1e-7)
    assert_greedy(data.model.policy.table, errors[:H])
    assert data.model.certificate.bound == pytest.approx(min(bound, H), abs=1e-6)


@every_case
@pytest.mark.parametrize("bonus", ["hoeffding", "bernstein"])
def test_ucbvi(facts, seed, bonus):
    data = Data(UCBVI, facts, seed, bonus=bonus, planned_timesteps=1000)
    log = math.log(5 * S * A * 1000 / DELTA)
    q, plain = np.zeros((2, H + 1, S, A))
    doubt = np.zeros(S)
    for h in reversed(range(H)):
        values, plain_values = (data.after(table[h + 1].max(1), ZERO * (H - 1 - h)) for table in (q, plain))
        q[h], visits = H, np.zeros(S)
        for s, a, n, p, r in data.rows(h):
            visits[s] += n
            if n:
                b = math.sqrt(8 * log * variance(p, r + values) / n) + 14 * H * log / (3 * n)
                b += math.sqrt(8 / n * p @ data.after(doubt, 0))
                q[h, s, a] = min(H, p @ (r + values) + (b if bonus == "bernstein" else 7 * H * log / math.sqrt(n)))
                plain[h, s, a] = p @ (r + plain_values)
        doubt = np.minimum(1e4 * H**3 * S**2 * A * log**2 / np.maximum(visits, 1e-9), H**2)
    np.testing.assert_allclose(data.model._tables["upper"], q[:H], atol=1e-7)
    assert_greedy(data.model.policy.exploring_table, q[:H])
    assert_greedy(data.model.policy.table, plain[:H])
    # More doubt never raises Q again.
    data.model._tables["upper"] -= 0.01
    data.model._plan()
    assert (data.model._tables["upper"] <= q[:H] - 0.01 + 1e-7).all()


@every_case
def test_euler(facts, seed):
    data, log = Data(UCBVI, facts, seed), 9.0
    counts, table = Counts(H, S, A, facts["stationary"]), np.zeros((H, S), int)
    data.fill(counts, 0)
    found = regret_backups.euler(counts.rows, counts.entries, counts.bases, A, 2, 1, log, 1.0, table)
    values = np.zeros((H + 1, S, 2))
    for h in reversed(range(H)):
        up, lo = np.full((S, A), float(H - h)), np.zeros((S, A))
        v_up, v_lo = (data.after(values[h + 1, :, side], 0) for side in range(2))
        for s, a, n, p, _ in data.rows(h):
            if n:
                rest = H * log / (3 * max(1, n - 1)) + (4 * H * log / 3 + H * math.sqrt(2 * log)) / n
                rest += math.sqrt(2 * log) * math.sqrt(p @ (v_up - v_lo) ** 2) / math.sqrt(n)
                reward = (h, s) == (2, 1)
                up[s, a] = min(H - h, reward + p @ v_up + math.sqrt(2 * log * variance(p, v_up) / n) + rest)
                lo[s, a] = max(0, reward + p @ v_lo - math.sqrt(2 * log * variance(p, v_lo) / n) - rest)
        assert_greedy(table[h], up)
        values[h] = np.stack([up.max(1), lo[range(S), table[h]]], 1)
    np.testing.assert_allclose(found, values[:H], atol=1e-7)


@pytest.mark.parametrize("agent", [BPIUCBVI, RFExpress, RFUCRL, UCBVI])
def test_ties_at_the_cap_lead_to_what_is_untried(agent):
    model = agent("TabularPolicy", gym.make("sb3_lmc/DeepSea-v0", size=8), simulate=True, seed=0).learn(8 * 80)
    assert np.count_nonzero(model.counts) == 8 * 9


@pytest.mark.parametrize("seed", range(10))
def test_the_kl_ball_against_the_primal_problem(seed):
    random = np.random.default_rng(seed)
    q, f, c = np.append(random.dirichlet([1, 1, 1]), 0), random.normal(size=4), 10 ** random.uniform(-3, 0.3)
    constraints = [
        {"type": "eq", "fun": lambda p: p.sum() - 1},
        {"type": "ineq", "fun": lambda p: c - special.rel_entr(q, p).sum()},
    ]
    primal = optimize.minimize(lambda p: -p @ f, q, bounds=[(1e-12, 1)] * 4, constraints=constraints, tol=1e-12)
    assert largest_mean(q, f, 3, f[3], c) == pytest.approx(-primal.fun, abs=1e-5)


@pytest.mark.parametrize("c", [1e-10, 1e-14, 1e-18])
def test_a_tiny_kl_ball_keeps_its_digits(c):
    q, f = np.array([0.2, 0.8]), np.array([100.0, 101.0])
    assert largest_mean(q, f, 2, 200.0, c) - 100.8 == pytest.approx(0.4 * math.sqrt(2 * c), rel=1e-3)


def exact_dual(q, f, unseen, c):
    """The dual's minimum, by bisection on its slope in 45 digits."""
    with localcontext(prec=45):
        q, top, c = [Decimal(x) / sum(map(Decimal, q)) for x in q], Decimal(max(*f, unseen)), Decimal(c)
        low, high = Decimal(-70), Decimal(30)
        for _ in range(30):
            margin = ((low + high) / 2).exp()
            distances = [top - Decimal(x) + margin for x in f]
            kept = (sum(p * x.ln() for p, x in zip(q, distances, strict=True)) - c).exp()
            falling = kept * sum(p / x for p, x in zip(q, distances, strict=True)) > 1
            low, high = ((low + high) / 2, high) if falling else (low, (low + high) / 2)
        return float(top + margin - kept)


def test_the_kl_shortcuts_are_never_below_the_maximum_and_barely_above_it():
    random = np.random.default_rng(0)
    for case in range(90):
        size, c = random.integers(2, 5), 10 ** random.uniform(*[(-18, -4), (-4, 1.5)][case % 2])
        q, f = random.dirichlet(np.full(size, 0.4)), 30 + random.normal(size=size)
        unseen = [-math.inf, f.max(), f.max() + 10 ** random.uniform(-6, 1)][case % 3]
        exact = exact_dual(q, f, unseen, c)
        excess = largest_mean_given_leak(q, f, size, unseen, c, -math.expm1(-c)) - exact
        assert -1e-13 < excess < 1e-13 + 1e-5 * (exact - q @ f)


def test_the_mixture_threshold_holds_at_all_times_and_a_quarter_of_it_does_not():
    p, steps = np.array([0.5, 0.3, 0.19, 0.01, 0]), np.arange(1, 501)
    counts = np.random.default_rng(0).multinomial(1, p, (1000, 500)).cumsum(axis=1)
    evidence = special.rel_entr(counts, steps[:, None] * p).sum(axis=2)
    betas = np.array(
        [
            [n * thresholds.rates(thresholds.MIXTURE, 5, math.log(5), -math.inf, float(n), k)[0] for n in steps]
            for k in range(1, 5)
        ]
    )
    beta = betas[np.count_nonzero(counts, axis=2) - 1, steps - 1]
    assert (evidence > beta).any(axis=1).mean() <= 0.2 < (evidence > beta / 4).any(axis=1).mean()


@pytest.mark.parametrize("n", [1e7, 1.1e7, 1e18])
def test_the_mixture_threshold_survives_huge_counts(n):
    rate = thresholds.rates(thresholds.MIXTURE, 12, 3.0, -math.inf, n, 5)[0]
    assert rate * n == pytest.approx(mixture(n, 5, 12, 3.0), abs=1e-6)


@pytest.mark.parametrize(
    ("n", "p"), [(1, 0.3), (7, 0.9), (45, 0.5), (1000, 0.03), (10**6, 0.7), (10**15, 3e-15), (2**62 - 1, 0.35)]
)
def test_binomial_draws_of_any_size(n, p):
    words = np.random.default_rng(0).bit_generator.random_raw(4)
    draws = np.array([binomial(words, n, p) for _ in range(20_000)])
    if n * p > 1e9:
        assert stats.kstest((draws - int(n * p)) / math.sqrt(n * p * (1 - p)), "norm").pvalue > 1e-3
        assert (draws % 2).mean() == pytest.approx(0.5, abs=0.02)
    else:
        # Spreading each draw over its own probability mass gives a uniform number.
        jitter = np.random.default_rng(1).random(len(draws)) * stats.binom.pmf(draws, n, p)
        assert stats.kstest(stats.binom.cdf(draws - 1, n, p) + jitter, "uniform").pvalue > 1e-3


def test_simulating_and_stepping_give_the_same_distribution_of_counts():
    env = gym.make(
        "sb3_lmc/RandomMDP-v0",
        **{"n_states": 3, "n_actions": 2, "horizon": 3, "stationary": False, "mdp_seed": 1},
        **{"termination": 0.2, "random_start": True, "reward_noise": True},
    )
    samples = []
    for simulate in (False, True):
        runs = []
        model = BPIUCRL("TabularPolicy", env, reward_noise=True, replan_growth=1, simulate=simulate, seed=0)
        for _ in range(300):
            model._setup_agent()
            # Batches of 1, 1, 2, ..., 32 episodes, each under a policy that depends on those before it.
            model.learn(10**6, lambda *_, model=model: model.episodes < 64, log_interval=None)
            seen = model._counts.table()
            cells = ((seen["row"] * 3 + seen["state"]) * 2 + seen["terminated"]) * 2 + seen["reward"].astype(int)
            runs.append(np.concatenate([np.bincount(cells, seen["count"], 216), model._counts.starts]))
        samples.append(np.array(runs))
    varying = np.concatenate(samples).std(axis=0) > 0
    stepped, simulated = (sample[:, varying] for sample in samples)
    assert varying.sum() > 60
    for test in (stats.ttest_ind, stats.levene):
        assert test(stepped, simulated, axis=0).pvalue.min() > 0.01 / varying.sum()
