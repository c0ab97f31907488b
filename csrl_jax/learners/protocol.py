"""What the loop asks of a learner."""

from abc import abstractmethod
from functools import singledispatch
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from gymnax.environments.environment import Environment, EnvParams
from jax import Array

from csrl_jax.base import xla
from csrl_jax.base.control import like, put, select, take
from csrl_jax.learners.memory import Memory, Shapes

T = TypeVar("T")


class Choice(NamedTuple):
    """An action, and the two values that its temporal-difference error needs (Eq. 3).

    Attributes:
        action: its index.
        value: `Q(s, action)`, in the reward's units.
        bootstrap: `gamma * max Q(s, .)` over the allowed actions.
    """

    action: Array
    value: Array
    bootstrap: Array


class NotedChoice(NamedTuple):
    """A `Choice`, with what a learner worked out for it and wants back as its transition's `note`."""

    action: Array
    value: Array
    bootstrap: Array
    note: ArrayTree


class Report(NamedTuple):
    """What an update says about itself. A `loss` or `q` that is not finite stops the run as diverged.

    Attributes:
        loss: the training loss; for a planner, the change between its last two plans (Eq. 2),
            in the reward's units.
        q: the mean value that it estimates.
        feedback: for `Memory.take_feedback`. A planner gives none.
        switches: how many policies a planner has made so far.
    """

    loss: Array
    q: Array
    feedback: ArrayTree = ()
    switches: Array = cast(Array, np.int32(0))


class Traits(NamedTuple):
    """What the loop must know of a learner before it compiles. All are plain Python values.

    Attributes:
        plans: it is updated just before each episode in which it acts, and at no other time.
        train_every: unless it plans, the steps between two calls of `update` for each active learner.
        one_hot: a sweep shows it numbered states as one-hot vectors.
        states: S, if it keeps tables over the states from 0 to S - 1. Other states are then refused.
        horizon: the most steps that an episode may have.
        parallel: the episodes that a sweep plays side by side, unless it is told.
        backlog: a cohort updates it once it is this many steps overdue, even if no decision is asked for.
    """

    plans: bool = False
    train_every: int = 1
    one_hot: bool = False
    states: int | None = None
    horizon: int | None = None
    parallel: int = 1
    backlog: int | None = None


class Learner(Protocol):
    """A `flax.struct.dataclass` of settings, with pure methods that serve one restriction and one seed.

    Subclass it, and write `memory`, `init`, `act`, `greedy` and `update`. The rest have defaults.
    Fields are traced as float32, so that a grid of values shares one program. Mark sizes as static,
    with `struct.field(pytree_node=False)`.
    """

    @abstractmethod
    def memory(self, shapes: Shapes) -> Memory:
        """The store of experience that all K learners of a run share."""

    @abstractmethod
    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> Any:
        """One learner's state, a pytree of arrays. `unrestricted` says that its restriction is `U`."""

    @abstractmethod
    def act(self, key: Array, state: Any, obs: Any, allowed: Array) -> Choice:
        """Choose among `allowed: bool[A]`, exploring."""

    @abstractmethod
    def greedy(self, state: Any, obs: Any, allowed: Array) -> Array:
        """The best action among `allowed: bool[A]`, without exploring."""

    @abstractmethod
    def update(self, key: Array, state: Any, batch: Any) -> tuple[Any, Report]:
        """Learn from what `Memory.sample` gave. The new state has the shapes of the old."""

    @property
    def traits(self) -> Traits:
        """When to update it, and what it has room for. By default it is updated before every step."""
        return Traits()

    def check(self) -> None:
        """Raise `InputError` for a bad setting."""
        return

    def check_task(self, env: Environment, params: EnvParams, episodes: int) -> None:
        """Raise `InputError` for an environment, or a number of episodes, that the settings do not fit."""
        return

    def probabilities(self, key: Array, state: Any, obs: Any, allowed: Array) -> Array:
        """`float[A]`: how likely `act` is to take each action. By default NaN, unless it is a planner."""
        taken = jnp.arange(len(allowed)) == self.act(key, state, obs, allowed).action
        return taken * jnp.float32(1 if self.traits.plans else jnp.nan)

    def at_step(self, state: Any, step: Array | int | None) -> Any:
        """What `act` and `greedy` take as `state` at an episode's `step`, from 0 (None if it is unknown)."""
        return state

    def update_if(self, due: Array | bool, key: Array, state: Any, batch: Any) -> tuple[Any, Report]:
        """`update` if `due`, as an accelerator calls it. Override it to spare that device a copy."""
        updated, report = self.update(key, state, batch)
        return select(jnp.asarray(due), like(updated, state), state), report


class SharedLearner(Learner):
    """A learner whose one state serves all K restrictions. Write `actor` too.

    `Memory.sample` gets `bool[K]`, those that are due, as `k`, and a report's `loss` and `q` are `float[K]`.
    With the trait `one_hot`, it gets numbered states as `Categories`, which take less memory.
    """

    @abstractmethod
    def actor(self, states: Any, k: Array | int) -> Any:
        """The state with which restriction k acts. `states` is a stack of one."""

    def follow(self, actor: Any, favoured: Array, bonus: Array) -> Any:
        """`actor`, which now leans to the actions `favoured: bool[A]` by `bonus` spreads of its values."""
        return actor

    def consult(self, actor: Any, masks: Array) -> Any:
        """`actor`, told the `masks: bool[R, A]` of the rules in `Shapes.evidence` at its next observation."""
        return actor

    @property
    def consults(self) -> bool:
        """Whether it uses `consult`. `U` then gains from a rule even in the episodes that it plays alone."""
        return False

    @property
    def can_follow(self) -> bool:
        """Whether the selector `Randomised` may lead it by a rule, through `follow`."""
        return False


def is_shared(learner: Learner) -> TypeGuard[SharedLearner]:
    return isinstance(learner, SharedLearner)


def can_follow(learner: Learner) -> bool:
    return is_shared(learner) and learner.can_follow


def consults(learner: Learner) -> bool:
    return is_shared(learner) and learner.consults


def consulted(learner: Learner, actor: T, allowed: Array, evidence: tuple[int, ...]) -> T:
    """`actor`, where the restrictions' masks are `allowed: bool[K, A]`."""
    return learner.consult(actor, allowed[np.array(evidence)]) if evidence and is_shared(learner) else actor


def actor_of(learner: Learner, states: ArrayTree, k: Array | int) -> ArrayTree:
    """The state with which restriction k acts, from the stacked `states`."""
    if is_shared(learner):
        return learner.actor(states, k)
    return jax.tree.map(lambda x: x[k], states) if isinstance(k, int) else take(states, k)


def blank_report(learner: Learner, shapes: Shapes) -> Report:
    """Zeros in the shapes of `update`'s report. Unless the learner plans, this traces `update`."""
    if learner.traits.plans:
        return Report(jnp.float32(0), jnp.float32(0))
    shape = (shapes.num_learners,) if is_shared(learner) else ()

    def feedback() -> ArrayTree:
        memory, key = learner.memory(shapes), jax.random.key(0)
        batch = memory.sample(key, memory.init(), jnp.ones(shape, bool) if shape else jnp.int32(0))
        return learner.update(key, learner.init(key, shapes, jnp.bool(True)), batch)[1].feedback

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(feedback))
    return Report(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32), zeros)


@singledispatch
def update_in_stack(learner: Learner, key: Array, states: T, k: Array, batch: ArrayTree) -> tuple[T, Report]:
    """`update` for member k of K stacked states, as a CPU calls it. The kernel does it in place."""
    if len(jax.tree.leaves(states)[0]) == 1:
        state, report = learner.update(key, jax.tree.map(lambda x: x[0], states), batch)
        return like(jax.tree.map(lambda x: x[None], state), states), report
    # The barriers keep the read and the write apart, so that the write is in place.
    state, report = learner.update(key, xla.barrier(take(states, k)), batch)
    return put(states, k, xla.barrier(state)), report
