"""The shared replay against plain lists of what was added."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from csrl_jax.learners.deep.prioritized import PrioritizedReplay, SampleLosses
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.replay import Replay

K, A, CAPACITY, GAMMA = 3, 40, 24, 0.5
SHAPES = Shapes({"serial": jax.ShapeDtypeStruct((), jnp.int32)}, A, K, None)
FIRST = 2**24 + 1  # serials that float32 could not hold


def history(seed, length):
    """Random transitions, where `obs` is the serial number and learner 0 allows everything."""
    rng = np.random.default_rng(seed)
    allowed = rng.random((length + 1, K, A)) < np.array([1.0, 0.7, 0.4])[:, None]
    action, last = rng.integers(A, size=length, dtype=np.int32), rng.random(length) < 0.2
    serial = np.arange(length, dtype=np.int32)
    return Transition(
        step=serial,
        obs={"serial": FIRST + serial},
        action=action,
        reward=rng.normal(size=length).astype(np.float32),
        next_obs={"serial": -serial},
        terminated=last & (rng.random(length) < 0.5),
        last=last,
        shared=allowed[serial, :, action],
        next_allowed=allowed[1:],
        gap=np.ones(length, np.int32),
    )


def fill(memory, transitions, keep=None):
    keep = np.ones(len(transitions.step), bool) if keep is None else keep
    return jax.lax.scan(lambda store, x: (memory.add(store, *x), None), memory.init(), (transitions, keep))[0]


@pytest.mark.parametrize(("length", "steps"), [(15, 1), (24, 3), (25, 1), (90, 3)])
def test_each_learner_draws_uniformly_from_exactly_what_it_allows(length, steps):
    replay, t = Replay(SHAPES, CAPACITY, (1, 2000), 9, GAMMA, steps), history(length, length)
    store, burst = fill(replay, t), jax.jit(replay.sample)
    for k in range(K):
        held = [i for i in range(max(length - CAPACITY, 0), length) if t.shared[i, k]]
        batch = jax.tree.map(lambda x: np.asarray(x[0]), burst(jax.random.key(k), store, k))
        drawn, places, counts = np.unique(batch.obs["serial"] - FIRST, return_index=True, return_counts=True)
        assert drawn.tolist() == held
        assert stats.chisquare(counts).pvalue > 1e-4
        assert replay.ready(store)[k] == (len(held) >= 9)
        for start, place in zip(drawn, places, strict=True):
            end = start
            while end - start + 1 < steps and not t.last[end] and end + 1 < length and t.shared[end + 1, k]:
                end += 1
            reward = sum(GAMMA**i * r for i, r in enumerate(t.reward[start : end + 1]))
            assert batch.action[place] == t.action[start]
            assert batch.reward[place] == pytest.approx(reward, abs=1e-6)
            assert batch.discount[place] == (0 if t.terminated[end] else GAMMA ** (end - start + 1))
            assert batch.next_obs["serial"][place] == -end
            np.testing.assert_array_equal(batch.next_allowed[place], t.next_allowed[end, k])


def test_transitions_that_are_not_kept_leave_no_trace():
    replay, t, keep = Replay(SHAPES, CAPACITY, (1, 500), 1, GAMMA), history(0, 60), np.arange(60) < 50
    drawn = replay.sample(jax.random.key(0), fill(replay, t, keep), 0).obs["serial"] - FIRST
    assert np.unique(drawn).tolist() == list(range(50 - CAPACITY, 50))


@pytest.mark.slow
def test_priorities_are_proportional_and_belong_to_one_learner():
    memory, t = PrioritizedReplay(Replay(SHAPES, CAPACITY, (1, 8000), 1, GAMMA), 0.5, 0.6), history(1, 20)
    losses = np.linspace(0.1, 9, 20, dtype=np.float32)
    feedback = SampleLosses(np.tile(np.arange(20), (K, 1, 1)), np.tile(losses, (K, 1, 1)))
    store = memory.take_feedback(fill(memory, t), feedback, jnp.array([False, True, False]))
    burst = jax.jit(memory.sample)
    for k, priorities in enumerate([np.ones(20), np.sqrt(losses)]):
        drawn, held = burst(jax.random.key(k), store, k), t.shared[:, k]
        counts = np.bincount(drawn.slots[0], minlength=20)
        assert counts[~held].sum() == 0
        assert (
            stats.chisquare(counts[held], 8000 * priorities[held] / priorities[held].sum(dtype=float)).pvalue
            > 1e-4
        )
        np.testing.assert_allclose(
            drawn.weights, (priorities[held].min() / priorities[drawn.slots]) ** 0.6, rtol=1e-5
        )
    added = memory.add(store, jax.tree.map(lambda x: x[0], t), True)
    np.testing.assert_allclose(added.priorities[20], [1, 3, 1], rtol=1e-6)


def test_a_truncated_step_with_no_legal_next_action_is_not_bootstrapped():
    replay, t = Replay(SHAPES, CAPACITY, (1, 4), 1, GAMMA), history(0, 1)
    t = t._replace(terminated=np.array([False]), next_allowed=np.zeros((1, K, A), bool))
    assert not replay.sample(jax.random.key(0), fill(replay, t), 0).discount.any()
