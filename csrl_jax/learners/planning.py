"""What the planners share: one model of the task for all K learners, and plans that are remade rarely."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base import xla
from csrl_jax.base.control import like, take
from csrl_jax.base.errors import InputError
from csrl_jax.learners.memory import Memory, Shapes

T = TypeVar("T")


class ModelView(NamedTuple):
    """What a planner's `update` takes: everything seen so far, and the number of its restriction."""

    model: Any
    store: Any
    k: Array


@dataclass(frozen=True, eq=False)
class SharedModel(Memory):
    """A memory in which every transition counts for every learner. Nothing is computed until one plans."""

    shapes: Shapes

    def ready(self, store: ArrayTree) -> Array:
        """Optimism gives a policy even with no data."""
        return jnp.ones(self.shapes.num_learners, bool)

    def sample(self, key: Array, store: ArrayTree, k: Array) -> ModelView:
        return ModelView(self, store, k)

    def check_numbered(self, message: str) -> None:
        """Refuse observations that are not the numbers of states. `message` has a `{}` for their type."""
        obs = self.shapes.obs
        if getattr(obs, "shape", None) != () or not jnp.issubdtype(obs.dtype, jnp.integer):
            raise InputError(message.format(obs))

    def masks(self, states: int, k: Array) -> Array:
        """Restriction k at every state, `bool[S, A]`. The rules are evaluated once, before compiling."""
        with jax.ensure_compile_time_eval():
            at_states = jax.jit(jax.vmap(self.shapes.allowed, out_axes=1))
            allowed = np.asarray(at_states(np.arange(states, dtype=self.shapes.obs.dtype)))
        return take(jnp.asarray(allowed), k)


def replan_if(due: Array, make: Callable[[T, Any, Array], T], plan: T, view: ModelView) -> T:
    """`make(plan, store, k)` if `due`, and else `plan`.

    This is a loop of one turn or none. It runs in place, and under `vmap` it is skipped if no run needs it.
    A `cond` would do neither.
    """

    def turn(_: Array, old: T) -> T:
        # Tied to the loop's state, or XLA would hoist the plan out and make it in every episode.
        return like(make(*xla.barrier((old, view.store, view.k))), old)

    return lax.fori_loop(0, due.astype(jnp.int32), turn, plan)


def state_values(q: Array, allowed: Array) -> Array:
    """The best allowed value, or 0 where the hard mask leaves nothing: `[..., A] -> [...]`."""
    return jnp.where(allowed.any(-1), jnp.where(allowed, q, -jnp.inf).max(-1), 0.0)


def increase(table: Array, index: tuple[Array, ...], amount: Array) -> Array:
    """`table.at[index].add(amount)`, in place and without a scatter. A count stops short of overflowing."""
    now = entry(table, index)
    full = now == np.iinfo(np.int32).max if table.dtype == jnp.int32 else False
    new = jnp.where(full, now, now + amount).astype(table.dtype)
    return lax.dynamic_update_slice(table, new.reshape((1,) * table.ndim), index)


def entry(table: Array, index: tuple[Array, ...]) -> Array:
    """`table[index]`, without a gather."""
    return lax.dynamic_slice(table, index, (1,) * table.ndim).reshape(())
