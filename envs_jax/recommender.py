"""A user whose ratings and patience depend on how varied the last few films were (Mu et al., 2022)."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

GENRES = ("Action", "Comedy", "Adventure", "Thriller", "Drama")
WINDOW = 4
EMPTY = -1

# Fitted to MovieLens by Mu et al. (2022). One row per genre: the weights of the ten features, and
# the probability of leaving at variability 1 to 5.
# fmt: off
THETA = (
    (3.37629188, -1.12659451, 2.8060662, -3.40688115, 1.80481753,
     -0.346558986, 0.51315535, -0.248608719, 0.158030328, 0.0297825267),
    (3.34305623, -0.807533528, 2.19467693, -2.95525803, 1.65674777,
     -0.329694591, 0.425951219, -0.24735287, 0.0846376654, 0.0738255108),
    (2.92426896, -1.05963582, 2.70303335, -2.99818949, 1.37876319,
     -0.215330501, 1.39518117, -0.612065965, 0.139422712, -0.033242887),
    (3.07230683, 0.00631420621, -1.0674178, 1.83106381, -1.15263604,
     0.243853353, 0.999452046, -0.442089808, 0.0548413518, 0.0099989489),
    (2.87315396, 1.50778933, -2.22763362, 1.74576672, -0.615789828,
     0.0742798229, 1.01434652, -0.444499044, -0.180627389, 0.00481254405),
)
LEAVE = (
    (0.0151748657, 0.0160827637, 0.0136337280, 0.0123214722, 0.0120697021),
    (0.0139083862, 0.0148162842, 0.0123672485, 0.0110549927, 0.0108032227),
    (0.0115814209, 0.0124893188, 0.0100402832, 0.0087280273, 0.0084762573),
    (0.0128021240, 0.0137100220, 0.0112609863, 0.0099487305, 0.0096969604),
    (0.0122833252, 0.0131912231, 0.0107421875, 0.0094299316, 0.0091781616),
)
# fmt: on


def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    genres = range(len(GENRES))
    histories = [
        shown + (EMPTY,) * (WINDOW - length)
        for length in range(WINDOW + 1)
        for shown in itertools.product(genres, repeat=length)
    ]
    number = {history: index for index, history in enumerate(histories)}
    successors = np.array([[number[a, *history[:-1]] for a in genres] for history in histories], np.int32)
    seen = np.array(histories)[:, None, :] == np.array(genres)[:, None]
    variability = seen.any(-1).sum(-1, keepdims=True) + ~seen.any(-1)
    rho, u = seen @ (1 / np.arange(1, WINDOW + 1)), variability / WINDOW
    features = np.stack([*(rho**power for power in range(6)), u, u**2, u * rho, (u * rho) ** 2], axis=-1)
    return np.array(histories, np.int32), successors, variability.astype(np.int32), features


HISTORIES, SUCCESSORS, VARIABILITY, FEATURES = _tables()
"""Tables over the S = 781 states and A = 5 genres.

`HISTORIES: int[S, 4]` holds the last genres, newest first, with -1 for an empty slot. `SUCCESSORS:
int[S, A]` is the next state. `VARIABILITY: int[S, A]` counts the distinct genres among the history
and the action. The expected reward is linear in `FEATURES: float[S, A, 10]`.
"""


@struct.dataclass
class RecommenderState(environment.EnvState):
    """`index` is the history's row in `HISTORIES`, and the observation."""

    index: jax.Array
    left: jax.Array


@struct.dataclass
class RecommenderParams(environment.EnvParams):
    """The user.

    Attributes:
        theta: `float[A, 10]`, each genre's weights.
        leave: `float[A, 5]`, the probability of leaving after each genre, by variability.
        noise: the standard deviation of the Gaussian noise on rewards.
    """

    max_steps_in_episode: int = 500
    theta: np.ndarray = struct.field(default_factory=lambda: np.array(THETA, np.float32))
    leave: np.ndarray = struct.field(default_factory=lambda: np.array(LEAVE, np.float32))
    noise: float = 0.1

    @property
    def expected_rewards(self) -> np.ndarray:
        """`float[S, A]`."""
        return (FEATURES * np.asarray(self.theta)).sum(-1)

    @property
    def leave_probabilities(self) -> np.ndarray:
        """`float[S, A]`."""
        return np.asarray(self.leave, float)[np.arange(len(GENRES)), VARIABILITY - 1]


class Recommender(environment.Environment[RecommenderState, RecommenderParams]):
    """Show one of five genres per step. The episode terminates when the user leaves."""

    version = 0
    any_key = True
    """It works with keys of any generator, so a trainer need not convert its own to the default kind."""

    def step_env(
        self,
        key: jax.Array,
        state: RecommenderState,
        action: int | float | jax.Array,
        params: RecommenderParams,
    ) -> tuple[jax.Array, RecommenderState, jax.Array, jax.Array, dict[str, jax.Array]]:
        def entry(table: np.ndarray) -> jax.Array:
            return jnp.asarray(table)[state.index, action]

        # One draw serves both uses: generating bits is most of a step's cost.
        for_noise, for_leaving = jax.random.uniform(key, (2,), jnp.float32, minval=2.0**-24)
        rating = (entry(FEATURES.astype(np.float32)) * jnp.asarray(params.theta)[action]).sum()
        reward = rating + params.noise * 2**0.5 * jax.lax.erf_inv(2 * for_noise - 1)
        left = for_leaving < jnp.asarray(params.leave)[action, entry(VARIABILITY) - 1]
        state = RecommenderState(time=state.time + 1, index=entry(SUCCESSORS), left=left)
        return state.index, state, reward, left, {}

    def reset_env(self, key: jax.Array, params: RecommenderParams) -> tuple[jax.Array, RecommenderState]:
        state = RecommenderState(time=jnp.int32(0), index=jnp.int32(0), left=jnp.bool(False))
        return state.index, state

    def get_obs(
        self, state: RecommenderState, params: RecommenderParams | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        return state.index

    def is_terminated(self, state: RecommenderState, params: RecommenderParams) -> jax.Array:
        return state.left

    @property
    def default_params(self) -> RecommenderParams:
        return RecommenderParams()

    @property
    def name(self) -> str:
        return "Recommender-v0"

    @property
    def num_actions(self) -> int:
        return len(GENRES)

    def action_space(self, params: RecommenderParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(len(GENRES))

    def observation_space(self, params: RecommenderParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(len(HISTORIES))

    def state_space(self, params: RecommenderParams) -> spaces.Dict:
        return spaces.Dict(
            {
                "time": spaces.Discrete(params.max_steps_in_episode + 1),
                "index": spaces.Discrete(len(HISTORIES)),
                "left": spaces.Discrete(2),
            }
        )


def make() -> tuple[Recommender, RecommenderParams]:
    """Return `(env, params)` for the user that Mu et al. (2022) fitted."""
    return Recommender(), RecommenderParams()
