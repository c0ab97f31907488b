import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from csrl_jax.base.retuning import once, retuned


def step(key, row):
    first, second, third = jax.random.split(jax.random.fold_in(key, 3), 3)
    small = jax.random.bits(first, (3, 2), jnp.uint8)
    halvings = lax.while_loop(lambda x: x[0] > 1, lambda x: (x[0] // 2, x[1] + 1), (small[0, 0], 0))[1]
    orders = jnp.argsort(row), jnp.argsort(row, descending=True), jnp.sort(jnp.stack([row, -row]), axis=0)
    drawn = jax.random.permutation(second, 8), jax.random.uniform(third), jax.random.bits(third, (0,))
    return once((small, halvings)), orders, drawn, jnp.sort(row / 2), jax.nn.relu(row)


@pytest.mark.parametrize("partitionable", [True, False])
def test_a_retuned_step_gives_the_same_numbers_with_fewer_sorts(partitionable):
    given = jax.random.split(jax.random.key(1), 20), np.random.default_rng(0).integers(-3, 3, (20, 7))
    with jax.threefry_partitionable(partitionable):
        plain, tuned = (jax.jit(f).lower(*given) for f in (jax.vmap(step), retuned(jax.vmap(step))))
        jax.tree.map(np.testing.assert_array_equal, tuned.compile()(*given), plain.compile()(*given))
    assert tuned.as_text().count("stablehlo.sort") == 1 < plain.as_text().count("stablehlo.sort")
