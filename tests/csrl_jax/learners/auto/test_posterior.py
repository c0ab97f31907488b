"""The Bayesian linear model against dense NumPy, and what it does for a learner."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import csrl_jax as csrl
from csrl_jax.learners import Shapes, Transition
from csrl_jax.learners.auto import chances, fitting
from csrl_jax.learners.auto.regression import Coefficients, Factors
from envs_jax import messages
from scripts.reproduction import noisy

A, F, U, N = 3, 4, 6, 300
GROUPS = np.r_[np.zeros(U, int), np.ones(A * F, int)]


def regression():
    """Rows, the same as one dense design, and targets."""
    rng = np.random.default_rng(0)
    rows, action = rng.normal(size=(N, U)), np.eye(A)[rng.integers(A, size=N)]
    design = np.hstack([rows, (action[..., None] * rows[:, None, :F]).reshape(N, -1)])
    y = design @ rng.normal(0, np.where(GROUPS, 0.5, 2)) + rng.normal(size=N)
    return np.einsum("na,nu,nv->auv", action, rows, rows), (action.T * y) @ rows, design, y


def test_the_posterior_is_that_of_the_dense_regression():
    (grams, moments, design, y), variances = (
        regression(),
        np.random.default_rng(1).uniform(0.01, 1, U + A * F),
    )
    covariance = np.linalg.inv(design.T @ design + np.diag(1 / variances + 1e-4 * (design**2).sum(0)))

    @jax.jit
    def solve(grams):
        factors = Factors.of(grams, Coefficients(variances[:U], variances[U:].reshape(A, F)))
        return factors.mean(moments).flat(), jax.vmap(Coefficients.flat)(factors.deviations(20_000))

    mean, draws = solve(np.float32(grams))
    np.testing.assert_allclose(mean, covariance @ design.T @ y, atol=2e-4)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.03 * covariance.max())


def test_the_priors_settle_near_the_maximum_of_the_evidence():
    grams, moments, design, y = regression()

    def surprise(logs):
        noise, *ratios = np.exp(logs)
        spread = noise * (np.eye(N) + design * np.take(ratios, GROUPS) @ design.T)
        return -stats.multivariate_normal.logpdf(
            y, cov=stats.Covariance.from_cholesky(np.linalg.cholesky(spread))
        )

    def update(ratios, _):
        factors = Factors.of(
            np.float32(grams), Coefficients(jnp.full(U, ratios[0]), jnp.full((A, F), ratios[1]))
        )
        mean = factors.mean(moments)
        noise, ratios = factors.evidence(mean, ((y - design @ mean.flat()) ** 2).sum(), N, GROUPS)
        return ratios, jnp.append(noise, ratios)

    found = jax.lax.scan(update, jnp.full(2, 0.02), length=20)[1][-1]
    np.testing.assert_allclose(found, np.exp(optimize.minimize(surprise, np.zeros(3)).x), rtol=0.15)


@pytest.mark.parametrize("most", [2000, 512], ids=["all rows", "thinned"])
def test_value_iteration_finds_a_small_problems_values_in_a_ring_that_has_gone_round(most, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_ROWS", most)
    rng, states, size = np.random.default_rng(0), 5, 2600
    moves, pay = rng.integers(states, size=(states, A)), rng.normal(size=(states, A))
    legal, q = np.arange(A) != pay.argmax(1)[:, None], pay
    for _ in range(60):
        q = pay + 0.6 * np.where(legal, q, -np.inf).max(1)[moves]
    s, a, no = rng.integers(states, size=size), rng.integers(A, size=size), np.zeros(size, bool)
    reward = np.where(np.arange(size) < 600, -9, pay[s, a] + 0.05 * rng.normal(size=size))
    seen, later = np.eye(states, dtype=np.float32), moves[s, a]
    rows = Transition(0 * s, seen[s], a, reward, seen[later], no, ~no, ~no[:, None], legal[later, None])
    learner, key = csrl.AutoDQN(hidden=(2,), replay_size=2000), jax.random.key(0)
    shapes = Shapes(jax.ShapeDtypeStruct((states,), jnp.float32), A, 1, None)
    memory = learner.memory(shapes)

    @jax.jit
    def fitted(rows):
        held = memory.sample(key, memory.add_all(memory.init(), rows, ~no), jnp.ones(1, bool)).held
        linear = fitting.refit.__wrapped__(learner.init(key, shapes, True).posterior.fit, held, 0.6).linear
        return linear.values(linear.features(seen), jnp.zeros((states, 0, A)))

    found = np.asarray(fitted(rows._replace(allowed=np.ones((size, 1, A), bool), gap=1 + 0 * s)))
    np.testing.assert_allclose(found[:, 0], q, atol=0.06)
    assert np.sqrt((found[:, 1:] ** 2).mean()) == pytest.approx(0.05 / (2000 / q.size) ** 0.5, rel=0.4)


def test_two_actions_are_drawn_as_by_thompson_sampling_at_the_tempered_spread():
    deviations = np.float32([[5, 5.5], [-3, -3.5]])
    for gap in (0.0, 0.1, 0.4):
        odds = chances.sampled(np.float32([gap, 0]), deviations, jnp.int32(0))
        assert jax.nn.softmax(odds)[1] == pytest.approx(stats.norm.cdf(-gap, 0, 0.4 * 0.5), abs=1e-3)


def anchored(lead, practice, network=None, bonus=1.0):
    """The chance of leaving the safe action. The posterior's spread is 1, or 10 without the log."""
    deviations = np.repeat(np.float32([[0, 1], [0, 10]]), 16, axis=0)
    values = np.float32([[0, lead], [0, lead if network is None else network]])
    given = {"safe": np.float32([1, 0]), "practice": np.float32([1 - practice, practice]), "bonus": bonus}
    return jax.nn.softmax(chances.anchored(values=values, deviations=deviations, **given))[1]


def test_after_a_log_it_leaves_the_safe_action_on_evidence_and_not_before():
    assert anchored(0.5, 0.5) < 0.1 and anchored(2, 0.5) > 0.8
    assert anchored(10, 0.0) < 0.001 and anchored(45, 0.0) > 0.9
    assert anchored(2, 0.5, network=-1) < 0.1 and anchored(0, 0.5, network=100) < 0.1
    assert anchored(2, 0.5, bonus=2.9) < 0.01


@pytest.mark.slow
def test_a_rule_that_is_exactly_wrong_teaches_u_and_its_exported_policy(tmp_path):
    """The best action is a function that the model's own features cannot follow."""

    def wrong(obs):
        return (jnp.arange(2) == 0) == (jnp.sin(40 * obs[0]) > 0)

    cohort = csrl.Cohort(np.zeros(2), 2, csrl.restrictions(wrong=wrong), learner=csrl.AutoDQN(hidden=(4,)))
    rng = np.random.default_rng(0)
    for ids in np.arange(600).reshape(6, -1):
        x = rng.normal(size=(len(ids), 2))
        cohort.observe(
            None, rng.normal(cohort.act(x, episode=ids) == (np.sin(40 * x[:, 0]) > 0)), True, episode=ids
        )
    cohort.policy("U").save(tmp_path / "policy.npz")
    chosen = jax.vmap(csrl.load_policy(tmp_path / "policy.npz").decide)(x)[0]
    assert np.mean(chosen == (np.sin(40 * x[:, 0]) > 0)) > 0.95


def test_a_rule_that_reads_the_hidden_state_is_no_evidence():
    rules = csrl.restrictions(open=lambda obs: obs > 0, hidden=csrl.from_state(lambda state: state.x > 0))
    assert rules.evidence == (1,)


@pytest.mark.slow
def test_it_learns_effects_that_are_smaller_than_the_noise():
    env, params = messages.make("offers")
    result = csrl.sweep(
        env,
        learner=csrl.AutoDQN(hidden=(16,), replay_size=2000),
        methods=["auto"],
        episodes=2000,
        seeds=2,
        progress=False,
    )
    x = np.random.default_rng(0).normal(size=(2000, 8)) * (np.arange(8) > 0)
    means = np.asarray(jax.vmap(params.mean_rewards)(x))
    for seed in range(2):
        earned = means[np.arange(len(x)), jax.vmap(result.policy(seed=seed).decide)(x)[0]]
        assert means.max(1).mean() - earned.mean() < 0.3 * (means.max(1).mean() - means.mean())


@pytest.mark.slow
def test_it_finds_the_treasure_that_random_actions_find_once_in_a_thousand_episodes():
    env, _ = gymnax.make("DeepSea-bsuite", size=10)
    result = csrl.sweep(
        env,
        learner=csrl.AutoDQN(hidden=(8,), replay_size=3000),
        methods=["auto"],
        episodes=300,
        seeds=2,
        progress=False,
    )
    assert (result.curves()[0, :, -50:].mean("episode") > 0.7).all()


def test_the_noisy_tasks_have_their_stated_values_and_rules():
    """By hand: the mean of action 2 in Offers is 0.6 P(x > 0.5) - 0.15, and fatigue nears 0.2 / 0.3."""
    x = np.random.default_rng(0).normal(size=(100_000, 8)) * (np.arange(8) > 0)
    env, params, good, bad = noisy.problem("offers")
    means = np.asarray(jax.vmap(params.mean_rewards)(x))
    np.testing.assert_allclose(means.mean(0), [0, 0.1, 0.6 * stats.norm.sf(0.5) - 0.15], atol=0.01)
    assert means.max(1).mean() == pytest.approx(0.291, abs=0.003)
    masks = [
        jax.vmap(lambda obs, rules=rules: rules.at_observation(obs, 3)[1])(x[:50]) for rules in (good, bad)
    ]
    assert (masks[0] != masks[1]).all() and (masks[0].sum(1) == 1).all()
    env, params = messages.make("nudges")
    state = env.reset_env(jax.random.key(0), params)[1]
    _, seen = jax.lax.scan(
        lambda x, key: env.step_env(key, x, 2, params)[1::-1], state, jax.random.split(jax.random.key(1), 20)
    )
    np.testing.assert_allclose(seen[:, 0], (1 - 0.7 ** np.arange(1, 21)) * 2 / 3, rtol=1e-5)
