"""`Cohort.play`, against environments whose episodes are known in advance."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnax.environments import environment, spaces
from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

import csrl_jax as csrl
from tests.toys import Place

pytestmark = pytest.mark.slow


class Counter(gymnasium.Env):
    """Shows its step, pays 1, 2, 3 and so on, and is cut short after `length` steps."""

    observation_space, action_space = gymnasium.spaces.Box(0, 20, (1,)), gymnasium.spaces.Discrete(3)

    def __init__(self, length, taken):
        self.length, self.taken = length, taken

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.taken.append(action)
        self.time += 1
        return np.float32([self.time]), self.time, False, self.time == self.length, {}


class JaxCounter(environment.Environment):
    default_params = environment.EnvParams(3)

    def action_space(self, params):
        return spaces.Discrete(3)

    def reset_env(self, key, params):
        return jnp.zeros(1), Place(0, 0)

    def step_env(self, key, state, action, params):
        return jnp.ones(1) + state.time, Place(state.time + 1, 0), 1.0 + state.time, False, {}


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Plays seven episodes, checks what the journal holds of them, and gives their lengths."""
    path, rules = tmp_path_factory.mktemp("play") / "j", csrl.restrictions(hard=lambda _: jnp.arange(3) > 0)
    learner = csrl.AutoDQN(hidden=(4,), replay_size=64, warmup=8)

    def play(envs):
        before = cohort.episodes
        cohort.play(envs, 7, seed=0)
        log, data = csrl.read_log(path, 3), cohort.result().data
        new, lengths = log.episode >= before, data["length"].values[0, 0, before:]
        assert not cohort.open_episodes
        np.testing.assert_array_equal([log.obs[new, 0], log.next_obs[new, 0] - 1], [log.step[new]] * 2)
        np.testing.assert_allclose(data["episode_return"][0, 0, before:], lengths * (lengths + 1) / 2)
        return lengths.tolist()

    with csrl.Cohort(np.zeros(1), 3, rules, learner=learner, journal=path) as cohort:
        yield play


@pytest.mark.parametrize("other", AutoresetMode)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_mode_whichever_the_next_environment_has(play, mode, other):
    taken = []
    envs = SyncVectorEnv([lambda: Counter(2, taken), lambda: Counter(20, taken)], autoreset_mode=mode)
    SyncVectorEnv([lambda: Counter(1, [])], autoreset_mode=other)  # it overwrites their shared metadata
    lengths = play(envs)
    assert lengths == [2, 20, 2, 2, 2, 2, 2]
    assert len(taken) > sum(lengths) and 0 not in taken  # nor does an environment with nothing left to play


def test_gymnaxs_wrapper(play):
    assert play(GymnaxToVectorGymWrapper(JaxCounter(), 3)) == [3] * 7
