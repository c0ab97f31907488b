"""Networks that saw numbered states as numbers. `tests/stored` has the other migrations' real files."""

from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.base import trees
from csrl_jax.base.spaces import one_hot_encoder, spec_of
from csrl_jax.learners import Shapes, Transition
from csrl_jax.learners.migrations import one_hot, upgrade

KEY, SMALL = jax.random.key(0), {"hidden": (4,), "replay_size": 8, "batch_size": 8, "updates": 1}
SPACE = gymnasium.spaces.Dict(
    a=gymnasium.spaces.Discrete(3, start=2),
    b=gymnasium.spaces.Box(-9, 9, (2,)),
    c=gymnasium.spaces.MultiDiscrete([2, 4]),
)
NUMBERS = np.arange(6, dtype=np.int32)
OBS = {
    "a": NUMBERS % 3 + 2,
    "b": np.float32([NUMBERS, -NUMBERS]).T / 4,
    "c": NUMBERS[:, None] % np.int32([2, 4]),
}


class Run(NamedTuple):
    store: object
    learners: object
    copies: object


@pytest.mark.parametrize("learner", [csrl.DoubleDQN(**SMALL), csrl.Rainbow(**SMALL, atoms=3)])
def test_a_network_made_one_hot_keeps_its_values_and_its_replay(learner):
    def shapes(see):
        return Shapes(jax.eval_shape(see, spec_of("obs", SPACE)), 2, 1, None)

    def run(see):
        memory, seen, yes = learner.memory(shapes(see)), jax.vmap(see)(OBS), np.ones((6, 1, 2), bool)
        following, ends = jax.tree.map(lambda x: x[::-1], seen), yes[:, 0, 0]
        steps = Transition(
            0 * NUMBERS, seen, NUMBERS % 2, NUMBERS / 2, following, ends, ends, yes[..., 0], yes
        )
        state = jax.tree.map(lambda x: jnp.asarray(x)[None], learner.init(KEY, shapes(see), True))
        state = state._replace(square=jax.tree.map(lambda x: x + x.ndim, state.square))
        return Run(memory.add_all(memory.init(), steps, ends), state, state)

    def values(state, weights, see):
        state = jax.tree.map(lambda x: x[0], state._replace(params=getattr(state, weights)))
        return jax.vmap(lambda obs: learner.act(KEY, state, see(obs), np.ones(2, bool)).value)(OBS)

    encode, spec = one_hot_encoder(SPACE), spec_of("obs", SPACE)
    old, today = jax.jit(lambda: (run(lambda obs: obs), run(encode)))()
    arrays = {k.replace(".ring.", ".").replace("queues", "rings"): x for k, x in trees.to_arrays(old).items()}
    found = trees.from_arrays(upgrade(one_hot(arrays, today, SPACE, spec), today), today, "it")
    jax.tree.map(np.testing.assert_array_equal, one_hot(arrays, old, SPACE, spec), arrays)
    ring, wanted = (jax.tree.leaves(x.store)[0][:6] for x in (found, today))
    np.testing.assert_array_equal(ring, wanted)

    @jax.jit
    def both(found, old):
        pairs = (found.learners, old.learners, "params"), (found.copies, old.copies, "target")
        return [(values(a, name, encode), values(b, name, lambda obs: obs)) for a, b, name in pairs]

    for now, before in both(found, old):
        assert np.ptp(before) > 0.01
        np.testing.assert_allclose(now, before, atol=1e-4)
    assert jax.tree.leaves(found.learners.square)[1][0, :, 0].tolist() == [2] * 3 + [3] * 2 + [2] * 6
