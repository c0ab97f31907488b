"""What a run holds. Stored files name each array by its path here, so a new name needs a migration."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.deployment import TracedBudget
from csrl_jax.elimination import Elimination, Errors
from csrl_jax.learners.protocol import Learner, Report
from csrl_jax.rules.rule import View
from csrl_jax.selection.protocol import Tally
from csrl_jax.selection.randomised import Randomised

LOG_SIZE = 1024
"""The most episodes in one chunk. It is fixed, so no program depends on a run's length."""
NEVER = np.int32(2**31 - 1)


class Settings(NamedTuple):
    """What the user chose for one run. Every leaf is traced.

    `return_range` is `float[2]`, infinite where it is not known. `budget` is None for no limit.
    """

    seed: Any
    learner: Learner
    selector: Any
    elimination: Elimination
    return_range: Any
    budget: TracedBudget | None = None

    @property
    def is_randomised(self) -> bool:
        return isinstance(self.selector, Randomised)


class Status(enum.IntEnum):
    """Why a run stopped early."""

    HEALTHY, NON_FINITE_RETURN, DIVERGED, NO_LEGAL_ACTION = range(4)


class Bandit(NamedTuple):
    """Who may act and how each has done.

    Attributes:
        chosen: the learner of the current episode.
        active: `bool[K]`.
        streak: `int[K]`, its episodes in a row with `delta` at most the threshold.
        recent: `float[K]`, a moving average of returns, which names the best policy at the end.
        value: `float[K]`, the exact value of each learner's policy when it was last computed.
        valued_plan: `int[K]`, the number of the plan that `value` belongs to; 0 for none.
        deployment: under a budget, the `Deployment` in force.
    """

    chosen: Array
    active: Array
    streak: Array
    recent: Array
    value: Array
    valued_plan: Array
    tally: Tally
    selector: Any
    deployment: Any

    @property
    def episodes(self) -> Array:
        return self.tally.uses.sum(dtype=jnp.int32)

    @property
    def best(self) -> Any:
        """The active learner that has lately done best. This is for the host, and cannot be traced."""
        known = (self.tally.uses > 0) | (self.recent != 0)
        return np.argmax(np.where(self.active & known, self.recent, -np.inf))


class Episode(NamedTuple):
    """Sums over the episode so far.

    Attributes:
        reward: the return that learners and the selector see.
        excess: the rounding error in `reward`.
        pending: the last step's `reward - Q(s, a)`, which awaits the next state's value.
    """

    steps: Array
    reward: Array
    excess: Array
    pending: Array
    errors: Errors


class Learners(NamedTuple):
    """The learners' states and their latest reports, stacked."""

    states: Any
    reports: Report


class World(NamedTuple):
    """The environment between two steps.

    Attributes:
        allowed: `bool[K, A]` at `obs`.
        empty: `bool[K]`, the rules that leave no action at `obs`.
        raw_return: the episode's rewards so far, before shaping.
        excess: the rounding error in `raw_return`.
        fallbacks: the episode's steps at which the chosen rule left no action.
        restart: under a wrapper, the observation with which the next episode starts, once this one is `last`.
    """

    obs: Any
    env_state: Any
    allowed: Array
    empty: Array
    episode: Episode
    raw_return: Array
    excess: Array
    fallbacks: Array
    terminated: Array
    last: Array
    restart: Any = None


def first_world(view: View, allowed: Array, empty: Array) -> World:
    """The world at an episode's start."""
    no, count, zero = jnp.bool(False), jnp.int32(0), jnp.float32(0)
    episode = Episode(count, zero, zero, zero, Errors(zero, zero))
    return World(view.obs, view.state, allowed, empty, episode, zero, zero, count, no, no)


class State(NamedTuple):
    """Everything that a run needs to go on. A checkpoint is this tree.

    Attributes:
        copies: under a budget, the deep learners' states as they were last deployed.
        retired: `int[K]`, the first stage in which the accelerator driver leaves each learner out.
    """

    steps: Array
    status: Array
    world: World
    bandit: Bandit
    learners: Learners
    store: Any
    copies: Any
    retired: Any = None


class Record(NamedTuple):
    """What is kept of an episode. `loss`, `q` and `probability` are `float[K]`; the rest are scalars.

    The last two are kept only under the selector `Randomised`.
    """

    raw_return: Any
    shaped_return: Any
    policy_value: Any
    length: Any
    chosen: Any
    delta: Any
    dropped: Any
    fallbacks: Any
    switches: Any
    deployment: Any
    loss: Any
    q: Any
    led: Any = ()
    probability: Any = ()

    @classmethod
    def width(cls, size: int, settings: Settings) -> int:
        """The length of a row, with `size` learners."""
        return _SCALARS + 2 * size + (1 + size) * settings.is_randomised

    @classmethod
    def empty_log(cls, size: int, settings: Settings) -> Array:
        """A chunk's rows. The first one that is not a record, which may be the spare last, takes junk."""
        return jnp.zeros((LOG_SIZE + 1, cls.width(size, settings)), jnp.float32)

    @classmethod
    def from_rows(cls, rows: Any, size: int) -> "Record":
        """Columns by name, from a driver's rows."""
        scalars, loss, q, drawn = np.split(rows, _SCALARS + size * np.arange(3), axis=1)
        return cls._make(
            [*scalars.T, loss, q, *((drawn[:, 0], drawn[:, 1:]) if drawn.shape[1] else ((), ()))]
        )

    def steps(self) -> np.ndarray:
        """`int64[E]`: the run's steps when each episode was counted, from all its records so far."""
        return np.cumsum(self.length, dtype=np.int64)

    def row(self) -> Array:
        return jnp.concatenate([jnp.asarray(x).astype(jnp.float32).ravel() for x in self])


_SCALARS = Record._fields.index("loss")
