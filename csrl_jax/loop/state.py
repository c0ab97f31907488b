"""What a run holds. Stored files name each array by its path here, so a new name needs a migration."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array
from jax.typing import ArrayLike

from csrl_jax.base.sums import Sum
from csrl_jax.deployment import Deployment, TracedBudget
from csrl_jax.elimination import Elimination, Errors
from csrl_jax.learners.protocol import Choice, Learner, Report
from csrl_jax.selection.protocol import Draw, Selector, Tally
from csrl_jax.selection.randomised import Randomised

NEVER = np.int32(2**31 - 1)


class Settings(NamedTuple):
    """What the user chose for one run. Every leaf is traced.

    `return_range` is `float[2]`, infinite where it is not known. The last two are None for no limit.
    """

    seed: Any
    learner: Learner
    selector: Selector
    elimination: Elimination
    return_range: Any
    budget: TracedBudget | None = None
    probability_range: Any = None

    @property
    def is_randomised(self) -> bool:
        return isinstance(self.selector, Randomised)


class Status(enum.IntEnum):
    """Why a run stopped early."""

    HEALTHY, NON_FINITE_RETURN, DIVERGED, NO_LEGAL_ACTION = range(4)


class Bandit(NamedTuple):
    """Who may act and how each has done.

    Attributes:
        active: `bool[K]`.
        streak: `int[K]`, its episodes in a row with `delta` at most the threshold.
        recent: `float[K]`, its returns of late, which name the best policy at the end.
        deployment: under a budget, the one in force.
    """

    active: Array
    streak: Array
    recent: Array
    tally: Tally
    selector: ArrayTree
    deployment: Deployment | None

    @property
    def episodes(self) -> Array:
        """Those that have been counted."""
        return self.tally.uses.sum(dtype=jnp.int32)

    @property
    def started(self) -> Array:
        return self.tally.started.sum(dtype=jnp.int32)

    @property
    def best(self) -> int:
        """The active learner that has lately done best. This is for the host, and cannot be traced."""
        known = (self.tally.uses > 0) | (self.recent != 0)
        return int(np.argmax(np.where(self.active & known, self.recent, -np.inf)))


class Learners(NamedTuple):
    """The learners' states and their latest reports, stacked."""

    states: ArrayTree
    reports: Report


class Episode(NamedTuple):
    """What an open episode owns.

    Attributes:
        number: how many episodes started before it.
        deployment: the number of the one in which it started; 0 with no budget.
        latest: the run's steps before its latest transition.
        raw, shaped: its return so far, before and after `shape_reward`.
        pending: the last step's `reward - Q(s, a)`, which awaits the next state's value.
        fallbacks: its steps at which its rule left no action.
    """

    number: Array
    draw: Draw
    deployment: Array
    steps: Array
    latest: Array
    raw: Sum
    shaped: Sum
    pending: Array
    errors: Errors
    fallbacks: Array

    @classmethod
    def new(cls, number: ArrayLike, draw: Draw, deployment: ArrayLike) -> "Episode":
        count, zero = np.int32(0), np.float32(0)
        sums = Sum._make([zero] * 2), Sum._make([zero] * 2), zero, Errors._make([zero] * 2)
        return cls._make([number, draw, deployment, count, count, *sums, count])


class Seen(NamedTuple):
    """A raw observation, with `allowed: bool[K, A]` and the rules that leave no action, `empty: bool[K]`."""

    obs: ArrayTree
    allowed: Array
    empty: Array


class Move(NamedTuple):
    """A decision and what it led to. `reward` is raw, and `after` is never the observation of a reset."""

    before: Seen
    choice: Choice
    reward: Array
    terminated: Array
    last: Array
    after: Seen


class World(NamedTuple):
    """A simulated environment between two steps.

    Attributes:
        restart: under a wrapper, the observation with which the next episode starts, once this one is `last`.
    """

    seen: Seen
    env_state: ArrayTree
    terminated: Array
    last: Array
    restart: ArrayTree | None


class Slots(NamedTuple):
    """A simulator's N open episodes and their worlds.

    Attributes:
        finished: a ring of the episodes that wait for earlier ones to end, as rows. None if N is 1.
        value: `float[K]`, the exact value of each learner's policy when it was last computed.
        valued_plan: `int[K]`, the number of the plan that `value` belongs to; 0 for none.
    """

    episodes: Episode
    worlds: World
    finished: Array | None
    value: Array
    valued_plan: Array


class State(NamedTuple):
    """What all episodes of a run share. A checkpoint is this tree.

    Attributes:
        steps: the transitions shared so far. Like `next_burst`, it may go round.
        next_burst: the `steps` from which on the learners are owed an update.
        copies: under a budget, the deep learners' states as they were last deployed.
        slots: None if the environment is the caller's.
        retired: `int[K]`, the first stage in which the accelerator driver leaves each learner out.
    """

    steps: Array
    next_burst: Array
    status: Array
    bandit: Bandit
    learners: Learners
    store: ArrayTree
    copies: ArrayTree | None
    slots: Any = None
    retired: Any = None

    @property
    def acting(self) -> ArrayTree:
        """The stacked states that actions come from."""
        return self.learners.states if self.copies is None else self.copies

    @property
    def is_owed(self) -> Array:
        return self.steps - self.next_burst >= 0


class Record(NamedTuple):
    """What is kept of an episode. `loss`, `q` and `probability` are `float[K]`; the rest are scalars.

    The two clocks are the high and low 16 bits of the run's steps when it was counted, which float32 could
    not hold whole. Only a random draw has the last two fields.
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
    clock_high: Any
    clock_low: Any
    loss: Any
    q: Any
    led: Any = ()
    probability: Any = ()

    @classmethod
    def width(cls, size: int, settings: Settings) -> int:
        """The length of a row, with `size` learners."""
        return _SCALARS + 2 * size + (1 + size) * settings.is_randomised

    @classmethod
    def from_rows(cls, rows: np.ndarray, size: int) -> "Record":
        """Columns by name, from a driver's rows."""
        scalars, loss, q, drawn = np.split(rows, _SCALARS + size * np.arange(3), axis=1)
        return cls._make(
            [*scalars.T, loss, q, *((drawn[:, 0], drawn[:, 1:]) if drawn.shape[1] else ((), ()))]
        )

    def steps(self) -> np.ndarray:
        """`int64[E]`: the run's steps when each episode was counted, from all its records so far."""
        played = np.cumsum(self.length, dtype=np.int64)
        clock = (self.clock_high.astype(np.int64) << 16) + self.clock_low.astype(np.int64)
        # A cohort's clock may be a little behind, since it stores no move that lacks a next observation.
        return np.maximum.accumulate(played + np.maximum((clock - played).astype(np.int32), 0))

    def row(self) -> Array:
        return jnp.concatenate([jnp.asarray(x).astype(jnp.float32).ravel() for x in self])


_SCALARS = Record._fields.index("loss")
