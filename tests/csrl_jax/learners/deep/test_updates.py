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
from csrl_jax.learners.deep import common, optimizer, rainbow
from csrl_jax.learners.deep.dqn import masked_target
from csrl_jax.learners.deep.prioritized import WeightedBatch
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.replay import Batch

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
    online, lagging = jnp.array([9.0, 2.0, 1.0]), jnp.array([50.0, 4.0, 8.0])
    allowed = jnp.array([False, True, True])
    assert masked_target(reward=1.0, discount=0.5, online=online, lagging=lagging, allowed=allowed) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("double", "value_range", "huber", "own"),
    [
        (True, None, None, None),
        (False, (-1.0, 1.0), 0.5, None),
        (True, None, None, optax.sgd(0.01, momentum=0.5)),
    ],
)
def test_dqn_matches_a_plain_version_with_optax(double, value_range, huber, own):
    learner = csrl.DoubleDQN(
        0.01, target_period=3, value_scale=2.0, double=double, value_range=value_range, huber=huber, **SIZES
    ).replace(optimizer=own)
    state, burst = start(learner), batches(3)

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

    params, optimiser = state.params, own or optax.adam(0.01)
    moments = optimiser.init(params)
    for batch in (Batch(*parts) for parts in zip(*burst, strict=True)):
        later = np.clip(2 * q(state.target, batch.next_obs), *(value_range or (-np.inf, np.inf)))
        best = np.where(batch.next_allowed, q(params, batch.next_obs) if double else later, -np.inf).argmax(1)
        target = (batch.reward + batch.discount * later[np.arange(B), best]) / 2
        change, moments = jax.jit(optimiser.update)(gradient(params, batch, target), moments)
        params = optax.apply_updates(params, change)

    after, _ = jax.jit(learner.update)(KEY, state, burst)
    for ours, target, theirs in zip(*map(jax.tree.leaves, (after.params, after.target, params)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
        np.testing.assert_array_equal(target, ours)


def dqn_gradient(learner, state):
    after, _ = learner.update(KEY, state, batches(1))
    assert {x.dtype.name for x in jax.tree.leaves(after[:4])} == {"float32"}
    return ravel_pytree(after.mean)[0]


def rainbow_heads(learner, state):
    return learner.logits(state.params, batches(1).obs[0])


@pytest.mark.parametrize(("kind", "compute"), [(csrl.DoubleDQN, dqn_gradient), (csrl.Rainbow, rainbow_heads)])
def test_bfloat16_rounds_the_products_and_keeps_float32_sums(kind, compute):
    exact = kind(hidden=(8,), batch_size=B, updates=1)
    rounded, state, compute = exact.replace(precision="bfloat16"), start(exact), jax.jit(compute)
    ours, reference = compute(rounded, state), compute(exact, state)
    assert 1e-5 < np.linalg.norm(ours - reference) / np.linalg.norm(reference) < 0.05

    module = compute.trace(rounded, state).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"dot_general.*", module)
    assert products
    assert all("precision_type = bf16, accumulation_type = f32" in product for product in products)


def test_bfloat16_gradients_are_the_float32_ones_rounded():
    def gradient(moments):
        learner = csrl.DoubleDQN(hidden=(8, 8), batch_size=B, updates=1, moments=moments)
        after, _ = jax.jit(learner.update)(KEY, start(learner), batches(1))
        return np.asarray(ravel_pytree(after.mean)[0], float)

    ours, reference = gradient("bfloat16"), gradient("float32")
    assert 1e-4 < np.linalg.norm(ours - reference) / np.linalg.norm(reference) < 0.02


def test_bfloat16_moments_follow_the_float32_ones_down_as_well_as_up():
    def after(moments):
        start = optimizer.initial_state(csrl.DoubleDQN(moments=moments), jnp.zeros(64), False)
        sizes = jnp.repeat(jnp.array([1.0, 0.1]), 2000)[:, None] * jnp.linspace(1, 2, 64)
        return jax.jit(
            lambda: jax.lax.scan(lambda x, g: (optimizer.adam_step(x, g, 1e-3), None), start, sizes)[0]
        )()

    exact, rounded = after("float32"), after("bfloat16")
    assert rounded.mean.dtype == rounded.square.dtype == jnp.bfloat16
    for name in ("params", "mean", "square"):
        np.testing.assert_allclose(getattr(rounded, name).astype(float), getattr(exact, name), rtol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner", [csrl.DoubleDQN(target_period=1, **SIZES), csrl.Rainbow(atoms=5, **SIZES)]
)
def test_an_update_that_is_not_due_changes_nothing_even_on_nans(learner):
    state, burst = start(learner), batches(3)._replace(reward=np.full((3, B), np.nan))
    if isinstance(learner, csrl.Rainbow):
        burst = WeightedBatch(burst, np.ones((3, B)), burst.action)
    after, _ = jax.jit(learner.update_if)(False, KEY, state, burst)
    jax.tree.map(np.testing.assert_array_equal, after, state)


def test_the_target_waits_for_its_period():
    state = optimizer.initial_state(csrl.DoubleDQN(), jnp.ones(1), False)._replace(target=jnp.zeros(1))
    copies = [
        n
        for n in range(4, 33, 4)
        if optimizer.refresh_target(state._replace(updates=jnp.int32(n)), period=10, burst=4).target
    ]
    assert copies == [12, 20, 32]


def test_epsilon_decays_per_step_and_may_differ_for_the_unrestricted_learner():
    learner = csrl.DoubleDQN(epsilon_decay=0.5, unrestricted_epsilon_decay=0.9, train_every=4, updates=2)

    def epsilon(updates, unrestricted):
        return common.epsilon(
            learner,
            optimizer.initial_state(csrl.DoubleDQN(), (), unrestricted)._replace(updates=jnp.int32(updates)),
        )

    np.testing.assert_allclose(
        [epsilon(2, False), epsilon(2, True), epsilon(99, False)], [0.5**4, 0.9**4, 0.01], 1e-6
    )


@pytest.mark.parametrize("learner", [csrl.DoubleDQN(**SIZES), csrl.Rainbow(atoms=5, **SIZES)])
def test_exploring_and_greedy_actions_are_allowed(learner):
    state, burst = start(learner), jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batches(20))

    @jax.jit
    @jax.vmap
    def actions(key, obs, allowed):
        trained = state._replace(updates=jnp.int32(10**6))
        acted = [learner.act(key, either, obs, allowed).action for either in (state, trained)]
        return jnp.stack([*acted, learner.greedy(state, obs, allowed)])

    taken = np.asarray(actions(jax.random.split(KEY, 20 * B), burst.obs, burst.next_allowed))
    assert np.take_along_axis(burst.next_allowed, taken, 1).all()
    assert (taken[:, 0] != taken[:, 2]).mean() > 0.3


def test_rainbow_acts_under_the_same_noisy_network_that_it_trains():
    learner = csrl.Rainbow(atoms=5, value_range=(-4.0, 4.0), **SIZES)
    state, obs = start(learner)._replace(updates=jnp.int32(10**6)), batches(1).obs[0, :1]
    noise = rainbow.draw_noise(jax.random.split(KEY)[0], state.params, 1)
    values = softmax(plain_logits(state.params, obs, noise)[0], -1) @ np.linspace(-4, 4, 5)
    choice = jax.jit(learner.act)(KEY, state, obs[0], np.ones(A, bool))
    assert choice.action == values.argmax()
    assert choice.value == pytest.approx(values.max(), abs=1e-4)


def plain_logits(weights, obs, noise=None):
    """Rainbow's network with its noisy kernels written out: `float[B, A, atoms]`."""
    x = obs @ weights.torso["Dense_0"]["kernel"] + weights.torso["Dense_0"]["bias"]
    noise = np.zeros(1000) if noise is None else np.ravel(noise)
    for mean, spread in zip(weights.mean, weights.spread, strict=True):
        rows, columns, noise = np.split(noise, np.cumsum(mean.kernel.shape))
        x = jnp.maximum(x, 0) @ (mean.kernel + spread.kernel * np.outer(rows, columns))
        x = x + mean.bias + spread.bias * columns
    value, advantage = jnp.split(x.reshape(len(x), A + 1, -1), [1], axis=1)
    return value + advantage - advantage.mean(1, keepdims=True)


@pytest.mark.slow
@pytest.mark.parametrize("allowed_share", [0.5, 0.0])
def test_rainbow_matches_a_plain_version_and_stays_finite_with_one_action(allowed_share):
    learner = csrl.Rainbow(atoms=5, value_range=(-4.0, 4.0), gradient_clip=0.5, **(SIZES | {"updates": 1}))
    state, burst, atoms = start(learner), batches(1, allowed_share), np.linspace(-4, 4, 5)
    weights = np.linspace(0.1, 1, B)[None]
    after, report = RAINBOW_UPDATE(learner, KEY, state, WeightedBatch(burst, weights, burst.action))

    batch, rows = jax.tree.map(lambda x: x[0], burst), np.arange(B)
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

    @jax.jit
    @jax.grad
    def gradient(params):
        taken = plain_logits(params, batch.obs, noise)[rows, batch.action]
        return -(weights[0] * (target * jax.nn.log_softmax(taken)).sum(1)).mean()

    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(learner.learning_rate))
    change, (_, (moments, _)) = jax.jit(optimiser.update)(
        gradient(state.params), optimiser.init(state.params)
    )
    assert np.linalg.norm(ravel_pytree(gradient(state.params))[0]) > 0.5, "the clip should bind"
    mean, moved = ravel_pytree(after.mean)[0], ravel_pytree(after.params)[0] - ravel_pytree(state.params)[0]
    np.testing.assert_allclose(mean, ravel_pytree(moments.mu)[0], atol=1e-6)
    clear = np.abs(mean) > 1e-6  # Adam's first step is the sign of a gradient, however small
    np.testing.assert_allclose(moved[clear], ravel_pytree(change)[0][clear], atol=1e-5)


RAINBOW_UPDATE = jax.jit(csrl.Rainbow.update)


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (csrl.DoubleDQN(gamma=1.5), "learner.gamma"),
        (csrl.DoubleDQN(learning_rate=float("nan")), "learner.learning_rate"),
        (csrl.DoubleDQN(replay_size=10), "training would never start"),
        (csrl.DoubleDQN(hidden=64), "tuple"),
        (csrl.Rainbow(precision="float16"), "float32, tensorfloat32, bfloat16"),
        (csrl.DoubleDQN(precision="bfloat16", network=nn.Dense(2)), "only to the default network"),
        (csrl.Rainbow(optimizer=optax.sgd), "one of optax's"),
        (csrl.DoubleDQN(optimizer=optax.sgd(0.1), moments="bfloat16"), "built-in Adam"),
        (csrl.Rainbow(value_range=(1, 1)), "low < high"),
    ],
)
def test_bad_settings_are_named(learner, message):
    with pytest.raises(csrl.InputError, match=message):
        learner.check()


@pytest.mark.parametrize(
    ("updates", "due", "copied"), [(9, True, True), (9, False, False), (10, True, False)]
)
def test_small_and_large_weights_reach_the_target_together(updates, due, copied):
    params = {"small": jnp.ones(3), "large": jnp.ones((100, 100))}
    old = optimizer.NetworkState(params, jax.tree.map(jnp.zeros_like, params), (), (), jnp.int32(updates), ())
    target = optimizer.refresh_target(old, period=8, burst=2, due=due).target
    assert all((x == copied).all() for x in target.values())
