"""A loop in one kernel, against the same loop turn by turn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from csrl_jax.base import scalars, xla
from csrl_jax.base.control import put

TABLE = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)


def bandit(carry, i):
    """It reads a large table and random bits, and moves, reduces and indexes a small state."""
    totals, visits, offset = carry
    scores = jnp.asarray(TABLE)[i] + jax.random.uniform(jax.random.key(i), (3,)) - totals + offset
    k = jnp.argmax(jnp.where(i % 4 == 3, scores.at[1:].get().sum() * jnp.array([0, jnp.nan, 9]), scores))
    totals = put(totals, k + (i == 5) * 7, jnp.tanh(totals[k] + scores.max()))
    visits += (jnp.arange(3) == k)[:, None] & (np.arange(2) == i % 2)
    return (totals, visits, offset), jnp.concatenate([visits.sum(1), visits.min(0), jnp.int32([i * 2, k])])


@pytest.mark.parametrize("plain", [False, True])
def test_a_kernel_takes_the_turns_of_a_loop(plain):
    first = jnp.zeros(3), jnp.zeros((3, 2), jnp.int32), jnp.float32([0.5, 0, -0.5])
    with xla.plain(plain):
        run = jax.jit(
            jax.vmap(lambda x, stop: scalars.in_one_kernel(bandit, x, jnp.int32(2), stop, 8), (None, 0))
        )
        taken, carries, ys = run(first, jnp.array([2, 3, 7, 10, 50]))
    assert taken.tolist() == [0, 1, 5, 8, 8]
    for run, count in enumerate(taken.tolist()):
        carry = first
        for turn in range(count):
            carry, y = jax.jit(bandit)(carry, 2 + turn)
            np.testing.assert_array_equal(ys[run, turn], y)
        for found, expected in zip(carries, carry, strict=True):
            np.testing.assert_allclose(found[run], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("size", "change"), [(3, jnp.sort), (100, lambda x: x + TABLE[0, 0]), (500, jnp.abs)]
)
def test_other_loops_are_refused(size, change):
    def run(x):
        return scalars.in_one_kernel(lambda x, _: (change(x), x), x, jnp.int32(0), jnp.int32(4), 4)

    with pytest.raises(scalars.TooComplex):
        jax.eval_shape(run, jnp.zeros(size))
