import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax

ENV, PARAMS = envs_jax.make("HardLinearMDP-v0", dim=5, horizon=4, delta=0.3, seed=1)
VECTORS = np.array([vector[::-1] for vector in itertools.product((-1, 1), repeat=3)])
GAMMA = PARAMS.signs * 0.3 / 3


def transitions(step):
    """`float[2, A, 2]`, from the instance's definition."""
    up = np.stack([0.3 + VECTORS @ GAMMA[step], np.full(8, 0.7)])
    return np.stack([1 - up, up], -1)


def test_the_default_instance_has_the_documented_size():
    env, params = envs_jax.make("HardLinearMDP-v0")
    assert (env.num_actions, params.signs.shape, params.features(0, 0).shape) == (2048, (10, 11), (13,))
    assert not np.array_equal(params.signs, envs_jax.make("HardLinearMDP-v0", seed=1)[1].signs)


def test_rewards_and_transitions_are_linear_in_the_features():
    phi = np.array([jax.vmap(lambda a, s=s: PARAMS.features(s, a))(jnp.arange(8)) for s in (0, 1)])
    np.testing.assert_allclose(phi @ [0, 0, 0, -0.75, 1.75], [[0] * 8, [1] * 8], atol=1e-6)
    for step, gamma in enumerate(GAMMA):
        measures = np.array([[*gamma, 1, 0], [*-gamma, 0, 1]]).T
        np.testing.assert_allclose(phi @ measures, transitions(step), atol=1e-6)


def test_exact_values_match_backward_induction_and_sampled_returns():
    policy = np.array([[3, 0], [6, 1], [1, 2], [4, 4]])
    value, best = np.zeros(2), np.zeros(2)
    for step in reversed(range(4)):
        value = np.arange(2) + transitions(step)[[0, 1], policy[step]] @ value
        best = np.arange(2) + (transitions(step) @ best).max(1)

    def act(obs, step):
        return jnp.asarray(policy)[step, obs]

    assert PARAMS.policy_value(act) == pytest.approx(value[0], abs=1e-6)
    assert PARAMS.optimal_value() == pytest.approx(best[0], abs=1e-6)

    def episode(key):
        def step(state, key):
            _, state, reward, terminated, _ = ENV.step_env(key, state, act(state.index, state.time), PARAMS)
            return state, (reward, terminated)

        return jax.lax.scan(step, ENV.reset_env(key, PARAMS)[1], jax.random.split(key, 4))[1]

    rewards, ends = jax.device_get(jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), 40_000)))
    assert rewards.sum(1).mean() == pytest.approx(value[0], abs=4 * float(rewards.sum(1).std()) / 200)
    assert (ends == [False, False, False, True]).all()


@pytest.mark.parametrize("bad", [{"dim": 2}, {"dim": 40}, {"horizon": 0}, {"delta": 0.6}, {"seed": -1}])
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        envs_jax.make("HardLinearMDP-v0", **bad)
