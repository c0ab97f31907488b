"""`AutoDQN` and its replay against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.base.masks import unpack
from csrl_jax.learners import Shapes, Transition
from csrl_jax.learners.auto.replay import SharedReplay
from tests.toys import auto_example

KEY, D, A, K = jax.random.key(0), 3, 4, 2
LEARNER = csrl.AutoDQN(hidden=(6, 5), batch_size=16, updates=1, target_period=100)


def values(weights, scale, x):
    """`float[B, K, A]`, in the reward's units and in float64."""
    for kernel, bias, gain, shift in weights.torso:
        x = x.astype(float) @ kernel + bias
        x = np.maximum(
            (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6) * gain + shift, 0
        )
    dots = np.einsum("bh,kah->bka", x, weights.rows)
    return scale.centre + scale.spread * (dots[..., :A] + dots[..., A:] + weights.offset[:, None])


def test_each_head_descends_its_own_masked_error_and_rescaling_keeps_the_values():
    state, burst = auto_example(LEARNER, D, A, K)
    trained, (obs, next_obs, action, reward, discount, trains, masks) = (
        state.network,
        (x[0] for x in burst[:7]),
    )
    best = np.where(unpack(masks, A), values(trained.params, state.values, next_obs), -np.inf).argmax(-1)
    later = np.take_along_axis(values(trained.target, state.values, next_obs), best[..., None], -1)[..., 0]
    target = reward[:, None] + discount[:, None] * later

    def losses(params):
        errors = (values(params, state.values, obs)[np.arange(16), :, action] - target) / state.values.spread
        return np.where(trains, errors**2 / 2, 0).sum(0)

    after, report = jax.device_get(jax.jit(LEARNER.update)(KEY, state, burst))
    np.testing.assert_allclose(report.loss, losses(trained.params) / trains.sum(0), rtol=1e-4)
    # Adam's first moment reveals the gradient. Along any direction it must match a finite difference.
    gradient = jax.tree.map(lambda new, old: (new - 0.9 * old) / 0.1, after.network.mean, trained.mean)
    direction = auto_example(LEARNER, D, A, K, seed=1)[0].network.params
    moved = [
        jax.tree.map(lambda x, d, h=h: x + h * d.astype(float), trained.params, direction)
        for h in (1e-6, -1e-6)
    ]
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert slope == pytest.approx((losses(moved[0]) - losses(moved[1])).sum() / 2e-6 / 16, rel=2e-3)
    assert after.values.spread != pytest.approx(state.values.spread, rel=0.002)
    kept = values(after.network.target, after.values, obs)
    np.testing.assert_allclose(kept, values(trained.target, state.values, obs), atol=1e-4)


def test_actions_are_drawn_with_their_stated_probabilities_and_lean_to_the_lead():
    state, burst = auto_example(LEARNER, D, A, K)
    learner, allowed = (
        LEARNER.replace(epsilon_decay=0.95, epsilon_floor=0.15),
        np.array([True, True, False, True]),
    )
    actor = learner.follow(learner.actor(jax.tree.map(lambda x: x[None], state), 1), np.arange(A) < 2, 1e3)
    chances = np.asarray(learner.probabilities(KEY, actor, burst.obs[0, 0], allowed))
    act = jax.jit(jax.vmap(lambda key: learner.act(key, actor, burst.obs[0, 0], allowed).action))
    np.testing.assert_allclose(np.bincount(act(jax.random.split(KEY, 20_000))) / 20_000, chances, atol=0.01)
    np.testing.assert_allclose(chances[2:], [0, 0.05], atol=1e-6)


@pytest.mark.parametrize("logged", [0, 10])
def test_the_replay_gives_n_step_returns_to_the_heads_that_allow_every_action(logged):
    rng, total, capacity, spec = np.random.default_rng(0), 70, 25, jax.ShapeDtypeStruct((1,), jnp.float32)
    last, shared = rng.random(total) < 0.25, rng.random((total, K)) < [1, 0.7]
    last[logged - 1] |= logged > 0
    terminated, reward, times = last & (rng.random(total) < 0.5), rng.normal(size=total), np.arange(total)
    rows = Transition(
        times,
        times[:, None] * 1.0,
        times % A,
        reward,
        times[:, None] + 0.5,
        terminated,
        last,
        shared,
        np.ones((total, K, A), bool),
        np.ones(total, np.int32),
        allowed=shared[..., None] == (times[:, None, None] % A == np.arange(A)),
    )
    replay = SharedReplay(Shapes(spec, A, K, None), capacity, (20, 40), 5, 0.5, 3, logged)

    @jax.jit
    def draw(rows):
        store, _ = jax.lax.scan(
            lambda x, row: (replay.add(x, row, jnp.bool(True)), None), replay.init(), rows
        )
        return replay.sample(KEY, store, jnp.ones(K, bool))

    batch = jax.device_get(draw(rows))
    assert batch.held.inputs.inverse == pytest.approx(1 / times.std())
    starts, ends = (
        np.round(2 * (x[..., 0] / batch.held.inputs.inverse + times.mean())) / 2 for x in batch[:2]
    )
    assert set(starts.flat) == {*range(logged), *range(total - capacity, total)}
    assert np.mean(starts < logged) == pytest.approx(0.3 if logged else 0)
    for at, start in np.ndenumerate(starts.astype(int)):
        steps = [t for t in range(start, min(start + 3, total)) if not last[start:t].any()]
        assert ends[at] == steps[-1] + 0.5
        assert batch.reward[at] == pytest.approx(reward[steps] @ 0.5 ** np.arange(len(steps)), abs=1e-5)
        assert batch.discount[at] == (0 if terminated[steps[-1]] else 0.5 ** len(steps))
        assert (batch.trains[at] == shared[steps].all(0)).all()
