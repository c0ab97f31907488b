"""A rule that reads the state under a wrapper, whose reset hides an episode's last state."""

import jax.numpy as jnp
import pytest
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import LogWrapper

import csrl_jax as csrl


class Door(environment.Environment):
    """Two steps. Action 1 pays 1 and action 0 nothing. The observation is the time."""

    default_params = environment.EnvParams(2)

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        return jnp.full(1, state.time + 1.0), environment.EnvState(state.time + 1), action * 1.0, False, {}


@pytest.mark.slow
def test_a_truncated_episodes_target_is_masked_by_its_own_last_state():
    def open_before_the_end(time):
        return jnp.full(2, time < 2)

    learner = csrl.DoubleDQN(hidden=(), replay_size=256, warmup=4, batch_size=4, learning_rate=0.05)
    results = [
        csrl.sweep(LogWrapper(Door()), csrl.restrictions(hard=hard), learner=learner, episodes=30, seeds=1)
        for hard in (
            csrl.from_state(lambda state: open_before_the_end(state.env_state.time)),
            lambda obs: open_before_the_end(obs[0]),
        )
    ]
    by_state, by_obs = (r.policy().learner_state.params["Dense_0"]["kernel"] for r in results)
    assert by_obs.any() and jnp.allclose(by_state, by_obs)
