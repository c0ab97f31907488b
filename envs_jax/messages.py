"""Which message to send, where the effects are smaller than the noise and differ between people.

There are 8 measurements and 3 actions, of which the first sends nothing. x0 is fatigue: it starts at 0, and
becomes 0.7 of itself, plus 0.2 after a message. The others are standard normal, and keep 0.8 of themselves.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

_SIZE, _KEPT = 8, 0.8
_TASKS: dict[str, dict[str, Any]] = {
    "offers": {"max_steps_in_episode": 1, "base": 0.8, "first": (0.1, 0.4), "second": (-0.15, 0.15, 0.5)},
    "nudges": {"max_steps_in_episode": 20, "base": 0.5, "first": (0.5, 0.3), "second": (0.3, 0.0, 0.3)},
}


@struct.dataclass
class MessagesState(environment.EnvState):
    """`x: float[8]` is the observation."""

    x: jax.Array


@struct.dataclass(kw_only=True)
class MessagesParams(environment.EnvParams):
    """With no message, the mean reward is `base * x3 - x0`.

    Attributes:
        first: `(a, b)`, where action 1 adds `a + b * x1`.
        second: `(a, b, c)`, where action 2 adds `a + b * x1`, and 0.6 more if `x2 > c`.
        noise: the standard deviation of the reward.
    """

    base: float
    first: tuple[float, float]
    second: tuple[float, float, float]
    noise: float = 1.0

    def mean_rewards(self, x: jax.Array) -> jax.Array:
        """`float[3]`."""
        first = self.first[0] + self.first[1] * x[1]
        second = self.second[0] + self.second[1] * x[1] + 0.6 * (x[2] > self.second[2])
        return self.base * x[3] - x[0] + jnp.stack([0.0, first, second])


class Messages(environment.Environment[MessagesState, MessagesParams]):
    """An episode is one person. Its step limit is a truncation, unless it is 1."""

    version = 0
    any_key = True

    def __init__(self, params: MessagesParams):
        self._params = params

    def step_env(
        self, key: jax.Array, state: MessagesState, action: int | float | jax.Array, params: MessagesParams
    ) -> tuple[jax.Array, MessagesState, jax.Array, jax.Array, dict[str, jax.Array]]:
        noise = jax.random.normal(key, (_SIZE,), jnp.float32)
        reward = params.mean_rewards(state.x)[action] + params.noise * noise[0]
        drifted = _KEPT * state.x + (1 - _KEPT**2) ** 0.5 * noise
        x = jnp.where(np.arange(_SIZE) == 0, 0.7 * state.x[0] + jnp.where(action > 0, 0.2, 0.0), drifted)
        after = MessagesState(time=state.time + 1, x=x.astype(jnp.float32))
        return after.x, after, reward, self.is_terminated(after, params), {}

    def reset_env(self, key: jax.Array, params: MessagesParams) -> tuple[jax.Array, MessagesState]:
        x = jax.random.normal(key, (_SIZE,), jnp.float32) * (np.arange(_SIZE) > 0)
        return x, MessagesState(time=jnp.int32(0), x=x)

    def get_obs(
        self, state: MessagesState, params: MessagesParams | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        return state.x

    def is_terminated(self, state: MessagesState, params: MessagesParams) -> jax.Array:
        return jnp.asarray((params.max_steps_in_episode == 1) & (state.time > 0))

    @property
    def default_params(self) -> MessagesParams:
        return self._params

    @property
    def name(self) -> str:
        return "Messages-v0"

    @property
    def num_actions(self) -> int:
        return 3

    def action_space(self, params: MessagesParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(3)

    def observation_space(self, params: MessagesParams | None = None) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (_SIZE,), jnp.float32)

    def state_space(self, params: MessagesParams) -> spaces.Dict:
        time = spaces.Discrete(params.max_steps_in_episode + 1)
        return spaces.Dict({"time": time, "x": self.observation_space()})


def make(task: str = "nudges") -> tuple[Messages, MessagesParams]:
    """Return `(env, params)` for `"offers"`, with one decision per person, or `"nudges"`, with 20."""
    if task not in _TASKS:
        raise ValueError(f"task must be one of {', '.join(_TASKS)}, not {task!r}.")
    params = MessagesParams(**_TASKS[task])
    return Messages(params), params
