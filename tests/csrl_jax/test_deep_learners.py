"""Double DQN and Rainbow against direct versions of their formulas."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import log_softmax, softmax

import csrl_jax as csrl
from csrl_jax.experience import Shapes
from csrl_jax.learners import deep, products, rainbow
from csrl_jax.learners.dqn import masked_target
from csrl_jax.prioritized import WeightedBatch
from csrl_jax.replay import Batch

D, A, B = 3, 4, 16
SHAPES = Shapes(jax.ShapeDtypeStruct((D,), jnp.float32), A, 1, None)
SIZES = {"hidden": (8, 8), "batch_size": B, "updates": 3}
KEY = jax.random.key(0)


def batches(updates, allowed_share=0.5):
    rng, shape = np.random.default_rng(0), (updates, B)
    allowed = (rng.random((*shape, A)) < allowed_share) | np.eye(A, dtype=bool)[rng.integers(A, size=shape)]
    obs, next_obs = rng.normal(size=(2, *shape, D)).astype(np.float32)
    reward, discount = 3 * rng.normal(size=shape), 0.9 * (rng.random(shape) < 0.8)
    return Batch(obs, rng.integers(A, size=shape), reward, discount, next_obs, allowed)


def start(learner, unrestricted=False):
    """A state whose weights are large, and differ from the target's."""
    state = jax.jit(lambda: learner.init(KEY, SHAPES, jnp.bool(unrestricted)))()
    rng = np.random.default_rng(1)

    def shake(tree):
        return jax.tree.map(
            lambda x: (np.asarray(x) + 0.4 * rng.normal(size=x.shape)).astype(np.float32), tree
        )

    return state._replace(params=shake(state.params), target=shake(state.params))


def test_the_target_ignores_a_better_forbidden_action():
    chooser, valuer = jnp.array([9.0, 2.0, 1.0]), jnp.array([50.0, 4.0, 8.0])
    allowed = jnp.array([False, True, True])
    assert masked_target(reward=1.0, discount=0.5, chooser=chooser, valuer=valuer, allowed=allowed) == 3


@pytest.mark.parametrize(("double", "value_range", "huber"), [(True, None, None), (False, (-1.0, 1.0), 0.5)])
def test_dqn_matches_a_plain_version_with_optax(double, value_range, huber):
    learner = csrl.DoubleDQN(
        0.01, target_period=3, value_scale=2.0, double=double, value_range=value_range, huber=huber, **SIZES
    )
    state, lesson = start(learner), batches(3)

    def q(params, x):
        for i in range(3):
            x = (jnp.maximum(x, 0) if i else x) @ params[f"Dense_{i}"]["kernel"] + params[f"Dense_{i}"][
                "bias"
            ]
        return x

    @jax.jit
    @jax.grad
    def gradient(params, batch, target):
        error = q(params, batch.obs)[np.arange(B), batch.action] - target
        return (optax.huber_loss(error, delta=huber) if huber else error**2 / 2).mean()

    params, adam = state.params, optax.adam(0.01)
    moments = adam.init(params)
    for batch in (Batch(*parts) for parts in zip(*lesson, strict=True)):
        later = np.clip(2 * q(state.target, batch.next_obs), *(value_range or (-np.inf, np.inf)))
        best = np.where(batch.next_allowed, q(params, batch.next_obs) if double else later, -np.inf).argmax(1)
        target = (batch.reward + batch.discount * later[np.arange(B), best]) / 2
        change, moments = jax.jit(adam.update)(gradient(params, batch, target), moments)
        params = optax.apply_updates(params, change)

    after, _ = jax.jit(learner.update)(KEY, state, lesson)
    for ours, target, theirs in zip(*map(jax.tree.leaves, (after.params, after.target, params)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
        np.testing.assert_array_equal(target, ours)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(16, 8, 2), (2, 9, 7), (3, 2, 512)])
def test_each_form_of_the_products_gradient_is_the_plain_one(rows, inputs, outputs):
    rng = np.random.default_rng(0)
    shapes = (rows, inputs), (inputs, outputs), (rows, outputs)
    x, kernel, grad = (rng.normal(size=shape).astype(np.float32) for shape in shapes)

    @jax.jit
    def ours(x, kernel):
        y, pull = jax.vjp(lambda x, kernel: products.product(x, kernel, "float32"), x, kernel)
        return y, *pull(grad)

    for found, expected in zip(ours(x, kernel), (x @ kernel, grad @ kernel.T, x.T @ grad), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_a_wide_layer_gives_the_taken_columns_and_their_gradients():
    rng = np.random.default_rng(0)
    x, kernel, grad = (rng.normal(size=shape).astype(np.float32) for shape in ((40, 8), (8, 20), (40,)))
    columns = rng.integers(20, size=40)

    def taken(x, kernel):
        return products.column_product(x, kernel, columns, "float32")[np.arange(40), columns]

    found = jax.jit(lambda *operands: (taken(*operands), *jax.vjp(taken, *operands)[1](grad)))(x, kernel)
    spread = np.eye(20)[columns] * grad[:, None]
    expected = (x @ kernel)[np.arange(40), columns], spread @ kernel.T, x.T @ spread
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)


def dqn_gradient(learner, state):
    after, _ = learner.update(KEY, state, batches(1))
    assert {x.dtype.name for x in jax.tree.leaves(after[:4])} == {"float32"}
    return ravel_pytree(after.mean)[0]


def rainbow_heads(learner, state):
    return learner.heads(state.params, batches(1).obs[0])


@pytest.mark.parametrize(("kind", "compute"), [(csrl.DoubleDQN, dqn_gradient), (csrl.Rainbow, rainbow_heads)])
def test_bfloat16_rounds_the_products_and_keeps_float32_sums(kind, compute):
    exact = kind(hidden=(8,), batch_size=B, updates=1)
    rounded, state, compute = exact.replace(precision="bfloat16"), start(exact), jax.jit(compute)
    ours, reference = compute(rounded, state), compute(exact, state)
    assert 1e-5 < np.linalg.norm(ours - reference) / np.linalg.norm(reference) < 0.05

    module = compute.trace(rounded, state).lower(lowering_platforms=("cuda",)).as_text()
    types = set(re.findall(r"dot_general.*x(\w+)>, tensor<\w+x(\w+)>\) -> tensor<\w+x(\w+)>", module))
    assert types == {("bf16", "bf16", "f32")}


def test_the_target_waits_for_its_period():
    state = deep.initial_state(jnp.ones(1), False)._replace(target=jnp.zeros(1))
    copies = [
        n
        for n in range(4, 33, 4)
        if deep.refresh_target(state._replace(updates=jnp.int32(n)), period=10, burst=4).target
    ]
    assert copies == [12, 20, 32]


def test_epsilon_decays_per_step_and_may_differ_for_the_unrestricted_learner():
    learner = csrl.DoubleDQN(epsilon_decay=0.5, unrestricted_epsilon_decay=0.9, train_every=4, updates=2)

    def epsilon(updates, unrestricted):
        return deep.epsilon(learner, deep.initial_state((), unrestricted)._replace(updates=updates))

    np.testing.assert_allclose(
        [epsilon(2, False), epsilon(2, True), epsilon(99, False)], [0.5**4, 0.9**4, 0.01], 1e-6
    )


@pytest.mark.parametrize("learner", [csrl.DoubleDQN(**SIZES), csrl.Rainbow(atoms=5, **SIZES)])
def test_exploring_and_greedy_actions_are_allowed(learner):
    state, lesson = start(learner), jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batches(20))

    @jax.jit
    @jax.vmap
    def actions(key, obs, allowed):
        trained = state._replace(updates=jnp.int32(10**6))
        acted = [learner.act(key, either, obs, allowed).action for either in (state, trained)]
        return jnp.stack([*acted, learner.greedy(state, obs, allowed)])

    taken = np.asarray(actions(jax.random.split(KEY, 20 * B), lesson.obs, lesson.next_allowed))
    assert np.take_along_axis(lesson.next_allowed, taken, 1).all()
    assert (taken[:, 0] != taken[:, 2]).mean() > 0.3


def test_rainbow_acts_under_the_same_noisy_network_that_it_trains():
    learner = csrl.Rainbow(atoms=5, value_range=(-4.0, 4.0), **SIZES)
    state, obs = start(learner)._replace(updates=jnp.int32(10**6)), batches(1).obs[0, :1]
    noise = rainbow.draw_noise(jax.random.split(KEY)[0], state.params, 1)
    values = softmax(plain_logits(state.params, obs, noise)[0], -1) @ np.linspace(-4, 4, 5)
    choice = jax.jit(learner.act)(KEY, state, obs[0], np.ones(A, bool))
    assert choice.action == values.argmax()
    assert choice.value == pytest.approx(values.max(), abs=1e-4)


def test_the_clipping_norm_is_the_euclidean_one():
    tree = [np.array([[1.0, 2.0], [2.0, 0.0]]), np.array([-4.0]), np.full((1, 1, 1), 12.0)]
    assert jax.jit(rainbow.global_norm)(tree) == pytest.approx(13)


def plain_logits(weights, obs, noise=None):
    """Rainbow's network with its noisy kernels written out: `float[B, A, atoms]`."""
    x = obs @ weights.torso["Dense_0"]["kernel"] + weights.torso["Dense_0"]["bias"]
    for i, (mean, spread) in enumerate(zip(weights.mean, weights.spread, strict=True)):
        rows, columns = (np.zeros(1),) * 2 if noise is None else (np.ravel(part) for part in noise[i])
        x = np.maximum(x, 0) @ (mean.kernel + spread.kernel * np.outer(rows, columns))
        x = x + mean.bias + spread.bias * columns
    value, advantage = np.split(x.reshape(len(x), A + 1, -1), [1], axis=1)
    return value + advantage - advantage.mean(1, keepdims=True)


@pytest.mark.parametrize("allowed_share", [0.5, 0.0])
def test_rainbow_matches_a_plain_version_and_stays_finite_with_one_action(allowed_share):
    learner = csrl.Rainbow(atoms=5, value_range=(-4.0, 4.0), **(SIZES | {"updates": 1}))
    state, lesson, atoms = start(learner), batches(1, allowed_share), np.linspace(-4, 4, 5)
    weights = np.linspace(0.1, 1, B)[None]
    after, report = RAINBOW_UPDATE(learner, KEY, state, WeightedBatch(lesson, weights, lesson.action))

    batch, rows = jax.tree.map(lambda x: x[0], lesson), np.arange(B)
    target_noise, noise = (rainbow.draw_noise(key, state.params, 1) for key in jax.random.split(KEY))
    values = softmax(plain_logits(state.params, batch.next_obs), -1) @ atoms
    best = np.where(batch.next_allowed, values, -np.inf).argmax(1)
    chances = softmax(plain_logits(state.target, batch.next_obs, target_noise), -1)[rows, best]
    target = np.zeros((B, 5))
    for row, atom in np.ndindex(B, 5):
        place = (np.clip(batch.reward[row] + batch.discount[row] * atoms[atom], -4, 4) + 4) / 2
        below = min(int(place), 3)
        target[row, below : below + 2] += chances[row, atom] * np.array([below + 1 - place, place - below])
    losses = -(
        target * log_softmax(plain_logits(state.params, batch.obs, noise)[rows, batch.action], -1)
    ).sum(1)

    np.testing.assert_allclose(report.feedback.losses[0], losses, rtol=1e-4)
    for new, old in zip(jax.tree.leaves(after.params), jax.tree.leaves(state.params), strict=True):
        assert np.isfinite(new).all()
        assert (new != old).any()


RAINBOW_UPDATE = jax.jit(csrl.Rainbow.update)


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (csrl.DoubleDQN(gamma=1.5), "learner.gamma"),
        (csrl.DoubleDQN(learning_rate=float("nan")), "learner.learning_rate"),
        (csrl.DoubleDQN(replay_size=10), "training would never start"),
        (csrl.DoubleDQN(hidden=64), "tuple"),
        (csrl.Rainbow(precision="float16"), "float32, bfloat16"),
        (csrl.DoubleDQN(precision="bfloat16", network=nn.Dense(2)), "only to the default network"),
        (csrl.Rainbow(value_range=(1, 1)), "low < high"),
    ],
)
def test_bad_settings_are_named(learner, message):
    with pytest.raises(csrl.InputError, match=message):
        learner.check()
