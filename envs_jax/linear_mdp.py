"""A linear MDP that is hard to learn, after Zhou, Gu and Szepesvari (2021). The constants are ours."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax.typing import ArrayLike

MAX_DIM = 20
"""There are `2 ** (dim - 2)` actions, and planners list them all."""


@struct.dataclass
class LinearMDPState(environment.EnvState):
    """`index` is 0 or 1, and the observation."""

    index: jax.Array


@struct.dataclass(kw_only=True)
class LinearMDPParams(environment.EnvParams):
    """One instance. `max_steps_in_episode` is its horizon H.

    Attributes:
        delta: the chance of leaving state 1, and of leaving state 0 under an average action.
        signs: `float[H, d - 2]`, each +1 or -1: the best action at each step.
    """

    delta: float
    signs: Any

    def vector(self, action: ArrayLike) -> jax.Array:
        """The action as `float[d - 2]`: entry i is +1 where bit i of its number is set, else -1."""
        return jnp.where((action >> jnp.arange(self.signs.shape[1])) & 1, 1.0, -1.0)

    def features(self, obs: ArrayLike, action: ArrayLike) -> jax.Array:
        """`phi(obs, action)`, `float[d]`, in which the reward and the transitions are linear."""
        in_zero = jnp.concatenate([-self.vector(action), jnp.array([1 - self.delta, self.delta])])
        in_one = jnp.concatenate([jnp.zeros(self.signs.shape[1]), jnp.array([self.delta, 1 - self.delta])])
        return jnp.where(obs == 0, in_zero, in_one)

    def chance_of_rising(self, step: ArrayLike, action: ArrayLike) -> jax.Array:
        """`P(1 | 0, action)` at `step`: from 0 for the worst action to `2 * delta` for the best."""
        return self.delta * (1 + (self.vector(action) * jnp.asarray(self.signs)[step]).mean())

    def policy_value(self, policy: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        """The exact expected return of `policy(obs, step) -> action`."""
        return self._value(lambda step: self.chance_of_rising(step, policy(jnp.int32(0), step)))

    def optimal_value(self) -> jax.Array:
        """State 1 is always worth more than state 0, so the best policy rises as often as it can."""
        return self._value(lambda step: 2 * self.delta)

    def _value(self, rising: Callable[[jax.Array], ArrayLike]) -> jax.Array:
        """The expected steps spent in state 1, where `rising(step)` is `P(1 | 0)`."""

        def forward(high: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            return high * (1 - self.delta) + (1 - high) * rising(step), high

        steps = jnp.arange(len(self.signs))
        return jax.lax.scan(forward, jnp.float32(0), steps)[1].sum(where=steps < self.max_steps_in_episode)


class HardLinearMDP(environment.Environment[LinearMDPState, LinearMDPParams]):
    """Two states. State 1 pays 1, and in state 0 the action sets the chance of reaching it."""

    version = 0

    def __init__(self, params: LinearMDPParams):
        self._params = params

    def step_env(
        self, key: jax.Array, state: LinearMDPState, action: int | float | jax.Array, params: LinearMDPParams
    ) -> tuple[jax.Array, LinearMDPState, jax.Array, jax.Array, dict[str, jax.Array]]:
        chance = jnp.where(state.index == 0, params.chance_of_rising(state.time, action), 1 - params.delta)
        index = (jax.random.uniform(key) < chance).astype(jnp.int32)
        after = LinearMDPState(time=state.time + 1, index=index)
        return index, after, state.index.astype(jnp.float32), self.is_terminated(after, params), {}

    def reset_env(self, key: jax.Array, params: LinearMDPParams) -> tuple[jax.Array, LinearMDPState]:
        return jnp.int32(0), LinearMDPState(time=jnp.int32(0), index=jnp.int32(0))

    def get_obs(
        self, state: LinearMDPState, params: LinearMDPParams | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        return state.index

    def is_terminated(self, state: LinearMDPState, params: LinearMDPParams) -> jax.Array:
        return jnp.asarray(state.time >= params.max_steps_in_episode)

    @property
    def default_params(self) -> LinearMDPParams:
        return self._params

    @property
    def name(self) -> str:
        return "HardLinearMDP-v0"

    @property
    def num_actions(self) -> int:
        return 2 ** self._params.signs.shape[1]

    def action_space(self, params: LinearMDPParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: LinearMDPParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(2)

    def state_space(self, params: LinearMDPParams) -> spaces.Dict:
        return spaces.Dict(
            {"time": spaces.Discrete(params.max_steps_in_episode + 1), "index": spaces.Discrete(2)}
        )


def _check_whole(what: str, value: Any, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"{what} must be a whole number from {low} to {high}, not {value!r}.")


def make(
    dim: int = 13, horizon: int = 10, delta: float = 0.35, seed: int = 0
) -> tuple[HardLinearMDP, LinearMDPParams]:
    """Return `(env, params)` with `dim` features. `seed` draws the best action of each step."""
    _check_whole("dim", dim, 3, MAX_DIM)
    _check_whole("horizon", horizon, 1, 10**6)
    _check_whole("seed", seed, 0, 2**32 - 1)
    if not (isinstance(delta, numbers.Real) and 0 < delta <= 0.5):
        raise ValueError(f"delta must be above 0 and at most 0.5, not {delta!r}.")
    # NumPy keeps the stream of RandomState, unlike that of its newer generators, the same in every release.
    signs = np.random.RandomState(seed).choice(np.array([-1, 1], np.float32), (horizon, dim - 2))
    params = LinearMDPParams(max_steps_in_episode=int(horizon), delta=float(delta), signs=signs)
    return HardLinearMDP(params), params
