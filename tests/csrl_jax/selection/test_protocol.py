"""The paper's selector and the tally, against numbers worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np

from csrl_jax import UCB
from csrl_jax.selection import protocol
from tests.toys import tally_of

T, F = True, False


def test_ucb_scores():
    tally = tally_of([[2, 4, 6, 8], [9]])
    root = np.sqrt(np.log(6))
    np.testing.assert_allclose(UCB(c=2).scores((), tally), [0.5 + root, 0.9 + 2 * root], rtol=1e-6)
    np.testing.assert_allclose(UCB(exponent=0.25).scores((), tally)[0], 0.5 + root / 2**0.5, rtol=1e-6)


def test_without_a_range_returns_are_scaled_by_those_seen():
    tally = tally_of([[-30, -10], [10]], (-np.inf, np.inf))
    np.testing.assert_allclose(UCB(c=0).scores((), tally), [0.25, 1])


def test_unused_learners_go_first_in_random_order_and_dropped_ones_never():
    def choose(key, count, waiting=(0, 0, 0, 0)):
        scores, active = jnp.array([0.0, 9.0, 5.0, 1.0]), jnp.array([T, F, T, T])
        tally = tally_of([[1] * uses for uses in count])._replace(open=jnp.array(waiting))
        return protocol.choose(key, scores=scores, tally=tally, active=active)

    keys = jax.random.split(jax.random.key(0), 40)
    assert set(jax.vmap(lambda key: choose(key, [0, 0, 1, 0]))(keys).tolist()) == {0, 3}
    assert choose(keys[0], [1, 0, 1, 1]) == 2
    # One whose first return is still to come is kept at an even share, and its score is not read.
    assert choose(keys[0], [1, 0, 0, 1], [4, 0, 3, 2]) == 2
    assert choose(keys[0], [1, 0, 0, 1], [1, 0, 3, 2]) == 3
