import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import envs_jax
from envs_jax import recommender

SOURCE = Path(__file__).parents[3] / "shared/data/recommender.json"


def reference(history, genre):
    """The expected reward and the chance of leaving, from a list of the last genres, newest first."""
    rho = sum(1 / age for age, shown in enumerate(history, 1) if shown == genre)
    variability = len({*history, genre})
    u = variability / 4
    features = [1, rho, rho**2, rho**3, rho**4, rho**5, u, u**2, u * rho, (u * rho) ** 2]
    return np.dot(recommender.THETA[genre], features), recommender.LEAVE[genre][variability - 1]


def history_of(obs):
    return [genre for genre in recommender.HISTORIES[obs].tolist() if genre >= 0]


@pytest.fixture(scope="module")
def steps():
    """Every state and action, 100 times over, as arrays `[781, 5, 100]`."""
    env, params = envs_jax.make("Recommender-v0")
    index, action, _ = np.indices((781, 5, 100), np.int32).reshape(3, -1)

    def step(key, index, action):
        state = recommender.RecommenderState(time=0, index=index, left=False)
        obs, _, noisy, left, _ = env.step_env(key, state, action, params)
        return obs, env.step_env(key, state, action, params.replace(noise=0.0))[2], noisy, left

    outcomes = jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), len(index)), index, action)
    return [np.reshape(x, (781, 5, 100)) for x in jax.device_get(outcomes)]


def test_every_state_and_action_matches_the_reference(steps):
    obs, rewards, _, _ = steps
    params = recommender.RecommenderParams()
    assert len({tuple(history_of(s)) for s in range(781)}) == 781
    for s, a in np.ndindex(781, 5):
        assert history_of(obs[s, a, 0]) == [a, *history_of(s)][:4]
    expected = np.array([[reference(history_of(s), a) for a in range(5)] for s in range(781)])
    np.testing.assert_allclose(rewards[..., 0], expected[..., 0], atol=2e-5)
    np.testing.assert_allclose(params.expected_rewards, expected[..., 0], atol=2e-5)
    np.testing.assert_allclose(params.leave_probabilities, expected[..., 1], rtol=1e-6)


def test_noise_and_leaving_have_their_distributions(steps):
    _, rewards, noisy, left = steps
    noise = (noisy - rewards) / 0.1
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(noise[left], "norm").pvalue > 1e-3
    groups = (np.arange(5) * 5 + recommender.VARIABILITY - 1).ravel()
    expected = np.ravel(recommender.LEAVE) * np.bincount(groups) * 100
    assert (
        stats.chi2.sf(((np.bincount(groups, left.sum(-1).ravel()) - expected) ** 2 / expected).sum(), 25)
        > 1e-3
    )


def test_an_episode_starts_empty_and_is_truncated_after_500_steps():
    env, params = envs_jax.make("Recommender-v0")
    key, patient = jax.random.key(0), params.replace(leave=np.zeros((5, 5), np.float32))
    obs, state = env.reset(key, params)
    assert history_of(obs) == []
    ends = [env.step(key, state.replace(time=np.int32(time)), 0, patient)[3:5] for time in (498, 499)]
    assert np.array(ends).tolist() == [[False, False], [False, True]]


@pytest.mark.skipif(not SOURCE.exists(), reason="needs the authors' coefficients")
def test_coefficients_are_the_authors():
    source = json.loads(SOURCE.read_text())
    for ours, name in [
        (recommender.THETA, "theta"),
        (recommender.LEAVE, "leave_probability_by_variability_1_to_5"),
    ]:
        np.testing.assert_allclose(
            ours, [source[name][genre] for genre in recommender.GENRES], atol=1e-10, rtol=0
        )
