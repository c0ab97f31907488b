"""The lander's interface, randomness and renderer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import envs_jax
from envs_jax import lander
from envs_jax.lander import world
from envs_jax.lander.batching import scalar_kernel
from scripts.compare_lander import Controller

ENV, PARAMS = envs_jax.make("LunarLander-v0")
KEY = jax.random.key(0)


def test_reset_draws_an_independent_uniform_push_and_terrain():
    obs, state = jax.vmap(ENV.reset)(jax.random.split(KEY, 2000))
    pad = world.PAD_HEIGHT
    # Undo the observation's scaling and the terrain's smoothing.
    push_x, push_y = obs[:, 2] * 5 / 4.0428, (obs[:, 3] * 7.5 + 0.2) / 4.0332
    heights = (state.terrain[:, [3, 7]] / 0.33 - 2 * pad) / (world.HEIGHT / 2)
    draws = np.column_stack([(push_x + 1) / 2, (push_y + 1) / 2, heights])
    assert all(stats.kstest(column, "uniform").pvalue > 0.001 for column in draws.T)
    assert abs(np.corrcoef(draws.T) - np.eye(4)).max() < 0.1


@pytest.mark.slow
def test_the_main_engine_scatters_over_its_whole_range():
    _, state = ENV.start(heights=jnp.zeros(7), push=jnp.zeros(2), params=PARAMS)
    idle = ENV.step(KEY, state, 0, PARAMS)[0]
    fired = np.array([ENV.step(key, state, 2, PARAMS)[0] for key in jax.random.split(KEY, 300)])
    impulse = (fired - idle)[:, 3] * 7.5 * world.TOTAL_MASS
    assert stats.kstest(impulse / (13 * world.PIXEL), "uniform", args=(2, 4)).pvalue > 0.001


def test_the_time_limit_truncates_and_resets():
    _, state = ENV.reset(KEY, PARAMS)
    state = state.replace(time=jnp.int32(998))
    _, state, _, terminated, truncated, _ = ENV.step(KEY, state, 0, PARAMS)
    assert not terminated and not truncated
    _, state, _, terminated, truncated, _ = ENV.step(KEY, state, 0, PARAMS)
    assert truncated and not terminated and state.time == 0


@pytest.mark.parametrize(("policy", "last_reward"), [(Controller(), 100), (lambda obs: 0, -100)])
def test_an_episode_ends_at_rest_or_in_a_crash(policy, last_reward):
    obs, state = ENV.reset(KEY, PARAMS)
    for key in jax.random.split(KEY, 1000):
        obs, state, reward, terminated, _, info = ENV.step(key, state, int(policy(np.asarray(obs))), PARAMS)
        if terminated:
            break
    assert reward == last_reward
    assert info["final_observation"][1] < 0.5 < obs[1]


@pytest.mark.usefixtures("form")
def test_scalar_kernel_batches_like_vmap():
    def halvings(x, floor):
        return jax.lax.while_loop(lambda c: c[0] > floor, lambda c: (c[0] / 2, c[1] + 1), (x, jnp.int32(0)))

    def at_once(x, floor):
        count = (x / 2 ** jnp.arange(8) > floor).sum()
        return x / 2**count, count

    kernel = scalar_kernel(
        halvings, shortcut=lambda x, floor: (x > floor, (x, jnp.int32(0))), lockstep=at_once
    )
    nested = jax.vmap(jax.vmap(kernel, (0, None)), (None, 0))
    rest, count = jax.jit(nested)(jnp.array([1.0, 5.0, 16.0]), jnp.array([1.0, 4.0]))
    np.testing.assert_array_equal(count, [[0, 3, 4], [0, 1, 2]])
    np.testing.assert_array_equal(rest, [[1, 0.625, 1], [1, 2.5, 4]])


@pytest.mark.slow
def test_a_batch_resets_only_the_episodes_that_end():
    keys, times = jax.random.split(KEY, 5), jnp.array([999, 0, 999, 999, 5])
    state = jax.vmap(ENV.reset)(keys)[1].replace(time=times)
    obs, after, *_, info = jax.jit(jax.vmap(ENV.step, (0, 0, None, None)))(keys, state, 2, PARAMS)
    np.testing.assert_array_equal(after.time, [0, 1, 0, 0, 6])
    np.testing.assert_array_equal((obs != info["final_observation"]).any(axis=1), times == 999)
    for i, key in enumerate(keys):
        alone = ENV.step(key, jax.tree.map(lambda leaf, i=i: leaf[i], state), 2, PARAMS)
        np.testing.assert_allclose(obs[i], alone[0], atol=1e-5)
        np.testing.assert_allclose(after.terrain[i], alone[1].terrain, atol=1e-5)


def test_bad_gravity_is_refused():
    with pytest.raises(ValueError, match="between -12 and 0"):
        lander.make(gravity=10)


def test_the_gif_shows_the_craft_coming_down(tmp_path):
    path = tmp_path / "fall.gif"
    assert lander.save_gif(path, lambda obs: 0, KEY) < -50
    with Image.open(path) as gif:
        rows = []
        for frame in (0, gif.n_frames - 1):
            gif.seek(frame)
            red, _, blue = np.moveaxis(np.asarray(gif.convert("RGB"), int), -1, 0)
            rows.append(np.nonzero(blue - red > 60)[0].mean())
        assert gif.size == (600, 400) and gif.n_frames > 20
    assert rows[0] < 30 and rows[1] > 180


def test_the_gif_refuses_an_unknown_action(tmp_path):
    with pytest.raises(ValueError, match="action 4"):
        lander.save_gif(tmp_path / "bad.gif", lambda obs: 4, KEY)
