"""What every environment promises."""

import jax
import jax.numpy as jnp
import pytest

import envs_jax


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("name", envs_jax.registered_envs)
def test_types_are_stable_and_match_the_spaces(name):
    env, params = envs_jax.make(name)
    key = jax.random.key(0)
    first = jax.eval_shape(env.reset_env, key, params)
    *second, reward, terminated, _ = jax.eval_shape(env.step_env, key, first[1], jnp.int32(0), params)
    assert jax.tree.leaves(second) == jax.tree.leaves(first)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves((first, second)))
    assert (reward.shape, terminated.shape, terminated.dtype) == ((), (), bool)
    assert first[0].shape == env.observation_space(params).shape
    assert env.action_space(params).n == env.num_actions
    assert (env.name, type(env.version)) == (name, int)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="HIV-v0"):
        envs_jax.make("HIV")
