"""The native kernel against the JAX learners. `.ci/run` also runs this file under the sanitizers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.learners import native, network
from csrl_jax.learners.deep.prioritized import WeightedBatch
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.pqn.learner import Lesson
from csrl_jax.learners.protocol import update_in_stack
from csrl_jax.learners.replay import Batch
from csrl_jax.native import build, calls
from tests.toys import auto_example

KEY, MEMBERS, K = jax.random.key(0), 3, 2


@pytest.fixture(scope="module", autouse=True)
def kernel():
    assert build.load(), "These tests need a C++ compiler."


def quickly(function):
    """These programs run once, so optimising them would be most of the time."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def observations(rng, *shape):
    """From 64 inputs on, they are sparse, and some are all zero."""
    shown = rng.random(shape) < (1 if shape[-1] < 64 else rng.choice([0, 0.05, 0.2], (*shape[:-1], 1)))
    return rng.normal(size=shape).astype(np.float32) * shown


def example(learner, inputs, actions, seed=0):
    """A stack in mid-training, and a burst."""
    rng, shape = np.random.default_rng(seed), (learner.updates, learner.batch_size)
    shapes = Shapes(jax.ShapeDtypeStruct((inputs,), jnp.float32), actions, MEMBERS, None)
    spec = jax.eval_shape(lambda: learner.init(KEY, shapes, jnp.bool(False)))

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    def weights(scale, transform=lambda x: x):
        return jax.tree.map(
            lambda x: transform(scale * normal(MEMBERS, *x.shape) / x.shape[0] ** 0.5), spec.params
        )

    states = spec._replace(
        params=weights(1),
        target=weights(1),
        mean=weights(0.01),
        square=weights(0.1, lambda x: x**2 + 1e-4),
        updates=np.array([0, 9, 5], np.int32),
        unrestricted=np.zeros(MEMBERS, bool),
    )
    action, discount = (
        rng.integers(actions, size=shape, dtype=np.int32),
        np.float32(0.9) * (normal(*shape) < 1),
    )
    allowed = normal(*shape, actions) > 0  # some rows allow nothing
    obs, next_obs = (observations(rng, *shape, inputs) for _ in range(2))
    burst = Batch(obs, action, 2 * normal(*shape), discount, next_obs, allowed)
    if isinstance(learner, csrl.Rainbow):
        burst = WeightedBatch(burst, rng.random(shape, np.float32), action)
    return states, burst


def member(stack, k=K):
    return jax.tree.map(lambda x: x[k], stack)


def assert_close(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5 * np.abs(np.asarray(b, float)).max(initial=0))


def both_paths(learner):
    """The native and the JAX results of a burst, each with a choice made before it."""
    twin = native.on_kernel(learner)

    def choice(either, states, burst):
        batch = getattr(burst, "batch", burst)
        return either.act(KEY, member(states), batch.obs[0, 0], jnp.ones_like(batch.next_allowed[0, 0]))

    return (
        quickly(lambda *x: (*update_in_stack(twin, KEY, x[0], K, x[1]), choice(twin, *x))),
        quickly(lambda *x: (*learner.update(KEY, member(x[0]), x[1]), choice(learner, *x))),
    )


DQN = csrl.DoubleDQN(learning_rate=0.01, epsilon_decay=0.0, target_period=7, updates=2)
RAINBOW = csrl.Rainbow(
    learning_rate=0.01, epsilon_decay=0.0, target_period=7, updates=2, value_range=(-3.0, 4.0)
)
CASES = {
    "no hidden layer": (DQN.replace(hidden=(), batch_size=33), 7, 3),
    "no hidden layer, many actions": (DQN.replace(hidden=(), batch_size=1, target_period=100), 1, 51),
    "width 1": (DQN.replace(hidden=(1, 51), batch_size=1, huber=0.3, value_scale=2.0), 5, 1),
    "width 400": (DQN.replace(hidden=(400, 400), batch_size=33, value_range=(-0.5, 0.5)), 58, 51),
    "plain DQN": (
        DQN.replace(hidden=(64, 9, 17), batch_size=70, double=False, value_range=(0.0, 1.0)),
        4,
        30,
    ),
    "sparse": (DQN.replace(hidden=(77, 3), batch_size=33), 107, 3),
    "sparse, no hidden layer": (DQN.replace(hidden=(), batch_size=5), 64, 30),
    "Rainbow, width 1": (RAINBOW.replace(hidden=(1,), atoms=2, batch_size=1, target_period=100), 3, 1),
    "Rainbow, width 400": (RAINBOW.replace(hidden=(400, 51), batch_size=33, gradient_clip=0.1), 8, 5),
}


@pytest.mark.slow
@pytest.mark.parametrize(("learner", "inputs", "actions"), CASES.values(), ids=CASES)
def test_both_paths_agree_to_rounding_and_other_members_are_untouched(learner, inputs, actions):
    ours, theirs = both_paths(learner)
    for seed in range(3):
        states, burst = example(learner, inputs, actions, seed)
        after, *rest = jax.device_get(ours(states, burst))
        assert_close((member(after), *rest), theirs(states, burst))
        jax.tree.map(np.testing.assert_array_equal, member(after, slice(K)), member(states, slice(K)))

    batch = getattr(burst, "batch", burst)
    batch.action[0, 0], batch.obs[0, 0, 0] = 0, 1  # so that the first entry of every array is used
    for leaf in [*(x[K] for x in jax.tree.leaves(states.params)), batch.obs, batch.reward, batch.discount]:
        kept, leaf.flat[0] = leaf.flat[0], np.nan
        assert np.isnan(ours(states, burst)[1].loss)
        leaf.flat[0] = kept


SMALL = DQN.replace(hidden=(5,), batch_size=3)


@pytest.mark.parametrize(
    ("k", "change", "message"),
    [
        (3, {}, "within the stack"),
        (-1, {}, "within the stack"),
        (K, {"action": np.full((2, 3), 4, np.int32)}, "each action to have an output"),
        (K, {"action": np.zeros((2, 3), np.float32)}, "wrong type"),
        (K, {"reward": np.zeros((2, 2), np.float32)}, r"shape other than \[2, 3\]"),
        (K, {"next_obs": np.zeros((2, 3, 7), np.float32)}, r"shape other than \[2, 3, 6\]"),
        (K, dict.fromkeys(("obs", "next_obs"), np.zeros((2, 3, 7), np.float32)), "as wide as the first"),
        (K, {"next_allowed": np.ones((2, 3, 5), bool)}, r"shape other than \[2, 3, 4\]"),
    ],
)
def test_wrong_shapes_and_indices_are_refused(k, change, message):
    states, burst = example(SMALL, 6, 4)
    update = quickly(lambda *x: update_in_stack(native.on_kernel(SMALL), KEY, *x))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(update(states, k, burst._replace(**change)))


def test_layers_that_do_not_fit_together_are_refused():
    layers = [[np.ones(shape, np.float32), np.ones(shape[1], np.float32)] for shape in ((2, 3), (4, 1))]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"shape other than \[3, 1\]"):
        jax.block_until_ready(calls.outputs(layers, np.ones((1, 2), np.float32)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "batch", "inputs", "actions", "heads"),
    [((51, 3), 33, 1, 51, 3), ((400,), 1, 7, 2, 1)],
    ids=["odd", "wide"],
)
def test_both_paths_agree_on_a_network_with_heads(hidden, batch, inputs, actions, heads):
    learner = csrl.AutoDQN(hidden=hidden, batch_size=batch, updates=2, target_period=7, learning_rate=0.01)
    state, burst = auto_example(learner, inputs, actions, heads)

    def on(either):
        def both(state, burst):
            actor = either.actor(jax.tree.map(lambda x: x[None], state), heads - 1)
            return either.update(KEY, state, burst), either.act(
                KEY, actor, burst.obs[0, 0], jnp.ones(actions, bool)
            )

        return quickly(both)

    ours, plain = on(native.on_kernel(learner)), on(learner)
    assert_close(ours(state, burst), plain(state, burst))
    distrusted = state.posterior._replace(trust=np.float32(0), errors=np.float32([[400, 400], [400, 800]]))
    resting = [f(state._replace(posterior=distrusted), burst) for f in (ours, plain)]
    assert_close(*resting)
    assert resting[0][0][0].network.updates == state.network.updates + 1
    spoilt = burst._replace(next_obs=burst.next_obs * np.nan, trains=np.ones_like(burst.trains))
    assert np.isnan(ours(state, spoilt)[0][1].loss).all()
    with pytest.raises(Exception, match="each action to have an output"):
        jax.block_until_ready(ours(state, burst._replace(action=burst.action + actions)))


def pqn_example(learner, inputs, actions, heads):
    """A network in mid-training, and a lesson from a larger table of observations."""
    rng, size = np.random.default_rng(0), learner.rollout
    shapes = Shapes(jax.ShapeDtypeStruct((inputs,), jnp.float32), actions, heads, None)
    spec = jax.eval_shape(lambda: learner.init(KEY, shapes, jnp.bool(True))).network
    params, mean, square = (
        jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / x.shape[0] ** 0.5), spec.params)
        for _ in range(3)
    )
    mean, square = jax.tree.map(lambda x: x / 100, mean), jax.tree.map(lambda x: x**2 / 100 + 1e-4, square)
    state = spec._replace(params=params, mean=mean, square=square, updates=np.int32(3), unrestricted=True)
    rows, batches, action = (
        rng.integers(limit, size=shape, dtype=np.int32)
        for limit, shape in [(size + 9, size), (size, (3, learner.batch_size)), (actions, size)]
    )
    targets = rng.normal(size=(size, heads)).astype(np.float32)
    obs = observations(rng, size + 9, inputs)
    return state, Lesson(obs, rows, batches, action, targets, rng.random((size, heads)) < 0.7)


@pytest.mark.parametrize(
    ("learner", "inputs", "actions", "heads"),
    [
        (csrl.PQN(learning_rate=0.01, hidden=(64, 9), rollout=70, batch_size=70), 400, 3, 2),
        (csrl.PQN(learning_rate=0.01, hidden=(5,), rollout=6, batch_size=3, gradient_bound=0.01), 40, 7, 1),
    ],
    ids=["sparse", "dense"],
)
def test_both_paths_agree_on_pqn(learner, inputs, actions, heads):
    def on(either):
        def both(due, state, lesson):
            return *either._fit(due, state, lesson), either._outputs(state.params, lesson.obs, lesson.rows)

        return quickly(both)

    state, lesson = pqn_example(learner, inputs, actions, heads)
    ours = on(native.on_kernel(learner))
    assert_close(ours(True, state, lesson), on(learner)(True, state, lesson))
    jax.tree.map(np.testing.assert_array_equal, ours(False, state, lesson)[0], state)
    for name, limit in {"rows": len(lesson.obs), "batches": learner.rollout, "action": actions}.items():
        for wrong in (-1, limit):
            spoilt = lesson._replace(**{name: np.full_like(getattr(lesson, name), wrong)})
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="needs each"):
                jax.block_until_ready(ours(True, state, spoilt))
    lesson.obs[lesson.rows[lesson.batches[0, 0]], -1] = np.nan
    assert np.isnan(ours(True, state, lesson._replace(trains=lesson.trains | True))[1]).all()


def test_zeros_are_skipped_where_few_inputs_are_set():
    """A dense product would multiply these zeros by the weights that are not finite."""
    kernel, x = np.ones((100, 3), np.float32), np.zeros((70, 100), np.float32)
    kernel[50], x[:, 99] = np.inf, np.arange(70)
    outputs = quickly(lambda x: calls.outputs([[kernel, np.ones(3, np.float32)]], x))
    for rows in (x, x[5:6]):
        np.testing.assert_array_equal(outputs(rows), np.tile(rows[:, 99:] + 1, 3))
    rows = np.where(np.arange(200) % 3, np.arange(200) % 70, calls.NO_ROW)
    some = quickly(lambda *given: calls.outputs([[kernel, np.ones(3, np.float32)]], *given))(x, rows)
    np.testing.assert_array_equal(some[:, 0], rows + 1)
    x[:, :40] = 1
    assert np.isnan(outputs(x)).all()


def test_many_episodes_decide_in_one_call_for_each_network():
    state, lesson = pqn_example(csrl.PQN(hidden=(5,), rollout=6, batch_size=3), 64, 3, 2)
    stack = jax.tree.map(lambda *x: np.stack(x), state.params, state.mean)

    def everyone(forward):
        return jax.vmap(lambda layers: jax.vmap(lambda x: forward(layers, x[None])[0])(lesson.obs))

    assert_close(*(quickly(everyone(forward))(stack) for forward in (calls.outputs, network.forward)))
    program = str(jax.make_jaxpr(everyone(calls.outputs))(stack))
    assert "length=2" in program and "length=15" not in program
