"""Any finite MDP, given as arrays."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from numpy.typing import ArrayLike

DEFAULT_STEP_LIMIT = 1000
"""Where an episode without a horizon is truncated."""
_MANY_STATES = 256
"""From this size, a step looks only at the next states that are possible."""


@struct.dataclass
class TabularState(environment.EnvState):
    """`index` is the state's number, and the observation."""

    index: jax.Array


@struct.dataclass(kw_only=True)
class TabularParams(environment.EnvParams):
    """A finite MDP with S states and A actions. `make` builds and checks one.

    Attributes:
        transitions: `float[S, A, S]`, the probability of each next state.
        rewards: `float[S, A]`, expected.
        start: `float[S]`, the probability of each first state.
        terminal: `bool[S]`. Entering one of these states ends the episode.
        noise: the standard deviation of the Gaussian noise on rewards.
        finite_horizon: `max_steps_in_episode` is part of the task, so reaching it terminates.
        move_rewards: what each move pays, if that depends on the next state. It broadcasts to `[S, A, S]`.
    """

    transitions: np.ndarray
    rewards: np.ndarray
    start: np.ndarray
    terminal: np.ndarray
    noise: float = 0.0
    finite_horizon: bool = struct.field(pytree_node=False, default=False)
    move_rewards: Any = None

    @property
    def horizon(self) -> int | None:
        return self.max_steps_in_episode if self.finite_horizon else None


def _draw(key: jax.Array, probabilities: jax.Array) -> jax.Array:
    """An index by inverse transform. No rounding can pick one whose probability is zero."""
    reached = jnp.where(probabilities > 0, jnp.cumsum(probabilities), -1.0)
    return jnp.argmax(reached >= jax.random.uniform(key) * reached.max()).astype(jnp.int32)


def branches(transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's possible next states, `int[S, A, B]`, and their probabilities, padded with zeros."""
    most = max(1, (transitions > 0).sum(-1).max())
    successors = np.argsort(transitions == 0, axis=-1, stable=True)[..., :most]
    return successors.astype(np.int32), np.take_along_axis(transitions, successors, -1)


class Tabular(environment.Environment[TabularState, TabularParams]):
    """The MDP in `params`. The observation is the state's index, an `int32` scalar."""

    version = 0
    any_key = True
    """It works with keys of any generator, so a trainer need not convert its own to the default kind."""

    def __init__(self, params: TabularParams):
        self._params = params

    @functools.cached_property
    def _branches(self) -> tuple[np.ndarray, np.ndarray]:
        return branches(np.asarray(self._params.transitions))

    def step_env(
        self, key: jax.Array, state: TabularState, action: int | float | jax.Array, params: TabularParams
    ) -> tuple[jax.Array, TabularState, jax.Array, jax.Array, dict[str, jax.Array]]:
        move_key, noise_key = jax.random.split(key)
        if params.transitions is self._params.transitions and self.num_states >= _MANY_STATES:
            successors, chances = (jnp.asarray(table)[state.index, action] for table in self._branches)
            index = successors[_draw(move_key, chances)]
        else:
            index = _draw(move_key, jnp.asarray(params.transitions)[state.index, action])
        if params.move_rewards is None:
            mean = jnp.asarray(params.rewards)[state.index, action]
        else:
            move = zip((state.index, action, index), params.move_rewards.shape, strict=True)
            mean = jnp.asarray(params.move_rewards)[tuple(i if size > 1 else 0 for i, size in move)]
        reward = mean + params.noise * jax.random.normal(noise_key, dtype=jnp.float32)
        state = TabularState(time=state.time + 1, index=index)
        return index, state, reward, self.is_terminated(state, params), {}

    def reset_env(self, key: jax.Array, params: TabularParams) -> tuple[jax.Array, TabularState]:
        index = _draw(key, jnp.asarray(params.start))
        return index, TabularState(time=jnp.int32(0), index=index)

    def get_obs(
        self, state: TabularState, params: TabularParams | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        return state.index

    def is_terminated(self, state: TabularState, params: TabularParams) -> jax.Array:
        out_of_time = params.finite_horizon & (state.time >= params.max_steps_in_episode)
        return jnp.asarray(params.terminal)[state.index] | out_of_time

    @property
    def default_params(self) -> TabularParams:
        return self._params

    @property
    def name(self) -> str:
        return "Tabular-v0"

    @property
    def num_states(self) -> int:
        return self._params.rewards.shape[0]

    @property
    def num_actions(self) -> int:
        return self._params.rewards.shape[1]

    def action_space(self, params: TabularParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: TabularParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_states)

    def state_space(self, params: TabularParams) -> spaces.Dict:
        steps = spaces.Discrete(params.max_steps_in_episode + 1)
        return spaces.Dict({"time": steps, "index": spaces.Discrete(self.num_states)})


def _numbers(what: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be a rectangular array of numbers. ({error})") from error
    if shape is not None and array.shape != shape:
        raise ValueError(f"{what} must have shape {shape} to match `transitions`, not {array.shape}.")
    if (bad := ~(np.abs(array) <= np.finfo(np.float32).max)).any():
        raise ValueError(f"{what}{_first(bad)} is {array[bad][0]}; it must be finite in float32.")
    return array


def _first(where: np.ndarray) -> str:
    return str(np.argwhere(where)[0].tolist()) if where.ndim else ""


def _check_distributions(what: str, array: np.ndarray) -> None:
    if (bad := array < 0).any():
        raise ValueError(f"{what}{_first(bad)} is {array[bad][0]:g}; a probability cannot be negative.")
    sums = np.asarray(array.sum(-1))
    if (bad := np.abs(sums - 1) > 1e-5).any():
        raise ValueError(f"{what}{_first(bad)} sums to {sums[bad][0]:g}; probabilities must sum to 1.")


def _members(what: str, indices: ArrayLike, size: int) -> np.ndarray:
    array = np.atleast_1d(indices)
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= size):
        raise ValueError(f"{what} takes state numbers from 0 to {size - 1}, not {indices!r}.")
    return np.isin(np.arange(size), array)


def _rewards(rewards: ArrayLike, moves: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the expected rewards and, if they were given by move, those with their constant axes dropped."""
    array = _numbers("rewards", rewards)
    if array.ndim != 3:
        return _numbers("rewards", array, moves.shape[:2]), None
    expected = np.einsum("san,san->sa", moves, _numbers("rewards", array, moves.shape))
    if np.ptp(array[~ends], axis=0).max(initial=0) == 0:
        array = array[~ends][:1]
    if np.ptp(array, axis=1).max() == 0:
        array = array[:, :1]
    return expected, array.astype(np.float32)


def make(
    transitions: ArrayLike,
    rewards: ArrayLike,
    *,
    start: ArrayLike = 0,
    terminal: ArrayLike = (),
    horizon: int | None = None,
    noise: float = 0.0,
) -> tuple[Tabular, TabularParams]:
    """Check a finite MDP and return `(env, params)`.

    Args:
        transitions: `float[S, A, S]`; `transitions[s, a]` is the distribution of the next state.
        rewards: `float[S, A]`, expected; or `float[S, A, S]`, what the move to each next state pays.
        start: the first state's number, or its distribution `float[S]`.
        terminal: the numbers of the states that end an episode. Their rows are never used.
        horizon: the task ends after this many steps. Without one, an episode that meets no
            terminal state is truncated at `params.max_steps_in_episode`, which is 1,000.
        noise: the standard deviation of Gaussian noise on the rewards.
    """
    moves = _numbers("transitions", transitions)
    if moves.ndim != 3 or moves.shape[0] != moves.shape[2] or not moves.size:
        raise ValueError(f"transitions must have shape (states, actions, states), not {moves.shape}.")
    size = len(moves)
    ends = _members("terminal", terminal, size)
    moves = np.where(ends[:, None, None], np.eye(size)[:, None], moves)
    _check_distributions("transitions", moves)
    first = _numbers("start", start, (size,)) if np.ndim(start) else _members("start", start, size) * 1.0
    _check_distributions("start", first)
    if (bad := ends & (first > 0)).any():
        raise ValueError(f"An episode cannot start in state {np.argmax(bad)}, which is terminal.")
    whole = isinstance(horizon, numbers.Integral) and not isinstance(horizon, bool)
    if horizon is not None and not (whole and 1 <= horizon < 2**31):
        raise ValueError(f"horizon must be None or a whole number from 1 to 2**31 - 1, not {horizon!r}.")
    if not (isinstance(noise, numbers.Real) and 0 <= noise < np.inf):
        raise ValueError(f"noise must be a finite number of at least 0, not {noise!r}.")
    expected, by_move = _rewards(rewards, moves, ends)
    params = TabularParams(
        max_steps_in_episode=int(horizon or DEFAULT_STEP_LIMIT),
        transitions=moves.astype(np.float32),
        rewards=expected.astype(np.float32),
        move_rewards=by_move,
        start=first.astype(np.float32),
        terminal=ends,
        noise=float(noise),
        finite_horizon=horizon is not None,
    )
    return Tabular(params), params
