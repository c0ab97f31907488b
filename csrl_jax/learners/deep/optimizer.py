"""A network's training state, and a step on it by Adam (Kingma and Ba, 2015) or the user's optimiser."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import Array, lax
from jax.typing import DTypeLike

from csrl_jax.base.control import like, select

if TYPE_CHECKING:
    from csrl_jax.learners.deep.dqn import DoubleDQN
    from csrl_jax.learners.deep.rainbow import Rainbow

MOMENTS = ("float32", "bfloat16")
_B1, _B2, _EPSILON = 0.9, 0.999, 1e-8
_GOLDEN = 40503
"""2**16 over the golden ratio. Its multiples spread evenly over 16 bits."""
_SMALL = 2**12
"""Writing an array of this many weights costs less than a kernel of its own that could skip the write."""


class NetworkState(NamedTuple):
    """Weights, their lagging copy, Adam's two moments, and the number of updates made.

    With the user's own optimiser there are no moments, and `optimizer` holds its state.
    """

    params: Any
    target: Any
    mean: Any
    square: Any
    updates: Array
    unrestricted: Array
    optimizer: optax.OptState | None = None


def initial_state(learner: "DoubleDQN | Rainbow", params: ArrayTree, unrestricted: Array) -> NetworkState:
    if learner.optimizer is not None:
        return NetworkState(
            params, params, None, None, jnp.int32(0), unrestricted, learner.optimizer.init(params)
        )
    dtype = None if learner.moments == "float32" else learner.moments
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, dtype), params)
    return NetworkState(params, params, zeros, zeros, jnp.int32(0), unrestricted)


def _stored(moment: Array, dtype: DTypeLike, updates: Array) -> Array:
    """`moment` as `dtype`, rounded up or down so that bfloat16 is right on average over the updates.

    The second moment moves by a thousandth of itself, which rounding to the nearest would always lose.
    """
    if dtype != jnp.bfloat16:
        return moment.astype(dtype)
    dither = (updates.astype(jnp.uint32) * _GOLDEN) & 0xFFFF
    bits = lax.bitcast_convert_type(moment.astype(jnp.float32), jnp.uint32) + dither
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def adam_step(
    state: NetworkState, grads: ArrayTree, learning_rate: float, due: Array | bool = True
) -> NetworkState:
    """One step of `optax.adam` if `due`. Gradients are rounded to the type of the moments.

    `due` acts inside the kernel that writes each array, so an update that is not due copies nothing.
    """
    updates = state.updates + 1
    root = jnp.sqrt(1 - _B2 ** updates.astype(jnp.float32))
    size = learning_rate * root / (1 - _B1 ** updates.astype(jnp.float32))

    def leaf(weight: Array, mean: Array, square: Array, grad: Array) -> tuple[Array, ...]:
        grad = grad.astype(mean.dtype).astype(weight.dtype)
        m = _B1 * mean.astype(weight.dtype) + (1 - _B1) * grad
        v = _B2 * square.astype(weight.dtype) + (1 - _B2) * grad * grad
        moved = (weight - size * m / (jnp.sqrt(v) + _EPSILON * root)).astype(weight.dtype)
        new = moved, _stored(m, mean.dtype, updates), _stored(v, square.dtype, updates)
        return select(jnp.asarray(due), new, (weight, mean, square))

    stepped = jax.tree.map(leaf, state.params, state.mean, state.square, grads)
    params, mean, square = jax.tree.transpose(
        jax.tree.structure(state.params), jax.tree.structure((0, 0, 0)), stepped
    )
    return state._replace(params=params, mean=mean, square=square, updates=_counted(state.updates, due))


def _counted(updates: Array, due: Array | bool) -> Array:
    """The count of updates steps back rather than overflow."""
    return jnp.where(due, jnp.where(updates + 1 == 3 * 2**29, 2**30, updates + 1), updates)


def step(
    learner: "DoubleDQN | Rainbow", state: NetworkState, grads: ArrayTree, due: Array | bool
) -> NetworkState:
    """One step of the learner's optimiser if `due`."""
    if learner.optimizer is None:
        return adam_step(state, grads, learner.learning_rate, due)
    old = state.params, state.optimizer
    change, inner = learner.optimizer.update(grads, state.optimizer, state.params)
    params, inner = select(
        jnp.asarray(due), like((optax.apply_updates(state.params, change), inner), old), old
    )
    return state._replace(params=params, optimizer=inner, updates=_counted(state.updates, due))


def refresh_target(
    state: NetworkState, *, period: int, burst: Array | int, due: Array | bool = True
) -> NetworkState:
    """Copy the weights to the target if the last `burst` updates passed a multiple of `period`."""
    passed = state.updates % jnp.asarray(period).astype(jnp.uint32) < burst

    def leaf(old: Array, new: Array) -> Array:
        if old.size <= _SMALL:
            return jnp.where(due & passed, new, old)
        # A write out of bounds is skipped, where a `where` would write the whole target in every burst.
        return old[None].at[jnp.where(due & passed, 0, 1)].set(new, mode="drop")[0]

    return state._replace(target=jax.tree.map(leaf, state.target, state.params))
